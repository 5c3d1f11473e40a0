"""Scripted baseline policies for the particle tasks, on a batch of states, in NumPy.

A policy selects a goal for each agent, then the action whose predicted position is nearest to that goal.
"""

import numpy as np
from jaxtyping import Array, Float, Int
from scipy.optimize import linear_sum_assignment

from reticent.tasks.base import ScriptedPolicy
from reticent.tasks.particles import (
    ACTION_DIRECTIONS,
    DAMPING,
    THRUST,
    TIME_STEP,
    VISIBLE_COUNT,
    AbstractParticleTask,
    ParticleState,
)

LOOKAHEAD_SECONDS = 0.2
CLAIM_RADIUS = 0.15
"""`steer_to_unclaimed_target` leaves a target to a visible agent that is nearer and within this distance."""
CLEARANCE_RADII = 2.2
"""The distance that `steer_to_assigned_target` keeps between agents, in agent radii."""
PointBatch = Float[np.ndarray, "episode point 2"]
Actions = Int[np.ndarray, "episode agent"]


def make_scripted_policies(task: AbstractParticleTask) -> dict[str, ScriptedPolicy]:
    """Return the scripted policies for `task`, by name."""
    return {
        "still": lambda states: np.zeros(states.position.shape[:-1], int),
        "nearest": steer_to_nearest_target,
        "local": steer_to_unclaimed_target,
        "assign": lambda states: steer_to_assigned_target(states, task.agent_radius),
    }


def steer_to_nearest_target(states: ParticleState) -> Actions:
    """Steer each agent of `states` to its nearest target."""
    target_index = _compute_distances(states.position, states.targets).argmin(-1)
    return _compute_goal_distances(states, _gather_points(states.targets, target_index)).argmin(-1)


def steer_to_unclaimed_target(states: ParticleState) -> Actions:
    """Steer each agent of `states` by its own observation only.

    The goal is the nearest visible target to which no visible agent is nearer. If there is none, it is the
    visible target farthest from the visible agents, or the agent's own position if all are claimed.
    """
    target_distances = _compute_distances(states.position, states.targets)
    agent_distances = _compute_distances(states.position, states.position)
    visible_targets = target_distances.argsort(-1)[..., :VISIBLE_COUNT]
    visible_agents = agent_distances.argsort(-1)[..., 1 : 1 + VISIBLE_COUNT]
    episode_index = np.arange(len(target_distances))[:, None, None, None]
    # For each visible target: its distance to the nearest visible agent.
    neighbor_distances = target_distances[
        episode_index, visible_agents[..., None], visible_targets[..., None, :]
    ].min(-2)
    is_nearest_agent = np.take_along_axis(target_distances, visible_targets, -1) < neighbor_distances
    has_target = is_nearest_agent.any(-1)
    goal_rank = np.where(has_target, is_nearest_agent.argmax(-1), neighbor_distances.argmax(-1))
    target_index = np.take_along_axis(visible_targets, goal_rank[..., None], -1)[..., 0]
    is_idle = ~has_target & (neighbor_distances.max(-1) <= CLAIM_RADIUS)
    goals = np.where(is_idle[..., None], states.position, _gather_points(states.targets, target_index))
    return _compute_goal_distances(states, goals).argmin(-1)


def steer_to_assigned_target(states: ParticleState, agent_radius: float) -> Actions:
    """Steer by the minimum-cost assignment of agents to targets, which needs the full state.

    Agents choose in index order, and each avoids the planned positions of the others.

    Args:
        states: A batch of states.
        agent_radius: The task's agent radius.
    """
    agent_count = states.position.shape[1]
    targets = states.targets
    if states.target_velocity is not None:
        targets = targets + LOOKAHEAD_SECONDS * states.target_velocity
    repeated_targets = targets[:, np.arange(agent_count) % targets.shape[1]]
    cost_matrices = _compute_distances(states.position, repeated_targets)
    assignment = np.array([linear_sum_assignment(costs)[1] for costs in cost_matrices])
    goal_distances = _compute_goal_distances(states, _gather_points(repeated_targets, assignment))

    next_positions = _predict_positions(states, TIME_STEP)
    planned_positions = next_positions[:, :, 0].copy()  # Until an agent has chosen, assume no thrust.
    episode_index = np.arange(len(next_positions))
    actions = np.zeros_like(assignment)
    for agent in range(agent_count):
        distances = _compute_distances(next_positions[:, agent], planned_positions)
        conflict_counts = np.delete(distances < CLEARANCE_RADII * agent_radius, agent, axis=-1).sum(-1)
        actions[:, agent] = (goal_distances[:, agent] + conflict_counts).argmin(-1)
        planned_positions[:, agent] = next_positions[episode_index, agent, actions[:, agent]]
    return actions


def _predict_positions(states: ParticleState, seconds: float) -> Float[np.ndarray, "episode agent action 2"]:
    """Extrapolate each agent's position by `seconds`, at the velocity that each action gives."""
    damped_velocity = (1 - DAMPING) * np.asarray(states.velocity)[:, :, None]
    next_velocity = damped_velocity + TIME_STEP * THRUST * ACTION_DIRECTIONS
    return np.asarray(states.position)[:, :, None] + seconds * next_velocity


def _compute_goal_distances(
    states: ParticleState, goals: PointBatch
) -> Float[np.ndarray, "episode agent action"]:
    """Compute the distance from each agent's predicted position to its goal, for each action."""
    offsets = _predict_positions(states, LOOKAHEAD_SECONDS) - goals[:, :, None]
    return np.linalg.norm(offsets, axis=-1)


def _compute_distances(
    origins: PointBatch | Array, points: PointBatch | Array
) -> Float[np.ndarray, "episode origin point"]:
    offsets = origins[:, :, None] - points[:, None]
    return np.linalg.norm(offsets, axis=-1)


def _gather_points(points: PointBatch | Array, index: Int[np.ndarray, "episode agent"]) -> PointBatch:
    return np.take_along_axis(np.asarray(points), index[..., None], axis=1)
