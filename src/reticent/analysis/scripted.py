"""Evaluating scripted policies, the baselines of a learned one.

They are NumPy functions of the full state, so they are stepped from the host and not by `collect_rollout`.
"""

import math
from collections.abc import Mapping

import jax
import numpy as np
from jaxtyping import Array, Bool, Int, PyTree

from reticent.analysis.summary import estimate_ratios
from reticent.compilation import jit_with_options
from reticent.environments.base import AbstractVectorEnv
from reticent.estimates import Estimate
from reticent.learning.sharding import RngStream, make_env_keys
from reticent.tasks.base import Outcome, ScriptedPolicy

ScriptedResults = dict[str, dict[str, Estimate]]
"""Policy name -> metric name -> estimate."""


def evaluate_scripted_policies(
    env: AbstractVectorEnv, policies: Mapping[str, ScriptedPolicy], episode_count: int, seed: int
) -> ScriptedResults:
    """Estimate reward and the task's metrics for a uniformly "random" policy and for each of `policies`.

    Args:
        env: An environment with discrete actions, whose episodes all last `horizon` steps.
        policies: The scripted policies, by name.
        episode_count: Number of episodes per policy.
        seed: Gives every policy the same episodes.
    """
    env_count = min(episode_count, env.max_eval_envs) if env.on_host else episode_count

    @jit_with_options
    def reset(seed: int, key_index: int) -> PyTree:
        return env.reset(make_env_keys(seed, RngStream.SCRIPTED_POLICY, key_index, env_count))

    @jit_with_options
    def step(states: PyTree, actions: Array, seed: int, key_index: int) -> tuple[PyTree, Outcome]:
        return env.step(states, actions, make_env_keys(seed, RngStream.SCRIPTED_POLICY, key_index, env_count))

    def run_batch(policy: ScriptedPolicy, batch_index: int) -> dict[str, np.ndarray]:
        """Return each metric per episode: its last value for a final metric, and its mean otherwise."""
        reset_index = batch_index * (1 + env.horizon)
        states = jax.device_get(env.block_until_ready(reset(seed, reset_index)))
        step_metrics = []
        for step_index in range(env.horizon):
            transition = step(states, policy(states).astype(np.int32), seed, reset_index + 1 + step_index)
            states, outcome = jax.device_get(env.block_until_ready(transition))
            step_metrics.append({"reward": outcome.reward.sum(-1)} | outcome.measures)
        means = {name: np.mean([metrics[name] for metrics in step_metrics], 0) for name in step_metrics[0]}
        return means | {name: step_metrics[-1][name].astype(float) for name in env.final_metrics}

    def evaluate(policy: ScriptedPolicy) -> dict[str, Estimate]:
        batches = [run_batch(policy, index) for index in range(math.ceil(episode_count / env_count))]
        ratios = {}
        for name in batches[0]:
            episode_values = np.concatenate([batch[name] for batch in batches])[:episode_count]
            ratios[name] = episode_values, np.ones(episode_count)
        return estimate_ratios(ratios, env.final_binary_metrics)

    all_policies = {"random": _make_random_policy(env, env_count, seed), **policies}
    return {name: evaluate(policy) for name, policy in all_policies.items()}


def sample_legal_actions(
    generator: np.random.Generator, action_mask: Bool[np.ndarray, "... action"]
) -> Int[np.ndarray, "..."]:
    """Draw from `generator` one action per agent, uniformly among those that `action_mask` allows."""
    ranks = generator.integers(action_mask.sum(-1, keepdims=True))
    return (action_mask.cumsum(-1) > ranks).argmax(-1)


def _make_random_policy(env: AbstractVectorEnv, env_count: int, seed: int) -> ScriptedPolicy:
    generator = np.random.default_rng(seed)
    if env.get_observation_spec().legal is None:
        shape = env_count, env.graph.agent_count
        return lambda states: generator.integers(env.action_space.size, size=shape)
    get_action_mask = jit_with_options(lambda states: env.observe(states).legal)
    return lambda states: sample_legal_actions(generator, np.asarray(get_action_mask(states)))
