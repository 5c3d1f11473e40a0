"""The communication graph as a padded `[agent, slot]` neighbor table, whose size grows with its edges."""

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int
from scipy import sparse

from reticent.errors import TaskError, UsageError
from reticent.graph_input import graph_to_builtins

MAX_SLOTS_PER_NEIGHBOR = 2
"""Slots are aligned across agents only if that needs at most this multiple of the maximum degree."""


@dataclass(frozen=True, eq=False)
class Graph:
    """A directed graph of agents, stored as a neighbor table. A slot is a column of that table.

    Attributes:
        peer: Neighbor index: `peer[i, s]` is the agent in slot `s` of agent `i`.
        reverse_slot: `reverse_slot[i, s]` is the slot in which that neighbor holds agent `i`.
        hops: The length of the shortest path from agent `i` to that neighbor. It is 0 for padding, for the
            agent itself, and for a neighbor that can reach `i` but cannot be reached from it.
    """

    peer: Int[np.ndarray, "agent slot"]
    reverse_slot: Int[np.ndarray, "agent slot"]
    hops: Int[np.ndarray, "agent slot"]

    @staticmethod
    def complete(agents: int, hops: int = 1) -> "Graph":
        """Build the complete graph of `agents` agents, all `hops` apart. Slot `s` holds agent `s`."""
        reverse_slot, peer = np.indices((agents, agents))
        return Graph(peer, reverse_slot, np.where(peer == reverse_slot, 0, hops))

    @staticmethod
    def line(agents: int, closed: bool = False) -> "Graph":
        """Build the undirected path graph of `agents` agents, or the cycle graph if `closed`."""
        sources = np.arange(agents if closed else agents - 1)
        forward = _make_adjacency(sources, (sources + 1) % agents, agents)
        return Graph.from_adjacency(forward + forward.T)

    @staticmethod
    def from_adjacency(adjacency: Any, max_hops: int = 1) -> "Graph":
        """Build the table of the neighbors within `reach` hops, in either direction.

        Args:
            adjacency: A dense or sparse square matrix. `adjacency[i, j]` is nonzero if `i` can send to `j`.
            max_hops: The maximum number of hops to a neighbor.
        """
        shape = np.shape(adjacency)
        if len(shape) != 2 or shape[0] != shape[1]:
            raise UsageError(f"An adjacency matrix must be square, not of shape {shape}.")
        agent_count = shape[0]
        hop_matrix = _compute_hop_matrix(sparse.csr_array(adjacency) != 0, max_hops)
        sources, targets = (hop_matrix + hop_matrix.T).nonzero()
        outgoing_hops = _gather_entries(hop_matrix, sources, targets)
        incoming_hops = _gather_entries(hop_matrix, targets, sources)

        longer_hops = np.maximum(outgoing_hops, incoming_hops)
        index_offsets = (targets - sources) % agent_count
        slots = _assign_slots(sources, np.stack([longer_hops, outgoing_hops, index_offsets], -1))
        # The edge list is symmetric, so sorting it by target and by source pairs each edge with its reverse.
        reverse_edges = np.empty_like(slots)
        reverse_edges[np.lexsort((sources, targets))] = np.lexsort((targets, sources))

        # A padding slot points at itself, so that `gather_reverse_edges` is its own inverse.
        peer, reverse_slot = np.indices((agent_count, slots.max(initial=0) + 1))
        hops = np.zeros_like(peer)
        peer[sources, slots] = targets
        reverse_slot[sources, slots] = slots[reverse_edges]
        hops[sources, slots] = outgoing_hops
        return Graph(peer, reverse_slot, hops)

    @property
    def agent_count(self) -> int:
        return self.peer.shape[0]

    @property
    def slot_count(self) -> int:
        return self.peer.shape[1]

    @property
    def max_hops(self) -> int:
        return int(self.hops.max())

    @property
    def incoming_hops(self) -> Int[np.ndarray, "agent slot"]:
        """The length of the shortest path from each slot's neighbor to the agent."""
        return self.hops[self.peer, self.reverse_slot]

    def with_neighbors(self, neighbors: Any) -> "Graph":
        """Return the graph in the steps that have the `View.neighbors` `neighbors`. This one is static."""
        return self

    def reverse_edges(self) -> "Graph":
        """Return the graph with the same slots and the direction of every edge reversed."""
        return Graph(self.peer, self.reverse_slot, self.incoming_hops)

    def expand_to_hops(self, max_hops: int) -> "Graph":
        """Build the table of the neighbors within `max_hops` hops along this graph's one-hop edges."""
        one_hop_mask = self.hops == 1
        is_complete = one_hop_mask.sum() == self.agent_count * (self.agent_count - 1)
        if max_hops and is_complete:
            return self
        sources, slots = np.nonzero(one_hop_mask)
        adjacency = _make_adjacency(sources, self.peer[sources, slots], self.agent_count)
        return Graph.from_adjacency(adjacency, max_hops)

    def gather_reverse_edges(self, values: Array, axis: int = -2) -> Array:
        """Compute `result[i, s] = values[peer[i, s], reverse_slot[i, s]]`: the transpose of edge data.

        Args:
            values: One value per edge. A slot axis of length 1 holds one value for all of an agent's edges.
                The result may then have an agent axis of length 1, so that a broadcast message is never
                copied per receiver.
            axis: The agent axis of `values`, as a negative index. The slot axis follows it.
        """
        is_dense = self.slot_count == self.agent_count and (self.peer == np.arange(self.agent_count)).all()
        if is_dense:
            return jnp.swapaxes(values, axis, axis + 1)
        slots = self.reverse_slot if values.shape[axis + 1] > 1 else 0
        trailing_axes = [slice(None)] * (-axis - 2)
        return values[..., self.peer, slots, *trailing_axes]

    def get_continuing_peers(
        self, continuing_mask: Bool[Array, "... agent 1"]
    ) -> Bool[Array, "... #agent slot"]:
        """Gather `continuing_mask` per slot: whether the neighbor is the same agent as at the previous step.

        Which agents are active is public information, so this is not metered as communication.
        """
        return self.gather_reverse_edges(continuing_mask)

    def get_continuing_edges(
        self, continuing_mask: Bool[Array, "... agent 1"]
    ) -> Bool[Array, "... agent slot"]:
        """Return the mask of the edges whose two agents are both in `continuing_mask`."""
        return continuing_mask & self.get_continuing_peers(continuing_mask)

    def get_active_edges(self, active_mask: Bool[Array, "... agent"]) -> Bool[Array, "... agent slot"]:
        """Return the mask of the outgoing edges whose sender and receiver are both in `active_mask`."""
        sender_mask = active_mask[..., None]
        return sender_mask & self.gather_reverse_edges(sender_mask) & (self.hops > 0)


