"""The PPO training batch, and the advantages and value targets that go into it."""

import dataclasses
from collections.abc import Iterable

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from reticent.agents.policy import PolicyNoise, StageSamples
from reticent.agents.stage import ActorInput
from reticent.environments.base import AbstractVectorEnv
from reticent.graph import Graph
from reticent.learning.advantages import add_neighbor_advantages, compute_gae
from reticent.learning.critics import Critic, CriticInput
from reticent.learning.hyperparameters import Hyperparameters
from reticent.learning.rollout import Rollout
from reticent.ops import masked_mean

MIN_TD_SLOPE = 1e-3
"""Bounds the value offset where the discount is 1 and no episode terminates."""

MAX_CREDIT_HOPS = 30
"""The distance beyond which neighbourhood credit is 0."""

ValueArray = Float[Array, "time env #agent"]
"""One entry per critic output. Under team credit, the agent axis has size 1."""


class ValueEstimate(eqx.Module):
    """One critic's values, advantages and returns for a rollout.

    Attributes:
        mask: The valid entries: active agents, or all entries under team credit.
        normalized_value: The critic's output, in PopArt's normalised units.
        value: The same in units of reward.
        advantage: GAE after credit assignment, not normalised.
        returns: The TD(lambda) returns, which are the critic's regression targets.
        advantage_floor: The least scale by which to normalise `advantage`, if any. Until a reward is found,
            advantages are the critic's noise, and must not be scaled up.
    """

    mask: Bool[Array, "time env #agent"]
    normalized_value: ValueArray
    value: ValueArray
    advantage: ValueArray
    returns: ValueArray
    advantage_floor: Float[Array, ""] | None = None


class ValueTarget(eqx.Module):
    """One critic's regression targets.

    Attributes:
        normalized_returns: The returns, in PopArt's normalised units.
        weight: Each entry's weight in the mean over a minibatch; 0 where masked.
        old_values: The normalised values before the update, if the value loss is clipped.
    """

    normalized_returns: ValueArray
    weight: ValueArray
    old_values: ValueArray | None = None


class Batch(eqx.Module):
    """The inputs of the PPO loss. Every array has leading axes `[time, env]`.

    Attributes:
        actor_input: Normalised observations and masks.
        critic_input: What only critics see.
        noise: The random numbers that the policy used in the rollout.
        samples: The routers' samples in the rollout.
        action: The actions taken.
        log_prob: Their log-probability, with that of `samples`, under the behaviour policy.
        advantage: The normalised advantage in PPO's objective.
        weight: Each agent-step's weight in the mean over a minibatch; 0 for inactive agents.
        value_targets: The targets of each critic, by name.
        cost_inputs: The targets or coefficients of the cost objective's loss.
    """

    actor_input: ActorInput
    critic_input: CriticInput
    noise: PolicyNoise
    samples: StageSamples
    action: Array
    log_prob: Float[Array, "time env agent"]
    advantage: Float[Array, "time env #agent"]
    weight: Float[Array, "time env agent"]
    value_targets: dict[str, ValueTarget]
    cost_inputs: PyTree


def make_credit_graph(env: AbstractVectorEnv, critics: Iterable[Critic], learner_version: int) -> Graph:
    """Return the table that neighbourhood credit sums over, which does not depend on the method.

    Args:
        env: Supplies the task's graph.
        critics: If none of them has neighbourhood credit, the table is unused and is not expanded.
        learner_version: Version 1 sums over the method's routing table instead.
    """
    if learner_version == 1 or all(critic.credit != "neighbourhood" for critic in critics):
        return env.graph
    return env.task.graph.expand_to_hops(MAX_CREDIT_HOPS)


def estimate_advantages(
    critic: Critic,
    normalized_values: ValueArray,
    normalized_bootstrap_values: ValueArray,
    rollout: Rollout,
    graph: Graph,
    hyperparameters: Hyperparameters,
) -> ValueEstimate:
    """Compute one critic's GAE advantages and returns under its credit assignment.

    Args:
        critic: Supplies the reward function, the credit assignment and PopArt's statistics.
        normalized_values: Its output at each step.
        normalized_bootstrap_values: Its output for the next observation, where an episode is truncated or
            the rollout ends.
        rollout: The transitions.
        graph: The table from `make_credit_graph`.
        hyperparameters: Supplies `discount`, `gae_lambda` and `spatial_discount`.
    """
    values = critic.head.target_stats.denormalize(normalized_values)
    bootstrap_values = critic.head.target_stats.denormalize(normalized_bootstrap_values)
    rewards = critic.reward_fn(rollout)
    terminated = rollout.terminated[..., None]
    truncated = rollout.done[..., None]  # Includes terminations, which take precedence in `compute_gae`.
    # The team's return continues when an agent leaves; that agent's own return terminates.
    if critic.credit == "team":
        rewards = rewards.sum(-1, keepdims=True)
        mask = jnp.ones(values.shape, bool)
    else:
        terminated = terminated | rollout.agent_done
        truncated = truncated | rollout.agent_truncated
        mask = rollout.view.present

    advantages = compute_gae(
        rewards,
        values,
        bootstrap_values,
        terminated,
        truncated,
        hyperparameters.discount,
        hyperparameters.gae_lambda,
    )
    returns = values + advantages
    if critic.credit == "neighbourhood":
        advantages = add_neighbor_advantages(advantages * mask, graph, hyperparameters.spatial_discount)
    return ValueEstimate(mask, normalized_values, values, advantages, returns)


def fit_value_offset(
    critic: Critic,
    normalized_values: ValueArray,
    normalized_bootstrap_values: ValueArray,
    rollout: Rollout,
    graph: Graph,
    hyperparameters: Hyperparameters,
) -> Float[Array, ""]:
    """Return the constant to add to the critic's values so that its mean TD error on `rollout` is 0.

    The arguments are those of `estimate_advantages`.
    """
    one_step = dataclasses.replace(hyperparameters, gae_lambda=jnp.zeros(()))
    estimate = estimate_advantages(
        critic, normalized_values, normalized_bootstrap_values, rollout, graph, one_step
    )
    terminated = rollout.terminated[..., None]
    if critic.credit != "team":
        terminated = terminated | rollout.agent_done
    # Adding c to every value lowers a TD error by c * (1 - discount), or by c at a termination.
    slope = masked_mean(1 - hyperparameters.discount * ~terminated, estimate.mask)
    return masked_mean(estimate.returns - estimate.value, estimate.mask) / jnp.maximum(slope, MIN_TD_SLOPE)
