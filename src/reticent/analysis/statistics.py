"""Every confidence interval and significance test, over episodes and over seeds. Imports no JAX.

The aggregates over seeds and tasks are those of Agarwal et al. (2021). Their intervals are not: a percentile
bootstrap over 3 seeds covers only 75% of the time.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy  # Loads `stats`, which is slow to import, only when it is used.
from jaxtyping import Float
from numpy.typing import ArrayLike

from reticent.estimates import Estimate

TAIL_PROBABILITY = 0.025
"""The probability in each tail of a 95% interval."""
RESAMPLE_COUNT = 999
MAX_RESAMPLED_VALUES = 2**22
"""Bounds the memory of one batch of resamples."""
MIN_EFFECT_SIZE = 0.01
"""A gain below this fraction of the standard deviation over episodes is ignored, even if significant."""
RELATIVE_ROUNDING_ERROR = 2 * float(np.finfo(np.float32).eps)
TIE_TOLERANCE = 1e-4
"""Gains that differ by under this fraction of the whole gain are tied, so that rounding decides nothing."""
TRIMMED_FRACTION = 0.25
MIN_RANKING_COUNT = 30
"""With fewer possible rankings of the runs, equal methods separate completely in over 7% of studies."""
MIN_GAIN_OF_CURVE_RANGE = 0.02
INITIAL_TRANSIENT_FRACTION = 0.1
METRIC_BOUNDS = {
    **dict.fromkeys(("usage", "usage_declared", "usage_all_slots", "bits"), (0.0, math.inf)),
    **dict.fromkeys(("range", "range_cost", "length"), (0.0, math.inf)),
    **dict.fromkeys(("transmission_rate", "channel_load", "bytes_on_air"), (0.0, math.inf)),
    **dict.fromkeys(("success", "collision_rate"), (0.0, 1.0)),
}

Scores = Sequence[Sequence[float]]
"""For each task, one score per seed."""


@dataclass(frozen=True)
class BootstrapDistribution:
    """A statistic and its bootstrap distribution.

    Attributes:
        value: The statistic of the original samples.
        resamples: The statistic of each resample, along a new leading axis.
        episode_count: The size of each sample.
    """

    value: np.ndarray
    resamples: np.ndarray
    episode_count: int

    def transform(self, function: Callable[[np.ndarray], np.ndarray]) -> "BootstrapDistribution":
        """Return the distribution of `function(statistic)`. `function` must broadcast over leading axes."""
        return BootstrapDistribution(function(self.value), function(self.resamples), self.episode_count)

    def to_estimate(self) -> Estimate:
        """Return a scalar statistic that takes values on a grid, with its 95% interval.

        The percentiles are expanded until, for a mean, they would give the width of Student's t interval.
        """
        count = self.episode_count
        tail = scipy.special.ndtr(-_compute_t_quantile(count - 1) * math.sqrt(count / (count - 1)))
        low, high = np.quantile(self.resamples, [tail, 1 - tail], method="nearest")
        return Estimate(float(self.value), float(low), float(high))


def bootstrap_paired_means(series: Sequence[ArrayLike]) -> BootstrapDistribution:
    """Bootstrap the mean of each of `series`, whose episodes are paired. The last axis is the series.

    The seed is fixed, so equal series give equal results.
    """
    samples = np.array(series, float)
    result = scipy.stats.bootstrap(
        samples,
        lambda *resampled, axis: np.stack([sample.mean(axis) for sample in resampled]),
        paired=True,
        vectorized=True,
        method="percentile",
        n_resamples=RESAMPLE_COUNT,
        batch=max(1, MAX_RESAMPLED_VALUES // samples.size),
        rng=np.random.default_rng(0),
    )
    return BootstrapDistribution(samples.mean(-1), result.bootstrap_distribution.T, samples.shape[-1])


def has_significant_gain(
    candidates: Float[np.ndarray, "candidate episode"], baseline: Float[np.ndarray, " episode"]
) -> bool:
    """Test whether any of `candidates` has a higher mean than `baseline`, whose episodes are the same.

    Each gets a one-sided paired t-test, at `TAIL_PROBABILITY` divided by their number (Bonferroni). The gain
    must also exceed `MIN_EFFECT_SIZE` and the rounding error. A shift or a positive scale of all values
    leaves the result unchanged, as long as float32 resolves the gain.
    """
    candidate_count, episode_count = candidates.shape
    gains = candidates - baseline
    standard_errors = gains.std(-1, ddof=1) / math.sqrt(episode_count)
    t_quantile = _compute_t_quantile(episode_count - 1, TAIL_PROBABILITY / candidate_count)
    min_gain = max(MIN_EFFECT_SIZE * baseline.std(), compute_rounding_error(baseline))
    return bool((gains.mean(-1) > np.maximum(t_quantile * standard_errors, min_gain)).any())


def compute_rounding_error(values: ArrayLike) -> float:
    """Return the difference that rounding can cause between `values` that are sums of float32 terms."""
    return RELATIVE_ROUNDING_ERROR * float(np.abs(np.asarray(values)).max())


def divide_sums(numerators: np.ndarray, denominators: np.ndarray, axis: int = -1) -> np.ndarray:
    """Return the sum of `numerators` over that of `denominators`, which counts as at least 1."""
    return numerators.sum(axis) / np.maximum(denominators.sum(axis), 1)


def estimate_ratio(numerators: np.ndarray, denominators: np.ndarray) -> Estimate:
    """Return the ratio of the sums over episodes, with Student's t interval by the delta method."""
    ratio = float(divide_sums(numerators, denominators))
    return _estimate_with_t_interval(ratio, [_linearize_ratio(numerators, denominators)])


