"""A diagnostic task in which a request and a response need fewer messages than a broadcast."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from reticent.config.task_settings import TaskSettings
from reticent.graph import Graph
from reticent.ops import tree_where
from reticent.tasks.base import AbstractTask, Discrete, Outcome, View

AGENT_COUNT = 7
SYMBOL_COUNT = 4
ROUND_LENGTH = 2


class PeerLookupState(eqx.Module):
    """The symbols and queries of one round.

    Attributes:
        symbol: Each agent's private symbol.
        query: The index of the peer whose symbol each agent must select.
        is_scored: Whether this is the round's second step, at which actions are rewarded.
    """

    symbol: Int[Array, " agent"]
    query: Int[Array, " agent"]
    is_scored: Bool[Array, ""]


class PeerLookup(AbstractTask):
    """Each of 7 agents has one of 4 symbols, and must select the symbol of a peer that only it knows.

    Symbols and queries are drawn for each round of 2 steps. An agent observes its index, its symbol, its
    query and the step of the round. A correct action at the second step is rewarded with 1.

    Reference, in `score`, the fraction of the actions at second steps that are correct:
        Optimum: 1.
        Best silent: 1/4, because the symbols are uniform and independent.
        Sufficient usage: each agent sends a request at the first step and gets a response at the second,
            2 / (2 steps x 6 links) = 0.167. Broadcasting every symbol once per round has usage 0.5.
    """

    graph: Graph
    actions = Discrete(SYMBOL_COUNT)
    horizon = 10 * ROUND_LENGTH
    headline = "score"

    def __init__(self, settings: TaskSettings) -> None:
        self.graph = Graph.complete(AGENT_COUNT)

    def reset(self, key: PRNGKeyArray) -> PeerLookupState:
        symbol_key, query_key = jax.random.split(key)
        symbol = jax.random.randint(symbol_key, (AGENT_COUNT,), 0, SYMBOL_COUNT)
        offset = jax.random.randint(query_key, (AGENT_COUNT,), 1, AGENT_COUNT)
        return PeerLookupState(symbol, (jnp.arange(AGENT_COUNT) + offset) % AGENT_COUNT, jnp.array(False))

    def observe(self, state: PeerLookupState) -> View:
        columns = [
            jnp.eye(AGENT_COUNT),
            jax.nn.one_hot(state.symbol, SYMBOL_COUNT),
            jax.nn.one_hot(state.query, AGENT_COUNT),
            jnp.full(AGENT_COUNT, state.is_scored),
        ]
        return View(jnp.column_stack(columns))

    def step(
        self, state: PeerLookupState, action: Int[Array, " agent"], key: PRNGKeyArray
    ) -> tuple[PeerLookupState, Outcome]:
        reward = (state.is_scored & (action == state.symbol[state.query])).astype(float)
        scored_state = dataclasses.replace(state, is_scored=jnp.array(True))
        next_state = tree_where(state.is_scored, self.reset(key), scored_state)
        # A metric is averaged over all steps, of which one per round is scored.
        return next_state, Outcome(reward, measures={"score": ROUND_LENGTH * reward.mean()})
