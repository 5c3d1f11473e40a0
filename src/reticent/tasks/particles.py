"""The multi-agent particle environment (MPE, Lowe et al. 2017), with the constants of Ding et al. (2020)."""

import abc
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from reticent.config.task_settings import NavigationSettings, PursuitSettings
from reticent.graph import Graph
from reticent.ops import softplus
from reticent.tasks.base import AbstractTask, Discrete, Outcome, View
from reticent.tasks.render_layouts import Points, RenderLayout

TIME_STEP = 0.1
DAMPING = 0.25
THRUST = 5.0
CONTACT_STIFFNESS = 100.0
CONTACT_MARGIN = 0.001
ACTION_DIRECTIONS = np.array([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]])
VISIBLE_COUNT = 3
"""The number of nearest targets, and of nearest agents, that an agent observes."""
DISTANCE_PER_HOP = 0.5


class ParticleState(eqx.Module):
    """The agents and their targets, which are landmarks or prey.

    Attributes:
        position: The agents' positions.
        velocity: The agents' velocities.
        targets: The targets' positions.
        target_velocity: The prey's velocities, or None for landmarks.
    """

    position: Float[Array, "agent 2"]
    velocity: Float[Array, "agent 2"]
    targets: Float[Array, "target 2"]
    target_velocity: Float[Array, "target 2"] | None = None


class AbstractParticleTask(AbstractTask):
    """Agents must reach every target without colliding.

    Attributes:
        agent_radius: The radius of every agent.
        capture_radius: The distance from an agent within which a target counts as reached.
        reward_variant: The setting `reading`; see `compute_outcome`.
    """

    graph: Graph
    actions = Discrete(len(ACTION_DIRECTIONS))
    horizon = 40
    max_hops = 6
    agent_radius: ClassVar[float]
    capture_radius: ClassVar[float]

    def __init__(self, settings: NavigationSettings | PursuitSettings) -> None:
        self.graph = Graph.complete(settings.agents)
        self.reward_variant = settings.reading

    def observe(self, state: ParticleState) -> View:
        """Observe the agent's velocity and position, and the offsets of the nearest targets and agents."""
        target_offsets = compute_offsets(state.position, state.targets)
        agent_offsets = compute_offsets(state.position, state.position)
        target_distances = compute_norms(target_offsets)
        agent_distances = compute_pairwise_distances(state.position)
        visible_target_count = min(VISIBLE_COUNT, len(state.targets))
        visible_agent_count = min(VISIBLE_COUNT, self.graph.agent_count - 1)
        nearest_targets, _ = select_nearest(target_offsets, target_distances, visible_target_count)
        nearest_agents, visible_mask = select_nearest(agent_offsets, agent_distances, visible_agent_count)
        return View(
            jnp.concatenate([state.velocity, state.position, nearest_targets, nearest_agents], axis=-1),
            links=jnp.stack([visible_mask, *(agent_offsets * visible_mask)], axis=-1),
            hints=self.compute_privileged_features(state, target_distances, agent_distances),
        )

    @abc.abstractmethod
    def compute_privileged_features(
        self,
        state: ParticleState,
        target_distances: Float[Array, "agent target"],
        agent_distances: Float[Array, "agent agent"],
    ) -> Float[Array, "agent hint"]:
        """Compute the features that only critics observe (`View.hints`).

        Args:
            state: The current state.
            target_distances: The distance from each agent to each target.
            agent_distances: The result of `compute_pairwise_distances`.
        """

    def distances(self, state: ParticleState) -> Float[Array, "agent agent"]:
        return compute_pairwise_distances(state.position) / DISTANCE_PER_HOP

    def move_agents(
        self, state: ParticleState, action: Int[Array, " agent"]
    ) -> tuple[Float[Array, "agent 2"], Float[Array, "agent 2"]]:
        """Return the agents' next positions and velocities, under the thrust of `action` and soft contacts.

        Agents at exactly the same position in `state` exert no force on each other.
        """
        distances = compute_pairwise_distances(state.position)
        penetration = softplus((2 * self.agent_radius - distances) / CONTACT_MARGIN)
        safe_distances = jnp.where(distances > 0, distances, 1)
        force_per_offset = CONTACT_STIFFNESS * CONTACT_MARGIN * penetration / safe_distances
        contact_force = -(compute_offsets(state.position, state.position) * force_per_offset).sum(-1).T
        thrust_force = THRUST * jnp.asarray(ACTION_DIRECTIONS)[action]
        return integrate_motion(state.position, state.velocity, thrust_force + contact_force)

    def compute_outcome(self, state: ParticleState) -> Outcome:
        """Compute the team reward of `state`, split evenly among the agents, and its metrics.

        The reward is -D_t - K in variant A, -D_t - K - U in B, and -D_a - K - U in C. D_t sums each
        target's distance to the nearest agent, and D_a each agent's distance to the nearest target. K counts
        colliding pairs, and U unreached targets. The primary metric counts reached targets.
        """
        target_distances = compute_norms(compute_offsets(state.position, state.targets))
        collision_count = (compute_pairwise_distances(state.position) < 2 * self.agent_radius).sum() / 2
        unreached_count = (target_distances.min(0) >= self.capture_radius).sum()
        distance_sum = target_distances.min(1 if self.reward_variant == "C" else 0).sum()
        team_reward = -distance_sum - collision_count
        if self.reward_variant != "A":
            team_reward -= unreached_count
        metrics = {str(self.headline): len(state.targets) - unreached_count, "collisions": collision_count}
        agent_count = self.graph.agent_count
        return Outcome(jnp.full(agent_count, team_reward / agent_count), measures=metrics)

    def make_render_layout(self, states: ParticleState) -> RenderLayout:
        positions, targets = np.asarray(states.position), np.asarray(states.targets)
        world_size = 2.2 * max(abs(positions).max(), abs(targets).max())
        offsets = positions[:, None] - positions[:, :, None]
        distances = np.linalg.norm(offsets, axis=-1)

        def project_points(points: Points) -> Points:
            return 0.5 + points * [1, -1] / world_size

        return RenderLayout(
            positions=project_points(positions),
            agent_radius=self.agent_radius / world_size,
            legend="green: a target; red: a collision",
            highlight_mask=(distances < 2 * self.agent_radius).sum(-1) > 1,  # Each agent overlaps itself.
            target_positions=project_points(targets),
        )


