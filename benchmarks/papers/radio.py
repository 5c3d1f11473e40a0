"""The tables of `benchmarks/radio.toml`: the dial beside the sending rules."""

import numpy as np
from verdicts import GroupsByTask, format_mean, get_values

from reticent.reports.collection import SeedGroup
from reticent.reports.efficiency import list_operating_points
from reticent.reports.record import RunRecord
from reticent.reports.results import Row, Table, estimate_over_seeds

BUDGETS = 0.25, 0.5, 1.0
TARGET_SUCCESS = 0.9


def make_tables(short: GroupsByTask, long: GroupsByTask) -> dict[str, Table]:
    return {
        "slow medium": [make_slow_medium_row(*item) for item in long["swarm"].items()],
        "junction": [make_junction_row(*item) for item in long["junction"].items()],
    }


def make_slow_medium_row(label: str, group: SeedGroup) -> Row:
    row: Row = {
        "method": label,
        "accuracy": estimate_over_seeds(group, "accuracy"),
        "worst seed": float(get_values(group, "accuracy").min()),
    }
    if group.method_spec.uses_channel:
        row["transmission_rate"] = format_mean(group, "transmission_rate")
        row["delivered"] = format_mean(group, compute_delivery_rate)
    return row


def make_junction_row(label: str, group: SeedGroup) -> Row:
    row: Row = {"method": label}
    frontiers = [record.frontier for record in group.records.values()]
    for budget in 0.0, *BUDGETS:
        successes = [frontier["success"][frontier["budget"].index(budget)] for frontier in frontiers]
        row[f"at {budget:g}"] = f"{np.mean(successes):.3f} / {min(successes):.3f}"
    points = list_operating_points(group, "success")
    best_successes = np.maximum.accumulate([point["success"] for point in points])
    rate = np.interp(TARGET_SUCCESS, best_successes, [point["transmission_rate"] for point in points])
    return row | {
        f"rate for {TARGET_SUCCESS}": float(rate) if best_successes[-1] >= TARGET_SUCCESS else "never"
    }


def compute_delivery_rate(record: RunRecord) -> float:
    return record.get_value("delivered") / record.get_value("sent")
