"""A diagnostic task with one fact to remember."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from reticent.config.task_settings import TaskSettings
from reticent.graph import Graph
from reticent.tasks.base import AbstractTask, Discrete, Outcome, View

AGENT_COUNT = 4
GOAL_COUNT = 4


class GoalRecallState(eqx.Module):
    """The goal of one episode.

    Attributes:
        goal: The action that is rewarded.
        is_visible: Whether agent 0 observes it. True only at the first step.
    """

    goal: Int[Array, ""]
    is_visible: Bool[Array, ""]


class GoalRecall(AbstractTask):
    """Agent 0 observes one of 4 goals, at the first step only. The other 3 must select it at every step.

    All other observations are zero. Each of the 3 is rewarded with 1 for a correct action.

    Reference, in `score`, the fraction of their actions that are correct:
        Optimum: 1.
        Best silent: 1/4, because the goal is uniform and they never observe it.
        Sufficient usage: agent 0 sends to each of them once, 3 / (20 steps x 12 links) = 0.0125.
    """

    graph: Graph
    actions = Discrete(GOAL_COUNT)
    horizon = 20
    headline = "score"

    def __init__(self, settings: TaskSettings) -> None:
        self.graph = Graph.complete(AGENT_COUNT)

    def reset(self, key: PRNGKeyArray) -> GoalRecallState:
        return GoalRecallState(jax.random.randint(key, (), 0, GOAL_COUNT), jnp.array(True))

    def observe(self, state: GoalRecallState) -> View:
        visible_goal = jax.nn.one_hot(state.goal, GOAL_COUNT) * state.is_visible
        return View(jnp.zeros((AGENT_COUNT, GOAL_COUNT)).at[0].set(visible_goal))

    def step(
        self, state: GoalRecallState, action: Int[Array, " agent"], key: PRNGKeyArray
    ) -> tuple[GoalRecallState, Outcome]:
        reward = (action == state.goal).astype(float).at[0].set(0.0)
        next_state = GoalRecallState(state.goal, jnp.array(False))
        return next_state, Outcome(reward, measures={"score": reward[1:].mean()})