def compute_offsets(
    origins: Float[Array, "origin 2"], points: Float[Array, "point 2"]
) -> Float[Array, "2 origin point"]:
    """Compute the vector from each of `origins` to each of `points`."""
    return points.T[:, None, :] - origins.T[:, :, None]


def compute_norms(offsets: Float[Array, "2 origin point"]) -> Float[Array, "origin point"]:
    """Compute the Euclidean norm of each of `offsets`."""
    return jnp.sqrt(offsets[0] ** 2 + offsets[1] ** 2)


def compute_pairwise_distances(positions: Float[Array, "agent 2"]) -> Float[Array, "agent agent"]:
    """Compute the distances between `positions`, with infinity on the diagonal."""
    distances = compute_norms(compute_offsets(positions, positions))
    return jnp.where(np.eye(len(positions), dtype=bool), jnp.inf, distances)


def integrate_motion(position: Array, velocity: Array, force: Array) -> tuple[Array, Array]:
    """Advance `position` and `velocity` by one damped semi-implicit Euler step, with `force` on unit mass."""
    next_velocity = (1 - DAMPING) * velocity + TIME_STEP * force
    return position + TIME_STEP * next_velocity, next_velocity


def select_nearest(
    offsets: Float[Array, "2 origin point"], distances: Float[Array, "origin point"], count: int
) -> tuple[Float[Array, "origin feature"], Bool[Array, "origin point"]]:
    """Select each origin's `count` nearest points. Ties go to the lower index.

    On a CPU, `count` passes of `min` are much faster than a sort.

    Args:
        offsets: The vector from each origin to each point.
        distances: The distances to rank by.
        count: The number of points to select.

    Returns:
        Their concatenated (x, y) offsets, nearest first, and the mask of the selected points.
    """
    index = jnp.arange(distances.shape[-1])
    selected_mask = jnp.zeros(distances.shape, bool)
    selected_offsets = []
    for _ in range(count):
        remaining_distances = jnp.where(selected_mask, jnp.inf, distances)
        is_minimum = remaining_distances == remaining_distances.min(-1, keepdims=True)
        nearest_index = jnp.where(is_minimum, index, len(index)).min(-1, keepdims=True)
        nearest_offset = jnp.take_along_axis(offsets, nearest_index[None], axis=-1, mode="clip")
        selected_offsets.append(nearest_offset[..., 0].T)
        selected_mask |= index == nearest_index
    return jnp.concatenate(selected_offsets, axis=-1), selected_mask
