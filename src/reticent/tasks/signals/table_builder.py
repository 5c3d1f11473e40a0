"""Builds the JAX simulator's tables from a network and its demand. Lanes that no route uses are omitted."""

import collections
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from sumolib.net.connection import Connection as SumoConnection
from sumolib.net.edge import Edge
from sumolib.net.lane import Lane
from sumolib.net.node import Node

from reticent.errors import TaskError
from reticent.tasks.signals.demand import Departure
from reticent.tasks.signals.network import SignalNetwork
from reticent.tasks.signals.routing import MIN_SPEED_LIMIT, RoadGraph, Route, Trip
from reticent.tasks.signals.tables import (
    DIRECT_CONNECTION,
    EXIT_NODE,
    LANE_CHANGE_CONNECTION,
    NO_LANE_CHANGE,
    Connection,
    LaneSegment,
    SimulatorTables,
    VehicleType,
)

MAX_ROUTES_PER_TRIP = 64
TOTAL_ROUTE_BUDGET = 1024
"""The number of candidate routes that the reroutable trips divide among them. Each gets at least one."""
MAX_LANES_PER_EDGE = 4
"""The most lanes of one edge among which a route chooses."""
MIN_SLOT_COUNT, MAX_SLOT_COUNT = 4, 64
SEGMENT_OVERHEAD_SLOTS = 20
"""The cost of stepping a segment's head vehicle, in units of the cost of stepping one slot."""
LOOKAHEAD_METERS = 150.0
"""How far ahead a driver looks when choosing a lane."""
MASK_WORD_BITS = 31
"""The number of a junction's connections that fit in one int32 word of a mask."""
MASK_FIELDS = "bit", "yield_mask", "conflict_mask"
OUTSIDE_SEGMENT = -1


class RouteNode(NamedTuple):
    """One row of the route node tables of `SimulatorTables`."""

    segment: int
    connection: int
    next_nodes: tuple[int, ...]
    lane_change_node: int = NO_LANE_CHANGE


@dataclass(eq=False)
class RouteSuffix:
    """The remainder of a route from one edge on. It is hashed by identity, as a memoization key.

    Attributes:
        continuation_meters: Lane of that edge -> how far the route continues from it without a lane change.
        first_nodes: Each of the lanes that continue farthest -> the route node of its first segment.
    """

    continuation_meters: dict[Lane, float]
    first_nodes: dict[Lane, int]


