"""A diagnostic task whose messages are rare, and expire after one step."""

import jax
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from reticent.config.task_settings import TaskSettings
from reticent.graph import Graph
from reticent.tasks.base import AbstractTask, Discrete, Outcome, View

AGENT_COUNT = 5
ALARM_PROBABILITY = 0.02


class RareAlarm(AbstractTask):
    """At each step, each of 5 agents observes an alarm with probability 0.02. All must select 1 if any does.

    The state is the mask of the agents with an alarm. A correct action is rewarded with 1.

    Reference, in `score`, the fraction of the actions that are correct:
        Optimum: 1.
        Best silent: an agent follows its own alarm, and fails if only others have one,
            1 - 0.98 x (1 - 0.98^4) = 0.924.
        Sufficient usage: an agent with an alarm sends to all peers, 0.02.
    """

    graph: Graph
    actions = Discrete(2)
    horizon = 20
    headline = "score"

    def __init__(self, settings: TaskSettings) -> None:
        self.graph = Graph.complete(AGENT_COUNT)

    def reset(self, key: PRNGKeyArray) -> Bool[Array, " agent"]:
        return jax.random.bernoulli(key, ALARM_PROBABILITY, (AGENT_COUNT,))

    def observe(self, state: Bool[Array, " agent"]) -> View:
        return View(state[:, None].astype(float))

    def step(
        self, state: Bool[Array, " agent"], action: Int[Array, " agent"], key: PRNGKeyArray
    ) -> tuple[Bool[Array, " agent"], Outcome]:
        reward = (action == state.any()).astype(float)
        return self.reset(key), Outcome(reward, measures={"score": reward.mean()})
