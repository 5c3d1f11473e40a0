"""A diagnostic task that needs aggregation over many senders."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from reticent.config.task_settings import TaskSettings
from reticent.graph import Graph
from reticent.tasks.base import AbstractTask, Discrete, Outcome, View

SENDER_COUNT = 7
AGENT_COUNT = SENDER_COUNT + 1


class MajorityBit(AbstractTask):
    """Seven agents each observe a private bit, drawn at each step. Agent 0 must select their majority.

    The state is the 7 bits. An observation is one-hot: a bit of 0, a bit of 1, or being agent 0. Agent 0 is
    rewarded with 1 for a correct action, and the others' actions have no effect.

    Reference, in `score`, the fraction of agent 0's actions that are correct:
        Optimum: 1.
        Best silent: 1/2, because both majorities are equally likely.
        Sufficient usage: 7 of the 56 links lead to agent 0, and each is used at the first step and whenever
            its bit changes, 7 x (1 + 9 / 2) / (10 x 56) = 0.069.
    """

    graph: Graph
    actions = Discrete(2)
    horizon = 10
    headline = "score"

    def __init__(self, settings: TaskSettings) -> None:
        self.graph = Graph.complete(AGENT_COUNT)

    def reset(self, key: PRNGKeyArray) -> Bool[Array, " sender"]:
        return jax.random.bernoulli(key, 0.5, (SENDER_COUNT,))

    def observe(self, state: Bool[Array, " sender"]) -> View:
        return View(jax.nn.one_hot(jnp.concatenate([jnp.array([2]), state]), 3))

    def step(
        self, state: Bool[Array, " sender"], action: Int[Array, " agent"], key: PRNGKeyArray
    ) -> tuple[Bool[Array, " sender"], Outcome]:
        majority = state.sum() > SENDER_COUNT // 2
        score = (action[0] == majority).astype(float)
        return self.reset(key), Outcome(jnp.zeros(AGENT_COUNT).at[0].set(score), measures={"score": score})
