"""A task of your own: each walker's goal is known only to the next agent round a ring.

reticent check examples/lookout.py:Lookout
reticent train examples/lookout.py:Lookout --args walkers=6
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from reticent import AbstractTask, Discrete, Graph, Outcome, View

CELLS = 5


class State(NamedTuple):
    place: jax.Array
    goal: jax.Array


class Lookout(AbstractTask):
    actions = Discrete(3)  # left, stay, right
    horizon = 10
    verdicts = ("success",)

    def __init__(self, walkers: int = 4, both_ways: bool = False) -> None:
        self.walkers = walkers
        backward = np.roll(np.eye(walkers), -1, axis=1)
        self.graph = Graph.from_adjacency(backward + both_ways * backward.T)

    def reset(self, key: jax.Array) -> State:
        return State(*jax.random.randint(key, (2, self.walkers), 0, CELLS))

    def observe(self, state: State) -> View:
        """Each walker sees its cell and the goal of the walker behind it, whose link is marked."""
        goal_behind = jnp.roll(state.goal, 1)
        observation = jnp.hstack([jax.nn.one_hot(cell, CELLS) for cell in (state.place, goal_behind)])
        behind = (jnp.arange(self.walkers)[:, None] - 1) % self.walkers
        return View(observation, links=(self.graph.peer == behind)[..., None])

    def step(self, state: State, action: jax.Array, key: jax.Array) -> tuple[State, Outcome]:
        place = jnp.clip(state.place + action - 1, 0, CELLS - 1)
        at_goal = place == state.goal
        return State(place, state.goal), Outcome(at_goal.astype(float), measures={"success": at_goal.all()})
