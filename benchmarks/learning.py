"""Train on seeds from 0, and keep each summary in `results/`. With no arguments, print the tables.

python benchmarks/learning.py [--seed-count COUNT] [TASK [FLAG ...]]
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import reticent
from reticent.config.methods import METHODS
from reticent.config.tasks import get_task_spec

RESULTS = Path(__file__).parents[1] / "results" / "learning"
BUDGETS = {
    "junction": (0.1, 0.15, 0.25, 0.35, 0.6, 1),
    "junction-hard": (0.1, 0.2, 0.4, 1),
    "predator-prey": (0.05, 0.095, 1),
    "vote": (0.084, 0.145, 0.227, 0.364, 0.612, 1),
    "relay": (0.026, 0.082, 0.169, 0.292),
    "catchup": (0, 0.05, 0.15, 0.3, 1, 3.5),
}
DIGITS = {
    "reward": 3,
    "return": 3,
    "success": 3,
    "steps_taken": 3,
    "score": 3,
    "collision_rate": 3,
    "usage": 2,
    "range": 2,
    "range_cost": 3,
    "fallback": 2,
    "wall_seconds": 0,
}
"""Decimals of a metric below 10. Each further digit before the point takes one away."""


def measure_run(arguments: list[str], seed: int) -> dict[str, Any]:
    """Train one `seed` with `arguments`, in a process of its own, and return its summary."""
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-m", "reticent", "train", *arguments]
        subprocess.run([*command, f"--seed={seed}", f"--out={directory}"], check=True)
        run = reticent.load(directory)
        record = {name: value for name, value in run.summary.items() if "_by_" not in name}
        if "fallback" in run.metrics:
            record["fallback"] = run.metrics["fallback"].mean()
        if METHODS[run.config.method].trains_all_budgets:
            record |= {"conclusion": run.saved_frontier["conclusion"], "budgets": evaluate_at_budgets(run)}
        return record


def record_runs(arguments: list[str], seed_count: int) -> None:
    """Train `seed_count` seeds with `arguments`. Those that are already in `results/` are skipped."""
    path = RESULTS / (re.sub(r"[^\w.]+", "-", " ".join(arguments)) + ".json")
    result = json.loads(path.read_text()) if path.exists() else {"arguments": " ".join(arguments), "runs": []}
    for seed in range(len(result["runs"]), seed_count):
        result["runs"].append(measure_run(arguments, seed))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(result, indent=1) + "\n")


def evaluate_at_budgets(run: "reticent.Run") -> list[dict[str, Any]]:
    """Evaluate a budget-conditioned policy at the budgets for which its task has a reference."""
    points = [run.evaluate(budget=budget) for budget in BUDGETS.get(run.config.task, (0, 1))]
    return [{name: value for name, value in point.items() if name in ("budget", *DIGITS)} for point in points]


def format_tables() -> list[str]:
    """Return a table for the link tasks, one for the networks, and one for the dials at each budget."""
    paths = sorted(RESULTS.glob("*.json"), key=lambda path: path.stem)
    results = [json.loads(path.read_text()) for path in paths]
    networks = [result for result in results if get_task_spec(result["runs"][0]["task"]).network]
    budget_results = [
        {"arguments": f"{result['arguments']} --budget {points[0]['budget']:g}", "runs": points}
        for result in results
        for points in zip(*(run.get("budgets", ()) for run in result["runs"]), strict=True)
    ]
    return [
        format_table([result for result in results if result not in networks]),
        format_table(networks),
        format_table(budget_results),
    ]


def format_table(results: list[dict[str, Any]]) -> str:
    """Each cell is the mean over seeds, then the lowest and the highest."""
    columns = [name for name in DIGITS if any(name in run for result in results for run in result["runs"])]
    if all("range" in result["runs"][0] for result in results):
        columns.remove("usage")
    rows = [["`reticent train ...`", *columns], ["---"] * (len(columns) + 1)]
    for result in results:
        row = [f"`{result['arguments']}`"]
        for name in columns:
            values = [run[name] for run in result["runs"] if name in run] or [0]
            digits = max(0, DIGITS[name] - (len(str(int(abs(values[0])))) - 1))
            mean, low, high = (
                f"{statistic(values):.{digits}f}" for statistic in (statistics.fmean, min, max)
            )
            cell = mean if low == high else f"{mean} ({low} to {high})"
            if name == "wall_seconds" and result["runs"][0].get("devices", "").startswith("1 x"):
                cell += ", one core"
            row.append(cell if name in result["runs"][0] else "")
        rows.append(row)
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed-count", type=int, default=3)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="Those of reticent train.")
    options = parser.parse_args()
    if options.arguments:
        record_runs(options.arguments, options.seed_count)
    else:
        print(*format_tables(), sep="\n\n")
