"""The safe speed of the Krauss car-following model, in SUMO's discrete form with a step of one second."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from reticent.tasks.signals.tables import VehicleType


def compute_braking_distance(speed: Float[Array, "*batch"], vehicle: VehicleType) -> Float[Array, "*batch"]:
    """Compute the distance that `vehicle` covers while braking from `speed` to 0.

    With deceleration b and n = floor(speed / b), it is the sum of (speed - k b) for k = 1, ..., n.
    """
    braking_seconds = jnp.floor(speed * (1 / vehicle.deceleration))
    return braking_seconds * (speed - vehicle.deceleration / 2 * (braking_seconds + 1))


def compute_stopping_speed(gap: Float[Array, "*batch"], vehicle: VehicleType) -> Float[Array, "*batch"]:
    """Compute the highest speed from which `vehicle` stops within `gap`, after its reaction time.

    It solves speed * reaction_seconds + compute_braking_distance(speed) = max(gap, 0).
    """
    deceleration = vehicle.deceleration
    reaction_seconds = vehicle.reaction_seconds
    gap = jnp.maximum(gap, 0)
    discriminant = (reaction_seconds - 0.5) ** 2 + gap * (2 / deceleration)
    braking_seconds = jnp.floor(0.5 - reaction_seconds + jnp.sqrt(discriminant))
    # The largest multiple of the deceleration that is safe, plus the speed that covers the rest of the gap.
    base_speed = braking_seconds * deceleration
    base_distance = base_speed * (reaction_seconds + (braking_seconds - 1) / 2)
    return base_speed + (gap - base_distance) / (braking_seconds + reaction_seconds)
