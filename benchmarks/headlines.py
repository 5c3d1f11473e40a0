"""Print the README's tables from the records in `results/`.

python benchmarks/headlines.py
"""

import json
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from reticent.reports.collection import collect_runs
from reticent.reports.tables import format_markdown

RESULTS = Path(__file__).parents[1] / "results"
JUNCTION_METHODS = "silent", "random-budget-0.35", "tarmac", "cobe", "dial"
LOW_BUDGET = 0.15
CATCHUP_METHODS = "dppo", "cppo", "fixed-range", "acr"


def compute_mean(records: Iterable[dict[str, Any]], name: str) -> float:
    return statistics.fmean(record[name] for record in records)


def make_junction_rows() -> list[dict[str, str]]:
    runs_by_label = {}
    for name in JUNCTION_METHODS:
        runs = json.loads((RESULTS / "learning" / f"junction-method-{name}.json").read_text())["runs"]
        runs_by_label[runs[0]["method"]] = runs
    runs_by_label["The same dial runs, at a lower budget"] = [
        point for run in runs_by_label["dial"] for point in run["budgets"] if point["budget"] == LOW_BUDGET
    ]
    return [
        {
            "junction": label,
            "Episodes with no crash": f"{compute_mean(runs, 'success'):.1%}",
            "Links used": f"{compute_mean(runs, 'usage'):.0%}",
        }
        for label, runs in runs_by_label.items()
    ]


def make_catchup_rows() -> list[dict[str, str]]:
    summaries = {
        group.config["method"]: [
            {name: record.get_value(name) for name in ("reward", "range", "range_cost")}
            for record in group.records.values()
        ]
        for group in collect_runs(RESULTS / "ranges").groups
        if group.config["task"] == "catchup"
    }
    return [
        {
            "catchup, 16 cars": method,
            "Reward": f"{compute_mean(summaries[method], 'reward'):.1f}",
            "Hops listened": f"{compute_mean(summaries[method], 'range'):.1f}",
            "Cost": f"{compute_mean(summaries[method], 'range_cost'):.2f}",
        }
        for method in CATCHUP_METHODS
    ]


def make_signal_rows() -> list[dict[str, str]]:
    records = {path.stem: json.loads(path.read_text()) for path in (RESULTS / "signals").glob("resco-*.json")}
    return [
        {
            "Seconds of delay per vehicle, in SUMO": name.removeprefix("resco-"),
            "The city's own plan": f"{record['scripts']['own-plan']:.1f}",
            "Best script": f"{min(record['scripts'].values()):.1f}",
            "Default run": f"{compute_mean(record['runs'], 'mean_delay'):.1f}",
        }
        for name, record in sorted(records.items())
    ]


def format_tables() -> list[str]:
    return [format_markdown(rows) for rows in (make_junction_rows(), make_catchup_rows(), make_signal_rows())]


if __name__ == "__main__":
    print(*format_tables(), sep="\n")
