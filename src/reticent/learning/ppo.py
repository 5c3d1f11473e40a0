"""The PPO loss, and its minimisation over epochs, minibatches and microbatches."""

import dataclasses
import functools
import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from reticent.agents.heads import Categorical
from reticent.agents.policy import PolicyState
from reticent.agents.stage import Cue
from reticent.config.training import TrainingSettings
from reticent.learning.batch import Batch, ValueTarget
from reticent.learning.costs import AbstractCostRule, resolve_env_budgets
from reticent.learning.hyperparameters import Hyperparameters
from reticent.learning.recipe import Networks, PolicyReplay
from reticent.learning.sharding import ENV_AXIS_NAME
from reticent.ops import tree_where

MAX_LOG_RATIO = 20
"""Keeps the probability ratio from overflowing."""
MAX_MICROBATCH_AGENT_STEPS = 800
"""About as many agent-steps as fit a CPU's cache."""
MIN_MICROBATCH_ENVS_PER_AGENT_PARAMETERS = 16
"""The minimum environments in a microbatch with per-agent parameters, which exceed the cache anyway."""

LossMetrics = dict[str, Float[Array, ""]]
"""Each term of the loss, the entropy and the approximate KL divergence."""


class InitialState(eqx.Module):
    """What the loss needs, besides the batch, to replay each environment's rollout.

    Attributes:
        policy_state: The policy's recurrent state before the first step.
        env_budgets: Each environment's budget fraction, or `USE_POLICY_BUDGET`.
    """

    policy_state: PolicyState
    env_budgets: Float[Array, " env"]


def clipped_surrogate(log_ratio: Array, advantage: Array, clip_epsilon: Array | float) -> Array:
    """Compute PPO's clipped surrogate objective (Schulman et al. 2017, eq. 7), which is maximised.

    Args:
        log_ratio: log(pi(a|s) / pi_old(a|s)).
        advantage: The advantage of the action.
        clip_epsilon: The ratio is clipped to [1 - clip_epsilon, 1 + clip_epsilon].
    """
    ratio = jnp.exp(jnp.minimum(log_ratio, MAX_LOG_RATIO))
    return jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - clip_epsilon, 1 + clip_epsilon) * advantage)


def compute_value_loss(values: Array, target: ValueTarget, clip_epsilon: float) -> Array:
    """Compute the squared error of `values`, or that of their clipped change if it is larger (MAPPO's loss).

    Args:
        values: The critic's normalised values.
        target: Their targets. Without `old_values`, nothing is clipped.
        clip_epsilon: The change from `target.old_values` is clipped to this magnitude.
    """
    loss = (values - target.normalized_returns) ** 2
    if target.old_values is None:
        return loss
    clipped = jnp.clip(values, target.old_values - clip_epsilon, target.old_values + clip_epsilon)
    return jnp.maximum(loss, (clipped - target.normalized_returns) ** 2)


