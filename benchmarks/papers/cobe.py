"""COBE's claims and tables. Published results are reward and usage, from Lin, Zhang and Zeng (2026)."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from verdicts import (
    PLOTTED_EFFECT,
    Claim,
    Finding,
    GroupsByTask,
    Metric,
    combine_all,
    compute_curve_noise,
    decide_exceeds,
    decide_higher,
    format_mean,
    get_values,
    get_worst_reward,
    make_claim_row,
)

from reticent.reports.collection import SeedGroup
from reticent.reports.record import RunRecord
from reticent.reports.results import Table, estimate_over_seeds

BASELINES = "commformer", "ic3net", "i2c", "magic", "tarmac"
TABLE_1 = {
    "navigation": [(-6.2, 0.39), (-11.6, 0.81), (-10.1, 0.89), (-7.3, 0.66), (-11.0, 0.57), (-8.5, 1.0)],
    "pursuit": [(-7.2, 0.38), (-16.2, 0.78), (-13.5, 0.91), (-9.5, 0.72), (-16.5, 0.44), (-8.7, 1.0)],
    "junction": [(-2.8, 0.33), (-4.3, 0.65), (-4.1, 0.70), (-3.2, 0.48), (-3.6, 0.41), (-3.1, 1.0)],
    "junction-hard": [(-3.7, 0.36), (-5.1, 0.92), (-5.3, 0.98), (-4.1, 0.55), (-4.6, 0.45), (-4.7, 1.0)],
}
TABLE_2 = {"cobe-min": (-8.1, 0.28), "cobe-median": (-7.3, 0.47), "cobe-max": (-6.5, 0.71)}
TABLE_3 = {
    "lagrangian budget=0.4": (-7.8, 0.40),
    "lagrangian budget=0.8": (-7.4, 0.80),
    "penalty penalty=0.5": (-7.5, 0.89),
    "penalty penalty=1.0": (-7.9, 0.47),
}
PUBLISHED = {task: dict(zip(("cobe", *BASELINES), group, strict=True)) for task, group in TABLE_1.items()}
PUBLISHED["pursuit"] |= TABLE_2
PUBLISHED["navigation"] |= TABLE_3


def make_tables(short: GroupsByTask, long: GroupsByTask) -> dict[str, Table]:
    return {"claims": [make_claim_row(claim, short, long) for claim in list_claims()]} | {
        task: [make_comparison_row(task, label, group, short[task][label]) for label, group in groups.items()]
        for task, groups in long.items()
    }


def make_comparison_row(task: str, label: str, group: SeedGroup, short_group: SeedGroup) -> dict[str, Any]:
    cells: dict[str, Any] = {
        "method": label,
        "reward": estimate_over_seeds(group, "reward"),
        "worst seed": get_worst_reward(group),
        "shorter length": format_mean(short_group),
    }
    reward, usage = PUBLISHED[task].get(label, ("", ""))
    cells |= {"published": str(reward), "usage": estimate_over_seeds(group, "usage")}
    cells |= (
        {"declared": format_mean(group, "usage_declared")}
        if group.get_summary_values("usage_declared")
        else {}
    )
    cells |= {"published usage": str(usage)}
    cells |= {
        name: format_mean(group, name)
        for name in ("success", "covered", "caught")
        if group.get_summary_values(name)
    }
    return cells


def list_claims() -> Iterator[Claim]:
    for task in TABLE_1:
        yield from list_lead_claims(task, BASELINES, "Table 1", "baseline")
    for task in TABLE_1:
        yield Claim(
            f"Section 3, {task}: the front has a knee to aim at", "assumed", partial(judge_knee, task)
        )
    for task in TABLE_1:
        judge = partial(compare_with_best, task, BASELINES, compute_curve_noise, lower=True)
        yield Claim(f"Figure 2, {task}: COBE's curve is the least noisy", "a plot", judge)
    for task, metric_name, text in (
        ("navigation", "covered", "covers the most landmarks"),
        ("pursuit", "caught", "catches the most prey"),
        ("junction", "crashes", "has the fewest crashes"),
        ("junction-hard", "crashes", "has the fewest crashes"),
    ):
        judge = partial(compare_with_best, task, BASELINES, metric_name, lower=metric_name == "crashes")
        yield Claim(f"Figure 3, {task}: COBE {text}", "a plot", judge)
    for methods, metric_name, text in (
        (("commformer", "tarmac"), "crashes_at_entries", "CommFormer and TarMAC crash more at the entries"),
        (("magic", "ic3net"), "crashes_at_crossings", "MAGIC and IC3Net crash more at the crossing"),
    ):
        judge = partial(compare_with_best, "junction", methods, metric_name, lower=True)
        yield Claim(f"Figure 3, junction: {text}", "a plot", judge)
    yield make_published_claim("Table 2: the cheapest point earns less", "pursuit", ["cobe-min"], "reward")
    for name, point in ("cobe-median", "middle"), ("cobe-max", "best"):
        yield make_published_claim(f"Table 2: the {point} point uses more links", "pursuit", [name], "usage")
    judge = partial(
        compare_with_best, "pursuit", ["cobe-median", "cobe-max"], compute_curve_noise, lower=True
    )
    yield Claim("Figure 4: the knee's curve is less noisy than the middle and best points'", "a plot", judge)
    yield from list_lead_claims("navigation", list(TABLE_3), "Table 3", "fixed budget or penalty")


def list_lead_claims(task: str, others: Sequence[str], source: str, kind: str) -> Iterator[Claim]:
    yield make_published_claim(f"{source}, {task}: COBE earns more than every {kind}", task, others, "reward")
    yield make_published_claim(f"{source}, {task}: it uses fewer links than each", task, others, "usage")


def make_published_claim(text: str, task: str, others: Sequence[str], metric: str) -> Claim:
    """Return the claim that COBE's `metric` is better than that of all `others`, by the published effect."""
    column = ["reward", "usage"].index(metric)
    own = PUBLISHED[task]["cobe"][column]
    best = (min if column else max)(PUBLISHED[task][name][column] for name in others)
    effect = abs(own - best) / abs(own if column else best)
    judge = partial(compare_with_best, task, others, metric, lower=bool(column), effect=effect)
    return Claim(text, f"{own} against {best}", judge)


def compare_with_best(
    task: str,
    others: Sequence[str],
    metric: Metric,
    groups: GroupsByTask,
    lower: bool = False,
    effect: float = PLOTTED_EFFECT,
) -> Finding:
    """Return COBE's mean beside the best of `others`, and the verdict on whether it beats them all."""
    cobe, baselines = groups[task]["cobe"], {name: groups[task][name] for name in others}
    best = (min if lower else max)(baselines, key=lambda name: get_values(baselines[name], metric).mean())
    pairs = [(group, cobe) if lower else (cobe, group) for group in baselines.values()]
    verdict = combine_all(decide_higher(*pair, metric, effect) for pair in pairs)
    return f"{format_mean(cobe, metric)} against {format_mean(baselines[best], metric)} ({best})", verdict


def judge_knee(task: str, groups: GroupsByTask) -> Finding:
    literal = groups[task]["cobe-literal"]
    measured = f"cobe-literal finds one in {get_values(literal, compute_knee_fraction).mean():.0%} of updates"
    return measured, decide_exceeds(literal, compute_knee_fraction, 0.5)


def compute_knee_fraction(record: RunRecord) -> float:
    return 1 - float(np.mean(record.curves["fallback"]))
