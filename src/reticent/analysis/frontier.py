"""The frontier of reward against communication cost, measured by evaluating a policy at each budget."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from reticent.agents.budget import map_budget_modules
from reticent.agents.policy import Policy
from reticent.analysis.conclusion import (
    Conclusion,
    EpisodeValues,
    Reason,
    draw_conclusion,
    find_sufficient_index,
    is_silence_the_default,
    loses_to_random_routing,
)
from reticent.analysis.evaluation import EvaluationResult, Evaluator
from reticent.analysis.statistics import TIE_TOLERANCE, bootstrap_paired_means, has_significant_gain
from reticent.analysis.summary import (
    EvaluationSummary,
    get_metric_ratios,
    get_primary_metric,
    is_within_budget,
    summarize_episodes,
)
from reticent.chord import compute_height_above_chord
from reticent.environments.base import AbstractVectorEnv
from reticent.estimates import Estimate

USAGE_FRACTIONS = 0.0, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.5, 0.7, 1.0
"""The budgets of a link method, as fractions of its maximum usage."""
RANGE_COST_BUDGETS = 0.0, 0.025, 0.05, 0.1, 0.15, 0.2, 0.3, 0.5, 1.0, 2.0, 5.0
RETAINED_GAIN_FRACTIONS = 0.95, 0.99
MAX_REFINEMENTS = 3
BUDGET_RESOLUTION = 0.15
"""Refinement stops once the default budget is known to within this fraction of it."""
MIN_SAMPLED_GAIN = 0.01
"""A gain below this fraction of the gain over random play must also hold with greedy actions."""


class BudgetExceededError(Exception):
    """A policy's measured cost exceeds the budget that it was given."""


@dataclass(frozen=True)
class FrontierPoint:
    """One evaluation of a budget-conditioned policy.

    Attributes:
        budget: The budget that the policy was given.
        summary: Its metrics at that budget.
    """

    budget: float
    summary: EvaluationSummary

    def to_dict(self) -> dict[str, object]:
        """Return the flat form that JSON files and the API use."""
        return {"budget": self.budget} | self.summary.to_dict()


@dataclass(frozen=True)
class BudgetRecommendation:
    """The budgets that a frontier recommends. All are 0 unless the gain is significant.

    Attributes:
        has_significant_gain: Whether any budget gives a higher return than budget 0.
        knee_budget: The budget whose return is farthest above the chord from 0 to the maximum cost.
        min_budgets: Fraction -> the smallest budget that retains this fraction of the largest gain.
    """

    has_significant_gain: bool
    knee_budget: Estimate
    min_budgets: dict[float, float]


NO_GAIN = BudgetRecommendation(False, Estimate(0.0, 0.0, 0.0), dict.fromkeys(RETAINED_GAIN_FRACTIONS, 0.0))


@dataclass(frozen=True)
class Frontier:
    """Reward against cost for one policy.

    Attributes:
        primary_metric: The name of the task metric to show beside reward.
        points: The policy at each budget, in increasing order.
        random_points: The control: the same budgets, spent on random links or ranges.
        recommendation: The budgets that `points` recommends.
        reasons: Why the frontier is inconclusive. Empty if it is not.
        default_budget: The least budget that keeps the gain. With no gain it is 0, or the full budget if
            there are `reasons` and that is not significantly worse.
    """

    primary_metric: str | None
    points: list[FrontierPoint]
    random_points: list[FrontierPoint]
    recommendation: BudgetRecommendation
    reasons: list[Reason]
    default_budget: float

    @property
    def conclusion(self) -> Conclusion:
        return draw_conclusion(self.recommendation.has_significant_gain, self.reasons)

    @property
    def default_point(self) -> FrontierPoint:
        """The point at `default_budget`."""
        return next(point for point in self.points if point.budget == self.default_budget)

    @property
    def cost_metric(self) -> str:
        """The name of the metric that the budgets limit."""
        return self.points[0].summary.cost_metric

    @property
    def knee(self) -> FrontierPoint:
        """The point of diminishing returns."""
        return next(point for point in self.points if point.budget == self.recommendation.knee_budget.value)

    def to_dict(self) -> dict[str, object]:
        """Return the flat form that `frontier.json` and the API use."""
        recommendation = self.recommendation
        return {
            "cost": self.cost_metric,
            "measure": self.primary_metric,
            "episodes": self.knee.summary.episode_count,
            "points": [point.to_dict() for point in self.points],
            "random": [point.to_dict() for point in self.random_points],
            "conclusion": self.conclusion,
            "reasons": self.reasons,
            "default_budget": self.default_budget,
            "knee": self.knee.to_dict(),
            "helps": recommendation.has_significant_gain,
            "knee_interval": [recommendation.knee_budget.low, recommendation.knee_budget.high],
            "least_budget": {
                f"{fraction:g}": budget for fraction, budget in recommendation.min_budgets.items()
            },
        }


