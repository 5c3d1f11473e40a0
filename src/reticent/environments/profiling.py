"""Measuring a custom task's episode length, clock and reward structure from random play."""

import itertools
import time
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy import special

from reticent.config.task_settings import ADAPTER_VERSION, MAX_HORIZON, CustomTaskSettings, TaskProfile
from reticent.environments.agent_specs import DEFAULT_HORIZON
from reticent.environments.base import AbstractVectorEnv
from reticent.errors import TaskError

MIN_HOST_STEPS, MIN_COMPILED_STEPS = 400, 8000
"""The number of steps, summed over environments, from which the rewards of an adapted task are judged."""
MAX_SAMPLE_LENGTH = 100_000
"""An episode that is longer than this is taken never to end."""
LENGTH_MARGIN = 10
"""How many times longer than a random episode, or than its declared limit, an episode is expected to be."""

ZERO_SUM_VARIANCE_RATIO = 1e-6
OPPOSED_VARIANCE_RATIO = 0.5
SIGNIFICANCE_LEVEL = 1e-3
MAX_COMPARED_SIDES = 32
MIN_CLOCK_STEPS, MAX_CLOCK_STEPS = 3, 200


class RandomPlay(NamedTuple):
    """The steps of random play in a few environments, and whether the first episode of each has finished.

    `observations` covers only the first `MAX_CLOCK_STEPS`.
    """

    rewards: Float[np.ndarray, "time env agent"]
    terminated: Bool[np.ndarray, "time env"]
    truncated: Bool[np.ndarray, "time env"]
    active_mask: Bool[np.ndarray, "time env agent"]
    is_finished: bool
    observations: Float[np.ndarray, "early_time env agent feature"]


def measure_task_profile(env: AbstractVectorEnv, name: str, settings: CustomTaskSettings) -> TaskProfile:
    """Play random episodes and return the task's profile. Raise `TaskError` if an episode has no end.

    Args:
        env: The task's environment, built without a profile.
        name: The prefix of error messages.
        settings: Gives the user's `horizon`, and the `timeout` that limits the duration of the play.
    """
    specs = env.agent_specs
    if specs is None:  # An `AbstractTask` must declare its horizon.
        play = _play_randomly(env, env.horizon, 0, settings.timeout)
        return TaskProfile(
            ADAPTER_VERSION,
            opposed_rewards=has_opposed_rewards(play.rewards, play.active_mask),
            observes_time=has_clock(play),
        )

    max_length = settings.horizon or LENGTH_MARGIN * specs.time_limit or MAX_SAMPLE_LENGTH
    min_steps = MIN_HOST_STEPS if env.on_host else MIN_COMPILED_STEPS
    play = _play_randomly(env, max_length, min_steps, settings.timeout)
    if not (play.is_finished or settings.horizon or specs.time_limit):
        raise TaskError(
            f"{name}: a random episode has not ended after {len(play.rewards):,} steps, and the environment "
            "has no max_cycles or max_steps. Set --horizon to the step at which an episode is truncated."
        )
    identical_rewards = has_identical_rewards(play.rewards, play.active_mask)
    has_two_teams = specs.adversary_mask.any() and not identical_rewards
    return TaskProfile(
        ADAPTER_VERSION,
        length_bound=0 if settings.horizon else compute_length_bound(play, specs.time_limit),
        identical_rewards=identical_rewards,
        opposed_rewards=bool(has_two_teams) or has_opposed_rewards(play.rewards, play.active_mask),
        unmetered_speakers=", ".join(specs.speaker_names),
        observes_time=has_clock(play),
    )


def compute_length_bound(play: RandomPlay, time_limit: int) -> int:
    """Return an upper bound on the episode length, or 0 if `play` agrees with the declared `time_limit`."""
    lengths, is_truncated = [], []
    for terminated, truncated in zip(play.terminated.T, play.truncated.T, strict=True):
        last_steps = np.flatnonzero(terminated | truncated)
        lengths += np.diff(last_steps, prepend=-1).tolist()
        is_truncated += truncated[last_steps].tolist()
    max_length = max(lengths, default=0)
    if time_limit and (max_length <= time_limit or not play.is_finished):
        return 0
    truncation_lengths = list(itertools.compress(lengths, is_truncated))
    has_fixed_time_limit = len(truncation_lengths) > 1 and min(truncation_lengths) == max_length
    if has_fixed_time_limit:
        return max_length
    return min(max(LENGTH_MARGIN * max_length, DEFAULT_HORIZON), MAX_HORIZON)


