"""A training schedule that lengthens itself for as long as the return improves.

Annealing raises the return by itself, so improvement is measured while the annealing is paused:

    updates:    0 ...... N/4 ................. U ................. 2U
    progress:   0 ... 1/4     held at 1/4          1/4 ... 1

N is the minimum number of updates. The pause consists of windows. At the end of each, from update N/2 on, it
ends (at U) if the return has reached a plateau.
"""

import dataclasses

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from reticent.agents.normalization import RunningMeanStd
from reticent.config.training import TrainingSettings
from reticent.ops import tree_where

PAUSE_PROGRESS = 0.25
WINDOW_GROWTH = 4 / 3
"""The ratio of the updates at which consecutive windows end."""
BASELINE_UPDATES = 4
"""The first updates with a return, which stand for the untrained policy."""
MAX_RELATIVE_IMPROVEMENT = 0.0125
"""On a plateau, a window adds less than this fraction of the improvement since the start of training."""
MIN_LEARNED_STDS = 2.0
"""Something is learned once the improvement exceeds this many standard deviations of the return."""


class AdaptiveSchedule(eqx.Module):
    """The state of the schedule.

    Attributes:
        total_updates: The length of the run, unless it is extended again. Once the pause has ended, it is 2U.
        baseline: The statistics of the first returns.
        previous: Those of the previous window.
        current: Those of the current window.
        min_updates: N.
        max_updates: The limit on 2U.
    """

    total_updates: Int[Array, ""]
    baseline: RunningMeanStd
    previous: RunningMeanStd
    current: RunningMeanStd
    min_updates: int = eqx.field(static=True)
    max_updates: int = eqx.field(static=True)

    @staticmethod
    def create(settings: TrainingSettings) -> "AdaptiveSchedule":
        """Return the state before the first update of a run with `settings`."""
        empty = RunningMeanStd.create()
        total_updates = jnp.int32(settings.update_count)
        return AdaptiveSchedule(
            total_updates, empty, empty, empty, settings.update_count, settings.max_update_count
        )

    @property
    def window_end(self) -> Int[Array, ""]:
        """The update at which the current window ends, or U."""
        return (self.total_updates + 1) // 2

    def get_progress(self, update_index: Array) -> Float[Array, ""]:
        """Return the progress of the annealing at `update_index`, from 0 to 1."""
        before_pause = jnp.minimum(update_index / self.min_updates, PAUSE_PROGRESS)
        return before_pause + (1 - PAUSE_PROGRESS) * jnp.maximum(2 * update_index / self.total_updates - 1, 0)

    def update(self, mean_return: Float[Array, ""], update_count: Int[Array, ""]) -> "AdaptiveSchedule":
        """Record an update's return, and extend the pause if a window ends on an improvement.

        Args:
            mean_return: The rollout's mean return, or NaN if no episode ended in it.
            update_count: The number of updates, including this one.
        """
        has_return = ~jnp.isnan(mean_return)
        is_paused = update_count > PAUSE_PROGRESS * self.min_updates
        is_first_window = update_count <= self.min_updates / 2 / WINDOW_GROWTH
        recorded = dataclasses.replace(
            self,
            baseline=self.baseline.update(mean_return, has_return & (self.baseline.count < BASELINE_UPDATES)),
            previous=self.previous.update(mean_return, has_return & is_paused & is_first_window),
            current=self.current.update(mean_return, has_return & is_paused & ~is_first_window),
        )
        next_end = jnp.ceil(WINDOW_GROWTH * self.window_end).astype(int)
        extended = dataclasses.replace(
            recorded,
            total_updates=jnp.minimum(2 * next_end, self.max_updates),
            previous=recorded.current,
            current=RunningMeanStd.create(),
        )
        return tree_where((update_count == self.window_end) & ~recorded.has_plateaued(), extended, recorded)

    def has_plateaued(self) -> Bool[Array, ""]:
        """Return whether this window's improvement, plus a standard error, is a small part of the total.

        That is never so before anything is learned, or while the returns are too noisy to tell.
        """
        total_improvement = self.current.mean - self.baseline.mean
        variance = self.current.variance * (1 / self.current.count + 1 / self.previous.count)
        improvement_bound = self.current.mean - self.previous.mean + jnp.sqrt(variance)
        has_learned = total_improvement > MIN_LEARNED_STDS * jnp.sqrt(self.current.variance)
        has_samples = (self.current.count > 1) & (self.previous.count > 0)
        return has_samples & has_learned & (improvement_bound < MAX_RELATIVE_IMPROVEMENT * total_improvement)