def parse_graph(graph: Any, agent_names: Sequence[object]) -> Graph:
    """Convert a user's description of a graph to a `Graph`.

    Args:
        graph: None for the complete graph, a `Graph`, an adjacency matrix, a list of undirected edges, a
            dict of each sender's receivers, or a networkx graph. Agents are identified by name or by index.
        agent_names: The name of each agent, in order.
    """
    agent_count = len(agent_names)
    if graph is None:
        return Graph.complete(agent_count)
    if isinstance(graph, Graph):
        if graph.agent_count != agent_count:
            raise TaskError(
                f"graph has {graph.agent_count} agents, but observation has rows for {agent_count}."
            )
        return graph

    graph = graph_to_builtins(graph)
    if isinstance(graph, dict):
        edges = [(sender, receiver) for sender, receivers in graph.items() for receiver in receivers]
        return _parse_edges(edges, agent_names)
    if not (isinstance(graph, list) and all(isinstance(row, list) for row in graph)):
        raise TaskError(
            f"graph must be a matrix, a list of pairs, or a networkx graph, not {reprlib.repr(graph)}."
        )
    is_square = len(graph) == agent_count and all(len(row) == agent_count for row in graph)
    if is_square and not any(isinstance(entry, str) for row in graph for entry in row):
        return Graph.from_adjacency(np.array(graph, float))
    if not all(len(row) == 2 for row in graph):
        raise TaskError(f"graph is neither a {agent_count} x {agent_count} matrix nor a list of pairs.")
    forward_edges = [(source, target) for source, target in graph]
    backward_edges = [(target, source) for source, target in graph]
    return _parse_edges(forward_edges + backward_edges, agent_names)


