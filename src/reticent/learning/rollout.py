"""Rollout collection: the one loop that steps a policy through environments, in training and evaluation."""

import dataclasses
import functools
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, PyTree

from reticent.agents.policy import (
    MessageEmbeddings,
    Policy,
    PolicyNoise,
    PolicyOutput,
    PolicyState,
    StageSamples,
)
from reticent.agents.routers import RangeOutput
from reticent.agents.stage import Cue
from reticent.channel.meter import CommCost, compute_range_cost, count_active_edges
from reticent.channel.radio import RADIO_STAT_NAMES
from reticent.environments.base import AbstractVectorEnv
from reticent.learning.episode_stats import EpisodeStats
from reticent.ops import tree_where
from reticent.tasks.base import Discrete, MaskedView, Outcome

LONG_EPISODE_STEPS = 100
"""Episodes with a longer horizon are staggered in training."""
RANGE_STAT_NAMES = "range", "range_cost"

ValueFn = Callable[[MaskedView, MessageEmbeddings], dict[str, Array]]
"""Computes each critic's normalised values, by name."""


class RolloutState(eqx.Module):
    """The state that is carried from one step to the next, with a leading environment axis.

    Attributes:
        env_state: The environments' state.
        view: The current observations and masks.
        policy_state: The policy's recurrent state, including that of the channel.
        episode_stats: Sums over the current episode so far.
        truncation_step: The length at which the current episode is truncated, if episodes are staggered.
    """

    env_state: PyTree
    view: MaskedView
    policy_state: PolicyState
    episode_stats: EpisodeStats
    truncation_step: Float[Array, " env"] | None = None


class Rollout(eqx.Module):
    """A sequence of transitions, with leading axes `[time, env]`.

    Attributes:
        view: The observations and masks before the step.
        noise: The policy's random numbers.
        samples: The routers' samples.
        message_embeddings: Each agent's aggregated inboxes.
        range_output: The communication ranges, if the policy chooses ranges.
        action: The actions taken.
        log_prob: The joint log-probability of `action` and `samples`.
        expected_messages: The sum of the routers' edge probabilities.
        message_variance: The variance of the number of messages under those probabilities.
        reward: The training reward, which may be shaped. The statistics hold the reported reward.
        agent_done: The agent's slot is empty, or holds a new agent, after the step, and it was not truncated.
        agent_truncated: The agent's own time limit stopped it before the end of the episode.
        terminated: The episode reached a terminal state.
        done: The episode is terminated, or truncated by a time limit.
        step_stats: The statistics of this step alone.
        completed_episodes: The episode's statistics where it is complete, and zeros elsewhere. An episode
            that is truncated early for staggering does not count.
        bootstrap_values: Each critic's normalised value of the next observation, before any reset. Valid
            only where `done` or `agent_truncated`, and at the last step.
        env_state: The environments' state before the step. This and the remaining fields are for analysis.
        sent_masks: For each exchange, the edges on which a message was sent.
        transmissions: For each exchange, the quantised payloads and the metered messages on each edge.
        task_reward: The reported reward of each agent.
        message_counts: The numbers of messages sent, delivered and withheld.
        event_heatmap: The task's `Outcome.marks`.
    """

    view: MaskedView
    noise: PolicyNoise
    samples: StageSamples
    message_embeddings: MessageEmbeddings
    range_output: RangeOutput | None
    action: Array
    log_prob: Float[Array, "time env agent"]
    expected_messages: Float[Array, "time env"]
    message_variance: Float[Array, "time env"]
    reward: Float[Array, "time env agent"]
    agent_done: Bool[Array, "time env agent"]
    agent_truncated: Bool[Array, "time env agent"]
    terminated: Bool[Array, "time env"]
    done: Bool[Array, "time env"]
    step_stats: EpisodeStats
    completed_episodes: EpisodeStats
    bootstrap_values: dict[str, Float[Array, "time env #agent"]]
    env_state: PyTree
    sent_masks: tuple[Float[Array, "time env agent slot"], ...]
    transmissions: tuple[tuple[Array, Array], ...]
    task_reward: Float[Array, "time env agent"]
    message_counts: dict[str, Float[Array, "time env"]]
    event_heatmap: Float[Array, "time env row column"] | None

    @property
    def range_stats(self) -> dict[str, Float[Array, "time env agent"]]:
        """Each active agent's `range` and `range_cost`. Empty unless the policy chooses ranges."""
        return _compute_range_stats(self.range_output, self.view.present)


