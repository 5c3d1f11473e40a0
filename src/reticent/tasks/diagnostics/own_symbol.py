"""A diagnostic task in which messages are useless."""

import jax
from jaxtyping import Array, Int, PRNGKeyArray

from reticent.config.task_settings import TaskSettings
from reticent.graph import Graph
from reticent.tasks.base import AbstractTask, Discrete, Outcome, View

AGENT_COUNT = 4
SYMBOL_COUNT = 4


class OwnSymbol(AbstractTask):
    """Each of 4 agents observes one of 4 symbols, drawn at each step. Selecting it is rewarded with 1.

    Reference, in `score`, the fraction of actions that are correct:
        Optimum: 1.
        Best silent: 1, because an agent observes everything that its reward depends on.
        Sufficient usage: 0.
        Random play: 1/4.
    """

    graph: Graph
    actions = Discrete(SYMBOL_COUNT)
    horizon = 10
    headline = "score"

    def __init__(self, settings: TaskSettings) -> None:
        self.graph = Graph.complete(AGENT_COUNT)

    def reset(self, key: PRNGKeyArray) -> Int[Array, " agent"]:
        return jax.random.randint(key, (AGENT_COUNT,), 0, SYMBOL_COUNT)

    def observe(self, state: Int[Array, " agent"]) -> View:
        return View(jax.nn.one_hot(state, SYMBOL_COUNT))

    def step(
        self, state: Int[Array, " agent"], action: Int[Array, " agent"], key: PRNGKeyArray
    ) -> tuple[Int[Array, " agent"], Outcome]:
        reward = (action == state).astype(float)
        return self.reset(key), Outcome(reward, measures={"score": reward.mean()})
