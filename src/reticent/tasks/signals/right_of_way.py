"""Which vehicles of the JAX simulator must stop before a junction. `tables` defines the terms."""

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int

from reticent.tasks.signals.car_following import compute_braking_distance
from reticent.tasks.signals.gathers import gather_unchecked
from reticent.tasks.signals.lights import LightState
from reticent.tasks.signals.queues import FREE, FULL, QueueHeads, SegmentTails, VehicleState
from reticent.tasks.signals.tables import Connection, SimulatorTables

ACCEPTED_GAP_SECONDS = 3.0
"""A vehicle yields to a foe that is within this time of its own stop line."""
YIELD_TIMEOUT_SECONDS = 180.0
"""A vehicle that has waited this long no longer yields."""
PRIORITY_TIMEOUT_SECONDS = 10.0
"""A vehicle that has yielded this long loses its priority over others, which ends a circular wait."""
MIN_BLOCKING_METERS = 20.0
"""A shorter lane is part of a compound junction. Queues on two such lanes would block each other forever."""


def compute_stop_mask(
    tables: SimulatorTables,
    state: VehicleState,
    heads: QueueHeads,
    tails: SegmentTails,
    next_occupancy: Int[Array, " queue"],
    lights: Int[Array, " light"],
) -> Bool[Array, " queue"]:
    """Compute which heads must stop at the end of their segment: for a light, a jam or a foe."""
    connections = tables.connections
    vehicle = tables.vehicle_type
    light_index = gather_unchecked(np.mod(connections.light_index, len(lights)), heads.connection)
    light = gather_unchecked(lights, light_index)
    can_brake = compute_braking_distance(heads.speed, vehicle) < heads.distance
    stops_for_light = (light == LightState.RED) | ((light == LightState.YELLOW) & can_brake)

    keep_clear = gather_unchecked(connections.keep_clear, heads.connection)
    stops_for_jam = (next_occupancy == FULL) | ((next_occupancy != FREE) & keep_clear)

    can_block_junction = np.asarray(tables.segments.length) >= MIN_BLOCKING_METERS * tables.breaks_deadlocks
    tail_in_junction = (tails.gap[:-1] < -vehicle.spacing) & can_block_junction
    stops_for_crossing = _has_active_foe(
        connections, heads.connection, connections.conflict_mask, state.last_connection, tail_in_junction
    )
    must_stop = stops_for_light | stops_for_jam | stops_for_crossing

    approach_meters = ACCEPTED_GAP_SECONDS * jnp.maximum(heads.speed, vehicle.acceleration)
    is_approaching = heads.mask & ~must_stop & (heads.distance < approach_meters)
    must_yield = (light == LightState.YIELD) & (heads.wait_seconds < YIELD_TIMEOUT_SECONDS)
    if tables.breaks_deadlocks:
        is_approaching &= ~must_yield | (heads.wait_seconds < PRIORITY_TIMEOUT_SECONDS)
    foe_approaches = _has_active_foe(
        connections, heads.connection, connections.yield_mask, heads.connection, is_approaching
    )
    return must_stop | (must_yield & foe_approaches)


def _has_active_foe(
    connections: Connection,
    connection: Int[Array, " queue"],
    foe_masks: ArrayLike,
    foe_connections: Int[Array, " foe"],
    active_mask: Bool[Array, " foe"],
) -> Bool[Array, " queue"]:
    """Compute whether the bit mask of each `connection` contains an active one of `foe_connections`.

    Args:
        connections: The connection table.
        connection: The connections to test.
        foe_masks: `yield_mask` or `conflict_mask` of that table.
        foe_connections: The connections of the potential foes.
        active_mask: Which of `foe_connections` count.
    """
    junction_index, bit = connections.junction_index, connections.bit
    foe_junctions = gather_unchecked(junction_index, foe_connections)
    foe_bits = active_mask[:, None] * gather_unchecked(bit, foe_connections)
    no_bits = jnp.zeros((np.max(junction_index) + 1, foe_bits.shape[-1]), int)
    bits_by_junction = no_bits.at[foe_junctions].add(
        foe_bits, mode="promise_in_bounds", wrap_negative_indices=False
    )
    active_bits = gather_unchecked(bits_by_junction, gather_unchecked(junction_index, connection))
    return (active_bits & gather_unchecked(foe_masks, connection)).any(-1)
