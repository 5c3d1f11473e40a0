"""Aggregates, intervals and tests, against known values, SciPy and seeded simulations."""

import numpy as np
import pytest
from pytest import approx
from scipy import stats

from reticent.analysis import statistics
from reticent.estimates import Estimate

TRIAL_COUNT = 2000
SEED_COUNTS = 3, 5, 10


def compute_coverage(estimates, true_value):
    return np.mean([estimate.low <= true_value <= estimate.high for estimate in estimates])


def test_aggregates_match_known_values():
    scores = [[0, 1, 2, 100], [3, 4], [5, 6]]
    assert statistics.estimate_mean(scores).value == approx((25.75 + 3.5 + 5.5) / 3)
    assert statistics.estimate_interquartile_mean(scores).value == (2 + 3 + 4 + 5) / 4
    assert statistics.estimate_mean([[7]]) == statistics.estimate_interquartile_mean([[7]]) == (7, None, None)


def test_differences_between_tasks_do_not_widen_an_interval():
    scores = [[0, 0, 0], [10, 10]]
    assert statistics.estimate_mean(scores) == (5, 5, 5)
    assert statistics.estimate_interquartile_mean(scores) == approx((10 / 3,) * 3)


def test_intervals_match_scipy(rng):
    first, second = rng.normal(size=9), rng.normal(5, 3, size=4)
    student = stats.ttest_1samp(first, 0).confidence_interval()
    welch = stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    yuen = stats.ttest_ind(first, np.zeros(4), equal_var=False, trim=0.25).confidence_interval()
    paired = stats.ttest_rel(first[:4], second).confidence_interval()

    assert statistics.estimate_mean([first])[1:] == approx(student)
    assert statistics.estimate_ratio(first, np.ones(9))[1:] == approx(student)
    assert statistics.estimate_mean_difference(first, second)[1:] == approx(welch)
    assert statistics.estimate_mean([2 * first, -2 * second])[1:] == approx(welch)
    assert statistics.estimate_interquartile_mean([first])[1:] == approx(yuen)
    assert statistics.estimate_ratio_difference((first[:4], np.ones(4)), (second, np.ones(4)))[1:] == approx(
        paired
    )


@pytest.mark.parametrize("seed_count", SEED_COUNTS)
@pytest.mark.parametrize("task_means", [[0], [-1, 0, 1]], ids=["one task", "three tasks"])
@pytest.mark.parametrize("estimate", [statistics.estimate_mean, statistics.estimate_interquartile_mean])
def test_interval_over_seeds_has_its_nominal_coverage(estimate, task_means, seed_count, rng):
    studies = rng.normal(np.array(task_means)[:, None], size=(TRIAL_COUNT, len(task_means), seed_count))
    assert 0.93 <= compute_coverage(map(estimate, studies), 0) <= 0.97


@pytest.mark.parametrize("seed_count", SEED_COUNTS)
def test_identical_methods_rarely_differ(seed_count, rng):
    studies = rng.normal(size=(TRIAL_COUNT, 2, seed_count))
    assert (
        0.93
        <= compute_coverage((statistics.estimate_mean_difference(*study) for study in studies), 0)
        <= 0.97
    )


@pytest.mark.parametrize("probability", [0.5, 0.7])
@pytest.mark.parametrize(("task_count", "seed_count"), [(4, 3), (1, 5), (1, 10)])
def test_improvement_probability_has_its_nominal_coverage(task_count, seed_count, probability, rng):
    gain = 2**0.5 * stats.norm.ppf(probability)
    studies = rng.normal(size=(TRIAL_COUNT, 2, task_count, seed_count))
    estimates = (
        statistics.estimate_improvement_probability(first + gain, second) for first, second in studies
    )
    assert 0.93 <= compute_coverage(estimates, probability) <= 0.97


def test_improvement_probability_has_no_interval_for_three_seeds_on_one_task():
    # One of two identical methods wins all nine pairs in 2 of 20 rankings, which is above 5%.
    assert statistics.estimate_improvement_probability([[4, 5, 6]], [[1, 2, 3]]) == (1, None, None)
    value, low, high = statistics.estimate_improvement_probability([[4, 5, 6]] * 2, [[1, 2, 3]] * 2)
    assert 0.5 < low < value == high == 1


