"""Rolling out a policy on fresh episodes."""

import dataclasses
import functools
import math
from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from reticent.agents.policy import Policy
from reticent.agents.stage import Cue
from reticent.analysis.behavior import BehaviorStats, compute_behavior_stats
from reticent.analysis.trajectories import (
    finish_trajectories,
    require_trajectories_fit,
    select_trajectory_arrays,
)
from reticent.compilation import jit_with_options
from reticent.environments.base import AbstractVectorEnv
from reticent.learning.costs import USE_POLICY_BUDGET, resolve_env_budgets
from reticent.learning.episode_stats import EpisodeStats
from reticent.learning.rollout import LONG_EPISODE_STEPS, RolloutState, collect_rollout, init_rollout_state
from reticent.learning.sharding import (
    REPLICATED,
    SHARDED_OVER_ENVS,
    RngStream,
    make_env_keys,
    make_mesh,
    shard_over_envs,
)

MAX_EDGES_PER_BATCH = 2**15
ENV_COUNT_MULTIPLE = 8
"""A batch has a multiple of this many environments, so that it divides among devices."""

TARGET_AGENT_STEPS = 2**17
"""The work of one evaluation with the default episode count."""
HIGH_VARIANCE_FACTOR = 8
HIGH_VARIANCE_EPISODES = 32
"""The count up to which that factor applies. With more, a frontier takes longer than training."""
MIN_EPISODES = 8
MIN_VARIABLE_LENGTH_EPISODES = 64
MAX_HOST_EPISODES = 64
MAX_EPISODES = 512

SegmentCarry = tuple[RolloutState, Bool[Array, " env"]]
"""The rollout state, and which environments are still in their first episode."""


class EvaluationResult(eqx.Module):
    """The raw result of an evaluation.

    Attributes:
        episode_stats: One entry per episode.
        behavior: Sums over all episodes. None if the evaluator's stream is `RngStream.AUDIT`.
    """

    episode_stats: EpisodeStats
    behavior: BehaviorStats | None


class _BatchResult(eqx.Module):
    """The result of one compiled call.

    Attributes:
        episode_stats: One entry per environment.
        step_rewards: The team reward of each step, and 0 after the episode's end. The host sums them in
            float64, because a float32 sum loses the differences between returns that are far from 0.
        behavior: As in `EvaluationResult`.
        trajectories: The arrays of `select_trajectory_arrays`, if they are collected.
    """

    episode_stats: EpisodeStats
    step_rewards: Float[Array, "device segment step env"]
    behavior: BehaviorStats | None
    trajectories: dict[str, Array]


class _BatchInput(eqx.Module):
    """The arguments of one compiled call, besides the policy.

    Attributes:
        seed: The seed of the episodes.
        stream: Their `RngStream`.
        batch_index: The position of this batch in that stream.
        greedy: Whether to take the most likely action.
        env_mask: The environments that count. The others give zeros.
        env_budgets: Each environment's budget fraction, or `USE_POLICY_BUDGET`.
    """

    seed: Int[ArrayLike, ""]
    stream: Int[ArrayLike, ""]
    batch_index: Int[ArrayLike, ""]
    greedy: Bool[ArrayLike, ""]
    env_mask: Bool[ArrayLike, " env"]
    env_budgets: Float[ArrayLike, " env"]


