"""A controller that lowers the learning rate while updates change the policy too much."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from reticent.agents.layers import to_float32

MIN_FACTOR, MAX_FACTOR = 0.5, 1.01
"""The bounds on one update's change. Recovery is slow, because divergent updates are rare but costly."""
MIN_SCALE = 0.05


class StepSizeController(eqx.Module):
    """Scales the learning rate so that an update's KL divergence stays below a target.

    Attributes:
        scale: The factor on the learning rate, at most 1.
    """

    scale: Float[Array, ""] = eqx.field(default_factory=lambda: to_float32(1.0))

    def update(self, kl_divergence: Array, max_kl: float) -> "StepSizeController":
        """Adapt to an update's `kl_divergence`, which grows with the square of the step, toward `max_kl`."""
        factor = jnp.clip(jnp.sqrt(max_kl / kl_divergence), MIN_FACTOR, MAX_FACTOR)
        return StepSizeController(jnp.clip(self.scale * factor, MIN_SCALE, 1))