def estimate_proportion(outcomes: np.ndarray, denominators: np.ndarray) -> Estimate:
    """Return the ratio of the sums over episodes, with Wilson's interval for the binary `outcomes`."""
    interval = scipy.stats.binomtest(int(outcomes.sum()), len(outcomes)).proportion_ci(method="wilson")
    return Estimate(float(divide_sums(outcomes, denominators)), float(interval.low), float(interval.high))


def estimate_ratio_difference(
    ratio: tuple[ArrayLike, ArrayLike], baseline_ratio: tuple[ArrayLike, ArrayLike]
) -> Estimate:
    """Return `ratio` minus `baseline_ratio`. Each is (numerators, denominators) of the same episodes."""
    terms, baseline_terms = np.array(ratio, float), np.array(baseline_ratio, float)
    difference = float(divide_sums(*terms) - divide_sums(*baseline_terms))
    influences = _linearize_ratio(*terms) - _linearize_ratio(*baseline_terms)
    return _estimate_with_t_interval(difference, [influences])


def estimate_mean(scores: Scores) -> Estimate:
    """Return the mean over tasks of each task's mean over seeds, so that tasks have equal weight.

    The interval is Student's for one task and Welch's for several. There is none if a task has one seed.
    """
    samples = [np.sort(task_scores) / len(scores) for task_scores in scores]
    return _estimate_with_t_interval(float(sum(sample.mean() for sample in samples)), samples)


def estimate_mean_difference(scores: Sequence[float], baseline_scores: Sequence[float]) -> Estimate:
    """Return the mean of `scores` minus that of the independent `baseline_scores`, with Welch's interval."""
    sample, baseline_sample = np.sort(scores), np.sort(baseline_scores)
    difference = float(sample.mean() - baseline_sample.mean())
    return _estimate_with_t_interval(difference, [sample, baseline_sample])


