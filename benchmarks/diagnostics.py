"""Train on the diagnostic tasks with the default settings, and compare the scores with their references.

python benchmarks/diagnostics.py train [--tasks NAME ...] [--seeds SEED ...] [--workers COUNT]
python benchmarks/diagnostics.py table
"""

import argparse
import os
import statistics
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import loky

import reticent
from reticent.config.diagnostics import DIAGNOSTICS, Reference
from reticent.files import read_json, write_json

RESULTS = Path(__file__).parents[1] / "results" / "diagnostics"
SEEDS = 0, 1, 2, 3, 4
EPISODE_COUNT = 10_000
"""The episodes behind each score. Its standard error is then below 1% of any task's gap."""
USAGE_LIMIT_FACTOR, MIN_USAGE_LIMIT = 2, 0.05
COLUMNS = (
    "Task", "Seeds", "Full budget", "Default budget", "Usage", "Usage limit", "Worse than random links",
    "Conclusion", "Steps", "Slowest, s",
)  # fmt: skip

Record = dict[str, Any]


def measure_run(task: str, seed: int, steps: int | None, runs_directory: Path) -> Record:
    """Train one run in a new directory under `runs_directory`, and return its record.

    An interrupted run is never resumed, so that `wall_seconds` covers all of the training.
    """
    metric = DIAGNOSTICS[task].reference.metric
    run_directory = tempfile.mkdtemp(prefix=f"{task}-{seed}-", dir=runs_directory)
    overrides = {} if steps is None else {"steps": steps}
    run = reticent.train(task, seed=seed, out=run_directory, progress=False, **overrides)
    frontier = run.saved_frontier

    def summarize_point(point: Record) -> Record:
        return {
            "budget": point["budget"],
            "usage": point["usage"],
            "score": point[metric],
            "interval": point[f"{metric}_interval"],
        }

    full_budget = frontier["points"][-1]["budget"]
    return {
        "seed": seed,
        **{name: run.summary[name] for name in ("steps", "wall_seconds", "devices")},
        "conclusion": frontier.get("conclusion", "none"),
        "full_budget": summarize_point(run.evaluate(episodes=EPISODE_COUNT, budget=full_budget)),
        "default_budget": summarize_point(run.evaluate(episodes=EPISODE_COUNT)),
        "learnt_links": [summarize_point(point) for point in frontier["points"]],
        "random_links": [summarize_point(point) for point in frontier["random"]],
    }


def read_task_record(output_directory: Path, task: str, steps: int | None) -> Record:
    """Return the stored record of `task`, or an empty one. Exit if it was trained with other `steps`."""
    path = output_directory / f"{task}.json"
    record = read_json(path) if path.exists() else {"steps_override": steps, "runs": []}
    if record["steps_override"] != steps:
        sys.exit(f"{path} has steps={record['steps_override']}, not {steps}. Use another --output-directory.")
    return record


