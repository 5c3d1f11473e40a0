"""A diagnostic task in which agents must compare real numbers."""

import jax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from reticent.config.task_settings import TaskSettings
from reticent.graph import Graph
from reticent.tasks.base import AbstractTask, Discrete, Outcome, View

AGENT_COUNT = 4


class HighestBid(AbstractTask):
    """Each of 4 agents observes a uniform bid in [0, 1], and must select 1 if it is the highest, and else 0.

    The state is the bids, which are constant in an episode. A correct action is rewarded with 1.

    Reference, in `score`, the fraction of the actions that are correct:
        Optimum: 1.
        Best silent: a bid b is the highest with probability b^3, so an agent selects 1 above t = 2^(-1/3).
            The integral of max(b^3, 1 - b^3) is t + 1/4 - t^4 / 2 = 0.845.
        Sufficient usage: every agent sends its bid to all peers at the first of 10 steps, 0.1.
    """

    graph: Graph
    actions = Discrete(2)
    horizon = 10
    headline = "score"

    def __init__(self, settings: TaskSettings) -> None:
        self.graph = Graph.complete(AGENT_COUNT)

    def reset(self, key: PRNGKeyArray) -> Float[Array, " agent"]:
        return jax.random.uniform(key, (AGENT_COUNT,))

    def observe(self, state: Float[Array, " agent"]) -> View:
        return View(state[:, None])

    def step(
        self, state: Float[Array, " agent"], action: Int[Array, " agent"], key: PRNGKeyArray
    ) -> tuple[Float[Array, " agent"], Outcome]:
        reward = (action == (state == state.max())).astype(float)
        return state, Outcome(reward, measures={"score": reward.mean()})