def has_clock(play: RandomPlay) -> bool:
    """Return whether the features that are equal in all episodes of `play` differ at every step."""
    step_indices = np.zeros(play.observations.shape[:2], int)
    for index, done in enumerate((play.terminated | play.truncated)[: len(step_indices) - 1]):
        step_indices[index + 1] = np.where(done, 0, step_indices[index] + 1)
    step_count = np.count_nonzero(np.bincount(step_indices.ravel()) > 1)
    if step_count < MIN_CLOCK_STEPS:
        return False
    samples = [play.observations[step_indices == index] for index in range(step_count)]
    is_shared = np.all([(each == each[0]).all(0) for each in samples], 0)
    return any(
        len({each[0, agent, agent_mask].tobytes() for each in samples}) == step_count
        for agent, agent_mask in enumerate(is_shared)
    )


def has_identical_rewards(
    rewards: Float[np.ndarray, "time env agent"], active_mask: Bool[np.ndarray, "time env agent"]
) -> bool:
    """Return whether the agents in `active_mask` have equal `rewards` at every step."""
    max_rewards = rewards.max(-1, keepdims=True, where=active_mask, initial=-np.inf)
    return bool((rewards == max_rewards).all(where=active_mask))


def has_opposed_rewards(
    rewards: Float[np.ndarray, "time env agent"], active_mask: Bool[np.ndarray, "time env agent"]
) -> bool:
    """Return whether the agents' `rewards` have a constant sum, or those of two sides mostly cancel.

    A side is a set of agents with equal rewards. The tests use the changes from step to step, which are far
    less autocorrelated than the rewards. Two sides must also pass a sign test, corrected for all pairs.
    A change of `active_mask` moves rewards between agents, so such steps are left out.
    """
    has_same_agents = (active_mask[1:] == active_mask[:-1]).all(-1)
    changes = np.diff(rewards.astype(float), axis=0)[has_same_agents].T
    if not changes.any():
        return False
    sides = np.unique(changes[changes.any(1)], axis=0)
    if min(_compute_variance_ratio(changes), _compute_variance_ratio(sides)) < ZERO_SUM_VARIANCE_RATIO:
        return True
    pairs = list(itertools.combinations(sides[:MAX_COMPARED_SIDES], 2))
    for first, second in pairs:
        products = first * second
        p_value = special.bdtr(np.sum(products > 0), np.count_nonzero(products), 0.5)
        is_significant = p_value < SIGNIFICANCE_LEVEL / len(pairs)
        if is_significant and _compute_variance_ratio(np.stack([first, second])) < OPPOSED_VARIANCE_RATIO:
            return True
    return False


def _compute_variance_ratio(changes: Float[np.ndarray, "agent sample"]) -> float:
    """Compute the variance of the sum over the sum of the variances: 1 if independent, 0 if they cancel."""
    return np.square(changes.sum(0)).sum() / np.square(changes).sum()


def _play_randomly(env: AbstractVectorEnv, max_length: int, min_steps: int, timeout: float) -> RandomPlay:
    """Step `env` until it has taken `min_steps` in total and every environment has finished an episode.

    It stops earlier after `max_length` steps of an unfinished episode, or `timeout` seconds after the first.
    """
    random_steps = env.iterate_random_steps()
    steps = [next(random_steps)]  # It may compile, so the timer starts after it.
    deadline = time.monotonic() + timeout
    finished_mask = steps[0].terminated | steps[0].truncated
    episode_lengths = np.where(finished_mask, 0, 1)
    while episode_lengths.max() < min(max_length, MAX_SAMPLE_LENGTH) and time.monotonic() < deadline:
        if finished_mask.all() and len(steps) * len(finished_mask) >= min_steps:
            break
        step = next(random_steps)
        steps.append(
            step if len(steps) < MAX_CLOCK_STEPS else step._replace(observation=steps[0].observation)
        )
        done = steps[-1].terminated | steps[-1].truncated
        finished_mask = finished_mask | done
        episode_lengths = np.where(done, 0, episode_lengths + 1)
    *columns, observations = zip(*steps, strict=True)
    rewards, terminated, truncated, active_mask = map(np.stack, columns)
    early_observations = np.stack(observations[:MAX_CLOCK_STEPS], dtype=np.float32)
    return RandomPlay(
        rewards, terminated, truncated, active_mask, bool(finished_mask.all()), early_observations
    )