@pytest.mark.parametrize("episode_count", [8, 64])
def test_intervals_over_episodes_have_their_nominal_coverage(episode_count, rng):
    lengths = rng.integers(10, 30, size=(TRIAL_COUNT, 2, episode_count))
    returns = rng.normal(2 * lengths, np.sqrt(lengths))

    ratios = map(statistics.estimate_ratio, returns[:, 0], lengths[:, 0])
    differences = (
        statistics.estimate_ratio_difference(*zip(*trial, strict=True))
        for trial in zip(returns, lengths, strict=True)
    )

    assert 0.93 <= compute_coverage(ratios, 2) <= 0.97
    assert 0.93 <= compute_coverage(differences, 0) <= 0.97


def test_interval_is_clipped_to_the_bounds_of_its_metric():
    estimate = Estimate(0.5, -1, 2)
    assert statistics.clip_interval(estimate, "success") == (0.5, 0, 1)
    assert statistics.clip_interval(estimate, "usage") == (0.5, 0, 2)
    assert statistics.clip_interval(estimate, "reward") == estimate
    assert statistics.clip_interval(Estimate(3, 2, 4), "success") == (3, 2, 4)


def test_paired_test_detects_a_gain_that_is_small_against_the_variance(rng):
    baseline = rng.normal(0, 100, size=200)

    assert statistics.has_significant_gain(baseline[None] + 1, baseline)
    assert not statistics.has_significant_gain(baseline[None], baseline + 1)
    assert not statistics.has_significant_gain(rng.permutation(baseline)[None] + 1, baseline)


@pytest.mark.parametrize("episode_count", [8, 9, 12, 16, 64, 512])
@pytest.mark.parametrize("candidate_count", [1, 11], ids=["audit", "frontier"])
@pytest.mark.parametrize("distribution", ["normal", "skewed", "binary"])
def test_false_gains_occur_in_at_most_5_percent_of_trials(distribution, candidate_count, episode_count, rng):
    noise = rng.normal(size=(1000, 1 + candidate_count, episode_count))
    trials = {"normal": noise, "skewed": -np.exp(noise), "binary": (noise > 0).astype(float)}[distribution]
    assert np.mean([statistics.has_significant_gain(returns[1:], returns[0]) for returns in trials]) <= 0.05


@pytest.mark.parametrize(("episode_count", "gain"), [(8, 2.5), (64, 0.6), (512, 0.2)])
def test_true_gains_are_found_in_95_percent_of_trials(episode_count, gain, rng):
    trials = rng.normal(size=(200, 11, episode_count))
    assert (
        np.mean([statistics.has_significant_gain(returns[1:] + gain, returns[0]) for returns in trials])
        >= 0.95
    )


@pytest.mark.parametrize("seed", range(5))
def test_improvement_probability_is_the_normalized_mann_whitney_u_averaged_over_tasks(seed):
    scores = [np.random.default_rng([seed, index]).integers(4, size=3 + index) for index in range(4)]
    task_probabilities = [
        stats.mannwhitneyu(first, second).statistic / (len(first) * len(second))
        for first, second in (scores[:2], scores[2:])
    ]

    estimate = statistics.estimate_improvement_probability(scores[::2], scores[1::2])

    assert estimate.value == approx(np.mean(task_probabilities))


def test_normalized_area_matches_a_known_value():
    assert statistics.compute_normalized_area([0, 2, 0.5], [0, 10, 8]) == (0.5 * 4 + 1.5 * 9) / 2


def test_is_still_improving_detects_a_trend_but_not_a_plateau_or_noise(rng):
    ramp = np.linspace(0, 1, 40)
    assert statistics.is_still_improving([ramp + rng.normal(0, 0.05, 40) for _ in range(3)])
    assert statistics.is_still_improving([ramp + np.arange(40) % 2])
    assert not statistics.is_still_improving([1 - np.exp(-10 * ramp)])
    assert sum(statistics.is_still_improving(rng.normal(size=(3, 40))) for _ in range(100)) <= 10


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1, 1000), (1, -1000), (0.001, 0)])
def test_is_still_improving_is_invariant_to_the_offset_and_scale_of_the_reward(scale, shift):
    ramp = np.linspace(0, 1, 40)
    plateau = -np.exp(-10 * ramp)
    ramp_after_transient = np.where(ramp < 0.05, -100, ramp)
    assert not statistics.is_still_improving([scale * plateau + shift])
    assert statistics.is_still_improving([scale * ramp_after_transient + shift])


def test_downsample_skips_nan():
    means = statistics.downsample([1, 3, np.nan, 2 / 3, np.nan, np.nan], 3)
    assert statistics.to_rounded_list(means, 2) == [2, 0.67, None]
