"""The neighbor table, and the parsing of a user's graph."""

import jax.numpy as jnp
import numpy as np
import pytest
from fixtures.tasks import make_line_graph
from numpy.testing import assert_array_equal

from reticent import TaskError, UsageError
from reticent.graph import Graph, parse_graph, reject_ambiguous_graph

AGENT_NAMES = "a", "b", "c"


def convert_to_matrix(graph, edge_values):
    """Scatter `[agent, slot]` values into a dense `[agent, agent]` matrix."""
    matrix = np.zeros((graph.agent_count, graph.agent_count))
    sources, _ = np.indices(graph.peer.shape)
    np.add.at(matrix, (sources, graph.peer), edge_values)
    return matrix


def list_edges(graph):
    return sorted((int(agent), int(graph.peer[agent, slot])) for agent, slot in np.argwhere(graph.hops > 0))


def test_slot_count_depends_on_degree_not_on_agent_count():
    assert make_line_graph(400, 2).peer.shape == (400, 4)


@pytest.mark.parametrize("seed", range(8))
def test_hops_match_matrix_powers_on_directed_graphs(seed):
    off_diagonal = ~np.eye(7, dtype=bool)
    adjacency = (np.random.default_rng(seed).random((7, 7)) < 0.2) & off_diagonal
    graph = Graph.from_adjacency(adjacency, max_hops=2)
    two_hop_mask = (adjacency @ adjacency) & off_diagonal
    expected_hops = np.select([adjacency, two_hop_mask], [1, 2], 0)
    assert_array_equal(convert_to_matrix(graph, graph.hops), expected_hops)
    assert_array_equal(convert_to_matrix(graph, graph.incoming_hops), expected_hops.T)


@pytest.mark.parametrize("graph", [Graph.complete(4), make_line_graph(5, 2), make_line_graph(1)])
def test_gather_reverse_edges_transposes_edge_values(graph, rng):
    values = jnp.array(rng.random(graph.peer.shape), float)
    reverse_values = graph.gather_reverse_edges(values)
    assert_array_equal(convert_to_matrix(graph, reverse_values), convert_to_matrix(graph, values).T)
    peer_indices = graph.gather_reverse_edges(jnp.arange(graph.agent_count)[:, None])
    assert_array_equal(np.broadcast_to(peer_indices, graph.peer.shape), graph.peer)


def test_from_adjacency_rejects_non_square_matrix():
    with pytest.raises(UsageError, match=r"square.*\(2, 3\)"):
        Graph.from_adjacency(np.ones((2, 3)))


def test_slot_has_same_index_offset_for_every_agent_on_line():
    graph = Graph.line(9).expand_to_hops(3)
    expected_offsets = [1, -1, 2, -2, 3, -3]
    offsets = graph.peer - np.arange(9)[:, None]
    is_padding = graph.hops == 0
    assert ((offsets == expected_offsets) | is_padding).all()
    assert graph.hops[0].tolist() == [1, 0, 2, 0, 3, 0]


def test_expand_to_hops_scales_to_ten_thousand_agents():
    assert Graph.line(10_000, closed=True).expand_to_hops(2).peer[0].tolist() == [1, 9999, 2, 9998]


@pytest.mark.parametrize(
    "graph",
    [
        [(0, 1), (2, 1)],
        np.array([[0, 1], [1, 2]]),
        [["a", "b"], ["b", "c"]],
        [[0, 1, 0], [1, 0, 1], [0, 1, 0]],
        np.array([[1, 1, 0], [1, 1, 1], [0, 1, 1]], bool),
        {"a": ["b"], "b": [0, 2], 2: [1]},
    ],
)
def test_parse_graph_returns_same_edges_for_every_input_format(graph):
    assert list_edges(parse_graph(graph, AGENT_NAMES)) == [(0, 1), (1, 0), (1, 2), (2, 1)]


@pytest.mark.parametrize("graph", [[(0, 1), (0, 1)], [(1, 0), (1, 0)], [(1, 0), (0, 1)]])
def test_two_pairs_of_two_agents_are_refused_if_the_matrix_has_other_edges(graph):
    with pytest.raises(TaskError, match="both a matrix and a list of pairs"):
        reject_ambiguous_graph(graph, 2)
    reject_ambiguous_graph(graph, 3)
    reject_ambiguous_graph(np.array(graph, float), 2)
    reject_ambiguous_graph([(0, 1), (1, 0)], 2)


def test_parse_graph_preserves_networkx_edge_direction():
    networkx = pytest.importorskip("networkx")
    assert list_edges(parse_graph(networkx.DiGraph([("c", "a")]), AGENT_NAMES)) == [(2, 0)]


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ([(0, 3)], "a link to 3"),
        (Graph.line(4), "4 agents.* rows for 3"),
        (np.ones((4, 4)), "neither a 3 x 3"),
        ("ring", "not 'ring'"),
    ],
)
def test_parse_graph_rejects_invalid_graph(graph, message):
    with pytest.raises(TaskError, match=message):
        parse_graph(graph, AGENT_NAMES)
