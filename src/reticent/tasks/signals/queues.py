"""The state of the traffic simulator, and the views of its queues that one second computes."""

from typing import NamedTuple

import equinox as eqx
from jaxtyping import Array, Bool, Float, Int

# The occupancy of a segment. A vehicle that entered a jammed one would have to stop inside the junction.
FREE, JAMMED, FULL = 0, 1, 2
OCCUPANCY_BITS = 2


class VehicleState(eqx.Module):
    """The state of every vehicle. Slots at or above a segment's `vehicle_count` hold stale values.

    Attributes:
        distance: The distance to the end of the segment. It exceeds the segment's length inside a junction.
        speed: The speed, in m/s.
        route_node: The vehicle's row in the route node tables.
        vehicle_count: The number of vehicles in each segment.
        wait_seconds: How long each segment's head vehicle has been at a standstill.
        last_connection: The connection by which each segment's last vehicle entered it.
        departed_count: The number of vehicles that have entered the network at each entry.
        edge_mean_speed: The exponential moving average of the mean speed on each edge.
    """

    distance: Float[Array, "slot segment"]
    speed: Float[Array, "slot segment"]
    route_node: Int[Array, "slot segment"]
    vehicle_count: Int[Array, " segment"]
    wait_seconds: Float[Array, " segment"]
    last_connection: Int[Array, " segment"]
    departed_count: Int[Array, " entry"]
    edge_mean_speed: Float[Array, " edge"]


class SegmentTransfer(eqx.Module):
    """The vehicles that move between segments in one second: at most one out of, and one into, each segment.

    Attributes:
        head_leaves: Whether the segment's head vehicle leaves it.
        slot: The slot of the vehicle that enters the segment, or -1 if none does.
        distance: That vehicle's `VehicleState.distance`.
        speed: That vehicle's speed.
        route_node: That vehicle's route node.
    """

    head_leaves: Bool[Array, " segment"]
    slot: Int[Array, " segment"]
    distance: Float[Array, " segment"]
    speed: Float[Array, " segment"]
    route_node: Int[Array, " segment"]


class NodeRow(NamedTuple):
    """What the route tables say about one route node.

    Attributes:
        connection: The connection by which it is left.
        next_nodes: Its successors, one for each lane.
        next_segments: Their segments.
        change_node: Its `lane_change_node`.
        change_segment: The segment of that node.
    """

    connection: Int[Array, " node"]
    next_nodes: list[Int[Array, " node"]]
    next_segments: list[Int[Array, " node"]]
    change_node: Int[Array, " node"]
    change_segment: Int[Array, " node"]


class QueueHeads(NamedTuple):
    """The first vehicle of each queue. A vehicle that waits at an entry has distance, speed and wait time 0.

    Attributes:
        mask: Whether the queue has a vehicle.
        route_node: Its route node.
        distance: Its distance to the end of its segment.
        speed: Its speed.
        wait_seconds: How long it has been at a standstill.
        node_row: The tables' entries for that node.
    """

    mask: Bool[Array, " queue"]
    route_node: Int[Array, " queue"]
    distance: Float[Array, " queue"]
    speed: Float[Array, " queue"]
    wait_seconds: Float[Array, " queue"]
    node_row: NodeRow

    @property
    def connection(self) -> Int[Array, " queue"]:
        """The connection that it takes next."""
        return self.node_row.connection


class LaneChoice(NamedTuple):
    """A lane that each head can take: its route `node`, its `segment`, and that segment's state."""

    node: Int[Array, " queue"]
    segment: Int[Array, " queue"]
    vehicle_count: Int[Array, " queue"]
    occupancy: Int[Array, " queue"]


class SegmentTails(NamedTuple):
    """The upstream end of each segment, as seen by a vehicle that is about to enter it.

    Attributes:
        gap: The free length behind the segment's last vehicle. It is negative if there is no space.
        speed: The speed of that vehicle.
        occupancy: `FREE`, `JAMMED` or `FULL`.
    """

    gap: Float[Array, " segment"]
    speed: Float[Array, " segment"]
    occupancy: Int[Array, " segment"]
