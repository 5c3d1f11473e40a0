"""A neighbor table that follows moving agents. Its cost grows with the agents, not with their pairs."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from reticent.graph import Graph

CANDIDATES_PER_SLOT = 1.25
"""The agents that are examined in each of three rows of cells around an agent, for each slot of its table."""


class NeighborTable(eqx.Module):
    """Each agent's peers within a radius. A peer keeps its slot for as long as it stays within the radius.

    The table is symmetric. If an agent has more neighbors than slots, some pairs are left out.

    Attributes:
        peer: The agent in each slot, or the agent itself if the slot is empty.
        reverse_slot: The slot in which that peer holds the agent.
        distance: The distance to the peer, as a fraction of the radius.
        is_occupied: Whether the slot holds a peer.
        is_new: Whether the slot's peer is not that of the previous step.
    """

    peer: Int[Array, "... agent slot"]
    reverse_slot: Int[Array, "... agent slot"]
    distance: Float[Array, "... agent slot"]
    is_occupied: Bool[Array, "... agent slot"]
    is_new: Bool[Array, "... agent slot"]

    @staticmethod
    def create(agent_count: int, slot_count: int) -> "NeighborTable":
        """Return a table of `agent_count` agents, whose `slot_count` slots are empty."""
        peer, slot = jnp.indices((agent_count, slot_count))
        is_occupied = jnp.zeros(peer.shape, bool)
        return NeighborTable(peer, slot, jnp.zeros(peer.shape), is_occupied, is_occupied)

    def update(self, positions: Float[Array, "agent 2"], radius: float, extent: float) -> "NeighborTable":
        """Return the table of the next step, for one environment.

        Args:
            positions: Each coordinate is from 0 to `extent`.
            radius: The distance up to which two agents are neighbors.
            extent: The side of the square that holds the agents.
        """
        agent, slot = np.indices(self.peer.shape)
        x, y = jnp.unstack(positions / radius, axis=-1)

        def measure_distances(peer: Int[Array, "agent k"]) -> Float[Array, "agent k"]:
            return jnp.sqrt((x[peer] - x[:, None]) ** 2 + (y[peer] - y[:, None]) ** 2)

        is_kept = self.is_occupied & (measure_distances(self.peer) <= 1)
        row_length = math.ceil(CANDIDATES_PER_SLOT * self.peer.shape[1])
        candidates = _list_candidates(x, y, math.ceil(extent / radius), row_length)
        is_arrival = (measure_distances(candidates) <= 1) & (candidates != agent[:, :1])
        for held_peer in jnp.unstack(self.peer, axis=-1):
            is_arrival &= candidates != held_peer[:, None]

        # The k-th arrival takes the k-th free slot.
        arrival_rank = jnp.where(is_arrival, is_arrival.cumsum(-1), 0)
        is_match = (~is_kept).cumsum(-1)[..., None] == arrival_rank[:, None]
        arrival = jnp.where(is_match, candidates[:, None], -1).max(-1)
        peer = jnp.where(is_kept, self.peer, jnp.where(arrival < 0, agent, arrival))

        reverse_slot = jnp.where(peer[peer] == agent[..., None], slot[:, None], -1).max(-1)
        is_occupied = (reverse_slot >= 0) & (peer != agent)
        peer, reverse_slot = jnp.where(is_occupied, peer, agent), jnp.where(is_occupied, reverse_slot, slot)
        return NeighborTable(
            peer, reverse_slot, measure_distances(peer), is_occupied, ~(is_kept & is_occupied)
        )

    def gather_peers(self, values: Float[Array, " agent"]) -> Float[Array, "agent slot"]:
        """Return the entry of `values` of the peer in each slot, and 0 in an empty one."""
        return jnp.where(self.is_occupied, values[self.peer], 0)


def _list_candidates(x: Array, y: Array, cell_count: int, row_length: int) -> Int[Array, "agent candidate"]:
    """Return the agents in the 3 x 3 cells of side 1 around each agent, padded with the agent itself.

    Sorted by cell, the agents of three cells in a row are consecutive. `row_length` of them are returned.
    """
    width = cell_count + 2  # With a border of empty cells.
    column, row = (jnp.clip(coordinate.astype(int), 0, cell_count - 1) + 1 for coordinate in (x, y))
    cell = row * width + column
    order = jnp.argsort(cell)
    cell_starts = jnp.cumulative_sum(jnp.bincount(cell, length=width**2), include_initial=True)
    row_centers = cell[:, None] + width * np.array([-1, 0, 1])
    ranks = cell_starts[row_centers - 1][..., None] + np.arange(row_length)
    is_valid = ranks < cell_starts[row_centers + 2][..., None]
    candidates = jnp.where(is_valid, order.at[ranks].get(mode="clip"), np.arange(len(x))[:, None, None])
    return candidates.reshape(len(x), -1)


@dataclass(frozen=True, eq=False)
class MovingGraph(Graph):
    """The graph of a task whose `View` has `neighbors`. Its static table gives only the shape.

    Attributes:
        table: The neighbors in some steps, with the leading axes of the data that is gathered.
    """

    table: NeighborTable | None = None

    @staticmethod
    def create(agent_count: int, slot_count: int) -> "MovingGraph":
        """Return the graph of `agent_count` agents with up to `slot_count` neighbors each."""
        peer, reverse_slot = np.indices((agent_count, slot_count))
        return MovingGraph(peer, reverse_slot, np.ones_like(peer))

    def with_neighbors(self, neighbors: NeighborTable | None) -> Self:
        return dataclasses.replace(self, table=neighbors)

    def reverse_edges(self) -> Self:
        return self

    def gather_reverse_edges(self, values: Array, axis: int = -2) -> Array:
        assert self.table is not None
        *batch_shape, agent_count, slot_count = self.table.peer.shape
        value_slot_count, *trailing_shape = values.shape[axis + 1 :]
        index = self.table.peer
        if value_slot_count > 1:
            index = index * slot_count + self.table.reverse_slot
        batch_size, row_count = math.prod(batch_shape), agent_count * value_slot_count
        index += row_count * jnp.arange(batch_size).reshape(*batch_shape, 1, 1)
        rows = jnp.broadcast_to(values, (*batch_shape, agent_count, value_slot_count, *trailing_shape))
        return rows.reshape(batch_size * row_count, *trailing_shape).at[index].get(mode="promise_in_bounds")

    def get_continuing_peers(self, continuing_mask: Array) -> Array:
        assert self.table is not None
        return super().get_continuing_peers(continuing_mask) & ~self.table.is_new

    def get_active_edges(self, active_mask: Array) -> Array:
        assert self.table is not None
        return super().get_active_edges(active_mask) & self.table.is_occupied