def compute_ppo_loss(
    networks: Networks,
    initial_state: InitialState,
    batch: Batch,
    cost_objective: AbstractCostRule,
    hyperparameters: Hyperparameters,
    anneal_factor: Array,
    log_barrier_coef: float = 0.0,
    value_clip: float = 0.0,
) -> tuple[Float[Array, ""], LossMetrics]:
    """Compute actor loss + cost loss + value losses + auxiliary losses - entropy_coef * entropy.

    The results are one microbatch's contribution: their sums over microbatches and devices are the means
    over the minibatch.

    Args:
        networks: The parameters to differentiate.
        initial_state: The state from which the policy is replayed over the whole rollout.
        batch: One microbatch.
        cost_objective: Supplies the cost loss.
        hyperparameters: Supplies `clip_epsilon` and the entropy coefficient.
        anneal_factor: Decays from 1 to 0 over training.
        log_barrier_coef: The initial coefficient of a bonus on the mean log-probability of the legal actions.
        value_clip: The `clip_epsilon` of `compute_value_loss`.
    """
    cue = Cue(resolve_env_budgets(networks.policy, initial_state.env_budgets), anneal_factor)
    replay_policy = PolicyReplay(networks.policy, initial_state.policy_state, batch, cue)

    def weighted_mean(values: Float[Array, "time env agent"]) -> Float[Array, ""]:
        return (batch.weight * values).sum()

    policy_output = replay_policy(batch.samples)
    log_ratio = policy_output.log_prob(batch.action) - batch.log_prob
    surrogate = clipped_surrogate(log_ratio, batch.advantage, hyperparameters.clip_epsilon)
    losses = {"actor_loss": -weighted_mean(surrogate), "cost_loss": cost_objective.loss(policy_output, batch)}
    for name, target in batch.value_targets.items():
        values = networks.critics[name](batch.actor_input, batch.critic_input)
        losses[f"{name}_critic_loss"] = (target.weight * compute_value_loss(values, target, value_clip)).sum()
    for name, auxiliary_loss in networks.auxiliaries.items():
        losses[f"{name}_loss"] = weighted_mean(auxiliary_loss(policy_output, batch, replay_policy))

    entropy = weighted_mean(policy_output.entropy())
    entropy_coef = hyperparameters.get_entropy_coef(anneal_factor)
    total_loss = sum(losses.values()) - entropy_coef * entropy
    if log_barrier_coef and isinstance(policy_output.actions, Categorical):
        # Unlike the entropy's, this gradient does not vanish where the policy is deterministic.
        mean_log_prob = policy_output.actions.compute_mean_log_prob(batch.actor_input.action_mask)
        total_loss -= log_barrier_coef * anneal_factor * weighted_mean(mean_log_prob)
    approx_kl = weighted_mean(log_ratio**2 / 2)
    return total_loss, losses | {"entropy": entropy, "kl": approx_kl}


def run_epochs(
    networks: Networks,
    optimizer: optax.GradientTransformation,
    opt_state: optax.OptState,
    cost_objective: AbstractCostRule,
    initial_state: InitialState,
    batch: Batch,
    hyperparameters: Hyperparameters,
    anneal_factor: Array,
    settings: TrainingSettings,
    shuffle_key: PRNGKeyArray | None = None,
) -> tuple[Networks, optax.OptState, LossMetrics]:
    """Take one gradient step per minibatch in each epoch. Must run inside `shard_over_envs`.

    Environment e is in minibatch e mod `settings.minibatches`. It is then the same on any number of devices.
    Once a minibatch's approximate KL exceeds `target_kl`, the policy is frozen for the rest of the update.
    The critics are not.

    Args:
        networks: The parameters before the update.
        optimizer: The optimiser of all parameter groups.
        opt_state: Its state.
        cost_objective: Supplies the cost loss.
        initial_state: The state of this device's environments before the rollout.
        batch: This device's shard of the batch.
        hyperparameters: PPO's coefficients.
        anneal_factor: Decays from 1 to 0 over training.
        settings: Supplies the numbers of epochs and minibatches.
        shuffle_key: Permutes the minibatches of each epoch, so that no environment's budget is always last.
            It must be the same on all devices.

    Returns:
        The new networks, the new optimiser state, and the loss metrics averaged over gradient steps.
    """
    loss_fn = functools.partial(
        compute_ppo_loss,
        cost_objective=cost_objective,
        hyperparameters=hyperparameters,
        anneal_factor=anneal_factor,
        log_barrier_coef=settings.log_barrier,
        value_clip=settings.value_clip,
    )

    def update_minibatch(
        carry: tuple[Networks, optax.OptState, Bool[Array, ""]], minibatch_index: Int[Array, ""]
    ) -> tuple[tuple[Networks, optax.OptState, Bool[Array, ""]], LossMetrics]:
        networks, opt_state, early_stopped = carry
        gradients, metrics = _compute_minibatch_gradients(
            loss_fn, networks, initial_state, batch, minibatch_index, settings
        )
        updates, opt_state = optimizer.update(gradients, opt_state, networks)
        early_stopped |= (hyperparameters.target_kl > 0) & (metrics["kl"] > hyperparameters.target_kl)
        new_networks = optax.apply_updates(networks, updates)
        policy = tree_where(early_stopped, networks.policy, new_networks.policy)
        return (dataclasses.replace(new_networks, policy=policy), opt_state, early_stopped), metrics

    minibatch_indices = jnp.tile(jnp.arange(settings.minibatches), (settings.epochs, 1))
    if shuffle_key is not None:
        minibatch_indices = jax.random.permutation(shuffle_key, minibatch_indices, axis=1, independent=True)
    (networks, opt_state, _), metrics = jax.lax.scan(
        update_minibatch, (networks, opt_state, jnp.array(False)), minibatch_indices.ravel()
    )
    return networks, opt_state, jax.tree.map(jnp.mean, metrics)


