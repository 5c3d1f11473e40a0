"""Predator-prey: the agents pursue three faster prey, which follow a scripted escape policy."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from reticent.tasks.base import Outcome
from reticent.tasks.particles import (
    AbstractParticleTask,
    ParticleState,
    compute_norms,
    compute_offsets,
    integrate_motion,
    select_nearest,
)

PREY_COUNT = 3
PREY_THRUST = 7.0
BOUNDARY = 0.8
BOUNDARY_GAIN = 2.0
"""The restoring force on a prey with a coordinate beyond `BOUNDARY`, relative to `PREY_THRUST`."""


class Pursuit(AbstractParticleTask):
    """The targets are prey. A caught prey stays in the episode, and flees again when it is released."""

    agent_radius = 0.04
    capture_radius = 0.09
    headline = "caught"

    def reset(self, key: PRNGKeyArray) -> ParticleState:
        points = jax.random.uniform(key, (self.graph.agent_count + PREY_COUNT, 2), minval=-1)
        position, prey_position = points[:-PREY_COUNT], points[-PREY_COUNT:]
        return ParticleState(position, jnp.zeros_like(position), prey_position, jnp.zeros_like(prey_position))

    def step(
        self, state: ParticleState, action: Int[Array, " agent"], key: PRNGKeyArray
    ) -> tuple[ParticleState, Outcome]:
        assert state.target_velocity is not None
        position, velocity = self.move_agents(state, action)
        prey_force = self.compute_prey_force(state)
        prey_position, prey_velocity = integrate_motion(state.targets, state.target_velocity, prey_force)
        next_state = ParticleState(position, velocity, prey_position, prey_velocity)
        return next_state, self.compute_outcome(next_state)

    def compute_prey_force(self, state: ParticleState) -> Float[Array, "prey 2"]:
        """Compute the force on each prey of `state`: away from the nearest agent, and back from the boundary.

        Each term acts along one axis. A caught prey has no force.
        """
        agent_offsets = compute_offsets(state.targets, state.position)
        nearest_offset, _ = select_nearest(agent_offsets, compute_norms(agent_offsets), 1)
        escape = -nearest_offset
        distance = jnp.linalg.norm(escape, axis=-1, keepdims=True)
        # On an exact diagonal no axis dominates, and the original uses the y component of the unit vector.
        is_diagonal = abs(escape) == abs(escape[:, ::-1])
        diagonal_term = is_diagonal * jnp.array([0, 1]) * escape / jnp.maximum(distance, self.capture_radius)
        boundary_term = (
            BOUNDARY_GAIN * _get_dominant_direction(state.targets) * (abs(state.targets) > BOUNDARY)
        )
        direction = _get_dominant_direction(escape) + diagonal_term - boundary_term
        return PREY_THRUST * direction * (distance > self.capture_radius)

    def compute_privileged_features(
        self,
        state: ParticleState,
        target_distances: Float[Array, "agent target"],
        agent_distances: Float[Array, "agent agent"],
    ) -> Float[Array, "agent hint"]:
        """Compute each agent's features for the critic.

        They are each prey's distance to its nearest agent (sorted), the agent's distances to the nearest
        prey and to the nearest agent, and the velocity of that prey.
        """
        assert state.target_velocity is not None
        nearest_prey = target_distances.argmin(1)
        prey_distances = jnp.broadcast_to(jnp.sort(target_distances.min(0)), target_distances.shape)
        distances = jnp.column_stack([prey_distances, target_distances.min(1), agent_distances.min(1)])
        return jnp.column_stack([5 * distances - 1, state.target_velocity[nearest_prey]])


def _get_dominant_direction(vectors: Float[Array, "prey 2"]) -> Float[Array, "prey 2"]:
    """Return the signed unit vector along each vector's larger component, or 0 on a tie."""
    return jnp.sign(vectors) * (abs(vectors) > abs(vectors[:, ::-1]))
