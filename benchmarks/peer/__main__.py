"""Time and speed beside JaxMARL's GRU MAPPO. Each command adds what `results/peer.json` lacks.

python benchmarks/peer peer-speed|peer-learning --checkout DIRECTORY [--python PATH] [--tasks ...]
python benchmarks/peer time-to-target|throughput --checkout DIRECTORY [--python PATH] [--tasks ...]
python benchmarks/peer table

All but peer-learning need an idle machine.
"""

import argparse
import statistics
import sys
from pathlib import Path

import measurements
import numpy as np
from cases import CASES, CONFIG_NAMES, SPREAD
from measurements import Record

from reticent.files import read_json, write_json
from reticent.reports.tables import format_markdown

RESULTS = Path(__file__).parents[2] / "results" / "peer.json"
SEEDS = 0, 1, 2
METHODS = "silent", "dial"
CELLS = "mingru", "gru"
EQUAL_SETTINGS = {"method": "silent", "critic_hidden": SPREAD["hidden"]} | {
    name: SPREAD[name] for name in ("steps", "envs", "rollout", "epochs", "minibatches", "hidden")
}


def get_best_peer(task_record: Record) -> tuple[str, Record]:
    """Return the name and the record of the peer's trained config with the highest final return."""
    trained = {name: peer for name, peer in task_record["peer"].items() if "final_return" in peer}
    if not trained:
        sys.exit("The task has no target. Run peer-speed and peer-learning first.")
    return max(trained.items(), key=lambda item: item[1]["final_return"])


def run_peer(task: str, config_name: str, steps: int, options: argparse.Namespace) -> np.ndarray:
    return measurements.run_peer(options.python, options.checkout, CASES[task], config_name, steps)


def measure_peer_speed(task: str, config_name: str, options: argparse.Namespace) -> Record:
    return measurements.summarize_peer_speed(run_peer(task, config_name, measurements.RATE_STEPS, options))


def record_peer(results: Record, task: str, config_name: str, options: argparse.Namespace) -> None:
    peer = results.setdefault(task, {"peer": {}})["peer"].setdefault(config_name, {})
    if "steps" not in peer:
        peer |= measure_peer_speed(task, config_name, options)
    if options.command == "peer-learning" and "final_return" not in peer:
        peer |= measurements.summarize_peer_learning(run_peer(task, config_name, peer["steps"], options))
    write_json(RESULTS, results)


def record_comparisons(
    results: Record,
    task: str,
    settings_by_name: Record,
    config_name: str,
    target: float,
    options: argparse.Namespace,
) -> None:
    """Measure the peer's speed, and straight after it each missing comparison, since a host's speed drifts.

    Args:
        results: The content of `RESULTS`.
        task: A key of `CASES`.
        settings_by_name: Reticent's settings in each comparison.
        config_name: The peer's config.
        target: The return at which Reticent stops.
        options: The command line.
    """
    names = [name for name in settings_by_name if name not in results[task]]
    peer_speed = measure_peer_speed(task, config_name, options) if names else {}
    for name in names:
        runs = [
            measurements.run_reticent(CASES[task], settings_by_name[name] | {"seed": seed}, target)
            for seed in SEEDS
        ]
        results[task][name] = {"peer": peer_speed, "runs": runs}
        write_json(RESULTS, results)


def format_mean_and_worst(values: list[float], worst: float, format_spec: str) -> str:
    return f"{statistics.fmean(values):{format_spec}} ({worst:{format_spec}})"


def format_target_row(task: str, task_record: Record, method: str) -> Record:
    config_name, peer = get_best_peer(task_record)
    peer_speed, runs = task_record[method]["peer"], task_record[method]["runs"]
    peer_seconds = peer_speed["startup_seconds"] + peer["steps_to_target"] / peer_speed["steps_per_second"]
    seconds, returns = ([run[name] for run in runs] for name in ("seconds", "return"))
    speedups = [peer_seconds / value for value in seconds]
    return {
        "Task": task,
        "Peer's config": config_name,
        "Target": f"{peer['final_return']:.2f}",
        "Peer, s": f"{peer_seconds:.0f}",
        "Method": method,
        "Reticent, s": format_mean_and_worst(seconds, max(seconds), ".0f"),
        "Times sooner": format_mean_and_worst(speedups, min(speedups), ".1f")
        if all(run["reached"] for run in runs)
        else "not reached",
        "Fresh return": format_mean_and_worst(returns, min(returns), ".2f"),
    }


def format_throughput_row(task_record: Record, cell: str) -> Record:
    rates, returns = (
        [run[name] for run in task_record[cell]["runs"]] for name in ("steps_per_second", "return")
    )
    peer_rate = task_record[cell]["peer"]["steps_per_second"]
    ratios = [rate / peer_rate for rate in rates]
    return {
        "Memory": cell,
        "Steps/s": format_mean_and_worst(rates, min(rates), ",.0f"),
        "Peer's steps/s": f"{peer_rate:,.0f}",
        "Ratio": format_mean_and_worst(ratios, min(ratios), ".1f"),
        "Fresh return": format_mean_and_worst(returns, min(returns), ".1f"),
    }


def format_tables(results: Record) -> list[str]:
    """Return the tables of time to target and of throughput, for the runs that `results` has."""
    target_rows = [
        format_target_row(task, record, method)
        for task, record in results.items()
        for method in METHODS
        if method in record
    ]
    spread = results.get("spread", {})
    throughput_rows = [format_throughput_row(spread, cell) for cell in CELLS if cell in spread]
    return [format_markdown(rows) for rows in (target_rows, throughput_rows) if rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = "peer-speed", "peer-learning", "time-to-target", "throughput", "table"
    parser.add_argument("command", choices=commands)
    parser.add_argument("--checkout", type=Path, help="A checkout of JaxMARL.")
    parser.add_argument(
        "--python", type=Path, default=sys.executable, help="An interpreter with jaxmarl[algs]."
    )
    parser.add_argument("--tasks", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--configs", nargs="+", choices=CONFIG_NAMES, default=CONFIG_NAMES)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--cells", nargs="+", choices=CELLS, default=CELLS)
    options = parser.parse_args()
    if options.command != "table" and options.checkout is None:
        parser.error(f"{options.command} needs --checkout.")
    results = read_json(RESULTS) if RESULTS.exists() else {}

    if options.command.startswith("peer"):
        for task in options.tasks:
            for config_name in options.configs:
                record_peer(results, task, config_name, options)
    elif options.command == "time-to-target":
        for task in options.tasks:
            config_name, peer = get_best_peer(results.get(task, {"peer": {}}))
            settings = {method: {"method": method} for method in options.methods}
            record_comparisons(results, task, settings, config_name, peer["final_return"], options)
    elif options.command == "throughput":
        settings = {cell: EQUAL_SETTINGS | {"memory": cell} for cell in options.cells}
        record_comparisons(results, "spread", settings, "spread.toml", np.inf, options)
    print(*format_tables(results), sep="\n")


if __name__ == "__main__":
    main()
