"""A diagnostic task whose agents arrive and leave."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from reticent.config.task_settings import TaskSettings
from reticent.graph import Graph
from reticent.tasks.base import AbstractTask, Discrete, Outcome, View

SLOT_COUNT = 5
SYMBOL_COUNT = 4
TURNOVER_PROBABILITY = 0.2


class AgentTurnoverState(eqx.Module):
    """The symbol and the team.

    Attributes:
        symbol: The action that is rewarded.
        empty_slot: The one slot, other than 0, that holds no agent.
    """

    symbol: Int[Array, ""]
    empty_slot: Int[Array, ""]


class AgentTurnover(AbstractTask):
    """Agent 0 observes one of 4 symbols, which is constant. The 3 agents in the other 4 slots must select it.

    Each is rewarded with 1 for a correct action. After each step, with probability 0.2, one of them leaves
    and a new agent fills the slot that was empty.

    Reference, in `score`, the fraction of their actions that are correct:
        Optimum: 1.
        Best silent: 1/4, because the symbol is uniform.
        Sufficient usage: one message to each agent as it arrives, (3 + 19 x 0.2) / (20 steps x 12 active
            links) = 0.0283.
    """

    graph: Graph
    actions = Discrete(SYMBOL_COUNT)
    horizon = 20
    headline = "score"

    def __init__(self, settings: TaskSettings) -> None:
        self.graph = Graph.complete(SLOT_COUNT)

    def reset(self, key: PRNGKeyArray) -> AgentTurnoverState:
        symbol_key, slot_key = jax.random.split(key)
        symbol = jax.random.randint(symbol_key, (), 0, SYMBOL_COUNT)
        return AgentTurnoverState(symbol, jax.random.randint(slot_key, (), 1, SLOT_COUNT))

    def observe(self, state: AgentTurnoverState) -> View:
        observation = jnp.zeros((SLOT_COUNT, SYMBOL_COUNT)).at[0, state.symbol].set(1.0)
        return View(observation, present=jnp.arange(SLOT_COUNT) != state.empty_slot)

    def step(
        self, state: AgentTurnoverState, action: Int[Array, " agent"], key: PRNGKeyArray
    ) -> tuple[AgentTurnoverState, Outcome]:
        reward = (action == state.symbol).astype(float).at[0].set(0.0).at[state.empty_slot].set(0.0)
        turnover_key, offset_key = jax.random.split(key)
        offset = jax.random.randint(offset_key, (), 1, SLOT_COUNT - 1)
        offset *= jax.random.bernoulli(turnover_key, TURNOVER_PROBABILITY)
        next_state = AgentTurnoverState(state.symbol, 1 + (state.empty_slot - 1 + offset) % (SLOT_COUNT - 1))
        return next_state, Outcome(reward, measures={"score": reward.sum() / (SLOT_COUNT - 2)})
