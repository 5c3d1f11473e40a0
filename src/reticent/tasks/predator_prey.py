"""IC3Net's predator-prey (Singh et al. 2019), in its default mode: hunters search a grid for a fixed prey."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from reticent.config.task_settings import PredatorPreySettings
from reticent.graph import Graph
from reticent.tasks.base import AbstractTask, Discrete, Outcome, View
from reticent.tasks.render_layouts import RenderLayout


class Variant(NamedTuple):
    """The number of hunters, the cells along a side of the grid, the vision radius and the time limit."""

    hunter_count: int
    side: int
    vision: int
    horizon: int


VARIANTS = {"easy": Variant(3, 5, 0, 20), "medium": Variant(5, 10, 1, 40), "hard": Variant(10, 20, 1, 80)}
MOVES = np.array([[-1, 0], [0, 1], [1, 0], [0, -1], [0, 0]])
"""Up, right, down, left and stay, as offsets of the row and the column."""
STEP_PENALTY = 0.05


class PredatorPreyState(eqx.Module):
    """The row and column of each hunter and of the prey, and the number of steps so far."""

    position: Int[Array, "agent 2"]
    prey: Int[Array, " 2"]
    step_count: Int[Array, ""]

    @property
    def has_arrived(self) -> Bool[Array, "... agent"]:
        return (self.position == self.prey[..., None, :]).all(-1)


class PredatorPrey(AbstractTask):
    """A hunter pays `STEP_PENALTY` until it is on the prey, where it stays. The episode ends when all are."""

    graph: Graph
    actions = Discrete(len(MOVES))
    verdicts = ("success",)
    scores = ("steps_taken",)
    headline = "steps_taken"

    def __init__(self, settings: PredatorPreySettings) -> None:
        hunter_count, self.side, vision, self.horizon = VARIANTS[settings.difficulty]
        self.graph = Graph.complete(hunter_count)
        self.vision_offsets = np.indices((2 * vision + 1,) * 2).reshape(2, -1).T - vision

    def reset(self, key: PRNGKeyArray) -> PredatorPreyState:
        # Sampling without replacement: each draw is a rank among the cells that are still free.
        count = self.graph.agent_count + 1
        cells = jax.random.randint(key, (count,), 0, self.side**2 - np.arange(count))
        for index in reversed(range(count - 1)):
            cells += (np.arange(count) > index) & (cells >= cells[index])
        points = jnp.stack(jnp.divmod(cells, self.side), -1)
        return PredatorPreyState(points[1:], points[0], jnp.int32(0))

    def observe(self, state: PredatorPreyState) -> View:
        """Observe the own row and column, and the prey and hunters in each visible cell.

        The original also has the index of each visible cell, which the row and column determine.
        """
        visible = state.position[:, None] + self.vision_offsets
        coordinates = jax.nn.one_hot(state.position, self.side).reshape(self.graph.agent_count, -1)
        hunter_counts = (visible[:, :, None] == state.position).all(-1).sum(-1)
        observation = jnp.hstack([coordinates, (visible == state.prey).all(-1), hunter_counts])
        prey_offset = (state.prey - state.position) / self.side
        return View(
            observation,
            legal=~state.has_arrived[:, None] | ~MOVES.any(-1),
            hints=jnp.hstack([prey_offset, abs(prey_offset)]),
        )

    def step(
        self, state: PredatorPreyState, action: Int[Array, " agent"], key: PRNGKeyArray
    ) -> tuple[PredatorPreyState, Outcome]:
        moves = jnp.asarray(MOVES)[action] * ~state.has_arrived[:, None]
        position = jnp.clip(state.position + moves, 0, self.side - 1)
        state = PredatorPreyState(position, state.prey, state.step_count + 1)
        success = state.has_arrived.all()
        metrics = {"success": success, "steps_taken": state.step_count.astype(float)}
        return state, Outcome(-STEP_PENALTY * ~state.has_arrived, success, metrics)

    def make_render_layout(self, states: PredatorPreyState) -> RenderLayout:
        return RenderLayout(
            positions=(np.asarray(states.position)[..., ::-1] + 0.5) / self.side,
            agent_radius=0.3 / self.side,
            legend="green: the prey",
            target_positions=(np.asarray(states.prey)[:, None, ::-1] + 0.5) / self.side,
        )
