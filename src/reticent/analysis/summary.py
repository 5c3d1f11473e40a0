"""The metrics of an evaluation, with 95% confidence intervals."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from reticent.analysis.behavior import BehaviorStats
from reticent.analysis.evaluation import EvaluationResult
from reticent.analysis.statistics import clip_interval, divide_sums, estimate_proportion, estimate_ratio
from reticent.environments.base import AbstractVectorEnv
from reticent.errors import DivergedError
from reticent.estimates import Estimate, flatten_estimates, get_cost_name

BUDGET_TOLERANCE_FACTOR = 1.05

Ratios = Mapping[str, tuple[ArrayLike, ArrayLike]]
"""Metric name -> its numerator and denominator in each episode."""


@dataclass(frozen=True)
class MessageCounts:
    """Messages per episode. The field names are keys of `summary.json`.

    Attributes:
        sent: Transmitted, and therefore metered.
        delivered: Received before the episode ended.
        dropped: Sent but not delivered: lost, or still in transit at the end.
        withheld: Not sent, because of the rate limit `cap`.
    """

    sent: float
    delivered: float
    dropped: float
    withheld: float


@dataclass(frozen=True)
class RangeProfile:
    """The mean range, or the mean range cost, of active agents.

    Attributes:
        by_agent: For each agent.
        by_step: For each step of an episode.
    """

    by_agent: list[float]
    by_step: list[float]


@dataclass(frozen=True)
class EvaluationSummary:
    """The metrics of one evaluation.

    Attributes:
        metrics: Reward, communication costs and the task's metrics, by name.
        episode_count: Number of episodes.
        range_profiles: Of "range" and "range_cost". Empty for link methods and without behavior statistics.
        message_counts: None without behavior statistics.
    """

    metrics: dict[str, Estimate]
    episode_count: int
    range_profiles: dict[str, RangeProfile]
    message_counts: MessageCounts | None

    @property
    def cost_metric(self) -> str:
        """The name of the metric that a budget limits."""
        return get_cost_name(self.metrics)

    def to_dict(self) -> dict[str, object]:
        """Return the flat form that JSON files and the API use."""
        values = flatten_estimates(self.metrics)
        for name, profile in self.range_profiles.items():
            values[f"{name}_by_agent"] = profile.by_agent
            values[f"{name}_by_step"] = profile.by_step
        if self.message_counts is not None:
            values |= dataclasses.asdict(self.message_counts)
        return values | {"episodes": self.episode_count}


def summarize_episodes(result: EvaluationResult, env: AbstractVectorEnv) -> EvaluationSummary:
    """Estimate every metric from `result`, which was measured in `env`."""
    episode_count = len(result.episode_stats.steps)
    metrics = estimate_ratios(get_metric_ratios(result, env), env.final_binary_metrics)
    if result.behavior is None:
        return EvaluationSummary(metrics, episode_count, {}, None)
    return EvaluationSummary(
        metrics,
        episode_count,
        _compute_range_profiles(result.behavior),
        _compute_message_counts(result.behavior, episode_count),
    )


def get_metric_ratios(result: EvaluationResult, env: AbstractVectorEnv) -> Ratios:
    """Return the per-episode numerator and denominator of every metric of `result`, measured in `env`."""
    stats = result.episode_stats
    return stats.get_ratios(env.graph.agent_count) | stats.get_task_ratios(env)


def get_primary_metric(result: EvaluationResult, env: AbstractVectorEnv) -> str | None:
    """Return the name of the task metric to show beside reward: that which `env` names, or its first."""
    candidates = [*env.final_metrics, *result.episode_stats.get_task_ratios(env)]
    return env.primary_metric or next(iter(candidates), None)


def estimate_ratios(ratios: Ratios, binary_metrics: tuple[str, ...]) -> dict[str, Estimate]:
    """Estimate each of `ratios`, with Wilson's interval for `binary_metrics` and Student's otherwise."""
    estimates = {}
    for name, (numerators, denominators) in ratios.items():
        if not np.isfinite(np.asarray(numerators)).all():
            raise DivergedError(f"In evaluation, {name} was NaN or infinite.")
        estimate = estimate_proportion if name in binary_metrics else estimate_ratio
        estimates[name] = clip_interval(
            estimate(np.asarray(numerators, float), np.asarray(denominators, float)), name
        )
    return estimates


def _compute_range_profiles(behavior: BehaviorStats) -> dict[str, RangeProfile]:
    active_count = np.asarray(behavior.by_step.active_count)

    def compute_means(sums: ArrayLike, axis: int) -> list[float]:
        return divide_sums(np.asarray(sums), active_count, axis).astype(float).round(4).tolist()

    return {
        name: RangeProfile(by_agent=compute_means(sums, axis=0), by_step=compute_means(sums, axis=1))
        for name, sums in behavior.by_step.range_stats.items()
    }


def _compute_message_counts(behavior: BehaviorStats, episode_count: int) -> MessageCounts:
    def get_mean_count(name: str) -> float:
        return float(behavior.totals.message_counts.get(name, 0)) / episode_count

    sent = get_mean_count("sent")
    delivered = get_mean_count("delivered")
    return MessageCounts(sent, delivered, dropped=sent - delivered, withheld=get_mean_count("withheld"))


def is_within_budget(summary: EvaluationSummary, budget: float) -> bool:
    """Return False if the cost's whole interval in `summary` is above `BUDGET_TOLERANCE_FACTOR * budget`."""
    min_cost = summary.metrics[summary.cost_metric].low
    assert min_cost is not None
    return min_cost <= BUDGET_TOLERANCE_FACTOR * budget
