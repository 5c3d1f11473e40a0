"""The JAX traffic simulator (`--simulator fast`): Krauss car following as in SUMO, one second at a time.

Each lane segment is a queue with its head in slot 0, so a vehicle's leader is in the previous slot and most
of an update is arithmetic on whole `[slot, segment]` arrays. A vehicle chooses its lane when it enters an
edge, and does not overtake. A junction counts as the start of the next lane. `tables` defines the terms.

Only the head of a queue can leave it. The `queue` axis holds the segments, followed by the entries.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt32

from reticent.ops import tree_where
from reticent.tasks.signals.car_following import compute_braking_distance, compute_stopping_speed
from reticent.tasks.signals.gathers import RowTable, gather_unchecked
from reticent.tasks.signals.lights import LightState
from reticent.tasks.signals.queues import (
    FREE,
    FULL,
    JAMMED,
    OCCUPANCY_BITS,
    LaneChoice,
    NodeRow,
    QueueHeads,
    SegmentTails,
    SegmentTransfer,
    VehicleState,
)
from reticent.tasks.signals.right_of_way import compute_stop_mask
from reticent.tasks.signals.tables import LANE_CHANGE_CONNECTION, NO_LANE_CHANGE, SimulatorTables

FREE_ROAD_METERS = 1e4
"""The gap ahead of a vehicle that has no leader."""
STANDSTILL_SPEED = 0.1
STOP_LINE_GAP_METERS = 1.0
LANE_CHANGE_TIMEOUT_SECONDS = 15.0
"""After this wait, a vehicle changes into a jammed lane, so that two vehicles can swap their lanes."""
SPEED_AVERAGING_SECONDS = 90.0
"""The time constant of the moving average of edge speeds, by which routes are chosen."""


class TrafficSimulator:
    """Steps the vehicles of one environment on the network and demand of `tables`."""

    def __init__(self, tables: SimulatorTables) -> None:
        self.tables = tables
        self.vehicle_type = tables.vehicle_type
        self.segment_lengths = np.asarray(tables.segments.length, np.float32)
        self.speed_limits = np.asarray(tables.segments.speed_limit, np.float32)
        self.segment_count = len(self.segment_lengths)
        self.entry_count = len(tables.entry_offsets)
        self.node_table = RowTable(
            NodeRow._make(
                [
                    tables.node_connection,
                    list(tables.next_nodes.T),
                    list(tables.node_segment[tables.next_nodes.T]),
                    tables.lane_change_node,
                    tables.node_segment[tables.lane_change_node],
                ]
            )
        )
        self.slot_indices = np.arange(tables.slot_count)[:, None]
        shape = tables.slot_count, self.segment_count
        # One odd multiplier per slot, for the multiply-shift hash in `_compute_next_speeds`.
        self.hash_multipliers = 2 * np.random.default_rng(0).integers(2**31, size=shape, dtype=np.uint32) + 1

    def make_empty_state(self) -> VehicleState:
        """Return the state of a network with no vehicles."""
        zeros = jnp.zeros((self.tables.slot_count, self.segment_count))
        vehicle_count = jnp.zeros(self.segment_count, int)
        return VehicleState(
            distance=zeros,
            speed=zeros,
            route_node=zeros.astype(int),
            vehicle_count=vehicle_count,
            wait_seconds=jnp.zeros(self.segment_count),
            last_connection=jnp.zeros(self.segment_count, int),
            departed_count=jnp.zeros(self.entry_count, int),
            edge_mean_speed=self._compute_edge_speeds(zeros, vehicle_count),
        )

    def simulate_interval(
        self, state: VehicleState, lights: Int[Array, "second light"], start_time: Array, key: PRNGKeyArray
    ) -> tuple[VehicleState, Int[Array, " second"]]:
        """Simulate one control interval.

        Args:
            state: The vehicles at the start of the interval.
            lights: The `LightState` of every link in each second.
            start_time: The seconds since the start of the episode.
            key: The key for the random slowdowns.

        Returns:
            The next state, and the number of vehicles that have arrived in this episode by the end of each
            second.
        """
        second_count = len(lights)
        start_nodes = self._choose_routes(state)

        # Each transfer is applied in the next iteration. In its own, XLA would recompute it for every slot.
        def scan_second(
            carry: tuple[VehicleState, SegmentTransfer], inputs: tuple[Array, Array, Array]
        ) -> tuple[tuple[VehicleState, SegmentTransfer], Array]:
            state, transfer = self._simulate_second(self._apply_transfer(*carry), start_nodes, *inputs)
            arrived_count = state.departed_count.sum() - state.vehicle_count.sum()
            return (state, transfer), arrived_count

        # Append the light of the connections that have no signal, whose `light_index` is -1.
        lights = jnp.pad(lights, ((0, 0), (0, 1)), constant_values=LightState.YIELD.value)
        times = start_time + jnp.arange(second_count)
        random_bits = jax.random.bits(key, (second_count,))
        no_transfer = SegmentTransfer(
            head_leaves=jnp.zeros(self.segment_count, bool),
            slot=jnp.full(self.segment_count, -1),
            distance=state.distance[0],
            speed=state.speed[0],
            route_node=state.route_node[0],
        )
        (state, transfer), arrived_counts = jax.lax.scan(
            scan_second, (state, no_transfer), (lights, times, random_bits)
        )
        state = self._apply_transfer(state, transfer)

        speed_change = self._compute_edge_speeds(state.speed, state.vehicle_count) - state.edge_mean_speed
        step_size = min(second_count / SPEED_AVERAGING_SECONDS, 1)
        edge_mean_speed = state.edge_mean_speed + step_size * speed_change
        return dataclasses.replace(state, edge_mean_speed=edge_mean_speed), arrived_counts

    def _compute_edge_speeds(
        self, speed: Float[Array, "slot segment"], vehicle_count: Int[Array, " segment"]
    ) -> Float[Array, " edge"]:
        """Compute the mean speed on each edge. An empty segment counts as one vehicle at the speed limit."""
        slot_mask = self.slot_indices < vehicle_count
        speed_sums = jnp.where(vehicle_count > 0, (speed * slot_mask).sum(0), self.speed_limits)
        segment_totals = jnp.stack([speed_sums, jnp.maximum(vehicle_count, 1)], -1)
        edge_count = len(self.tables.route_edge_lengths)
        edge_speed_sums, edge_vehicle_counts = jax.ops.segment_sum(
            segment_totals, self.tables.segments.edge_index, edge_count
        ).T
        return edge_speed_sums / edge_vehicle_counts

    def _choose_routes(self, state: VehicleState) -> Int[Array, " trip"]:
        """Return the start node of each trip's fastest route at the recent edge speeds."""
        tables = self.tables
        choice_count = len(tables.route_junction_seconds)
        seconds_per_meter = 1 / jnp.maximum(state.edge_mean_speed, 1e-3)
        edge_seconds = seconds_per_meter @ tables.route_edge_lengths
        route_seconds = (
            edge_seconds.reshape(tables.route_junction_seconds.shape) + tables.route_junction_seconds
        )
        chosen_nodes = jnp.asarray(tables.start_nodes)[np.arange(choice_count), route_seconds.argmin(-1)]
        return jnp.concatenate([chosen_nodes, tables.start_nodes[choice_count:, 0]])

    def _simulate_second(
        self,
        state: VehicleState,
        start_nodes: Int[Array, " trip"],
        lights: Int[Array, " light"],
        time: Int[Array, ""],
        random_bits: UInt32[Array, ""],
    ) -> tuple[VehicleState, SegmentTransfer]:
        """Move every vehicle for one second.

        The counts of the returned state include the returned transfer. Its `[slot, segment]` arrays do not
        until `_apply_transfer` is called.
        """
        segment_count = self.segment_count
        heads = self._get_queue_heads(state, start_nodes, time)
        tails = self._get_segment_tails(state)
        next_node, next_segment, _, next_occupancy = self._choose_next_lanes(
            heads.node_row, state.vehicle_count, tails.occupancy
        )
        next_tails = SegmentTails(
            gather_unchecked(tails.gap, next_segment),
            gather_unchecked(tails.speed, next_segment),
            next_occupancy,
        )
        connection_length = gather_unchecked(self.tables.connections.length, heads.connection)

        must_stop = compute_stop_mask(self.tables, state, heads, tails, next_tails.occupancy, lights)
        safe_speed = self._compute_safe_head_speeds(heads, next_tails, connection_length, must_stop)
        speed = self._compute_next_speeds(state, safe_speed[:segment_count], random_bits)
        next_speed_limit = gather_unchecked(np.pad(self.speed_limits, (0, 1)), next_segment)
        departure_speed = jnp.minimum(safe_speed, next_speed_limit)[segment_count:]
        head_speed = self._join_queues(speed[0], departure_speed)

        # A vehicle that has waited too long teleports to the first segment of its route that has space.
        is_teleporting = heads.wait_seconds > self.tables.teleport_seconds
        has_space = (next_tails.occupancy == FREE) & (next_tails.gap > 0)
        if self.tables.breaks_deadlocks:
            forces_change = self._compute_forced_lane_changes(heads, next_tails)
            is_teleporting, has_space = is_teleporting | forces_change, has_space | forces_change
        passes_end = ~must_stop & (head_speed > heads.distance)
        request_mask = heads.mask & jnp.where(is_teleporting, has_space, passes_end)
        leaves, receives, source_queue = self._resolve_merges(request_mask, next_segment)

        remaining_count = state.vehicle_count - leaves[:segment_count]
        distance_to_next_segment = jnp.where(
            is_teleporting, 0, heads.distance - head_speed + connection_length
        )
        entering_distance = self.segment_lengths + gather_unchecked(distance_to_next_segment, source_queue)
        transfer = SegmentTransfer(
            head_leaves=leaves[:segment_count],
            slot=jnp.where(receives, remaining_count, -1),
            distance=jnp.maximum(entering_distance, 0),
            speed=gather_unchecked(head_speed, source_queue),
            route_node=gather_unchecked(next_node, source_queue),
        )

        # A teleporting vehicle that finds no space skips ahead by one route node.
        head_node = jnp.where(heads.mask & is_teleporting & ~leaves, next_node, heads.route_node)
        is_waiting = heads.mask & ~leaves & (is_teleporting | (head_speed < STANDSTILL_SPEED))
        entering_connection = gather_unchecked(heads.connection, source_queue)
        next_state = VehicleState(
            distance=jnp.maximum(state.distance - speed, 0),
            speed=speed,
            route_node=state.route_node.at[0].set(head_node[:segment_count]),
            vehicle_count=remaining_count + receives,
            wait_seconds=jnp.where(is_waiting, heads.wait_seconds + 1, 0)[:segment_count],
            last_connection=jnp.where(receives, entering_connection, state.last_connection),
            departed_count=state.departed_count + leaves[segment_count:],
            edge_mean_speed=state.edge_mean_speed,
        )
        return next_state, transfer

    def _apply_transfer(self, state: VehicleState, transfer: SegmentTransfer) -> VehicleState:
        """Shift forward each queue whose head leaves, and write the entering vehicles into their slots."""
        follower_slots = np.minimum(self.slot_indices[:, 0] + 1, self.tables.slot_count - 1)

        def update_slots(values: Array, entering_values: Array) -> Array:
            shifted = jnp.where(transfer.head_leaves, gather_unchecked(values, follower_slots), values)
            return jnp.where(self.slot_indices == transfer.slot, entering_values, shifted)

        return dataclasses.replace(
            state,
            distance=update_slots(state.distance, transfer.distance),
            speed=update_slots(state.speed, transfer.speed),
            route_node=update_slots(state.route_node, transfer.route_node),
        )

    def _join_queues(self, segment_values: Array, entry_values: ArrayLike) -> Array:
        """Concatenate per-segment and per-entry values along the `queue` axis."""
        return jnp.concatenate([segment_values, jnp.broadcast_to(entry_values, self.entry_count)])

    def _get_queue_heads(
        self, state: VehicleState, start_nodes: Int[Array, " trip"], time: Int[Array, ""]
    ) -> QueueHeads:
        tables = self.tables
        next_vehicle = tables.entry_offsets + state.departed_count
        is_due = gather_unchecked(tables.departure_times, next_vehicle) <= time
        start_node = gather_unchecked(start_nodes, gather_unchecked(tables.vehicle_trips, next_vehicle))
        route_node = self._join_queues(state.route_node[0], start_node)
        return QueueHeads(
            mask=self._join_queues(state.vehicle_count > 0, is_due),
            route_node=route_node,
            distance=self._join_queues(state.distance[0], 0.0),
            speed=self._join_queues(state.speed[0], 0.0),
            wait_seconds=self._join_queues(state.wait_seconds, 0.0),
            node_row=self.node_table.gather(route_node),
        )

    def _get_segment_tails(self, state: VehicleState) -> SegmentTails:
        """Return the tail of each segment, followed by one for the outside of the network, which is free."""
        vehicle = self.vehicle_type
        has_vehicles = state.vehicle_count > 0
        last_slot = jnp.maximum(state.vehicle_count - 1, 0)
        flat_index = last_slot * self.segment_count + np.arange(self.segment_count)
        distance = gather_unchecked(state.distance.ravel(), flat_index)
        speed = gather_unchecked(state.speed.ravel(), flat_index)
        gap = jnp.where(has_vehicles, self.segment_lengths - distance - vehicle.spacing, FREE_ROAD_METERS)

        tail_blocks = (speed < STANDSTILL_SPEED) & (gap < vehicle.length)
        # If the head has stopped, the queue blocks as soon as it would fill the segment when closed up.
        queue_length = state.distance[0] + state.vehicle_count * vehicle.spacing
        head_stopped = has_vehicles & (state.speed[0] < STANDSTILL_SPEED)
        queue_blocks = head_stopped & (queue_length + vehicle.length > self.segment_lengths)
        is_jammed = tail_blocks | queue_blocks
        is_full = state.vehicle_count >= self.tables.slot_count
        occupancy = jnp.where(is_full, FULL, jnp.where(is_jammed, JAMMED, FREE))
        return SegmentTails(
            jnp.append(gap, FREE_ROAD_METERS), jnp.append(speed, 0), jnp.append(occupancy, FREE)
        )

    def _choose_next_lanes(
        self, node_row: NodeRow, vehicle_count: Int[Array, " segment"], occupancy: Array
    ) -> LaneChoice:
        """Return each head's next lane: the emptiest of those that suit its route.

        If that takes a lane change and either lane is not free, the vehicle stays in the lane that its
        connection leads to.
        """
        # One gather reads both the count and the occupancy.
        packed_table = jnp.append(vehicle_count, 0) << OCCUPANCY_BITS | occupancy

        def read_lane(node: Array, segment: Array) -> LaneChoice:
            packed = gather_unchecked(packed_table, segment)
            return LaneChoice(node, segment, packed >> OCCUPANCY_BITS, packed & (2**OCCUPANCY_BITS - 1))

        best, *other_lanes = map(read_lane, node_row.next_nodes, node_row.next_segments)
        for lane in other_lanes:
            best = tree_where(lane.vehicle_count < best.vehicle_count, lane, best)
        change = read_lane(node_row.change_node, node_row.change_segment)
        defers_change = (change.node != NO_LANE_CHANGE) & (best.occupancy + change.occupancy > FREE)
        return tree_where(defers_change, change, best)

    def _compute_forced_lane_changes(
        self, heads: QueueHeads, next_tails: SegmentTails
    ) -> Bool[Array, " queue"]:
        """Compute which heads teleport into a jammed lane. It may overflow by at most two vehicles."""
        is_overdue = heads.wait_seconds > LANE_CHANGE_TIMEOUT_SECONDS
        has_room = (next_tails.occupancy != FULL) & (next_tails.gap > -2 * self.vehicle_type.spacing)
        return (heads.connection == LANE_CHANGE_CONNECTION) & is_overdue & has_room

    def _compute_safe_head_speeds(
        self,
        heads: QueueHeads,
        next_tails: SegmentTails,
        connection_length: Float[Array, " queue"],
        must_stop: Bool[Array, " queue"],
    ) -> Float[Array, " queue"]:
        """Compute each head's highest safe speed, given its leader and its stop line or turn."""
        vehicle = self.vehicle_type
        leader_gap = heads.distance + connection_length + next_tails.gap
        following_speed = compute_stopping_speed(
            leader_gap + compute_braking_distance(next_tails.speed, vehicle), vehicle
        )
        turn_speed_limit = gather_unchecked(self.tables.connections.speed_limit, heads.connection)
        distance_to_turn = jnp.maximum(heads.distance - heads.speed, 0)
        turn_approach_speed = jnp.sqrt(turn_speed_limit**2 + 2 * vehicle.deceleration * distance_to_turn)
        stop_line_speed = compute_stopping_speed(heads.distance - STOP_LINE_GAP_METERS, vehicle)
        return jnp.minimum(jnp.where(must_stop, stop_line_speed, turn_approach_speed), following_speed)

    def _compute_next_speeds(
        self, state: VehicleState, safe_head_speed: Float[Array, " segment"], random_bits: UInt32[Array, ""]
    ) -> Float[Array, "slot segment"]:
        """Compute each vehicle's next speed by the Krauss model.

        desired = min(speed + acceleration, speed limit, safe speed), and
        next speed = desired - imperfection * U(0, 1) * min(desired, acceleration).
        """
        vehicle = self.vehicle_type
        leader_gap = state.distance[1:] - state.distance[:-1] - vehicle.spacing
        stopping_gap = leader_gap + compute_braking_distance(state.speed[:-1], vehicle)
        connection_limit = gather_unchecked(self.tables.connections.speed_limit, state.last_connection)
        junction_limit = jnp.minimum(connection_limit, self.speed_limits)

        def compute_speeds(slots: slice, safe_speed: Array) -> Array:
            in_junction = state.distance[slots] > self.segment_lengths
            speed_limit = jnp.where(in_junction, junction_limit, self.speed_limits)
            reachable_speed = jnp.minimum(state.speed[slots] + vehicle.acceleration, speed_limit)
            desired_speed = jnp.minimum(reachable_speed, safe_speed)
            # Multiply-shift hashing: the top 24 bits of each product give every slot a uniform sample.
            uniform = ((self.hash_multipliers[slots] * random_bits) >> 8).astype(int) * 2.0**-24
            slowdown = vehicle.imperfection * uniform * jnp.minimum(desired_speed, vehicle.acceleration)
            return desired_speed - slowdown

        head_speeds = compute_speeds(slice(1), safe_head_speed)
        follower_speeds = compute_speeds(slice(1, None), compute_stopping_speed(stopping_gap, vehicle))
        # Without the barrier, XLA fuses both into the concatenation, and does not vectorize them.
        return jnp.concatenate(jax.lax.optimization_barrier((head_speeds, follower_speeds)))

    def _resolve_merges(
        self, request_mask: Bool[Array, " queue"], next_segment: Int[Array, " queue"]
    ) -> tuple[Bool[Array, " queue"], Bool[Array, " segment"], Int[Array, " segment"]]:
        """Admit at most one vehicle to each segment: that of the requesting queue with the lowest index.

        Returns:
            Whether each head leaves its queue, whether each segment receives a vehicle, and the queue from
            which it does. Any number of vehicles may leave the network.
        """
        queue_count = self.segment_count + self.entry_count
        outside_segment = self.segment_count
        queue_indices = jnp.arange(queue_count)
        requests = jnp.where(request_mask, queue_indices, queue_count)
        no_requests = jnp.full(self.segment_count + 1, queue_count)
        admitted_queue = no_requests.at[next_segment].min(
            requests, mode="promise_in_bounds", wrap_negative_indices=False
        )
        is_admitted = gather_unchecked(admitted_queue, next_segment) == queue_indices
        leaves = request_mask & (is_admitted | (next_segment == outside_segment))
        source_queue = admitted_queue[: self.segment_count]
        return leaves, source_queue < queue_count, jnp.minimum(source_queue, queue_count - 1)