def _compute_minibatch_gradients(
    loss_fn: Callable[[Networks, InitialState, Batch], tuple[Array, LossMetrics]],
    networks: Networks,
    initial_state: InitialState,
    batch: Batch,
    minibatch_index: Int[Array, ""],
    settings: TrainingSettings,
) -> tuple[Networks, LossMetrics]:
    """Sum one minibatch's gradients and metrics over its microbatches, and then over devices."""
    accumulation_steps = _choose_accumulation_steps(batch, settings)
    microbatch_count = accumulation_steps * settings.minibatches

    def accumulate_gradients(total: Networks, index: Int[Array, ""]) -> tuple[Networks, LossMetrics]:
        microbatch_state = _select_microbatch(initial_state, index, microbatch_count, env_axis=0)
        microbatch = _select_microbatch(batch, index, microbatch_count, env_axis=1)
        gradients, metrics = jax.grad(loss_fn, has_aux=True)(networks, microbatch_state, microbatch)
        return jax.tree.map(jnp.add, total, gradients), metrics

    zero_gradients = jax.tree.map(jnp.zeros_like, networks)
    microbatch_indices = minibatch_index + settings.minibatches * jnp.arange(accumulation_steps)
    gradients, metrics = jax.lax.scan(accumulate_gradients, zero_gradients, microbatch_indices)
    # One flat vector, so that there is a single all-reduce.
    flat_sums, unravel = ravel_pytree((gradients, jax.tree.map(jnp.sum, metrics)))
    return unravel(jax.lax.psum(flat_sums, ENV_AXIS_NAME))


def _select_microbatch(tree: PyTree, index: Int[Array, ""], microbatch_count: int, env_axis: int) -> PyTree:
    """Select the environments `index::microbatch_count` along `env_axis` of every leaf."""

    def select_envs(leaf: Array) -> Array:
        envs_per_microbatch = leaf.shape[env_axis] // microbatch_count
        shape = (*leaf.shape[:env_axis], envs_per_microbatch, microbatch_count, *leaf.shape[env_axis + 1 :])
        return jax.lax.dynamic_index_in_dim(leaf.reshape(shape), index, env_axis + 1, keepdims=False)

    return jax.tree.map(select_envs, tree)


def _choose_accumulation_steps(batch: Batch, settings: TrainingSettings) -> int:
    """Return the number of microbatches per minibatch. A CPU is faster on those that fit its cache."""
    if jax.default_backend() != "cpu":
        return 1
    step_count, env_count, agent_count = batch.weight.shape
    minibatch_envs = env_count // settings.minibatches
    min_envs = MIN_MICROBATCH_ENVS_PER_AGENT_PARAMETERS if settings.parameters == "per-agent" else 1
    microbatch_envs = max(MAX_MICROBATCH_AGENT_STEPS // (step_count * agent_count), min_envs)
    min_steps = math.ceil(minibatch_envs / microbatch_envs)
    return next(steps for steps in range(min_steps, minibatch_envs + 1) if minibatch_envs % steps == 0)
