"""A diagnostic task with continuous actions, whose messages must carry real values."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from reticent.config.task_settings import TaskSettings
from reticent.graph import Graph
from reticent.ops import tree_where
from reticent.tasks.base import AbstractTask, Continuous, Outcome, View

AGENT_COUNT = 4
DIMENSION_COUNT = 2
TARGET_DURATION = 5
COORDINATE_VARIANCE = 1 / 3
"""The variance of the uniform distribution on [-1, 1]."""


class TargetTrackingState(eqx.Module):
    """The current target.

    Attributes:
        target: Its coordinates, each in [-1, 1].
        age: The number of steps since it was drawn.
    """

    target: Float[Array, " dimension"]
    age: Int[Array, ""]


class TargetTracking(AbstractTask):
    """Agent 0 observes a uniform point of [-1, 1]^2, drawn every 5 steps. The other 3 must output it.

    Agent 0 also observes its role and whether the point is new. All other observations are zero. Each of the
    3 is rewarded with 1 - (the mean squared error of its action) / (the variance of a coordinate).

    Reference, in `score`, their mean reward:
        Optimum: 1.
        Best silent: 0, for the action (0, 0), whose mean squared error is the variance.
        Sufficient usage: agent 0 sends each new point to each of them, 3 / (5 steps x 12 links) = 0.05.
    """

    graph: Graph
    actions = Continuous(DIMENSION_COUNT)
    horizon = 20
    headline = "score"

    def __init__(self, settings: TaskSettings) -> None:
        self.graph = Graph.complete(AGENT_COUNT)

    def reset(self, key: PRNGKeyArray) -> TargetTrackingState:
        target = jax.random.uniform(key, (DIMENSION_COUNT,), minval=-1.0, maxval=1.0)
        return TargetTrackingState(target, jnp.zeros((), int))

    def observe(self, state: TargetTrackingState) -> View:
        features = jnp.append(state.target, jnp.array([True, state.age == 0]))
        return View(jnp.zeros((AGENT_COUNT, len(features))).at[0].set(features))

    def step(
        self, state: TargetTrackingState, action: Float[Array, "agent dimension"], key: PRNGKeyArray
    ) -> tuple[TargetTrackingState, Outcome]:
        squared_error = jnp.square(jnp.clip(action, -1.0, 1.0) - state.target).mean(-1)
        reward = (1 - squared_error / COORDINATE_VARIANCE).at[0].set(0.0)
        aged_state = TargetTrackingState(state.target, state.age + 1)
        next_state = tree_where(aged_state.age == TARGET_DURATION, self.reset(key), aged_state)
        return next_state, Outcome(reward, measures={"score": reward[1:].mean()})