class _StepInput(eqx.Module):
    """The inputs of one step of the scan, which are computed before it.

    Attributes:
        noise: The policy's random numbers.
        step_keys: Each environment's key for `step`.
        reset_keys: Each environment's key for `reset_where`.
        is_last: This is the rollout's last step.
    """

    noise: PolicyNoise
    step_keys: PRNGKeyArray
    reset_keys: PRNGKeyArray
    is_last: Bool[Array, ""]


def init_rollout_state(env: AbstractVectorEnv, policy: Policy, keys: PRNGKeyArray) -> RolloutState:
    """Reset one environment of `env` for each of `keys`, and initialise the recurrent state of `policy`."""
    env_count = len(keys)
    agent_count = env.graph.agent_count
    env_state = env.reset(keys)
    if isinstance(env.action_space, Discrete):
        dummy_action = jnp.zeros((env_count, agent_count), int)
    else:
        dummy_action = jnp.zeros((env_count, agent_count, env.action_space.size))
    _, outcome_spec = jax.eval_shape(env.step, env_state, dummy_action, keys)

    zeros = jnp.zeros(env_count)
    uses_radio = any(exchange.channel.radio for exchange in policy.exchanges)
    episode_stats = EpisodeStats(
        steps=zeros,
        reward=zeros,
        agent_steps=zeros,
        active_edge_count=zeros,
        comm_cost=CommCost(zeros, zeros),
        metrics=dict.fromkeys(outcome_spec.measures, zeros),
        range_stats={} if env.routing_hops is None else dict.fromkeys(RANGE_STAT_NAMES, zeros),
        paper_message_count=None if all(exchange.declared for exchange in policy.exchanges) else zeros,
        radio_stats=dict.fromkeys(RADIO_STAT_NAMES, zeros) if uses_radio else {},
    )
    view = _mark_new_agents(env.observe(env_state), True)
    return RolloutState(env_state, view, policy.start(env_count, agent_count), episode_stats)


def stagger_episodes(state: RolloutState, horizon: int, rollout_length: int) -> RolloutState:
    """Truncate long first episodes at different steps, so that every rollout covers all episode phases.

    Args:
        state: The state after `init_rollout_state`.
        horizon: The time limit of an episode.
        rollout_length: Steps per rollout.
    """
    if horizon <= LONG_EPISODE_STEPS:
        return state
    env_count = len(state.episode_stats.steps)
    # Whole rollouts, so that episodes still end on the same steps, and most steps skip the reset.
    rollout_counts = np.ceil(horizon / rollout_length * np.arange(1, env_count + 1) / env_count)
    return dataclasses.replace(state, truncation_step=jnp.asarray(rollout_length * rollout_counts, float))


def collect_rollout(
    env: AbstractVectorEnv,
    policy: Policy,
    state: RolloutState,
    cue: Cue,
    keys: PRNGKeyArray,
    step_count: int,
    value_fn: ValueFn | None = None,
    greedy: Bool[ArrayLike, ""] = False,
) -> tuple[RolloutState, Rollout]:
    """Run a policy in every environment, and reset each environment automatically when it is done.

    Args:
        env: The vector environment.
        policy: The behaviour policy.
        state: The state before the first step.
        cue: Each environment's budget, and the anneal factor.
        keys: One random key per environment.
        step_count: Number of steps.
        value_fn: Computes `Rollout.bootstrap_values`. Without it they are empty.
        greedy: Take the mode of the action distribution. Routers still sample.

    Returns:
        The state after the last step, and the transitions.
    """

    def sample_env_noise(key: PRNGKeyArray) -> tuple[PolicyNoise, PRNGKeyArray]:
        policy_key, env_key = jax.random.split(key)
        noise = policy.noise(policy_key, step_count, env.graph.agent_count)
        return noise, jax.random.split(env_key, (step_count, 2))

    # Sampled in bulk: inside the scan, random numbers cost several times as much.
    noise, env_keys = jax.vmap(sample_env_noise, out_axes=1)(keys)
    noise = PolicyNoise(noise.stages, jnp.where(greedy, 0, noise.action))
    step_inputs = _StepInput(
        noise=noise,
        step_keys=env_keys[:, :, 0],
        reset_keys=env_keys[:, :, 1],
        is_last=jnp.arange(step_count) == step_count - 1,
    )
    return jax.lax.scan(functools.partial(_collect_step, env, policy, cue, value_fn), state, step_inputs)


