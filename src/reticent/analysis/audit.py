"""Causal tests of communication: the same episodes with messages muted, shuffled, rerouted, lost or late."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from reticent.agents.exchange import map_exchanges
from reticent.agents.policy import Policy
from reticent.analysis.evaluation import EvaluationResult, Evaluator
from reticent.analysis.statistics import (
    TIE_TOLERANCE,
    bootstrap_paired_means,
    compute_rounding_error,
    estimate_ratio_difference,
    has_significant_gain,
)
from reticent.analysis.summary import (
    EvaluationSummary,
    get_metric_ratios,
    get_primary_metric,
    summarize_episodes,
)
from reticent.channel.intervention import Intervention
from reticent.compilation import compile_in_background
from reticent.estimates import Estimate, flatten_estimates, get_objective_name

LOSS_LEVELS = 0.0, 0.01, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 1.0
DELAY_LEVELS = 0, 1, 2, 4
RETAINED_GAIN_FRACTION = 0.9
"""A level of loss or delay is tolerated if this fraction of the gain over muting remains."""


@dataclass(frozen=True)
class AuditCondition:
    """The evaluation under one intervention.

    Attributes:
        summary: Its metrics.
        changes: The paired difference from the baseline, for reward, return and the primary metric.
    """

    summary: EvaluationSummary
    changes: dict[str, Estimate]

    def to_dict(self) -> dict[str, object]:
        """Return the flat form that JSON files and the API use."""
        changes = {f"{name}_change": change for name, change in self.changes.items()}
        return self.summary.to_dict() | flatten_estimates(changes)


@dataclass(frozen=True)
class ChannelSweep:
    """The evaluations at increasing levels of one channel setting.

    Attributes:
        setting: "loss" or "delay".
        conditions: The evaluation at each level.
        tolerated_level: The highest level up to which all are tolerated. None if muting has no effect.
    """

    setting: str
    conditions: dict[float, AuditCondition]
    tolerated_level: Estimate | None

    def to_dict(self) -> dict[str, object]:
        """Return this sweep's entries of the audit's flat form."""
        rows = [{self.setting: level} | condition.to_dict() for level, condition in self.conditions.items()]
        values: dict[str, object] = {self.setting: rows}
        if self.tolerated_level is not None:
            values[f"tolerated_{self.setting}"] = self.tolerated_level
        return flatten_estimates(values)


@dataclass(frozen=True)
class InterventionResults:
    """The effects of intervening on a policy's messages.

    Attributes:
        muted: Every message is lost.
        shuffled: Payloads are replaced by those of another episode.
        rerouted: Links or ranges are random, at equal cost.
        muting_lowers_return: Whether the return is significantly lower in `muted`.
        shuffling_lowers_return: The same for `shuffled`.
        rerouting_lowers_return: The same for `rerouted`.
        rerouting_changes_return: Whether the return of any episode differs in `rerouted`.
        loss_sweep: Over `LOSS_LEVELS`.
        delay_sweep: Over `DELAY_LEVELS`.
    """

    muted: AuditCondition
    shuffled: AuditCondition
    rerouted: AuditCondition
    muting_lowers_return: bool
    shuffling_lowers_return: bool
    rerouting_lowers_return: bool
    rerouting_changes_return: bool
    loss_sweep: ChannelSweep
    delay_sweep: ChannelSweep

    def to_dict(self) -> dict[str, object]:
        """Return these results' entries of the audit's flat form."""
        return {
            "listens": self.shuffling_lowers_return,
            "needs_messages": self.muting_lowers_return,
            "links_matter": self.rerouting_lowers_return,
            "muted": self.muted.to_dict(),
            "shuffled": self.shuffled.to_dict(),
            "rerouted": self.rerouted.to_dict(),
            "has_choice": self.rerouting_changes_return,
            **self.loss_sweep.to_dict(),
            **self.delay_sweep.to_dict(),
        }


@dataclass(frozen=True)
class Audit:
    """The result of `run_audit`.

    Attributes:
        primary_metric: The name of the task metric to show beside reward.
        baseline: The evaluation without intervention.
        interventions: None if the policy sends no messages.
    """

    primary_metric: str | None
    baseline: AuditCondition
    interventions: InterventionResults | None

    def to_dict(self) -> dict[str, object]:
        """Return the flat form that `audit.json` and the API use."""
        values: dict[str, object] = {
            "measure": self.primary_metric,
            "episodes": self.baseline.summary.episode_count,
            "intact": self.baseline.to_dict(),
            "talks": self.interventions is not None,
        }
        if self.interventions is None:
            return values | {"listens": False, "needs_messages": False, "links_matter": False}
        return values | self.interventions.to_dict()


def run_audit(
    get_evaluator_and_policy: Callable[[int], tuple[Evaluator, Policy]], loss: float, delay: int, seed: int
) -> Audit:
    """Evaluate a policy under each intervention, and compare with the baseline on the same initial states.

    Args:
        get_evaluator_and_policy: Maps a delay to an evaluator and the policy over a channel with that delay.
            Each delay is compiled, so the sweep uses the longest, which an `Intervention` reduces.
        loss: The baseline's drop probability.
        delay: The baseline's delay.
        seed: The seed of the episodes.
    """

    baseline_delay = delay

    def intervene(
        loss: float = loss, delay: int = delay, shuffled: bool = False, rerouted: bool = False
    ) -> tuple[Evaluator, Policy]:
        shares_queue = delay not in (0, baseline_delay)
        evaluator, policy = get_evaluator_and_policy(max(DELAY_LEVELS) if shares_queue else delay)
        intervention = Intervention(
            np.float32(loss), np.bool(shuffled), np.bool(rerouted), np.int32(delay) if delay else None
        )
        policy = map_exchanges(
            lambda exchange: dataclasses.replace(exchange, intervention=intervention), policy
        )
        return evaluator, policy

    def run_intervention(**condition: Any) -> EvaluationResult:
        evaluator, policy = intervene(**condition)
        return evaluator(policy, seed)

    delay_evaluator, delayed_policy = intervene(delay=max(DELAY_LEVELS))
    env = get_evaluator_and_policy(delay)[0].env
    with compile_in_background(delay_evaluator.lower(delayed_policy)):
        baseline = run_intervention()
    baseline_returns = baseline.episode_stats.reward
    baseline_ratios = get_metric_ratios(baseline, env)
    primary_metric = get_primary_metric(baseline, env)
    compared_metrics = ["reward", get_objective_name(baseline_ratios), primary_metric]

    def compare_with_baseline(result: EvaluationResult) -> AuditCondition:
        summary = summarize_episodes(result, env)
        ratios = get_metric_ratios(result, env)
        changes = {
            name: estimate_ratio_difference(ratios[name], baseline_ratios[name])
            for name in compared_metrics
            if name
        }
        return AuditCondition(summary, changes)

    def lowers_return(result: EvaluationResult) -> bool:
        return _is_significant_drop(result.episode_stats.reward, baseline_returns)

    baseline_condition = compare_with_baseline(baseline)
    if not baseline.episode_stats.comm_cost.messages.any():
        return Audit(primary_metric, baseline_condition, None)

    muted = run_intervention(loss=1.0)
    shuffled = run_intervention(shuffled=True)
    rerouted = run_intervention(rerouted=True)
    muting_lowers_return = lowers_return(muted)
    known_results = {loss: baseline, 1.0: muted}

    def make_sweep(setting: str, results: Mapping[float, EvaluationResult]) -> ChannelSweep:
        conditions = {level: compare_with_baseline(result) for level, result in results.items()}
        if not muting_lowers_return:
            return ChannelSweep(setting, conditions, None)
        tolerated_level = _estimate_tolerated_level(baseline, muted, results, env.final_binary_metrics)
        return ChannelSweep(setting, conditions, tolerated_level)

    interventions = InterventionResults(
        muted=compare_with_baseline(muted),
        shuffled=compare_with_baseline(shuffled),
        rerouted=compare_with_baseline(rerouted),
        muting_lowers_return=muting_lowers_return,
        shuffling_lowers_return=lowers_return(shuffled),
        rerouting_lowers_return=lowers_return(rerouted),
        rerouting_changes_return=not np.allclose(
            rerouted.episode_stats.reward,
            baseline_returns,
            rtol=0,
            atol=compute_rounding_error(baseline_returns),
        ),
        loss_sweep=make_sweep(
            "loss", {level: known_results.get(level) or run_intervention(loss=level) for level in LOSS_LEVELS}
        ),
        delay_sweep=make_sweep(
            "delay",
            {level: baseline if level == delay else run_intervention(delay=level) for level in DELAY_LEVELS},
        ),
    )
    return Audit(primary_metric, baseline_condition, interventions)


def _is_significant_drop(values: ArrayLike, baseline_values: ArrayLike) -> bool:
    """Test whether `values` has a lower mean than the paired `baseline_values`."""
    return has_significant_gain(np.asarray(baseline_values)[None], np.asarray(values))


def _estimate_tolerated_level(
    baseline: EvaluationResult,
    muted: EvaluationResult,
    results: Mapping[float, EvaluationResult],
    binary_metrics: tuple[str, ...],
) -> Estimate:
    """Find the highest level of `results` up to which `RETAINED_GAIN_FRACTION` of the gain remains.

    The gain is the baseline's difference from `muted`. It must remain in the return, and in each of
    `binary_metrics` that muting changes significantly, in either direction.
    """
    all_stats = [result.episode_stats for result in (baseline, muted, *results.values())]
    series = [stats.reward for stats in all_stats]
    for name in binary_metrics:
        baseline_values = baseline.episode_stats.metrics[name]
        muted_values = muted.episode_stats.metrics[name]
        if _is_significant_drop(muted_values, baseline_values) or _is_significant_drop(
            baseline_values, muted_values
        ):
            series += [stats.metrics[name] for stats in all_stats]
    levels = np.array(list(results))

    def find_tolerated_level(means: np.ndarray) -> np.ndarray:
        # The last two axes become [metric, condition], with conditions in the order of `all_stats`.
        means = means.reshape(*means.shape[:-1], -1, len(all_stats))
        muted_means = means[..., 1:2]
        baseline_gains = means[..., :1] - muted_means
        retained_gains = (means[..., 2:] - muted_means) * np.sign(baseline_gains)
        min_gains = (RETAINED_GAIN_FRACTION - TIE_TOLERANCE) * abs(baseline_gains)
        is_tolerated = (retained_gains >= min_gains).all(-2)
        tolerated_count = is_tolerated.cumprod(-1).sum(-1)
        return levels[np.maximum(tolerated_count - 1, 0)]

    return bootstrap_paired_means(series).transform(find_tolerated_level).to_estimate()