class TableBuilder:
    """Numbers segments, connections and route nodes in the order in which routes first use them."""

    def __init__(self, network: SignalNetwork, road_graph: RoadGraph, vehicle_type: VehicleType) -> None:
        self.network = network
        self.road_graph = road_graph
        self.vehicle_type = vehicle_type
        self.sensor_indices = {lane_id: index for index, lane_id in enumerate(network.lane_ids)}
        self.agent_indices = {signal.id: agent for agent, signal in enumerate(network.signals)}
        self.segments: list[LaneSegment] = []
        self.junction_indices: dict[Node, int] = {}
        self.used_edge_indices: dict[int, int] = {}
        self.connection_indices = {
            Connection(): DIRECT_CONNECTION,
            Connection(keep_clear=True): LANE_CHANGE_CONNECTION,
        }
        self.node_indices = {RouteNode(OUTSIDE_SEGMENT, DIRECT_CONNECTION, (EXIT_NODE,)): EXIT_NODE}
        # Memoized per instance, so that each lane, connection and route suffix is added once.
        self._get_segments = functools.cache(self._add_segments)
        self._get_connection_index = functools.cache(self._add_connection)
        self._get_final_suffix = functools.cache(self._add_final_suffix)
        self._get_extended_suffix = functools.cache(self._add_extended_suffix)

    def build_tables(self, departures: list[Departure], teleport_seconds: float) -> SimulatorTables:
        """Route every vehicle, and tabulate the routes and the demand.

        Args:
            departures: The vehicles of one episode, in order of time.
            teleport_seconds: SUMO's `time-to-teleport`. A value of 0 or less disables teleporting.

        Raises:
            TaskError: If no vehicle has a valid route.
        """
        routes_by_trip = self._find_routes(collections.Counter(departure.trip for departure in departures))
        if not routes_by_trip:
            raise TaskError("No vehicle has a valid route.")
        used_edges = {edge for routes in routes_by_trip.values() for route in routes for edge in route}
        slot_count = self._choose_slot_count([self.road_graph.edges[edge] for edge in used_edges])
        self.max_segment_length = (slot_count - 1) * self.vehicle_type.spacing
        start_nodes = [
            [self._add_route(route, trip.vehicle_class) for route in routes]
            for trip, routes in routes_by_trip.items()
        ]
        route_edge_lengths, route_junction_seconds = self._compute_route_costs(
            {trip: routes for trip, routes in routes_by_trip.items() if len(routes) > 1}
        )

        queue_by_entry = _group_by_entry(departures, list(routes_by_trip))
        entry_queues = list(queue_by_entry.values())
        departure_times, vehicle_trips = np.concatenate(entry_queues).T
        horizon = self.network.horizon
        episode_seconds = horizon * self.network.scenario.control.interval_seconds
        second_end_times = np.arange(1, episode_seconds + 1).reshape(horizon, -1)
        step_end_times = second_end_times[:, -1]
        loaded_by_entry = [
            np.searchsorted([time for time, _ in queue], step_end_times) for queue in entry_queues
        ]

        nodes = list(self.node_indices)
        node_segment = np.array([node.segment for node in nodes])
        return SimulatorTables(
            vehicle_type=self.vehicle_type,
            slot_count=slot_count,
            teleport_seconds=teleport_seconds if teleport_seconds > 0 else math.inf,
            breaks_deadlocks=self.network.scenario.breaks_deadlocks,
            segments=LaneSegment._make(map(np.array, zip(*self.segments, strict=True))),
            connections=stack_connections(list(self.connection_indices)),
            node_segment=np.where(node_segment == OUTSIDE_SEGMENT, len(self.segments), node_segment),
            node_connection=np.array([node.connection for node in nodes]),
            next_nodes=_pad_by_repeating([node.next_nodes for node in nodes]),
            lane_change_node=np.array([node.lane_change_node for node in nodes]),
            start_nodes=_pad_by_repeating(start_nodes),
            route_edge_lengths=route_edge_lengths,
            route_junction_seconds=route_junction_seconds,
            departure_times=departure_times,
            vehicle_trips=vehicle_trips.astype(int),
            entry_offsets=np.cumsum([0, *map(len, entry_queues[:-1])]),
            entry_agents=np.array([self.network.agent_by_edge[edge_id] for edge_id in queue_by_entry]),
            loaded_by_entry=np.stack(loaded_by_entry, -1),
            loaded_by_second=np.searchsorted(np.sort(departure_times), second_end_times),
        )

    def _find_routes(self, vehicle_counts: collections.Counter[Trip]) -> dict[Trip, list[Route]]:
        """Return the candidate routes of each trip that has any. Trips with several come first."""
        reroutable_count = max(sum(trip.is_reroutable for trip in vehicle_counts), 1)
        max_route_count = int(np.clip(TOTAL_ROUTE_BUDGET // reroutable_count, 1, MAX_ROUTES_PER_TRIP))
        rng = np.random.default_rng(0)
        routes_by_trip = {
            trip: self.road_graph.find_routes(trip, min(max_route_count, vehicle_count), rng)
            for trip, vehicle_count in vehicle_counts.items()
        }
        with_choice = {trip: routes for trip, routes in routes_by_trip.items() if len(routes) > 1}
        without_choice = {trip: routes for trip, routes in routes_by_trip.items() if len(routes) == 1}
        return with_choice | without_choice

    def _compute_route_costs(
        self, routes_by_trip: dict[Trip, list[Route]]
    ) -> tuple[Float[np.ndarray, "edge trip*route"], Float[np.ndarray, "trip route"]]:
        """Return each route's length on each edge, and the seconds that it spends inside junctions."""
        route_count = max([1, *map(len, routes_by_trip.values())])
        padded_routes = [
            (trip, route)
            for trip, routes in routes_by_trip.items()
            for route in _repeat_to_length(routes, route_count)
        ]
        edge_lengths = np.zeros((len(self.used_edge_indices), len(padded_routes)), np.float32)
        junction_seconds = np.zeros(len(padded_routes))
        for column, (trip, route) in enumerate(padded_routes):
            for edge in route:
                edge_lengths[self.used_edge_indices[edge], column] += self.road_graph.edges[edge].getLength()
            travel_times = self.road_graph.get_travel_time_graph(trip.vehicle_class)
            total_seconds = travel_times[route[:-1], route[1:]].sum()
            edge_seconds = self.road_graph.free_flow_seconds[list(route[1:])].sum()
            junction_seconds[column] = total_seconds - edge_seconds
        return edge_lengths, junction_seconds.reshape(len(routes_by_trip), route_count)

    def _choose_slot_count(self, edges: list[Edge]) -> int:
        """Return the slot count that minimizes the cost of a step on `edges`.

        Fewer slots need more segments, and more slots leave most of them empty.
        """
        lane_capacities = np.array(
            [edge.getLength() / self.vehicle_type.spacing for edge in edges for _ in edge.getLanes()]
        )

        def estimate_cost(slot_count: int) -> float:
            segment_count = np.ceil(lane_capacities / (slot_count - 1)).sum()
            return segment_count * (slot_count + SEGMENT_OVERHEAD_SLOTS)

        return min(range(MIN_SLOT_COUNT, MAX_SLOT_COUNT + 1), key=estimate_cost)

    def _add_route(self, route: Route, vehicle_class: str) -> int:
        """Add the nodes of `route`, and return its start node.

        The route is built backward, so that routes with a common suffix share its nodes.
        """
        suffix = self._get_final_suffix(route[-1], vehicle_class)
        for start, end in reversed(list(itertools.pairwise(route))):
            suffix = self._get_extended_suffix(start, end, vehicle_class, suffix)
        return self._add_node(
            RouteNode(OUTSIDE_SEGMENT, DIRECT_CONNECTION, tuple(suffix.first_nodes.values()))
        )

    def _add_final_suffix(self, edge: int, vehicle_class: str) -> RouteSuffix:
        """Add the suffix that consists of a route's last `edge`."""
        all_lanes = self.road_graph.edges[edge].getLanes()
        lanes = [lane for lane in all_lanes if lane.allows(vehicle_class)] or all_lanes
        first_nodes = {
            lane: self._add_lane_nodes(lane, DIRECT_CONNECTION, (EXIT_NODE,), NO_LANE_CHANGE)
            for lane in lanes[:MAX_LANES_PER_EDGE]
        }
        return RouteSuffix(dict.fromkeys(lanes, math.inf), first_nodes)

    def _add_extended_suffix(
        self, start: int, end: int, vehicle_class: str, suffix: RouteSuffix
    ) -> RouteSuffix:
        """Prepend the edge `start` to `suffix`, which begins with the edge `end`.

        Drivers use the lanes from which they can continue farthest without a lane change.
        """

        def get_continuation_meters(connection: SumoConnection) -> float:
            next_lane = connection.getToLane()
            return min(next_lane.getLength() + suffix.continuation_meters.get(next_lane, 0), LOOKAHEAD_METERS)

        # In ascending order, so that each lane's best connection overwrites its others.
        connections = sorted(
            self.road_graph.get_connections(start, end, vehicle_class), key=get_continuation_meters
        )
        best_connections = {connection.getFromLane(): connection for connection in connections}
        continuation_meters = {
            lane: get_continuation_meters(connection) for lane, connection in best_connections.items()
        }
        max_meters = max(continuation_meters.values())
        best_lanes = [
            lane
            for lane in self.road_graph.edges[start].getLanes()
            if continuation_meters.get(lane) == max_meters
        ]
        first_nodes = {
            lane: self._add_approach_nodes(best_connections[lane], suffix)
            for lane in best_lanes[:MAX_LANES_PER_EDGE]
        }
        return RouteSuffix(continuation_meters, first_nodes)

    def _add_approach_nodes(self, connection: SumoConnection, suffix: RouteSuffix) -> int:
        """Add the nodes of the lane that leads through `connection` into `suffix`, and return the first."""
        next_nodes = tuple(suffix.first_nodes.values())
        next_lane = connection.getToLane()
        lane_change_node = NO_LANE_CHANGE
        if next_lane not in suffix.first_nodes:
            first_segment = self._get_segments(next_lane)[0]
            lane_change_node = self._add_node(RouteNode(first_segment, LANE_CHANGE_CONNECTION, next_nodes))
        connection_index = self._get_connection_index(connection)
        return self._add_lane_nodes(connection.getFromLane(), connection_index, next_nodes, lane_change_node)

    def _add_lane_nodes(
        self, lane: Lane, connection_index: int, next_nodes: tuple[int, ...], lane_change_node: int
    ) -> int:
        """Add a chain of one node per segment of `lane`, and return the first.

        The other arguments are the fields of the chain's last `RouteNode`.
        """
        *upstream_segments, last_segment = self._get_segments(lane)
        node = self._add_node(RouteNode(last_segment, connection_index, next_nodes, lane_change_node))
        for segment in reversed(upstream_segments):
            node = self._add_node(RouteNode(segment, DIRECT_CONNECTION, (node,)))
        return node

    def _add_node(self, node: RouteNode) -> int:
        """Return the index of `node`, adding it if it is new."""
        return self.node_indices.setdefault(node, len(self.node_indices))

    def _add_segments(self, lane: Lane) -> range:
        """Split `lane` into equal segments, and return their indices from upstream to downstream."""
        edge_id = lane.getEdge().getID()
        edge = self.road_graph.edge_indices[edge_id]
        edge_index = self.used_edge_indices.setdefault(edge, len(self.used_edge_indices))
        segment_count = math.ceil(lane.getLength() / self.max_segment_length)
        length = lane.getLength() / segment_count
        first_index = len(self.segments)
        self.segments += [
            LaneSegment(
                length=length,
                speed_limit=float(np.clip(lane.getSpeed(), MIN_SPEED_LIMIT, self.vehicle_type.max_speed)),
                distance_to_lane_end=downstream_count * length,
                edge_index=edge_index,
                sensor_index=self.sensor_indices.get(lane.getID(), len(self.sensor_indices)),
                agent_index=self.network.agent_by_edge[edge_id],
            )
            for downstream_count in reversed(range(segment_count))
        ]
        return range(first_index, len(self.segments))

    def _add_connection(self, connection: SumoConnection) -> int:
        """Add `connection` with its light and right of way, and return its index."""
        junction = connection.getJunction()
        index_in_junction = connection.getJunctionIndex()
        bit = yield_mask = conflict_mask = 0
        if junction.hasFoes() and index_in_junction >= 0:
            # sumolib's public API gives right of way only pair by pair, which takes cubic time per junction.
            yield_mask = int(junction._prohibits[index_in_junction], base=2)
            conflict_mask = int(junction._foes[index_in_junction], base=2)
            bit = 2**index_in_junction
        agent = self.agent_indices.get(connection.getTLSID())
        if agent is None and bit and self.network.scenario.breaks_deadlocks:
            # At a zipper or an all-way stop, two connections yield to each other, and neither would move.
            yield_mask &= ~sum(2**foe for foe, mask in junction._prohibits.items() if int(mask, base=2) & bit)
        length, speed_limit = self.road_graph.get_length_and_speed_limit(connection)
        row = Connection(
            length=length,
            speed_limit=speed_limit,
            light_index=-1
            if agent is None
            else agent * self.network.link_count + connection.getTLLinkIndex(),
            junction_index=self.junction_indices.setdefault(junction, len(self.junction_indices)),
            bit=bit,
            yield_mask=yield_mask,
            conflict_mask=conflict_mask,
            keep_clear=conflict_mask != 0,
        )
        return self.connection_indices.setdefault(row, len(self.connection_indices))


def stack_connections(rows: list[Connection]) -> Connection:
    """Return `rows` as one array per field. Masks get as many words as the largest junction needs."""
    columns = dict(zip(Connection._fields, zip(*rows, strict=True), strict=True))
    bit_count = max(max(columns["bit"]).bit_length(), 1)
    shifts = range(0, bit_count, MASK_WORD_BITS)
    for name in MASK_FIELDS:
        columns[name] = tuple(
            [(mask >> shift) % 2**MASK_WORD_BITS for shift in shifts] for mask in columns[name]
        )
    return Connection._make(map(np.array, columns.values()))


def _group_by_entry(departures: list[Departure], trips: list[Trip]) -> dict[str, list[tuple[float, int]]]:
    """Return the departure time and trip index of the vehicles of each entry edge, then a sentinel.

    Vehicles whose trip is not in `trips` have no valid route, and are dropped.
    """
    trip_indices = {trip: index for index, trip in enumerate(trips)}
    queue_by_entry = collections.defaultdict(list)
    for time, trip in departures:
        if trip in trip_indices:
            queue_by_entry[trip.edge_ids[0]].append((time, trip_indices[trip]))
    return {edge_id: [*queue, (math.inf, 0)] for edge_id, queue in queue_by_entry.items()}


def _pad_by_repeating(rows: Sequence[Sequence[int]]) -> Int[np.ndarray, "row column"]:
    """Stack `rows`, repeating the items of short ones so that every column is a valid choice."""
    column_count = max(map(len, rows))
    return np.array([_repeat_to_length(row, column_count) for row in rows])


def _repeat_to_length[T](items: Sequence[T], length: int) -> list[T]:
    return list(itertools.islice(itertools.cycle(items), length))
