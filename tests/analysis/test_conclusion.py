"""A frontier's conclusion and default budget, on synthetic returns."""

import numpy as np
import pytest

from reticent.analysis.conclusion import (
    draw_conclusion,
    find_sufficient_index,
    is_curve_rising,
    is_silence_the_default,
    loses_to_random_routing,
)
from reticent.cli.advice import format_conclusion

COSTS = np.array([0, 0.1, 0.2, 0.5, 1])
AFFINE_MAPS = pytest.mark.parametrize(("scale", "shift"), [(1, 0), (0.001, 0), (1, 1000)])


def sample_episodes(means, std, seed=0, episode_count=400):
    return np.array(means)[:, None] + np.random.default_rng(seed).normal(0, std, (len(means), episode_count))


@AFFINE_MAPS
def test_default_budget_is_the_least_that_keeps_99_percent_of_the_gain(scale, shift):
    returns = scale * sample_episodes([0, 9.8, 9.92, 10, 10], 0.01) + shift
    assert find_sufficient_index(returns, None) == 2


@pytest.mark.parametrize("direction", [1, -1])
def test_default_budget_keeps_the_gain_in_the_task_metric_whichever_direction_is_better(direction):
    returns = sample_episodes([0, 9.95, 9.96, 9.97, 10], 0.01)
    assert find_sufficient_index(returns, direction * sample_episodes([0, 0.8, 0.9, 1, 1], 0.01, 1)) == 3
    unrelated_indices = [
        find_sufficient_index(returns, sample_episodes([5] * 5, 1, seed)) for seed in range(100)
    ]
    assert np.mean(np.equal(unrelated_indices, 1)) > 0.9


def test_noise_makes_the_default_budget_neither_lossy_nor_usually_the_maximum():
    # The standard error of a difference is 1.4% of the gain.
    indices = [
        find_sufficient_index(sample_episodes([0, 9, 10, 10, 10], 2, seed), None) for seed in range(200)
    ]
    assert min(indices) == 2 and np.mean(np.equal(indices, 2)) > 0.8


@AFFINE_MAPS
def test_routing_loses_only_by_a_real_margin_at_equal_cost(scale, shift):
    learned = scale * sample_episodes([0, 1, 5, 10, 10], 0.1) + shift
    better, slightly_better = (
        scale * sample_episodes([0, gain, 5, 10, 10], 0.1, 1) + shift for gain in (2, 1.1)
    )
    assert loses_to_random_routing(learned, better, COSTS, COSTS)
    assert not loses_to_random_routing(learned, slightly_better, COSTS, COSTS)
    assert not loses_to_random_routing(learned, better, COSTS / 2, COSTS)


def test_equal_routing_rarely_loses():
    losses = [
        loses_to_random_routing(
            sample_episodes([0] * 5, 1, seed, 16), sample_episodes([0] * 5, 1, ~seed % 9999, 16), COSTS, COSTS
        )
        for seed in range(400)
    ]
    assert np.mean(losses) <= 0.05


@AFFINE_MAPS
def test_curve_rises_if_it_is_short_or_its_last_fifth_adds_to_its_gain(scale, shift):
    progress = np.linspace(0, 1, 200)
    noise = np.random.default_rng(0).normal(0, 0.01, 200)
    converged = scale * (1 - np.exp(-20 * progress) - 0.05 * (1 - progress) ** 2 + noise) + shift
    assert not is_curve_rising(converged)
    assert not is_curve_rising(np.where(np.arange(200) % 2, converged, np.nan))
    assert is_curve_rising(scale * (progress + noise) + shift)
    assert is_curve_rising(converged[-4:])


@pytest.mark.parametrize("has_gain", [False, True])
@pytest.mark.parametrize(
    "reasons", [[], ["still_improving"], ["no_better_than_random_play", "gates_lose_to_random"]]
)
def test_only_no_gain_recommends_silence(has_gain, reasons):
    conclusion = draw_conclusion(has_gain, reasons)
    sentences = format_conclusion(
        {"conclusion": conclusion, "reasons": reasons, "helps": has_gain, "default_budget": 1}
    )
    text = " ".join(sentences)
    assert (conclusion == "inconclusive") == bool(reasons)
    assert (conclusion == "no_gain") == ("Stay silent" in text) == ("this policy only" in text)
    assert (conclusion == "no_gain") == (not has_gain and not reasons)
    assert text.count("--steps") == len(reasons)


@AFFINE_MAPS
@pytest.mark.parametrize(("full_budget_return", "expected"), [(9, True), (10, False)])
def test_inconclusive_frontier_defaults_to_silence_only_if_messages_harm(
    scale, shift, full_budget_return, expected
):
    returns = scale * sample_episodes([10, 10, 10, 10, full_budget_return], 1) + shift
    assert is_silence_the_default(returns, ["still_improving"]) == expected
    assert is_silence_the_default(returns, [])