def estimate_interquartile_mean(scores: Scores) -> Estimate:
    """Return the mean of the middle half of all runs' `scores`. With under four runs it is their mean.

    The interval is Yuen's (1974), from the winsorized scores. Their variance is taken within each task.
    """
    pooled_scores = np.sort(np.concatenate(scores))
    run_count = len(pooled_scores)
    trimmed_count = int(TRIMMED_FRACTION * run_count)
    kept_scores = pooled_scores[trimmed_count : run_count - trimmed_count]
    kept_count = len(kept_scores)
    if run_count == 1:
        return Estimate(float(kept_scores.mean()))
    scale = math.sqrt((run_count - 1) / (run_count * kept_count * (kept_count - 1)))
    samples = []
    degrees_of_freedom = []
    for task_scores in map(np.sort, scores):
        winsorized_scores = task_scores.clip(kept_scores[0], kept_scores[-1])
        samples.append(scale * len(task_scores) * winsorized_scores)
        degrees_of_freedom.append(np.clip(np.sum(winsorized_scores == task_scores), 2, kept_count) - 1)
    return _estimate_with_t_interval(float(kept_scores.mean()), samples, np.array(degrees_of_freedom))


def estimate_improvement_probability(scores: Scores, baseline_scores: Scores) -> Estimate:
    """Return the probability that a run of `scores` beats a run of `baseline_scores` on a random task.

    A tie counts as one half. The interval is Newcombe's (2006) score interval for the Mann-Whitney statistic.
    There is none if a task has one seed, or if the runs have under `MIN_RANKING_COUNT` rankings.
    """
    pairs = list(zip(scores, baseline_scores, strict=True))
    mean_signs = [np.sign(np.subtract.outer(first, second)).mean() for first, second in pairs]
    value = float(1 + np.mean(mean_signs)) / 2
    seed_counts = [(len(first), len(second)) for first, second in pairs]
    ranking_count = math.prod(math.comb(first + second, first) for first, second in seed_counts)
    if np.min(seed_counts) < 2 or ranking_count < MIN_RANKING_COUNT:
        return Estimate(value)

    def compute_excess_distance(probability: float) -> float:
        """Return how far `value` is outside the 95% range of the statistic, if `probability` is true."""
        variance = sum(_compute_rank_variance(probability, *counts) for counts in seed_counts)
        standard_error = math.sqrt(variance) / len(pairs)
        return abs(probability - value) + scipy.special.ndtri(TAIL_PROBABILITY) * standard_error

    # At 0 and 1 the variance is 0, so the search starts just inside them.
    start = min(max(value, 1e-9), 1 - 1e-9)
    low = scipy.optimize.brentq(compute_excess_distance, 0, start) if value > 0 else 0.0
    high = scipy.optimize.brentq(compute_excess_distance, start, 1) if value < 1 else 1.0
    return Estimate(value, low, high)


def clip_interval(estimate: Estimate, metric_name: str) -> Estimate:
    """Return `estimate` with its interval within the `METRIC_BOUNDS` of `metric_name`, if it has any."""
    minimum, maximum = METRIC_BOUNDS.get(metric_name, (-math.inf, math.inf))
    value, low, high = estimate
    # A custom task may give one of the names to a metric with other bounds.
    if low is None or high is None or not minimum <= value <= maximum:
        return estimate
    return Estimate(value, max(low, minimum), min(high, maximum))


def _estimate_with_t_interval(
    value: float, samples: Sequence[np.ndarray], degrees_of_freedom: np.ndarray | None = None
) -> Estimate:
    """Return `value` with a t interval, whose degrees of freedom are Welch and Satterthwaite's.

    Args:
        value: A statistic whose error is that of the sum of the means of `samples`.
        samples: Independent samples. There is no interval if one has a single observation.
        degrees_of_freedom: Of each sample's variance. By default, its size minus 1.
    """
    sizes = np.array([len(sample) for sample in samples])
    if sizes.min() < 2:
        return Estimate(value)
    # Subtracting an observation makes the variance of a constant sample exactly 0.
    variances = np.array([np.var(sample - sample[0], ddof=1) for sample in samples]) / sizes
    if not variances.any():
        return Estimate(value, value, value)
    if degrees_of_freedom is None:
        degrees_of_freedom = sizes - 1
    combined_degrees_of_freedom = 1 / ((variances / variances.sum()) ** 2 / degrees_of_freedom).sum()
    margin = _compute_t_quantile(combined_degrees_of_freedom) * math.sqrt(variances.sum())
    return Estimate(value, value - margin, value + margin)


