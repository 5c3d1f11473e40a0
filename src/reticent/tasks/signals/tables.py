"""The static tables of the JAX simulator. Lengths are in meters, and speeds in m/s.

- A **segment** is a lane, or an equal part of a long lane. It is a queue with a fixed number of slots.
- A **connection** leads out of a segment: through a junction, or directly into the next segment of its lane.
- A **route node** is a segment together with the remainder of a route, so that one integer per vehicle says
  where it is and where it goes next.
- An **entry** is an edge on which vehicles depart. Vehicles that are due wait there in an unbounded queue.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

EXIT_NODE = 0
"""The route node of a vehicle that has left the network."""
DIRECT_CONNECTION, LANE_CHANGE_CONNECTION = 0, 1
NO_LANE_CHANGE = 0
"""The value of `SimulatorTables.lane_change_node` where no lane change is needed."""


class VehicleType(NamedTuple):
    """The car-following parameters of a SUMO `vType`.

    Attributes:
        length: The vehicle's length.
        min_gap: The gap to its leader at a standstill.
        acceleration: The maximum acceleration, in m/s^2.
        deceleration: The maximum deceleration, in m/s^2.
        imperfection: SUMO's `sigma`: the scale of random slowdowns, from 0 to 1.
        reaction_seconds: SUMO's `tau`.
        max_speed: The maximum speed.
    """

    length: float
    min_gap: float
    acceleration: float
    deceleration: float
    imperfection: float
    reaction_seconds: float
    max_speed: float

    @property
    def spacing(self) -> float:
        """The front-to-front distance between two vehicles at a standstill."""
        return self.length + self.min_gap


class LaneSegment(NamedTuple):
    """A lane, or an equal part of a long lane.

    Attributes:
        length: The segment's length.
        speed_limit: The lane's speed limit, capped at the vehicle's maximum speed.
        distance_to_lane_end: The length of the lane that lies downstream of this segment.
        edge_index: The index of its edge among the edges that routes use.
        sensor_index: The index of its lane in `SignalNetwork.lane_ids`, or their count if it has no sensor.
        agent_index: The agent to which its vehicles are assigned.
    """

    length: float
    speed_limit: float
    distance_to_lane_end: float
    edge_index: int
    sensor_index: int
    agent_index: int


class Connection(NamedTuple):
    """The way out of a segment. The defaults describe one that crosses no junction.

    In `SimulatorTables`, each bit mask is split into int32 words along a last axis.

    Attributes:
        length: Its length inside the junction.
        speed_limit: The speed limit inside the junction.
        light_index: Its index among the flattened `[agent, link]` lights, or -1 if it has no light.
        junction_index: The junction that it crosses.
        bit: The bit that represents it in the masks of that junction's other connections.
        yield_mask: The connections to whose approaching vehicles it yields.
        conflict_mask: The connections that it crosses. It is blocked while a vehicle is on one of them.
        keep_clear: Whether a vehicle enters it only if the next segment has space.
    """

    length: float = 0.0
    speed_limit: float = 1000.0
    light_index: int = -1
    junction_index: int = 0
    bit: int = 0
    yield_mask: int = 0
    conflict_mask: int = 0
    keep_clear: bool = False


@dataclass(frozen=True)
class SimulatorTables:
    """A network and its demand, as arrays.

    Trips are ordered so that those with several candidate routes, the `choice_trip` axis, come first.

    Attributes:
        vehicle_type: The type of every vehicle.
        slot_count: The capacity of a segment, in vehicles.
        teleport_seconds: The waiting time after which a vehicle teleports.
        breaks_deadlocks: As in `Scenario`.
        segments: Every segment, as one array per field.
        connections: Every connection, as one array per field.
        node_segment: The segment of each route node. The segment count denotes the outside of the network.
        node_connection: The connection by which each route node is left.
        next_nodes: The successors of each route node: one per lane of the next edge that suits the route.
        lane_change_node: If a node's connection leads into a lane that does not suit the route, the node on
            that lane, in which a vehicle waits to change lanes. Otherwise `NO_LANE_CHANGE`.
        start_nodes: The first node, outside the network, of each candidate route of each trip.
        route_edge_lengths: The distance that each candidate route covers on each edge.
        route_junction_seconds: The time that each candidate route spends inside junctions.
        departure_times: The departure time of each vehicle, sorted by entry and then by time. Each entry's
            vehicles are followed by a sentinel whose time is infinite.
        vehicle_trips: The trip of each vehicle, in the same order.
        entry_offsets: The index of each entry's first vehicle in `departure_times`.
        entry_agents: The agent to which the vehicles waiting at each entry are assigned.
        loaded_by_entry: The number of vehicles that have become due at each entry by the end of each step.
        loaded_by_second: The same number summed over entries, by the end of each second.
    """

    vehicle_type: VehicleType
    slot_count: int
    teleport_seconds: float
    breaks_deadlocks: bool
    segments: LaneSegment
    connections: Connection
    node_segment: Int[np.ndarray, " node"]
    node_connection: Int[np.ndarray, " node"]
    next_nodes: Int[np.ndarray, "node lane"]
    lane_change_node: Int[np.ndarray, " node"]
    start_nodes: Int[np.ndarray, "trip route"]
    route_edge_lengths: Float[np.ndarray, "edge choice_trip*route"]
    route_junction_seconds: Float[np.ndarray, "choice_trip route"]
    departure_times: Float[np.ndarray, " vehicle"]
    vehicle_trips: Int[np.ndarray, " vehicle"]
    entry_offsets: Int[np.ndarray, " entry"]
    entry_agents: Int[np.ndarray, " entry"]
    loaded_by_entry: Int[np.ndarray, "step entry"]
    loaded_by_second: Int[np.ndarray, "step second"]
