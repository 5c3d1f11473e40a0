"""A diagnostic task whose agents have different observations and actions."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from reticent.config.task_settings import TaskSettings
from reticent.graph import Graph
from reticent.ops import tree_where
from reticent.tasks.base import AbstractTask, Discrete, Outcome, View

ROW_COUNT, COLUMN_COUNT = 3, 2
TARGET_DURATION = 10
OBSERVATION_SIZES = 1 + ROW_COUNT, 1 + COLUMN_COUNT, 1, 1
ACTION_COUNTS = 1, 1, ROW_COUNT, ROW_COUNT * COLUMN_COUNT


class ScoutReportState(eqx.Module):
    """One target.

    Attributes:
        cell: Its index in the grid, in row-major order.
        age: The number of steps since it was drawn.
    """

    cell: Int[Array, ""]
    age: Int[Array, ""]


class ScoutReport(AbstractTask):
    """Two scouts observe the row and the column of a target in a 3 x 2 grid, which is drawn every 10 steps.

    Agent 2 must select its row, and agent 3 its cell, for a reward of 1 each. All observe whether the target
    is new. The scouts have one action, and masks pad every observation and action to the largest size.

    Reference, in `score`, the fraction of the two agents' actions that are correct:
        Optimum: 1.
        Best silent: (1/3 + 1/6) / 2 = 1/4.
        Sufficient usage: the row goes to both, and the column to one, 3 / (10 steps x 12 links) = 0.025.
    """

    graph: Graph
    actions = Discrete(max(ACTION_COUNTS))
    horizon = 20
    headline = "score"

    def __init__(self, settings: TaskSettings) -> None:
        self.graph = Graph.complete(len(ACTION_COUNTS))

    def reset(self, key: PRNGKeyArray) -> ScoutReportState:
        return ScoutReportState(jax.random.randint(key, (), 0, ROW_COUNT * COLUMN_COUNT), jnp.zeros((), int))

    def observe(self, state: ScoutReportState) -> View:
        row, column = jnp.divmod(state.cell, COLUMN_COUNT)
        coordinates = jax.nn.one_hot(jnp.array([row, column, -1, -1]), ROW_COUNT)
        return View(
            jnp.column_stack([jnp.full(len(coordinates), state.age == 0), coordinates]),
            sensed=jnp.arange(max(OBSERVATION_SIZES)) < jnp.array(OBSERVATION_SIZES)[:, None],
            legal=jnp.arange(self.actions.size) < jnp.array(ACTION_COUNTS)[:, None],
        )

    def step(
        self, state: ScoutReportState, action: Int[Array, " agent"], key: PRNGKeyArray
    ) -> tuple[ScoutReportState, Outcome]:
        reward = (action == jnp.array([-1, -1, state.cell // COLUMN_COUNT, state.cell])).astype(float)
        aged_state = ScoutReportState(state.cell, state.age + 1)
        next_state = tree_where(aged_state.age == TARGET_DURATION, self.reset(key), aged_state)
        return next_state, Outcome(reward, measures={"score": reward[2:].mean()})
