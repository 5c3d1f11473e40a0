"""Learned embeddings of agent indices. With shared parameters, only these tell agents and peers apart."""

import dataclasses
from typing import Self

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from reticent.graph import Graph


class AbstractIndexEmbedding(eqx.Module):
    """A table with a row for each agent index.

    Attributes:
        table: The learned rows.
        agent_index: The only agent to look up, in an exported policy. None looks up all agents.
    """

    table: Float[Array, "index size"]
    agent_index: int | None = eqx.field(static=True, default=None, kw_only=True)

    def get_agent_indices(self) -> Int[np.ndarray, " agent"]:
        """Return the indices of the agents that the policy runs for."""
        return np.arange(len(self.table)) if self.agent_index is None else np.array([self.agent_index])

    def select_agent(self, agent_index: int) -> Self:
        """Return the embedding for the agent `agent_index` alone."""
        return dataclasses.replace(self, agent_index=agent_index)


class AgentEmbedding(AbstractIndexEmbedding):
    """Embeds an agent's own index."""

    def __call__(self) -> Float[Array, "agent size"]:
        return self.table[self.get_agent_indices()]


class PeerEmbedding(AbstractIndexEmbedding):
    """Embeds the peer in each slot by its relative index, (peer - agent) mod the number of agents.

    Attributes:
        graph: The neighbor table.
    """

    graph: Graph = eqx.field(static=True)

    def __call__(self) -> Float[Array, "agent slot size"]:
        agent_indices = self.get_agent_indices()
        return self.table[(self.graph.peer[agent_indices] - agent_indices[:, None]) % len(self.table)]


def select_agent_embeddings[Tree: PyTree](tree: Tree, agent_index: int) -> Tree:
    """Restrict every index embedding in `tree` to the agent `agent_index`."""

    def is_embedding(node: PyTree) -> bool:
        return isinstance(node, AbstractIndexEmbedding)

    return jax.tree.map(
        lambda node: node.select_agent(agent_index) if is_embedding(node) else node,
        tree,
        is_leaf=is_embedding,
    )