def _collect_step(
    env: AbstractVectorEnv,
    policy: Policy,
    cue: Cue,
    value_fn: ValueFn | None,
    state: RolloutState,
    step_input: _StepInput,
) -> tuple[RolloutState, Rollout]:
    """Act, step and auto-reset once. The returned transition has no time axis."""
    view = state.view
    policy_state, policy_output = _step_policy(policy, state, cue, step_input.noise)
    action = policy_output.actions.sample(step_input.noise.action)
    env_state, outcome = env.step(state.env_state, action, step_input.step_keys)
    next_view = _mark_new_agents(env.observe(env_state), ~view.present)

    reward_mask = view.present | next_view.present
    reward = jnp.where(reward_mask, outcome.reward, 0.0)
    step_stats = _compute_step_stats(env, view, policy_output, outcome, reward)
    episode_stats = state.episode_stats.accumulate(step_stats, env.final_metrics)

    terminated = jnp.asarray(outcome.ended)
    truncated = outcome.cut | (episode_stats.steps >= env.horizon)
    completed = terminated | truncated
    if env.observes_time and value_fn is not None:
        # No update trains the critic on times past the limit, so a bootstrap from there would be arbitrary.
        terminated = completed
    done, truncation_step = completed, state.truncation_step
    if truncation_step is not None:
        done = completed | (episode_stats.steps >= truncation_step)
        truncation_step = jnp.where(done, env.horizon, truncation_step)

    message_embeddings = policy_output.get_message_embeddings()
    env_state, reset_view, bootstrap_values = _bootstrap_and_reset(
        env, value_fn, env_state, next_view, message_embeddings, done, step_input
    )
    agent_truncated = jnp.zeros_like(view.present)
    if outcome.final_view is not None and value_fn is not None:
        agent_truncated = outcome.final_view.present & ~next_view.present
        final_view = _mark_new_agents(outcome.final_view, ~view.present)
        for name, values in value_fn(final_view, message_embeddings.shift_one_step()).items():
            if values.shape == agent_truncated.shape:  # The team's return continues without the agent.
                bootstrap_values[name] = jnp.where(agent_truncated, values, bootstrap_values[name])
    zero_stats = jax.tree.map(jnp.zeros_like, episode_stats)
    next_state = RolloutState(
        env_state=env_state,
        view=reset_view,
        policy_state=policy_state,
        episode_stats=tree_where(done, zero_stats, episode_stats),
        truncation_step=truncation_step,
    )
    transition = Rollout(
        view=view,
        noise=step_input.noise,
        samples=policy_output.samples,
        message_embeddings=message_embeddings,
        range_output=policy_output.range_output,
        action=action,
        log_prob=policy_output.log_prob(action),
        expected_messages=policy_output.count_expected_messages(),
        message_variance=policy_output.compute_message_variance(),
        reward=reward if outcome.shaped is None else jnp.where(reward_mask, outcome.shaped, 0.0),
        agent_done=(~next_view.present | next_view.arrived) & ~agent_truncated,
        agent_truncated=agent_truncated,
        terminated=terminated,
        done=done,
        step_stats=step_stats,
        completed_episodes=tree_where(completed, episode_stats, zero_stats),
        bootstrap_values=bootstrap_values,
        env_state=state.env_state,
        sent_masks=tuple(output.sent_mask for output in policy_output.exchange_outputs),
        transmissions=policy.list_transmissions(policy_output),
        task_reward=reward,
        message_counts=policy_output.get_message_counts(),
        event_heatmap=outcome.marks,
    )
    return next_state, transition


