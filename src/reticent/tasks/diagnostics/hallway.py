"""A diagnostic task with a sparse team reward: Hallway, from NDQ (Wang et al., 2020)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from reticent.config.task_settings import TaskSettings
from reticent.graph import Graph
from reticent.tasks.base import AbstractTask, Discrete, Outcome, View

CORRIDOR_LENGTHS = (4, 6, 8)
AGENT_COUNT = len(CORRIDOR_LENGTHS)
DISPLACEMENTS = (0, -1, 1)
"""The actions: stay, move toward the goal, or move away from it."""
SUCCESS_REWARD = 10.0


class Hallway(AbstractTask):
    """Three agents, in corridors of 4, 6 and 8 cells, must enter the common goal, cell 0, at the same step.

    The state is each agent's cell. It starts uniform in its corridor, and only that agent observes it. The
    episode terminates when any agent enters the goal, with a team reward of 10 if all do and 0 otherwise.

    Reference, in `success`:
        Optimum: 1.
        Best silent: 1. An agent with memory counts steps: it moves to cell 1, stays, and enters at step 8.
            Messages only shorten the episode. Without memory, the best deterministic policy always moves
            toward the goal, and succeeds if all start in the same cell: 4 / (4 x 6 x 8) = 0.021. A local
            search over stochastic policies without memory converges to the same policy.
        Sufficient usage: 0.
        Random play: the sum over steps of the product of the agents' first-passage probabilities, 0.00039.
    """

    graph: Graph
    actions = Discrete(len(DISPLACEMENTS))
    horizon = 20
    verdicts = ("success",)
    headline = "success"

    def __init__(self, settings: TaskSettings) -> None:
        self.graph = Graph.complete(AGENT_COUNT)

    def reset(self, key: PRNGKeyArray) -> Int[Array, " agent"]:
        return jax.random.randint(key, (AGENT_COUNT,), 1, jnp.array(CORRIDOR_LENGTHS) + 1)

    def observe(self, state: Int[Array, " agent"]) -> View:
        return View(jax.nn.one_hot(state, max(CORRIDOR_LENGTHS) + 1))

    def step(
        self, state: Int[Array, " agent"], action: Int[Array, " agent"], key: PRNGKeyArray
    ) -> tuple[Int[Array, " agent"], Outcome]:
        cells = jnp.clip(state + jnp.array(DISPLACEMENTS)[action], 0, jnp.array(CORRIDOR_LENGTHS))
        success = (cells == 0).all()
        reward = jnp.full(AGENT_COUNT, success * SUCCESS_REWARD / AGENT_COUNT)
        return cells, Outcome(reward, ended=(cells == 0).any(), measures={"success": success})
