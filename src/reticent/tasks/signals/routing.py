"""The road network as a graph of edges, and the candidate routes of each trip."""

import collections
import functools
import itertools
from dataclasses import dataclass, field

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph
from sumolib.net import Net
from sumolib.net.connection import Connection as SumoConnection
from sumolib.net.edge import Edge

from reticent.errors import TaskError

SAMPLES_PER_ROUTE = 6
"""The number of random congestion samples per alternative route that is requested."""
MAX_LOG_PERTURBATION = 2.0
"""The largest standard deviation of the noise that a congestion sample adds to each log travel time."""
MIN_SPEED_LIMIT = 0.1
"""In m/s. It keeps travel times finite."""

Route = tuple[int, ...]
"""Indices into `RoadGraph.edges`."""


@dataclass(frozen=True)
class Trip:
    """What a vehicle's route must satisfy. Vehicles with equal trips share their candidate routes.

    Attributes:
        edge_ids: The whole route or, if `is_reroutable`, only the origin, via edges and destination.
        is_reroutable: Whether the vehicle chooses its route.
        vehicle_class: SUMO's vehicle class, which determines the lanes that it may use.
        vehicle_id: A vehicle that makes this trip, for error messages.
    """

    edge_ids: tuple[str, ...]
    is_reroutable: bool
    vehicle_class: str
    vehicle_id: str = field(compare=False)