@dataclasses.dataclass(frozen=True)
class Evaluator:
    """Rolls out fresh episodes. Evaluators with one `env` and batch size share their compiled code.

    Each environment contributes exactly one episode, so short episodes are not overrepresented.

    Attributes:
        env: The environment to evaluate in.
        episode_count: Number of episodes per call.
        greedy: Whether to take the most likely action instead of sampling.
        stream: The random stream of the episodes.
    """

    env: AbstractVectorEnv
    episode_count: int
    greedy: bool = False
    stream: RngStream = RngStream.EVALUATION

    def __call__(
        self, policy: Policy, seed: int, budget_fractions: Float[np.ndarray, " episode"] | None = None
    ) -> EvaluationResult:
        """Evaluate `policy`.

        Args:
            policy: The policy.
            seed: The same seed gives the same initial states to every policy.
            budget_fractions: Each episode's budget, as a fraction of the full cost. None uses the policy's.
        """
        # Copy to the host, since training may have used other devices.
        policy = jax.device_get(policy)
        runner = self._get_runner()
        batch_stats = []
        behavior = None
        for batch_index in range(math.ceil(self.episode_count / runner.env_count)):
            batch = runner.run_batch(policy, self._make_batch_input(seed, batch_index, budget_fractions))
            batch = jax.device_get(self.env.block_until_ready(batch, runner.env_count * self.env.horizon))
            returns = np.sum(batch.step_rewards, axis=(1, 2), dtype=float).ravel()
            batch_stats.append(dataclasses.replace(batch.episode_stats, reward=returns))
            behavior = batch.behavior if behavior is None else jax.tree.map(np.add, behavior, batch.behavior)
        episode_stats = jax.tree.map(
            lambda *leaves: np.concatenate(leaves, dtype=float)[: self.episode_count], *batch_stats
        )
        return EvaluationResult(episode_stats, behavior)

    def collect_trajectories(self, policy: Policy, seed: int) -> dict[str, np.ndarray]:
        """Return the steps of the episodes that a call with `policy` and `seed` evaluates."""
        require_trajectories_fit(self.env, policy, self.episode_count)
        runner = _get_cached_runner(self.env, self._get_runner().env_count, "trajectories")
        batches = []
        for batch_index in range(math.ceil(self.episode_count / runner.env_count)):
            batch = runner.run_batch(jax.device_get(policy), self._make_batch_input(seed, batch_index, None))
            self.env.block_until_ready(batch, runner.env_count * self.env.horizon)
            batches.append({name: _index_by_episode(array) for name, array in batch.trajectories.items()})
        arrays = jax.tree.map(lambda *leaves: np.concatenate(leaves)[: self.episode_count], *batches)
        return finish_trajectories(arrays, self.env, policy)

    def lower(self, policy: Policy) -> jax.stages.Lowered:
        """Trace the program for policies of the shape of `policy`. Once it is compiled, calls reuse it."""
        return self._get_runner().run_batch.lower(jax.device_get(policy), self._make_batch_input(0, 0, None))

    def _get_runner(self) -> "_BatchRunner":
        env_count = _choose_env_count(self.env, self.episode_count)
        return _get_cached_runner(self.env, env_count, None if self.stream == RngStream.AUDIT else "behavior")

    def _make_batch_input(
        self, seed: int, batch_index: int, budget_fractions: np.ndarray | None
    ) -> _BatchInput:
        env_count = self._get_runner().env_count
        episode_index = batch_index * env_count + np.arange(env_count)
        env_budgets = np.full(env_count, USE_POLICY_BUDGET, np.float32)
        if budget_fractions is not None:
            env_budgets[:] = budget_fractions.take(episode_index, mode="clip")
        env_mask = episode_index < self.episode_count
        return _BatchInput(seed, int(self.stream), batch_index, self.greedy, env_mask, env_budgets)


