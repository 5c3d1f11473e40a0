"""ACR-PPO's claims and tables. The paper gives rewards only as plots."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from verdicts import (
    Claim,
    Finding,
    GroupsByTask,
    Metric,
    combine_all,
    combine_any,
    compute_curve_noise,
    decide_exceeds,
    decide_higher,
    decide_margin,
    format_mean,
    get_worst_reward,
    make_claim_row,
)

from reticent.reports.collection import SeedGroup
from reticent.reports.record import RunRecord
from reticent.reports.results import Table, estimate_over_seeds

NON_INFERIORITY_MARGIN = -0.05
FIGURE_1 = "ring", "catchup", "powergrid"
PLOT = "a plot"


def make_tables(short: GroupsByTask, long: GroupsByTask) -> dict[str, Table]:
    rows = [make_comparison_row(task, *item) for task, groups in long.items() for item in groups.items()]
    return {"claims": [make_claim_row(claim, short, long) for claim in list_claims()], "rows": rows}


def make_comparison_row(task: str, label: str, group: SeedGroup) -> dict[str, Any]:
    return {
        "task": task,
        "method": label,
        "reward": estimate_over_seeds(group, "reward"),
        "worst seed": get_worst_reward(group),
        "range": format_mean(group, "range"),
        "range_cost": format_mean(group, "range_cost"),
    }


def compare_pair(
    task: str, first: str, second: str, metric: Metric = "reward", margin: float | None = None
) -> Callable[[GroupsByTask], Finding]:
    """Return the judge of whether `first` exceeds `second`, by the fraction `margin` if that is given."""

    def judge(groups: GroupsByTask) -> Finding:
        pair = groups[task][first], groups[task][second]
        verdict = decide_higher(*pair, metric) if margin is None else decide_margin(*pair, metric, margin)
        return " against ".join(format_mean(group, metric) for group in pair), verdict

    return judge


def compare_level(task: str, method: str, metric: Metric, level: float) -> Callable[[GroupsByTask], Finding]:
    """Return the judge of whether `metric` exceeds `level`."""
    return lambda groups: (
        format_mean(groups[task][method], metric),
        decide_exceeds(groups[task][method], metric, level),
    )


def combine_judges(
    combine: Callable[[list[str]], str], judges: list[Callable[[GroupsByTask], Finding]], groups: GroupsByTask
) -> Finding:
    measured, verdicts = zip(*(judge(groups) for judge in judges), strict=True)
    return "; ".join(measured) if len(measured) <= len(FIGURE_1) else "see the rows", combine(list(verdicts))


def list_claims() -> Iterator[Claim]:
    is_close = partial(compare_pair, margin=NON_INFERIORITY_MARGIN)
    for task in (*FIGURE_1, "signals-monaco"):
        yield Claim(
            f"Figure 1, {task}: ACR-PPO earns within 5% of CPPO, or more", PLOT, is_close(task, "acr", "cppo")
        )
        yield Claim(
            f"Figure 1, {task}: CPPO costs over twice as much",
            PLOT,
            compare_pair(task, "cppo", "acr", "range_cost", 1),
        )
    yield Claim(
        "Figure 1, ring: DPPO earns within 1% of CPPO",
        PLOT,
        compare_pair("ring", "dppo", "cppo", margin=-0.01),
    )
    for task in "catchup", "powergrid", "signals-monaco":
        yield Claim(
            f"Figure 1, {task}: DPPO's curve is noisier than ACR-PPO's",
            PLOT,
            compare_pair(task, "dppo", "acr", compute_curve_noise),
        )
    yield Claim(
        "Figure 1: the cost of acr-literal rises by over 5%, then falls, on most tasks",
        PLOT,
        partial(
            combine_judges,
            combine_majority,
            [compare_level(task, "acr-literal", compute_cost_overshoot, 0.05) for task in FIGURE_1],
        ),
    )
    yield Claim(
        "Figure 1: the L1 penalty earns more than plain CPPO on some task",
        PLOT,
        partial(combine_judges, combine_any, [compare_pair(task, "cppo-l1", "cppo") for task in FIGURE_1]),
    )
    costlier = [
        compare_pair(task, name, "acr", "range_cost")
        for task in FIGURE_1
        for name in ("cppo-l1", "cppo-sampling", "dppo-medium")
    ]
    yield Claim(
        "Figure 1: the L1 penalty, sampling and half the range all cost more than ACR-PPO",
        PLOT,
        partial(combine_judges, combine_all, costlier),
    )
    yield Claim(
        "Figure 2, catchup: range 15 earns more than range 0", PLOT, compare_pair("catchup", "cppo", "dppo")
    )
    shorter = [
        compare_pair("catchup", "cppo", name)
        for name in ("fixed-range range=2", "fixed-range range=4", "dppo-medium")
    ]
    yield Claim(
        "Figure 2, catchup: range 15 earns more than 2, 4 and 8",
        PLOT,
        partial(combine_judges, combine_all, shorter),
    )
    yield Claim("Figure 2, catchup: the mean range of acr-literal is under 4", "2.65", judge_mean_range)
    yield Claim(
        "Figure 2(c), catchup: its range peaks at over 1.25 times its mean in an episode",
        PLOT,
        compare_level("catchup", "acr-literal", compute_range_peak, 1.25),
    )
    yield Claim(
        "Figure 4, slowdown: DPPO earns more than CPPO", PLOT, compare_pair("slowdown", "dppo", "cppo")
    )
    yield Claim(
        "Figure 4, slowdown: ACR-PPO earns within 5% of DPPO", PLOT, is_close("slowdown", "acr", "dppo")
    )
    yield Claim(
        "Figure 4, signals-grid: ACR-PPO earns within 5% of CPPO",
        PLOT,
        is_close("signals-grid", "acr", "cppo"),
    )
    yield Claim(
        "Figure 5, on 167 signals for the 436: ACR-PPO earns within 5% of CPPO",
        PLOT,
        is_close("signals-newyork", "acr", "cppo"),
    )
    yield Claim(
        "Figure 6, powergrid: the range of acr-literal falls by over 1% in training",
        "0.064",
        compare_level("powergrid", "acr-literal", compute_range_decrease, 0.01),
    )
    yield Claim(
        "Table 3, powergrid: its agents' mean ranges differ by a factor of over 1.2",
        "1.71",
        compare_level("powergrid", "acr-literal", compute_agent_range_ratio, 1.2),
    )
    times = [compare_pair(task, "dppo", "acr", "processor_seconds", 1 / 1.36 - 1) for task in FIGURE_1]
    yield Claim(
        "Table 2: DPPO's training seconds are at least ACR-PPO's over 1.36",
        "ratios of 0.75 to 1.36",
        partial(combine_judges, combine_all, times),
    )


def combine_majority(verdicts: list[str]) -> str:
    """Return the verdict on whether all but one of `verdicts` hold."""
    return combine_any(
        combine_all(verdicts[:index] + verdicts[index + 1 :]) for index in range(len(verdicts))
    )


def judge_mean_range(groups: GroupsByTask) -> Finding:
    group = groups["catchup"]["acr-literal"]
    return format_mean(group, "range"), decide_exceeds(group, lambda record: -record.get_value("range"), -4)


def compute_cost_overshoot(record: RunRecord) -> float:
    """Return how far the cost's peak is above both its start and its end."""
    cost = record.curves["range_cost"]
    return max(cost) / max(cost[0], cost[-1]) - 1


def compute_range_peak(record: RunRecord) -> float:
    ranges = np.mean(record.behavior.range_by_step, 1)
    return ranges.max() / ranges.mean()


def compute_agent_range_ratio(record: RunRecord) -> float:
    ranges = np.mean(record.behavior.range_by_step, 0)
    return ranges.max() / ranges.min()


def compute_range_decrease(record: RunRecord) -> float:
    early, _, late = np.mean(record.behavior.range_by_phase, 1)
    return 1 - late / early
