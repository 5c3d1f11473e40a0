"""A diagnostic task in which a message must be relayed over three hops."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from reticent.config.task_settings import TaskSettings
from reticent.graph import Graph
from reticent.tasks.base import AbstractTask, Discrete, Outcome, View

AGENT_COUNT = 4
SYMBOL_COUNT = 4


class LineRelay(AbstractTask):
    """On a path graph of 4 agents, the first observes one of 4 symbols, and the last must select it.

    The state is the symbol, which is constant in an episode. Each agent observes its index. The last agent is
    rewarded with 1 for a correct action, and the others' actions have no effect.

    Reference, in `score`, the fraction of the last agent's actions that are correct:
        Optimum: the symbol moves one hop per step, so the first 2 of 20 actions are guesses,
            (2 / 4 + 18) / 20 = 0.925.
        Best silent: 1/4, because the symbol is uniform.
        Sufficient usage: one message per hop, 3 / (20 steps x 6 links) = 0.025.
    """

    graph: Graph
    actions = Discrete(SYMBOL_COUNT)
    horizon = 20
    headline = "score"

    def __init__(self, settings: TaskSettings) -> None:
        self.graph = Graph.line(AGENT_COUNT)

    def reset(self, key: PRNGKeyArray) -> Int[Array, ""]:
        return jax.random.randint(key, (), 0, SYMBOL_COUNT)

    def observe(self, state: Int[Array, ""]) -> View:
        symbols = jnp.zeros((AGENT_COUNT, SYMBOL_COUNT)).at[0, state].set(1.0)
        return View(jnp.column_stack([jnp.eye(AGENT_COUNT), symbols]))

    def step(
        self, state: Int[Array, ""], action: Int[Array, " agent"], key: PRNGKeyArray
    ) -> tuple[Int[Array, ""], Outcome]:
        score = (action[-1] == state).astype(float)
        return state, Outcome(jnp.zeros(AGENT_COUNT).at[-1].set(score), measures={"score": score})
