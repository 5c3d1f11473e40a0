"""Cooperative navigation (MPE's "spread"): N agents cover N landmarks."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from reticent.tasks.base import Outcome
from reticent.tasks.particles import (
    TIME_STEP,
    AbstractParticleTask,
    ParticleState,
    compute_norms,
    compute_offsets,
)

MIN_LANDMARK_SPACING = 0.22


class _SamplerState(NamedTuple):
    """The loop state of the rejection sampler for landmarks.

    Attributes:
        landmarks: The landmarks' positions, of which the first `accepted_count` are final.
        accepted_count: The number of accepted landmarks.
        first_check_index: The first landmark that the next candidate is compared with.
        draw_count: The number of points drawn so far, including the agents' positions.
    """

    landmarks: Float[Array, "target 2"]
    accepted_count: Int[Array, ""]
    first_check_index: Int[Array, ""]
    draw_count: Int[Array, ""]


class Navigation(AbstractParticleTask):
    """The targets are fixed landmarks, one per agent."""

    agent_radius = 0.05
    capture_radius = 0.1
    headline = "covered"

    def reset(self, key: PRNGKeyArray) -> ParticleState:
        return self.make_initial_state(
            lambda draw_index: jax.random.uniform(jax.random.fold_in(key, draw_index), (2,), minval=-1)
        )

    def make_initial_state(self, draw_point: Callable[[Array], Float[Array, " 2"]]) -> ParticleState:
        """Build the initial state, where `draw_point(n)` is the n-th uniform point in [-1, 1)^2.

        A new landmark is compared with the earlier ones in order, and is redrawn while it is within
        `MIN_LANDMARK_SPACING` of the current one. As in the original, a redrawn landmark is not compared
        again with those before the current one.
        """
        agent_count = self.graph.agent_count
        index = jnp.arange(agent_count)

        def draw_candidate(sampler: _SamplerState) -> _SamplerState:
            candidate = draw_point(sampler.draw_count)
            is_near = jnp.linalg.norm(sampler.landmarks - candidate, axis=-1) <= MIN_LANDMARK_SPACING
            conflict_mask = is_near & (sampler.first_check_index <= index) & (index < sampler.accepted_count)
            return _SamplerState(
                landmarks=sampler.landmarks.at[sampler.accepted_count].set(candidate),
                accepted_count=sampler.accepted_count + ~conflict_mask.any(),
                first_check_index=conflict_mask.argmax(),  # 0 if the candidate is accepted.
                draw_count=sampler.draw_count + 1,
            )

        position = jax.vmap(draw_point)(index)
        zero = jnp.zeros((), int)
        sampler = jax.lax.while_loop(
            lambda sampler: sampler.accepted_count < agent_count,
            draw_candidate,
            _SamplerState(jnp.zeros_like(position), zero, zero, draw_count=zero + agent_count),
        )
        return ParticleState(position, jnp.zeros_like(position), sampler.landmarks)

    def step(
        self, state: ParticleState, action: Int[Array, " agent"], key: PRNGKeyArray
    ) -> tuple[ParticleState, Outcome]:
        position, velocity = self.move_agents(state, action)
        next_state = ParticleState(position, velocity, state.targets)
        return next_state, self.compute_outcome(next_state)

    def compute_privileged_features(
        self,
        state: ParticleState,
        target_distances: Float[Array, "agent target"],
        agent_distances: Float[Array, "agent agent"],
    ) -> Float[Array, "agent hint"]:
        """Compute distances to the nearest agent for the critic.

        Row i has that of landmark i, now and after two steps at constant velocity, and that of agent i.
        """
        predicted_position = state.position + 2 * TIME_STEP * state.velocity
        predicted_distances = compute_norms(compute_offsets(predicted_position, state.targets))
        features = [target_distances.min(0), predicted_distances.min(0), agent_distances.min(1)]
        return 5 * jnp.stack(features, axis=-1) - 1