def record_runs(
    tasks: Sequence[str], seeds: Sequence[int], steps: int | None, worker_count: int, output_directory: Path
) -> int:
    """Train each pair of a task and a seed that has no record yet, and return the number that failed."""
    records = {task: read_task_record(output_directory, task, steps) for task in tasks}
    pending_pairs = [
        (task, seed)
        for seed in dict.fromkeys(seeds)
        for task, record in records.items()
        if all(run["seed"] != seed for run in record["runs"])
    ]
    runs_directory = output_directory / "runs"
    runs_directory.mkdir(parents=True, exist_ok=True)
    if worker_count > 1:
        os.environ.setdefault("JAX_NUM_CPU_DEVICES", str(max(1, loky.cpu_count() // worker_count)))

    failure_count = 0
    # A process per run, so that every wall time includes the imports.
    executor = ProcessPoolExecutor(worker_count, max_tasks_per_child=1)
    try:
        futures = {executor.submit(measure_run, *pair, steps, runs_directory): pair for pair in pending_pairs}
        for future in as_completed(futures):
            task, seed = futures[future]
            if error := future.exception():
                failure_count += 1
                print(f"{task}, seed {seed}: failed with {error!r}", file=sys.stderr)
                continue
            records[task]["runs"].append(future.result())
            records[task]["runs"].sort(key=lambda run: run["seed"])
            write_json(output_directory / f"{task}.json", records[task], indent=None)
            print(f"{task}, seed {seed}: recorded", file=sys.stderr)
    finally:
        executor.shutdown(cancel_futures=True)
    return failure_count


def is_worse_than_random(run: Record) -> bool:
    """Return whether, at any budget, the 95% interval of learnt links lies below that of random links."""
    pairs = zip(run["learnt_links"], run["random_links"], strict=True)
    return any(learnt["interval"][1] < random["interval"][0] for learnt, random in pairs)


def format_row(task: str, reference: Reference, runs: Sequence[Record]) -> list[str]:
    """Return the cells of `COLUMNS`. Scores and usage are the mean over `runs`, and then the worst."""

    def format_gap_fractions(budget_name: str) -> str:
        fractions = [reference.compute_gap_fraction(run[budget_name]["score"]) for run in runs]
        return f"{statistics.fmean(fractions):z.3f} ({min(fractions):z.3f})"

    usages = [run["default_budget"]["usage"] for run in runs]
    worse_count = sum(map(is_worse_than_random, runs))
    conclusion_counts = Counter(run["conclusion"] for run in runs)
    step_counts = [run["steps"] for run in runs]
    return [
        f"`{task}`",
        str(len(runs)),
        format_gap_fractions("full_budget"),
        format_gap_fractions("default_budget"),
        f"{statistics.fmean(usages):.3f} ({max(usages):.3f})",
        f"{max(USAGE_LIMIT_FACTOR * reference.sufficient_usage, MIN_USAGE_LIMIT):.3f}",
        f"{worse_count} of {len(runs)}" if worse_count else "never",
        ", ".join(f"{count} `{name}`" for name, count in conclusion_counts.most_common()),
        " to ".join(f"{count:,}" for count in sorted({min(step_counts), max(step_counts)})),
        f"{max(run['wall_seconds'] for run in runs):.0f}",
    ]


def format_tables(output_directory: Path = RESULTS) -> dict[str, str]:
    """Return the Markdown tables of the tuning tasks and the held-out tasks that have records, by title."""
    rows_by_title: dict[str, list[Sequence[str]]] = {}
    for task, diagnostic in DIAGNOSTICS.items():
        path = output_directory / f"{task}.json"
        if path.exists():
            title = "Held-out tasks" if diagnostic.reference.held_out else "Tuning tasks"
            rows = rows_by_title.setdefault(title, [COLUMNS, ["---"] * len(COLUMNS)])
            rows.append(format_row(task, diagnostic.reference, read_json(path)["runs"]))
    return {
        title: "\n".join(f"| {' | '.join(row)} |" for row in rows) for title, rows in rows_by_title.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("command", choices=("train", "table"), help="train prints the tables too.")
    parser.add_argument("--tasks", nargs="+", choices=DIAGNOSTICS, default=list(DIAGNOSTICS), metavar="NAME")
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS, metavar="SEED")
    parser.add_argument("--workers", type=int, default=1, help="Parallel runs, which share the cores.")
    parser.add_argument("--output-directory", type=Path, default=RESULTS, help="Holds the records and runs.")
    parser.add_argument("--steps", type=int, help="Overrides the default, for a smoke test.")
    arguments = parser.parse_args()
    if arguments.workers < 1:
        parser.error(f"--workers must be at least 1, not {arguments.workers}.")

    failure_count = 0
    if arguments.command == "train":
        failure_count = record_runs(
            arguments.tasks, arguments.seeds, arguments.steps, arguments.workers, arguments.output_directory
        )
    tables = format_tables(arguments.output_directory)
    for title, table in tables.items():
        print(f"{title}:\n\n{table}\n")
    if failure_count:
        sys.exit(f"Failed runs: {failure_count}. The same command retries them.")
    if not tables:
        sys.exit(f"{arguments.output_directory} has no records. Run the command train first.")


if __name__ == "__main__":
    main()
