"""Verdicts on claims: Welch's 95% interval over seeds, which must agree at two training lengths."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.stats import zscore

from reticent.analysis.statistics import estimate_mean_difference
from reticent.reports.collection import SeedGroup
from reticent.reports.record import RunRecord
from reticent.reports.tables import format_cell

HOLDS, FAILS, INCONCLUSIVE = "holds", "does not hold", "cannot tell"
MIN_SEED_COUNT = 3
PROJECTED_SEED_COUNTS = 5, 10, 20, 50, 100, 200, 500
PLOTTED_EFFECT = 0.01
"""The effect that a claim of "more" is taken to mean, where the paper gives only a plot."""
ROUNDING = 1e-9
SMALL_MEAN = 0.01
"""A smaller mean is shown with two significant digits, since three decimals would hide it."""

Metric = str | Callable[[RunRecord], float]
GroupsByTask = dict[str, dict[str, SeedGroup]]
Finding = tuple[str, str]
"""What was measured at one length, and its verdict."""


class Claim(NamedTuple):
    """A claim's `text`, its `published` figure, and the function that judges it at one training length."""

    text: str
    published: str
    judge: Callable[[GroupsByTask], Finding]


@dataclass(frozen=True)
class ProjectedGroup(SeedGroup):
    """A hypothetical group of `seed_count` seeds, with the mean and standard deviation of its records."""

    seed_count: int


def split_by_length(groups: Iterable[SeedGroup]) -> tuple[GroupsByTask, GroupsByTask]:
    """Return the complete groups at each task's shorter length, and at its longer or only one."""
    groups = [group for group in groups if len(group.records) >= MIN_SEED_COUNT]
    short, long = defaultdict(dict), defaultdict(dict)
    for group in groups:
        max_steps = max(other.config["steps"] for other in groups if other.task_label == group.task_label)
        by_task = long if group.config["steps"] == max_steps else short
        by_task[group.task_label][re.sub(r" steps=\d+", "", group.label)] = group
    return dict(short), dict(long)


def make_claim_row(claim: Claim, short: GroupsByTask, long: GroupsByTask) -> dict[str, str]:
    """Judge `claim` at both lengths. A row without a verdict says what it would take to decide."""
    (_, short_verdict), (measured, long_verdict) = (_try_judge(claim, groups) for groups in (short, long))
    if short_verdict == long_verdict and long_verdict in (HOLDS, FAILS):
        verdict = long_verdict
    elif long_verdict is None:
        verdict = f"{INCONCLUSIVE}: needs its runs"
    elif short_verdict is None:
        verdict = f"{INCONCLUSIVE}: needs a second length"
    else:
        verdict = f"{INCONCLUSIVE}: {estimate_requirement(claim, short, long)}"
    return {"Claim": claim.text, "Published": claim.published, "Ours": measured, "Verdict": verdict}


def estimate_requirement(claim: Claim, short: GroupsByTask, long: GroupsByTask) -> str:
    """Return what would decide `claim` if more seeds had the measured means and standard deviations."""
    for seed_count in PROJECTED_SEED_COUNTS:
        verdicts = {claim.judge(project_groups(groups, seed_count))[1] for groups in (short, long)}
        if verdicts == {HOLDS, FAILS}:
            return "the two lengths point opposite ways, so needs a longer run"
        if INCONCLUSIVE not in verdicts:
            return f'needs about {seed_count} seeds, and leans to "{verdicts.pop()}"'
    return f"needs over {PROJECTED_SEED_COUNTS[-1]} seeds"


def project_groups(groups_by_task: GroupsByTask, seed_count: int) -> GroupsByTask:
    return {
        task: {label: ProjectedGroup(**vars(group), seed_count=seed_count) for label, group in groups.items()}
        for task, groups in groups_by_task.items()
    }


def get_values(group: SeedGroup, metric: Metric) -> np.ndarray:
    """Return each seed's `metric`: a key of the summary, or a function of the run's record."""
    is_key = isinstance(metric, str)
    values = np.array(group.get_summary_values(metric) if is_key else [*map(metric, group.records.values())])
    if isinstance(group, ProjectedGroup):
        return values.mean() + values.std(ddof=1) * zscore(np.arange(group.seed_count), ddof=1)
    return values


def get_worst_reward(group: SeedGroup) -> float:
    return float(get_values(group, "reward").min())


def format_mean(group: SeedGroup, metric: Metric = "reward") -> str:
    values = get_values(group, metric)
    if not len(values):
        return ""
    mean = float(values.mean())
    if 0 < abs(mean) < SMALL_MEAN:
        return np.format_float_positional(mean, precision=2, fractional=False)
    return format_cell(mean)


def decide_higher(
    first: SeedGroup, second: SeedGroup, metric: Metric = "reward", effect: float = PLOTTED_EFFECT
) -> str:
    """Test whether `first` exceeds `second`. It fails if the interval is below the published `effect`.

    `effect` is a fraction of the magnitude of `second`.
    """
    reference = get_values(second, metric)
    _, low, high = estimate_mean_difference(get_values(first, metric), reference)
    return (
        FAILS
        if high < effect * abs(reference.mean()) + ROUNDING
        else HOLDS
        if low > ROUNDING
        else INCONCLUSIVE
    )


def decide_margin(first: SeedGroup, second: SeedGroup, metric: Metric, margin: float) -> str:
    """Test whether `first` exceeds `second` by the fraction `margin`, which may be negative."""
    reference = get_values(second, metric)
    return _decide_positive(get_values(first, metric), reference + margin * abs(reference.mean()))


def decide_exceeds(group: SeedGroup, metric: Metric, level: float) -> str:
    measured = get_values(group, metric)
    return _decide_positive(measured, np.full(len(measured), level))


def combine_all(verdicts: Iterable[str]) -> str:
    return min(verdicts, key=[FAILS, INCONCLUSIVE, HOLDS].index)


def combine_any(verdicts: Iterable[str]) -> str:
    return max(verdicts, key=[FAILS, INCONCLUSIVE, HOLDS].index)


def compute_curve_noise(record: RunRecord) -> float:
    """Return the standard deviation of the reward's changes in the second half of training."""
    curve = record.curves["reward"]
    return float(np.diff(curve[len(curve) // 2 :]).std())


def _decide_positive(measured: np.ndarray, reference: np.ndarray) -> str:
    _, low, high = estimate_mean_difference(measured, reference)
    return HOLDS if low > ROUNDING else FAILS if high <= ROUNDING else INCONCLUSIVE


def _try_judge(claim: Claim, groups: GroupsByTask) -> tuple[str, str | None]:
    try:
        return claim.judge(groups)
    except KeyError:  # A row has not been run.
        return "", None
