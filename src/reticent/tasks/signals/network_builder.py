"""Builds a `SignalNetwork`: each signal's observed lanes, assigned edges and neighbors."""

import collections
import dataclasses
from typing import NamedTuple

import libsumo
import numpy as np
from jaxtyping import Float, Int
from scipy import sparse, spatial
from scipy.sparse import csgraph
from sumolib.net.edge import Edge

from reticent.tasks.signals.network import SignalNetwork, pad_rows
from reticent.tasks.signals.routing import RoadGraph
from reticent.tasks.signals.scenario import ControlConfig, Scenario, Signal

MIN_OBSERVED_METERS = 60.0
"""With `ControlConfig.infer_upstream_lanes`, a shorter lane is observed together with its upstream lanes."""
INTERNAL_LANE_PREFIX = ":"
U_TURN_DIRECTION = "t"


class _Link(NamedTuple):
    """The lanes of the connections that share one letter of a signal's state."""

    incoming_lane_ids: list[str]
    outgoing_lane_ids: list[str]


def build_signal_network(
    scenario: Scenario, signals: list[Signal], road_graph: RoadGraph, begin_seconds: float, horizon: int
) -> SignalNetwork:
    """Tabulate the lanes and edges of each signal. SUMO must be running on the scenario.

    Args:
        scenario: The scenario. If it lists no signals, neighbors are inferred from `road_graph`.
        signals: The signals, in agent order.
        road_graph: The scenario's road network.
        begin_seconds: The simulation time at which an episode starts.
        horizon: The number of steps per episode.
    """
    links_by_agent = [_read_links(signal) for signal in signals]
    approaches_by_agent = [_list_approaches(road_graph, links) for links in links_by_agent]
    positions = np.array([_compute_signal_position(approaches) for approaches in approaches_by_agent])
    agent_by_edge = _assign_edges(road_graph, approaches_by_agent, positions)
    if not scenario.signals:
        signals = _infer_neighbors(scenario.control, signals, road_graph, agent_by_edge)

    index_by_lane: dict[str, int] = {}

    def index_lanes(lane_ids: list[str]) -> list[int]:
        return [index_by_lane.setdefault(lane_id, len(index_by_lane)) for lane_id in dict.fromkeys(lane_ids)]

    observed_lanes = [
        [index_lanes(_list_observed_lanes(scenario.control, road_graph, signal, link)) for link in links]
        for signal, links in zip(signals, links_by_agent, strict=True)
    ]
    outgoing_lanes = [[index_lanes(link.outgoing_lane_ids) for link in links] for links in links_by_agent]
    link_count = max(len(signal.phases[0]) for signal in signals)
    return SignalNetwork(
        scenario=scenario,
        signals=signals,
        lane_ids=list(index_by_lane),
        lane_lengths=np.array([road_graph.net.getLane(lane_id).getLength() for lane_id in index_by_lane]),
        observed_lanes=_pad_lane_table(observed_lanes, link_count, len(index_by_lane)),
        outgoing_lanes=_pad_lane_table(outgoing_lanes, link_count, len(index_by_lane))[..., 0],
        agent_by_edge=agent_by_edge,
        begin_seconds=begin_seconds,
        horizon=horizon,
        positions=positions,
        edge_shapes=[
            np.array(edge.getShape(includeJunctions=True))
            for edge in road_graph.edges
            if edge.allows("passenger")
        ],
    )


def _read_links(signal: Signal) -> list[_Link]:
    """Read the links of `signal` from SUMO. The link of a pedestrian crossing has no lanes."""
    links = []
    for connections in libsumo.trafficlight.getControlledLinks(signal.id):
        link = _Link([], [])
        for incoming_lane_id, outgoing_lane_id, _ in connections:
            # A pedestrian crossing starts on a walking area, which is an internal lane of the junction.
            if not incoming_lane_id.startswith(INTERNAL_LANE_PREFIX):
                link.incoming_lane_ids.append(incoming_lane_id)
                link.outgoing_lane_ids.append(outgoing_lane_id)
        links.append(link)
    return links


def _list_approaches(road_graph: RoadGraph, links: list[_Link]) -> list[Edge]:
    """Return the distinct incoming edges of `links`, in an order that is the same in every process."""
    lane_ids = [lane_id for link in links for lane_id in link.incoming_lane_ids]
    return list(dict.fromkeys(road_graph.net.getLane(lane_id).getEdge() for lane_id in lane_ids))


def _compute_signal_position(approaches: list[Edge]) -> Float[np.ndarray, " 2"]:
    """Return the mean position of the end nodes of `approaches`, or the origin if there are none."""
    if not approaches:
        return np.zeros(2)
    return np.mean([edge.getToNode().getCoord() for edge in approaches], axis=0)