class _BatchRunner:
    """Compiles one episode in each of `env_count` environments of `env`, once for each shape of policy."""

    def __init__(
        self, env: AbstractVectorEnv, env_count: int, extra_output: Literal["behavior", "trajectories"] | None
    ) -> None:
        self.env = env
        self.env_count = env_count
        self.extra_output = extra_output
        self.run_batch = jit_with_options(self._run_batch)

    def _run_batch(self, policy: Policy, inputs: _BatchInput) -> _BatchResult:
        run_episodes = self._run_first_episodes
        if not self.env.on_host:
            mesh = make_mesh(self.env_count)
            in_specs = REPLICATED, REPLICATED, SHARDED_OVER_ENVS, SHARDED_OVER_ENVS, SHARDED_OVER_ENVS
            run_episodes = shard_over_envs(run_episodes, mesh, in_specs, SHARDED_OVER_ENVS)
        keys = make_env_keys(inputs.seed, inputs.stream, inputs.batch_index, self.env_count)
        budgets = resolve_env_budgets(policy, jnp.asarray(inputs.env_budgets))
        result = run_episodes(policy, inputs.greedy, keys, inputs.env_mask, budgets)
        episode_stats = jax.tree.map(lambda leaf: leaf.sum(1).ravel(), result.episode_stats)
        behavior = None if result.behavior is None else result.behavior.merge_segments(self.env.horizon)
        return _BatchResult(episode_stats, result.step_rewards, behavior, result.trajectories)

    def _run_first_episodes(
        self,
        policy: Policy,
        greedy: Bool[ArrayLike, ""],
        keys: PRNGKeyArray,
        env_mask: Bool[ArrayLike, " env"],
        budgets: Float[Array, " env"],
    ) -> _BatchResult:
        """Run one device's environments. The result has leading axes `[1, segment]`.

        A long episode is split into segments, which bounds the memory for pre-sampled noise.
        """
        segment_count = math.ceil(self.env.horizon / LONG_EPISODE_STEPS)
        segment_length = math.ceil(self.env.horizon / segment_count)
        reset_keys, rollout_keys = jax.vmap(jax.random.split, out_axes=1)(keys)
        context = Cue(budgets)

        def run_segment(carry: SegmentCarry, keys: PRNGKeyArray) -> tuple[SegmentCarry, _BatchResult]:
            state, running_mask = carry
            state, rollout = collect_rollout(
                self.env, policy, state, context, keys, segment_length, greedy=greedy
            )
            no_earlier_done = rollout.done.cumsum(0) == rollout.done
            step_mask = running_mask & no_earlier_done
            episode_stats = jax.tree.map(
                lambda leaf: jnp.where(step_mask, leaf, 0).sum(0), rollout.completed_episodes
            )
            step_rewards = jnp.where(step_mask, rollout.step_stats.reward, 0)
            behavior = None
            trajectories = (
                select_trajectory_arrays(rollout, step_mask) if self.extra_output == "trajectories" else {}
            )
            if self.extra_output == "behavior":
                behavior = compute_behavior_stats(rollout, step_mask, policy, self.env)
            return (state, running_mask & ~rollout.done.any(0)), _BatchResult(
                episode_stats, step_rewards, behavior, trajectories
            )

        def skip_segment(carry: SegmentCarry, keys: PRNGKeyArray) -> tuple[SegmentCarry, _BatchResult]:
            _, result_shapes = jax.eval_shape(run_segment, carry, keys)
            return carry, jax.tree.map(jnp.zeros_like, result_shapes)

        def run_segment_unless_done(
            carry: SegmentCarry, keys: PRNGKeyArray
        ) -> tuple[SegmentCarry, _BatchResult]:
            _, running_mask = carry
            return jax.lax.cond(running_mask.any(), run_segment, skip_segment, carry, keys)

        if segment_count > 1:
            segment_keys = jax.vmap(jax.random.split, (0, None), 1)(rollout_keys, segment_count)
        else:
            segment_keys = rollout_keys[None]
        scan_step = run_segment_unless_done if self.env.episodic and segment_count > 1 else run_segment
        initial_carry = init_rollout_state(self.env, policy, reset_keys), jnp.asarray(env_mask)
        _, result = jax.lax.scan(scan_step, initial_carry, segment_keys)
        return jax.tree.map(lambda leaf: leaf[None], result)


_get_cached_runner = functools.lru_cache(maxsize=4)(_BatchRunner)
"""The cache is small: a compiled program takes hundreds of memory mappings, and Linux allows 65,530."""


def _index_by_episode(array: Array) -> np.ndarray:
    """Convert the leading axes `[device, segment, step, env]` of `array` to `[episode, step]`."""
    device_count, segment_count, step_count, env_count, *shape = array.shape
    return np.moveaxis(np.asarray(array), 3, 1).reshape(
        device_count * env_count, segment_count * step_count, *shape
    )


def get_default_episode_count(env: AbstractVectorEnv) -> int:
    """Return a power of two of episodes per evaluation in `env` that keeps a whole frontier to seconds."""
    episode_count = TARGET_AGENT_STEPS // (env.horizon * env.graph.agent_count)
    if not env.on_host and env.task.high_variance:
        episode_count = max(episode_count, min(HIGH_VARIANCE_FACTOR * episode_count, HIGH_VARIANCE_EPISODES))
    power_of_two = 2 ** round(math.log2(max(episode_count, 1)))
    # If episodes end early, the horizon overstates their cost, and their returns vary more.
    min_count = MIN_VARIABLE_LENGTH_EPISODES if env.episodic else MIN_EPISODES
    max_count = MAX_HOST_EPISODES if env.on_host else MAX_EPISODES
    return min(max(power_of_two, min_count), max_count)


def _choose_env_count(env: AbstractVectorEnv, episode_count: int) -> int:
    """Return the batch size: `episode_count` rounded up, within the limits of memory and of `env`."""
    if episode_count < ENV_COUNT_MULTIPLE:
        return episode_count
    max_env_count = min(MAX_EDGES_PER_BATCH // env.graph.peer.size, env.max_eval_envs)
    group_count = min(math.ceil(episode_count / ENV_COUNT_MULTIPLE), max_env_count // ENV_COUNT_MULTIPLE)
    return ENV_COUNT_MULTIPLE * max(group_count, 1)
