"""A grid world with image observations. Each agent's map shows its partner's treasure, and not its own.

reticent train examples/treasure.py:Treasure
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from reticent import AbstractTask, Discrete, Outcome, View

SIDE = 5
MOVES = np.array([[0, 0], [-1, 0], [1, 0], [0, -1], [0, 1]])
CORNERS = (SIDE - 1) * np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
COLORS = np.uint8([[31, 95, 168], [217, 115, 13]])


class State(NamedTuple):
    position: jax.Array
    treasure: jax.Array
    step_count: jax.Array


class Treasure(AbstractTask):
    """Both agents start in the center, and earn `value` for ending on their own treasure, in a corner.

    A corner is four moves away, so the optimum is `success` 1. Without messages it is 1/4.
    """

    actions = Discrete(len(MOVES))
    horizon = SIDE
    scores = ("success",)

    def __init__(self, value: float | np.ndarray = 1.0) -> None:
        self.value = value

    def reset(self, key: jax.Array) -> State:
        return State(jnp.full((2, 2), SIDE // 2), jax.random.choice(key, CORNERS, (2,)), jnp.int32(0))

    def observe(self, state: State) -> View:
        cells = jnp.stack([state.position, state.treasure[::-1]], axis=-1)
        rows, columns = (jax.nn.one_hot(cells[:, axis], SIDE, axis=1) for axis in (0, 1))
        image = rows[:, :, None] * columns[:, None]
        return View({"map": image, "time": jnp.full((2, 1), state.step_count / SIDE)})

    def step(self, state: State, action: jax.Array, key: jax.Array) -> tuple[State, Outcome]:
        position = jnp.clip(state.position + jnp.asarray(MOVES)[action], 0, SIDE - 1)
        is_found = (position == state.treasure).all(-1) & (state.step_count == self.horizon - 1)
        next_state = State(position, state.treasure, state.step_count + 1)
        return next_state, Outcome(self.value * is_found, measures={"success": is_found.mean()})

    def render(self, state: State) -> np.ndarray:
        """Draw each agent's treasure as a half cell, and the agent as a small square, in its color."""
        image = np.full((8 * SIDE, 8 * SIDE, 3), 240, np.uint8)
        for agent, color in enumerate(COLORS):
            row, column = 8 * state.treasure[agent] + [0, 4 * agent]
            image[row : row + 8, column : column + 4] = color // 2 + 120
            row, column = 8 * state.position[agent] + [3, 1 + 4 * agent]
            image[row : row + 2, column : column + 2] = color
        return image