def measure_frontier(
    evaluator: Evaluator, policy: Policy, seed: int, is_improving: bool = False, enforce_budgets: bool = False
) -> Frontier:
    """Evaluate `policy` on a grid of budgets, with its learned routing and with random routing.

    The grid is then refined by bisection, just below the least budget that keeps the gain.

    Args:
        evaluator: Runs the episodes.
        policy: A budget-conditioned policy.
        seed: Gives every budget the same initial states, so that differences between budgets are paired.
        is_improving: Whether the policy was still improving when its training ended.
        enforce_budgets: Whether to raise `BudgetExceededError` at the first budget that the cost exceeds.
    """
    env = evaluator.env
    random_policy = map_budget_modules(lambda module: module.with_uniform_scores(), policy)
    budgets = _make_budget_grid(env, policy.full_cost)

    @functools.cache
    def evaluate_learned(budget: float) -> EvaluationResult:
        result = evaluator(policy.with_budget(budget), seed)
        if enforce_budgets and not is_within_budget(summarize_episodes(result, env), budget):
            raise BudgetExceededError(f"The measured cost exceeds budget={budget}.")
        return result

    def find_default_index() -> int:
        results = [evaluate_learned(budget) for budget in budgets]
        return find_sufficient_index(_stack_returns(results), _stack_primary_metric(results, env))

    grid_returns = _stack_returns([evaluate_learned(budget) for budget in budgets])
    random_play_returns = _evaluate_random_play(evaluator, policy, seed)
    has_gain = has_significant_gain(grid_returns[1:], grid_returns[0])
    mean_returns = grid_returns.mean(-1)
    best_gains = mean_returns.max() - np.array([mean_returns[0], random_play_returns.mean()])
    if has_gain and best_gains[0] < MIN_SAMPLED_GAIN * best_gains[1]:
        has_gain = _has_greedy_gain(evaluator, policy, seed, budgets[mean_returns.argmax()])
    for _ in range(MAX_REFINEMENTS if has_gain else 0):
        index = find_default_index()
        if budgets[index - 1] >= (1 - BUDGET_RESOLUTION) * budgets[index]:
            break
        budgets.insert(index, round((budgets[index - 1] + budgets[index]) / 2, 6))

    results = [evaluate_learned(budget) for budget in budgets]
    # At budget 0 and at the maximum there is no choice of routing, so the control equals the policy.
    inner_results = [evaluator(random_policy.with_budget(budget), seed) for budget in budgets[1:-1]]
    random_results = [results[0], *inner_results, results[-1]]
    points, random_points = (_make_points(budgets, series, env) for series in (results, random_results))
    returns, costs = _stack_returns(results), _get_costs(points)
    recommendation = analyze_frontier(np.array(budgets), costs, returns) if has_gain else NO_GAIN

    reasons: list[Reason] = []
    if not has_significant_gain(returns, random_play_returns):
        reasons.append("no_better_than_random_play")
    if is_improving:
        reasons.append("still_improving")
    if loses_to_random_routing(returns, _stack_returns(random_results), costs, _get_costs(random_points)):
        reasons.append("gates_lose_to_random")
    if recommendation.has_significant_gain:
        default_budget = budgets[find_default_index()]
    else:
        default_budget = 0.0 if is_silence_the_default(returns, reasons) else budgets[-1]
    primary_metric = get_primary_metric(results[0], env)
    return Frontier(primary_metric, points, random_points, recommendation, reasons, default_budget)


