"""A swarm at constant density, whose neighbors change as it drifts. Distances are in radio ranges."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from reticent.config.task_settings import SwarmSettings
from reticent.neighbors import MovingGraph, NeighborTable
from reticent.tasks.base import AbstractTask, Discrete, Outcome, View
from reticent.tasks.render_layouts import RenderLayout

DIRECTION_COUNT = 4
SENSING_PROBABILITY = 0.2
MEAN_NEIGHBOR_COUNT = 6.0
"""Away from the walls."""
SLOT_COUNT = 12
SPEED = 0.1


class SwarmState(eqx.Module):
    """The agents, and the wind of one step.

    Attributes:
        position: Each agent's position in a square.
        velocity: Its displacement in a step.
        wind: The wind's direction.
        is_sensing: Which agents measure the wind in this step.
        neighbors: The peers within distance 1.
    """

    position: Float[Array, "agent 2"]
    velocity: Float[Array, "agent 2"]
    wind: Int[Array, ""]
    is_sensing: Bool[Array, " agent"]
    neighbors: NeighborTable


class Swarm(AbstractTask):
    """Each agent earns 1 for facing the wind, which has a new direction at every step.

    A random fifth of the agents measure it. Without messages the others can only guess, so the best accuracy
    is 0.2 + 0.8 / 4 = 0.4. The metric `informed` is the fraction that measures it or has a peer that does.
    With one round of messages the best accuracy is 0.25 + 0.75 `informed`, and a fifth of the agents send.
    """

    graph: MovingGraph
    actions = Discrete(DIRECTION_COUNT)
    horizon = 20
    headline = "accuracy"

    def __init__(self, settings: SwarmSettings) -> None:
        self.graph = MovingGraph.create(settings.agents, SLOT_COUNT)
        self.extent = math.sqrt(settings.agents * math.pi / MEAN_NEIGHBOR_COUNT)

    def reset(self, key: PRNGKeyArray) -> SwarmState:
        position_key, heading_key, wind_key = jax.random.split(key, 3)
        agent_count = self.graph.agent_count
        position = self.extent * jax.random.uniform(position_key, (agent_count, 2))
        heading = 2 * np.pi * jax.random.uniform(heading_key, (agent_count,))
        velocity = SPEED * jnp.stack([jnp.cos(heading), jnp.sin(heading)], -1)
        return self._make_state(position, velocity, NeighborTable.create(agent_count, SLOT_COUNT), wind_key)

    def observe(self, state: SwarmState) -> View:
        observation = state.is_sensing[:, None] * jax.nn.one_hot(state.wind, DIRECTION_COUNT)
        return View(observation, neighbors=state.neighbors)

    def step(
        self, state: SwarmState, action: Int[Array, " agent"], key: PRNGKeyArray
    ) -> tuple[SwarmState, Outcome]:
        reward = (action == state.wind).astype(float)
        is_informed = state.is_sensing | state.neighbors.gather_peers(state.is_sensing).any(-1)
        position = state.position + state.velocity
        reflected = self.extent - abs(self.extent - abs(position))
        velocity = jnp.where((position < 0) | (position > self.extent), -state.velocity, state.velocity)
        next_state = self._make_state(reflected, velocity, state.neighbors, key)
        return next_state, Outcome(
            reward, measures={"accuracy": reward.mean(), "informed": is_informed.mean()}
        )

    def make_render_layout(self, states: SwarmState) -> RenderLayout:
        positions = 0.06 + 0.88 * np.asarray(states.position) / self.extent
        return RenderLayout(
            positions, 0.08 / self.extent, "red: measures the wind", np.asarray(states.is_sensing)
        )

    def _make_state(
        self, position: Array, velocity: Array, neighbors: NeighborTable, key: PRNGKeyArray
    ) -> SwarmState:
        wind_key, sensing_key = jax.random.split(key)
        wind = jax.random.randint(wind_key, (), 0, DIRECTION_COUNT)
        is_sensing = jax.random.bernoulli(sensing_key, SENSING_PROBABILITY, position.shape[:1])
        return SwarmState(position, velocity, wind, is_sensing, neighbors.update(position, 1.0, self.extent))
