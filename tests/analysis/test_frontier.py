"""The budgets that are recommended for synthetic frontiers."""

import numpy as np
import pytest

from reticent.analysis.frontier import BudgetRecommendation, analyze_frontier
from reticent.estimates import Estimate

BUDGETS = np.array([0, 0.1, 0.2, 0.5, 1])


def recommend_budgets(mean_rewards, noise_std, seed=0):
    noise = np.random.default_rng(seed).normal(0, noise_std, (len(BUDGETS), 400))
    rewards = np.array(mean_rewards)[:, None] + noise
    return analyze_frontier(BUDGETS, BUDGETS, 10 * rewards)


def test_knee_and_min_budgets_match_known_values():
    # The heights above the chord are 4, 7, 4.6 and 0. The gain is 10, of which 9.6 is reached at 0.5.
    assert recommend_budgets([-12, -7, -3, -2.4, -2], 0.01) == BudgetRecommendation(
        has_significant_gain=True, knee_budget=Estimate(0.2, 0.2, 0.2), min_budgets={0.95: 0.5, 0.99: 1}
    )


def test_convex_frontier_has_its_knee_at_the_maximum_budget():
    assert recommend_budgets([0, 0.1, 0.4, 2.5, 10], 0.01).knee_budget.value == 1


def test_knee_interval_covers_two_points_equally_far_above_the_chord():
    knee_budget = recommend_budgets([0, 7, 8, 9, 10], 1).knee_budget
    assert (knee_budget.low, knee_budget.high) == (0.1, 0.2)


@pytest.mark.parametrize(
    ("mean_rewards", "noise_std"), [([1] * 5, 1), ([5, 4, 3, 2, 1], 0.1)], ids=["noise", "negative gain"]
)
def test_false_positive_gains_are_rare(mean_rewards, noise_std):
    recommendations = [recommend_budgets(mean_rewards, noise_std, seed) for seed in range(20)]

    negatives = [result for result in recommendations if not result.has_significant_gain]
    assert len(negatives) >= 19
    assert all(result.knee_budget.value == 0 for result in negatives)


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1, 1000), (1, -1000), (0.001, 0)])
@pytest.mark.parametrize(
    ("mean_gains", "episode_std", "expected_budgets"),
    [
        ([0, 4, 9.5, 9.7, 10], 1, (0.2, 0.2, 1)),
        ([0, 0.004, 0.0095, 0.0097, 0.01], 0, (0.2, 0.2, 1)),
        ([0, 0.7, 0.8, 0.9, 1], 1, (0.1, 1, 1)),
        ([0, 0.004, 0.0095, 0.0097, 0.01], 10, (0, 0, 0)),
        ([0, 1e-13, 0, 0, 0], 0, (0, 0, 0)),
    ],
    ids=["large gain", "tiny gain", "tied knees", "negligible beside the variation", "rounding error"],
)
def test_recommendation_is_invariant_to_the_offset_and_scale_of_the_return(
    mean_gains, episode_std, expected_budgets, scale, shift, rng
):
    returns = np.array(mean_gains)[:, None] + rng.normal(1, episode_std, 16)

    recommendation = analyze_frontier(BUDGETS, BUDGETS, scale * returns + shift)

    knee_budget, *min_budgets = expected_budgets
    assert recommendation.has_significant_gain == (knee_budget > 0)
    assert recommendation.knee_budget == (knee_budget,) * 3
    assert list(recommendation.min_budgets.values()) == min_budgets