def _pad_lane_table(
    lanes: list[list[list[int]]], link_count: int, fill_value: int
) -> Int[np.ndarray, "agent link lane"]:
    """Convert `lanes[agent][link]` to an array, padding or truncating each agent's links to `link_count`."""
    rows = [links[link] if link < len(links) else [] for links in lanes for link in range(link_count)]
    return pad_rows(rows, fill_value).reshape(len(lanes), link_count, -1)


def _list_observed_lanes(
    control: ControlConfig, road_graph: RoadGraph, signal: Signal, link: _Link
) -> list[str]:
    """Return the id of each incoming lane of `link`, followed by those that are observed together with it."""
    lane_ids = []
    for lane_id in link.incoming_lane_ids:
        if control.infer_upstream_lanes:
            lane_ids += _extend_upstream(road_graph, lane_id)
        else:
            lane_ids += [lane_id, *signal.upstream_lanes.get(lane_id, [])]
    return lane_ids


def _extend_upstream(road_graph: RoadGraph, lane_id: str) -> list[str]:
    """Return `lane_id` and its upstream lanes, breadth first, until each path covers `MIN_OBSERVED_METERS`.

    The search does not cross another signal, enter an internal edge or follow a U-turn.
    """
    first_lane = road_graph.net.getLane(lane_id)
    covered_meters = {first_lane: first_lane.getLength()}
    queue = collections.deque([first_lane])
    while queue:
        lane = queue.popleft()
        if covered_meters[lane] >= MIN_OBSERVED_METERS:
            continue
        for connection in lane.getIncomingConnections():
            upstream_lane = connection.getFromLane()
            if (
                upstream_lane in covered_meters
                or connection.getTLSID()
                or upstream_lane.getEdge().isSpecial()
                or connection.getDirection() == U_TURN_DIRECTION
            ):
                continue
            covered_meters[upstream_lane] = covered_meters[lane] + upstream_lane.getLength()
            queue.append(upstream_lane)
    return [lane.getID() for lane in covered_meters]


def _infer_neighbors(
    control: ControlConfig, signals: list[Signal], road_graph: RoadGraph, agent_by_edge: dict[str, int]
) -> list[Signal]:
    """Return `signals` with their neighbors filled in.

    Where signals run their own programs, as in New York, a signal's neighbors are those one edge downstream.
    Otherwise, two signals are neighbors if an edge assigned to one leads to an edge assigned to the other.
    """
    signal_ids = [signal.id for signal in signals]
    adjacent_ids: dict[str, set[str]] = collections.defaultdict(set)
    for edge in road_graph.edges:
        if control.yellow_seconds is None:
            adjacent_ids[edge.getFromNode().getID()].add(edge.getToNode().getID())
            continue
        upstream_id = signal_ids[agent_by_edge[edge.getID()]]
        for successor in road_graph.get_successors(edge):
            downstream_id = signal_ids[agent_by_edge[successor.getID()]]
            adjacent_ids[upstream_id].add(downstream_id)
            adjacent_ids[downstream_id].add(upstream_id)

    def get_neighbors(signal: Signal) -> list[str]:
        return sorted(adjacent_ids[signal.id].intersection(signal_ids) - {signal.id})

    return [dataclasses.replace(signal, neighbors=get_neighbors(signal)) for signal in signals]


def _assign_edges(
    road_graph: RoadGraph, approaches_by_agent: list[list[Edge]], positions: Float[np.ndarray, "agent 2"]
) -> dict[str, int]:
    """Assign each edge to the nearest downstream signal, or if it has none to the nearest signal."""
    agent_by_approach = {
        road_graph.edge_indices[edge.getID()]: agent
        for agent, approaches in enumerate(approaches_by_agent)
        for edge in approaches
    }
    reversed_graph = sparse.csr_array(road_graph.get_travel_time_graph(None).T)
    _, _, nearest_approaches = csgraph.dijkstra(
        reversed_graph, indices=sorted(agent_by_approach), min_only=True, return_predecessors=True
    )
    edge_ends = [edge.getToNode().getCoord() for edge in road_graph.edges]
    _, nearest_agents = spatial.KDTree(positions).query(edge_ends)
    agent_by_edge = {
        edge.getID(): agent_by_approach.get(approach, int(nearest_agent))
        for edge, approach, nearest_agent in zip(
            road_graph.edges, nearest_approaches, nearest_agents, strict=True
        )
    }
    # An edge inside a junction is assigned like the first normal edge that it leads to.
    for edge in road_graph.net.getEdges():
        if edge.isSpecial():
            successors = road_graph.get_successors(edge)
            agent_by_edge[edge.getID()] = agent_by_edge[successors[0].getID()] if successors else 0
    return agent_by_edge