def _step_policy(
    policy: Policy, state: RolloutState, cue: Cue, noise: PolicyNoise
) -> tuple[PolicyState, PolicyOutput]:
    """Run the policy on a sequence of length 1, and remove the time axis from its output."""
    view, noise = jax.tree.map(lambda leaf: leaf[None], (state.view, noise))
    policy_state, output = policy(state.policy_state, policy.perceive(view), cue, noise)
    return policy_state, jax.tree.map(lambda leaf: leaf[0] if jnp.ndim(leaf) > 0 else leaf, output)


def _compute_step_stats(
    env: AbstractVectorEnv,
    view: MaskedView,
    policy_output: PolicyOutput,
    outcome: Outcome,
    reward: Float[Array, "env agent"],
) -> EpisodeStats:
    range_stats = _compute_range_stats(policy_output.range_output, view.present)
    return EpisodeStats(
        steps=jnp.ones(len(reward)),
        reward=reward.sum(-1),
        agent_steps=view.present.sum(-1, dtype=float),
        active_edge_count=count_active_edges(
            env.reference_graph.with_neighbors(view.neighbors), view.present
        ),
        comm_cost=policy_output.charge(),
        metrics={name: value.astype(float) for name, value in outcome.measures.items()},
        range_stats={name: values.sum(-1) for name, values in range_stats.items()},
        paper_message_count=policy_output.count_paper_messages(),
        radio_stats=policy_output.get_radio_stats(),
    )


def _bootstrap_and_reset(
    env: AbstractVectorEnv,
    value_fn: ValueFn | None,
    env_state: PyTree,
    next_view: MaskedView,
    message_embeddings: MessageEmbeddings,
    done: Bool[Array, " env"],
    step_input: _StepInput,
) -> tuple[PyTree, MaskedView, dict[str, Array]]:
    """Return the state and view with the `done` environments reset, and the values of `next_view`.

    The value bootstrap at a truncation needs the final observation, which the reset discards. Episodes mostly
    end on the same steps, so the other steps skip both computations, and their bootstrap values are zeros.
    """

    def compute_bootstrap_values() -> dict[str, Array]:
        return {} if value_fn is None else value_fn(next_view, message_embeddings.shift_one_step())

    def reset_done_envs() -> tuple[PyTree, MaskedView, dict[str, Array]]:
        reset_state = env.reset_where(env_state, done, step_input.reset_keys)
        reset_view = _mark_new_agents(env.observe(reset_state), next_view.arrived | done[:, None])
        return reset_state, reset_view, compute_bootstrap_values()

    def skip_reset() -> tuple[PyTree, MaskedView, dict[str, Array]]:
        return env_state, next_view, jax.tree.map(jnp.zeros_like, jax.eval_shape(compute_bootstrap_values))

    return jax.lax.cond(_reduce_any_across_vmap(done) | step_input.is_last, reset_done_envs, skip_reset)


@custom_vmap
def _reduce_any_across_vmap(mask: Bool[Array, "..."]) -> Bool[Array, ""]:
    """Return `mask.any()`, reduced over the axes of enclosing `vmap`s too.

    With a batched predicate, as under a `vmap` over seeds, `lax.cond` would always run both branches.
    """
    return mask.any()


@_reduce_any_across_vmap.def_vmap
def _reduce_batched_mask(axis_size: int, in_batched: list[bool], mask: Array) -> tuple[Array, bool]:
    """The batching rule: reduce the batch axis with the others, and declare the result unbatched."""
    return _reduce_any_across_vmap(mask), False


def _compute_range_stats(range_output: RangeOutput | None, active_mask: Array) -> dict[str, Array]:
    if range_output is None:
        return {}
    values = active_mask * range_output.hops, active_mask * compute_range_cost(range_output.hops)
    return dict(zip(RANGE_STAT_NAMES, values, strict=True))


def _mark_new_agents(view: MaskedView, is_new: Array | bool) -> MaskedView:
    """Set `view.arrived` where `is_new`, which resets those agents' recurrent state."""
    return eqx.tree_at(lambda node: node.arrived, view, view.arrived | is_new)
