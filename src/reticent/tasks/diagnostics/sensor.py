"""A diagnostic task in which one bit on one link has a known value: Sensor, from NDQ (Wang et al., 2020)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from reticent.config.task_settings import TaskSettings
from reticent.graph import Graph
from reticent.tasks.base import AbstractTask, Discrete, Outcome, View

AGENT_COUNT = 3
IDLE, NORTH, EAST, SOUTH, WEST = range(5)
SCAN_COST = 5.0
FIRST_TARGET_REWARD, SECOND_TARGET_REWARD = 20.0, 30.0


class Sensor(AbstractTask):
    """Three sensors, from west to east, locate a target when both of its neighbors scan toward it.

    The first target is always between sensors 0 and 1, and is worth 20. The second is between sensors 1 and
    2 with probability 1/2, drawn at each step, and is worth 30. The state is whether it is present, which
    only sensors 1 and 2 observe. Each sensor observes its index. A scan costs 5, and the team shares the
    reward.

    Reference, in `score`, the team reward per step:
        Optimum: locate the second target if it is present, and else the first, (20 + 10) / 2 = 15.
        Best silent: sensor 0 always scans, in vain if the second target is present, (15 + 10) / 2 = 12.5.
            If it never scans, the score is (20 + 0) / 2 = 10.
        Sufficient usage: sensor 1 sends to sensor 0, one of 6 links, at the first step and whenever the
            state changes, (1 + 9 / 2) / (10 x 6) = 0.092.
    """

    graph: Graph
    actions = Discrete(5)
    horizon = 10
    headline = "score"

    def __init__(self, settings: TaskSettings) -> None:
        self.graph = Graph.complete(AGENT_COUNT)

    def reset(self, key: PRNGKeyArray) -> Bool[Array, ""]:
        return jax.random.bernoulli(key)

    def observe(self, state: Bool[Array, ""]) -> View:
        detects_second_target = state & (jnp.arange(AGENT_COUNT) > 0)
        return View(jnp.column_stack([jnp.eye(AGENT_COUNT), detects_second_target]))

    def step(
        self, state: Bool[Array, ""], action: Int[Array, " agent"], key: PRNGKeyArray
    ) -> tuple[Bool[Array, ""], Outcome]:
        locates_first = (action[0] == EAST) & (action[1] == WEST)
        locates_second = state & (action[1] == EAST) & (action[2] == WEST)
        target_reward = FIRST_TARGET_REWARD * locates_first + SECOND_TARGET_REWARD * locates_second
        score = target_reward - SCAN_COST * (action != IDLE).sum()
        return self.reset(key), Outcome(jnp.full(AGENT_COUNT, score / AGENT_COUNT), measures={"score": score})