class RoadGraph:
    """The normal edges of a network (those outside junctions), and the connections between them.

    A `vehicle_class` of None ignores the lanes' permissions.

    Attributes:
        net: The network.
        ignore_route_errors: Whether a trip with no valid route is dropped, instead of raising an error.
        edges: The normal edges.
        edge_indices: Edge id -> its index in `edges`.
        free_flow_seconds: The travel time of each edge at its speed limit.
    """

    def __init__(self, net: Net, ignore_route_errors: bool) -> None:
        self.net = net
        self.ignore_route_errors = ignore_route_errors
        self.edges: list[Edge] = net.getEdges(withInternal=False)
        self.edge_indices = {edge.getID(): index for index, edge in enumerate(self.edges)}
        self.free_flow_seconds = np.array(
            [edge.getLength() / max(edge.getSpeed(), MIN_SPEED_LIMIT) for edge in self.edges]
        )
        # Memoized per instance.
        self.get_travel_time_graph = functools.cache(self._build_travel_time_graph)
        self.get_connections = functools.cache(self._find_connections)
        self.get_length_and_speed_limit = functools.cache(self._measure_connection)

    def get_successors(self, edge: Edge) -> list[Edge]:
        """Return the normal edges that `edge` leads to."""
        return [successor for successor in edge.getOutgoing() if not successor.isSpecial()]

    def find_routes(self, trip: Trip, max_route_count: int, rng: np.random.Generator) -> list[Route]:
        """Return the fastest route at free flow, then those most often fastest under random congestion.

        Args:
            trip: The trip. It has a single route unless it is reroutable.
            max_route_count: The largest number of routes to return.
            rng: The source of the congestion samples.

        Raises:
            TaskError: If the trip has no valid route. With `ignore_route_errors`, the result is empty.
        """
        waypoints = [self.edge_indices[edge_id] for edge_id in trip.edge_ids]
        free_flow_graph = self.get_travel_time_graph(trip.vehicle_class)
        free_flow_route = self._connect_waypoints(trip, waypoints, free_flow_graph)
        if free_flow_route is None:
            return []
        if not trip.is_reroutable:
            return [free_flow_route]
        # Its count exceeds the number of samples, so the free-flow route ranks first.
        route_counts = collections.Counter({free_flow_route: SAMPLES_PER_ROUTE * max_route_count})
        for _ in range(SAMPLES_PER_ROUTE * (max_route_count - 1)):
            route = self._connect_waypoints(trip, waypoints, _sample_congestion(free_flow_graph, rng))
            assert route is not None, "Congestion changes travel times, but not connectivity."
            route_counts[route] += 1
        return [route for route, _ in route_counts.most_common(max_route_count)]

    def _connect_waypoints(self, trip: Trip, waypoints: list[int], graph: sparse.csr_array) -> Route | None:
        """Return the fastest route of `trip` in `graph`, or None if it has none and that error is ignored."""
        route = waypoints[:1]
        for start, end in itertools.pairwise(waypoints):
            if trip.is_reroutable:
                path = _find_shortest_path(graph, start, end)
            else:
                path = [end] if self.get_connections(start, end, trip.vehicle_class) else None
            if path is None:
                if self.ignore_route_errors:
                    return None
                start_edge, end_edge = self.edges[start], self.edges[end]
                raise TaskError(
                    f"Vehicle {trip.vehicle_id!r} has no valid route. No connection leads from edge "
                    f"{start_edge.getID()!r}, at junction {start_edge.getToNode().getID()}, "
                    f"to edge {end_edge.getID()!r}."
                )
            route += path
        return tuple(route)

    def _find_connections(self, start: int, end: int, vehicle_class: str | None) -> list[SumoConnection]:
        """Return the connections from edge `start` to edge `end` that `vehicle_class` may use."""
        connections = self.edges[start].getOutgoing().get(self.edges[end], [])
        if vehicle_class is None:
            return connections
        return [
            connection
            for connection in connections
            if connection.allows(vehicle_class)
            and connection.getFromLane().allows(vehicle_class)
            and connection.getToLane().allows(vehicle_class)
        ]

    def _measure_connection(self, connection: SumoConnection) -> tuple[float, float]:
        """Return the length of `connection` inside its junction, and its speed limit."""
        length = 0.0
        speed_limit = connection.getToLane().getSpeed()
        while connection.getViaLaneID():
            internal_lane = self.net.getLane(connection.getViaLaneID())
            length += internal_lane.getLength()
            speed_limit = min(speed_limit, internal_lane.getSpeed())
            connection = internal_lane.getOutgoing()[0]
        return length, max(speed_limit, MIN_SPEED_LIMIT)

    def _build_travel_time_graph(self, vehicle_class: str | None) -> sparse.csr_array:
        """Return the free-flow seconds from the end of each edge to the end of each of its successors."""
        starts, ends, seconds = [], [], []
        for start, edge in enumerate(self.edges):
            for successor in self.get_successors(edge):
                end = self.edge_indices[successor.getID()]
                if connections := self.get_connections(start, end, vehicle_class):
                    length, speed_limit = self.get_length_and_speed_limit(connections[0])
                    starts.append(start)
                    ends.append(end)
                    seconds.append(self.free_flow_seconds[end] + length / speed_limit)
        indices = np.array([starts, ends], np.int32)
        return sparse.csr_array((np.array(seconds), indices), shape=(len(self.edges), len(self.edges)))


def _sample_congestion(graph: sparse.csr_array, rng: np.random.Generator) -> sparse.csr_array:
    """Return `graph` with the travel time into each edge scaled by a log-normal factor."""
    log_std = rng.uniform(0, MAX_LOG_PERTURBATION)
    factors = np.exp(log_std * rng.normal(size=graph.shape[1]))
    return sparse.csr_array((graph.data * factors[graph.indices], graph.indices, graph.indptr), graph.shape)


def _find_shortest_path(graph: sparse.csr_array, start: int, end: int) -> list[int] | None:
    """Return the edges after `start` on the shortest path to `end`, or None if `end` is unreachable."""
    _, predecessors = csgraph.dijkstra(graph, indices=start, return_predecessors=True)
    reversed_path = []
    edge = end
    while edge != start:
        if predecessors[edge] < 0:
            return None
        reversed_path.append(edge)
        edge = int(predecessors[edge])
    return reversed_path[::-1]