def _compute_t_quantile(degrees_of_freedom: float, tail_probability: float = TAIL_PROBABILITY) -> float:
    """Return the value that Student's t exceeds with `tail_probability`."""
    return -float(scipy.special.stdtrit(degrees_of_freedom, tail_probability))


def _linearize_ratio(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    """Return each episode's influence on the ratio of the sums. To first order, its error is their mean."""
    residuals = numerators - divide_sums(numerators, denominators) * denominators
    return residuals * len(residuals) / max(denominators.sum(), 1)


def _compute_rank_variance(probability: float, first_count: int, second_count: int) -> float:
    """Return Newcombe's variance of the Mann-Whitney estimate of `probability`, for these sample sizes."""
    correlation_sum = (1 - probability) / (2 - probability) + probability / (1 + probability)
    inflation = 1 + ((first_count + second_count) / 2 - 1) * correlation_sum
    return probability * (1 - probability) * inflation / (first_count * second_count)


def compute_normalized_area(costs: Sequence[float], values: Sequence[float]) -> float:
    """Return the area under the curve of `values` against `costs`, divided by the range of `costs`."""
    order = np.argsort(costs, kind="stable")
    sorted_costs = np.asarray(costs)[order]
    sorted_values = np.asarray(values)[order]
    cost_range = np.ptp(sorted_costs)
    if cost_range == 0:
        return float(sorted_values.mean())
    return float(np.trapezoid(sorted_values, sorted_costs) / cost_range)


def is_still_improving(curves: Sequence[Sequence[float | None]]) -> bool:
    """Test whether the mean of `curves` is higher in the last fifth of training than in the fifth before.

    The gain must exceed two standard errors, and 2% of the curve's range after its first tenth. Neither
    depends on the offset or the scale of the curves. A curve that is too short to test counts as improving.
    """
    point_count = min(map(len, curves)) // 2
    window = point_count // 5
    if window < 2:
        return True
    aligned_curves = np.array([curve[-2 * point_count :] for curve in curves], float)
    mean_curve = np.nanmean(aligned_curves, 0)
    # Average pairs of points: rollouts of half an episode alternate between its halves, which is not noise.
    mean_curve = np.nanmean(mean_curve.reshape(point_count, 2), 1)
    gain = mean_curve[-window:].mean() - mean_curve[-2 * window : -window].mean()
    # Second differences remove the trend, and have six times the variance of a point.
    standard_error = np.diff(mean_curve[-2 * window :], 2).std() * np.sqrt(2 / (6 * window))
    # An untrained policy can be so poor that all later progress is small beside its first gains.
    later_curve = mean_curve[round(INITIAL_TRANSIENT_FRACTION * point_count) :]
    min_gain = MIN_GAIN_OF_CURVE_RANGE * (np.nanmax(later_curve) - np.nanmin(later_curve))
    return bool(gain > max(min_gain, 2 * standard_error))


def downsample(values: ArrayLike, point_count: int) -> np.ndarray:
    """Return the means of `point_count` segments of `values`. NaN is skipped, unless it fills a segment."""
    column = np.asarray(values, float)
    starts = np.unique(np.arange(point_count) * len(column) // point_count)
    sums = np.add.reduceat(np.nan_to_num(column), starts)
    counts = np.add.reduceat(np.isfinite(column), starts, dtype=float)
    return divide_or_nan(sums, counts)


def divide_or_nan(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    """Divide elementwise, with NaN where `denominators` is not positive."""
    return numerators / np.where(denominators > 0, denominators, np.nan)


def to_rounded_list(values: Any, digits: int) -> Any:
    """Return `values` as nested lists for JSON, rounded to `digits` significant digits, with None for NaN."""
    if np.ndim(values):
        return [to_rounded_list(value, digits) for value in values]
    return None if np.isnan(values) else float(f"{values:.{digits}g}")
