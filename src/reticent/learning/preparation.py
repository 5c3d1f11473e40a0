"""The step between a rollout and PPO's epochs: advantages, value targets and the cost objective's update."""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from reticent.config.training import TrainingSettings
from reticent.graph import Graph
from reticent.learning.batch import Batch, ValueTarget, estimate_advantages, fit_value_offset
from reticent.learning.costs import AbstractCostRule
from reticent.learning.critics import CriticInput
from reticent.learning.hyperparameters import Hyperparameters, compute_anneal_factor
from reticent.learning.recipe import Networks
from reticent.learning.rollout import Rollout
from reticent.learning.state import TrainState
from reticent.ops import compute_minibatch_weights


class PreparedBatch(NamedTuple):
    """The `batch`, the `networks` with rescaled value heads, and the updated `cost_objective`."""

    networks: Networks
    cost_objective: AbstractCostRule
    batch: Batch
    cost_metrics: dict[str, Array]


def prepare_batch(
    state: TrainState,
    rollout: Rollout,
    critic_budgets: Float[Array, " env"],
    credit_graph: Graph,
    hyperparameters: Hyperparameters,
    settings: TrainingSettings,
) -> PreparedBatch:
    """Compute advantages and value targets, and update PopArt's statistics and the cost objective.

    Args:
        state: The state from which `rollout` was collected.
        rollout: The transitions.
        critic_budgets: Each environment's budget input to the critics.
        credit_graph: The table that neighbourhood credit sums over.
        hyperparameters: PPO's coefficients.
        settings: The training settings.
    """
    if settings.learner_version == 1:  # It treats a truncated agent as terminated.
        rollout = dataclasses.replace(rollout, agent_done=rollout.agent_done | rollout.agent_truncated)
    networks = state.networks
    actor_input = networks.policy.perceive(rollout.view)
    critic_input = CriticInput.from_view(
        networks.policy.normalize_hints(rollout.view), critic_budgets, rollout.message_embeddings
    )
    centering = state.update_reward_centering(rollout)
    centered_rollout = rollout if centering is None else centering.center_rewards(rollout)

    estimates, critics, value_targets = {}, {}, {}
    for name, critic in networks.critics.items():
        values = critic(actor_input, critic_input), rollout.bootstrap_values[name]
        inputs = *values, centered_rollout, credit_graph, hyperparameters
        if centering is not None and state.reward_centering is not None:
            offset_changed = centering.offset != state.reward_centering.offset
            needs_fit = (state.update_count == 0) | offset_changed
            critic = critic.shift_values(jnp.where(needs_fit, fit_value_offset(critic, *inputs), 0))
        estimate = estimate_advantages(critic, *inputs)
        head = critic.head.update_statistics(estimate.returns, estimate.mask)
        if settings.advantage_floor:
            floor = settings.advantage_floor * head.target_stats.std
            estimate = dataclasses.replace(estimate, advantage_floor=floor)
        estimates[name] = estimate
        critics[name] = eqx.tree_at(lambda node: node.head, critic, head)
        value_targets[name] = ValueTarget(
            head.target_stats.normalize(estimate.returns),
            compute_minibatch_weights(estimate.mask, settings.minibatches),
            head.target_stats.normalize(estimate.value) if settings.value_clip else None,
        )

    anneal_factor = compute_anneal_factor(state.get_progress(hyperparameters))
    cost_objective, cost_inputs, cost_metrics = state.cost_objective.review(rollout, estimates, anneal_factor)
    active_mask = rollout.view.present
    batch = Batch(
        actor_input=actor_input,
        critic_input=critic_input,
        noise=rollout.noise,
        samples=rollout.samples,
        action=rollout.action,
        log_prob=rollout.log_prob,
        advantage=cost_objective.advantage(estimates, active_mask),
        weight=compute_minibatch_weights(active_mask, settings.minibatches),
        value_targets=value_targets,
        cost_inputs=cost_inputs,
    )
    return PreparedBatch(dataclasses.replace(networks, critics=critics), cost_objective, batch, cost_metrics)