def reject_ambiguous_graph(graph: Any, agent_count: int) -> None:
    """Raise `TaskError` if `graph` is both a matrix and a list of pairs, and the two have different edges."""
    rows = graph_to_builtins(graph)
    if agent_count != 2 or rows not in ([[0, 1], [0, 1]], [[1, 0], [1, 0]], [[1, 0], [0, 1]]):
        return
    if all(type(entry) is int for row in rows for entry in row):
        raise TaskError(
            f"With 2 agents, graph={rows} is both a matrix and a list of pairs. Write [[0, 1]] for a link in "
            "both directions, or a matrix with entries 0.0 and 1.0."
        )


def _parse_edges(edges: Sequence[tuple[object, object]], agent_names: Sequence[object]) -> Graph:
    """Build a graph from directed `edges` between agent names or indices. A name takes precedence."""
    indices = {str(index): index for index in range(len(agent_names))}
    indices |= {str(name): index for index, name in enumerate(agent_names)}
    unknown_names = {str(endpoint) for edge in edges for endpoint in edge} - indices.keys()
    if unknown_names:
        raise TaskError(
            f"graph has a link to {min(unknown_names)}, "
            f"but the agents are {agent_names[0]} to {agent_names[-1]}."
        )
    sources = np.array([indices[str(source)] for source, _ in edges], int)
    targets = np.array([indices[str(target)] for _, target in edges], int)
    return Graph.from_adjacency(_make_adjacency(sources, targets, len(agent_names)))


def _make_adjacency(
    sources: Int[np.ndarray, " edge"], targets: Int[np.ndarray, " edge"], agent_count: int
) -> sparse.coo_array:
    """Build the sparse adjacency matrix of the edges from `sources` to `targets`."""
    return sparse.coo_array((np.ones(len(sources)), (sources, targets)), (agent_count, agent_count))


def _gather_entries(
    matrix: sparse.csr_array, rows: Int[np.ndarray, " edge"], columns: Int[np.ndarray, " edge"]
) -> Int[np.ndarray, " edge"]:
    """Return `matrix[rows, columns]` as a dense vector, which SciPy does not do for empty indices."""
    return np.ravel(matrix[rows, columns]) if len(rows) else np.zeros(0, int)


def _compute_hop_matrix(adjacency: sparse.csr_array, max_hops: int) -> sparse.csr_array:
    """Compute all shortest path lengths up to `max_hops`, by a breadth-first search on sparse matrices."""
    visited = frontier = sparse.eye_array(adjacency.shape[0], dtype=bool, format="csr")
    hop_matrix = sparse.csr_array(adjacency.shape, dtype=int)
    for hops in range(1, max_hops + 1):
        # For sparse boolean matrices, `a > b` is `a & ~b` without a dense complement.
        frontier = (frontier @ adjacency) > visited
        visited = visited + frontier
        hop_matrix = hop_matrix + hops * frontier
    return hop_matrix


def _assign_slots(
    sources: Int[np.ndarray, " edge"], sort_keys: Int[np.ndarray, "edge 3"]
) -> Int[np.ndarray, " edge"]:
    """Assign each edge a slot of its source agent, in the lexicographic order of `sort_keys`.

    On a regular graph, such as a path or a cycle, each distinct key gets one slot. A slot then has the same
    relative position for every agent, so agents can share the weights that read it. On other graphs that
    would be mostly padding, so each agent's edges take consecutive slots.
    """
    unique_keys, key_ranks = np.unique(sort_keys, axis=0, return_inverse=True)
    max_degree = np.bincount(sources, minlength=1).max()
    if len(unique_keys) <= MAX_SLOTS_PER_NEIGHBOR * max_degree:
        return key_ranks
    order = np.lexsort((key_ranks, sources))
    sorted_sources = sources[order]
    first_edge_of_source = np.searchsorted(sorted_sources, sorted_sources)
    slots = np.empty_like(key_ranks)
    slots[order] = np.arange(len(sources)) - first_edge_of_source
    return slots