def analyze_frontier(
    budgets: Float[np.ndarray, " point"],
    costs: Float[np.ndarray, " point"],
    returns: Float[np.ndarray, "point episode"],
) -> BudgetRecommendation:
    """Test whether communication raises the return, and find the knee and the smallest sufficient budgets.

    Args:
        budgets: In increasing order, from 0.
        costs: The measured cost at each budget.
        returns: The return of each episode at each budget. Episodes are paired across budgets.
    """
    if not has_significant_gain(returns[1:], returns[0]):
        return NO_GAIN

    gains = bootstrap_paired_means(list(returns - returns[0]))
    tolerance = TIE_TOLERANCE * gains.value.max()

    def find_knee_budget(gains: np.ndarray) -> np.ndarray:
        heights = compute_height_above_chord(costs, gains, end_cost=costs[-1], end_gain=gains[..., -1:])
        # Budget 0 lies on the chord. It is excluded so that a convex curve has its knee at the maximum.
        is_highest = heights[..., 1:] >= heights[..., 1:].max(-1, keepdims=True) - tolerance
        return budgets[1:][is_highest.argmax(-1)]

    min_budgets = {}
    for fraction in RETAINED_GAIN_FRACTIONS:
        is_sufficient = gains.value >= fraction * gains.value.max() - tolerance
        min_budgets[fraction] = float(budgets[is_sufficient.argmax()])
    knee_budget = gains.transform(find_knee_budget).to_estimate()
    return BudgetRecommendation(True, knee_budget, min_budgets)


def _make_points(
    budgets: Sequence[float], results: Sequence[EvaluationResult], env: AbstractVectorEnv
) -> list[FrontierPoint]:
    return [
        FrontierPoint(budget, summarize_episodes(result, env))
        for budget, result in zip(budgets, results, strict=True)
    ]


def _get_costs(points: Sequence[FrontierPoint]) -> Float[np.ndarray, " point"]:
    return np.array([point.summary.metrics[point.summary.cost_metric].value for point in points])


def _stack_returns(results: Sequence[EvaluationResult]) -> EpisodeValues:
    return np.array([result.episode_stats.reward for result in results])


def _stack_primary_metric(
    results: Sequence[EvaluationResult], env: AbstractVectorEnv
) -> EpisodeValues | None:
    """Return each episode's value of the task's primary metric, or None if it has none."""
    name = get_primary_metric(results[0], env)
    if name is None:
        return None
    ratios = np.array([get_metric_ratios(result, env)[name] for result in results], float)
    return ratios[:, 0] / ratios[:, 1]


def _evaluate_random_play(evaluator: Evaluator, policy: Policy, seed: int) -> Float[np.ndarray, " episode"]:
    """Return the returns of random actions. They come from `policy`, so that no code is compiled again."""
    evaluator = dataclasses.replace(evaluator, greedy=False)
    uniform_policy = dataclasses.replace(policy, head=policy.head.with_random_actions())
    return np.asarray(evaluator(uniform_policy.with_budget(0), seed).episode_stats.reward)


def _has_greedy_gain(evaluator: Evaluator, policy: Policy, seed: int, budget: float) -> bool:
    """Test whether `budget` beats budget 0 with greedy actions.

    Messages can make a policy that is already right more certain. It then samples fewer wrong actions, but
    the messages inform no decision.
    """
    evaluator = dataclasses.replace(evaluator, greedy=True)
    returns = _stack_returns([evaluator(policy.with_budget(level), seed) for level in (0, budget)])
    return has_significant_gain(returns[1:], returns[0])


def _make_budget_grid(env: AbstractVectorEnv, max_cost: float) -> list[float]:
    if env.routing_hops is None:
        grid = [round(fraction * max_cost, 6) for fraction in USAGE_FRACTIONS]
    else:
        grid = list(RANGE_COST_BUDGETS)
    return [*(budget for budget in grid if budget < max_cost), max_cost]
