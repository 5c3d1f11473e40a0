"""Benchmarks of the traffic signal tasks, stored in `results/signals`. With no arguments, print the tables.

python benchmarks/signals.py [levels | speed | large | manhattan] [TASK | SEED | SCRIPT | RUN ...]
"""

import collections
import contextlib
import json
import resource
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np

import reticent
from reticent.analysis.summary import get_metric_ratios
from reticent.config.run import RunConfig
from reticent.estimates import flatten_estimates
from reticent.learning.sharding import RngStream
from reticent.reports.tables import format_markdown
from reticent.runs.experiment import make_vector_env
from reticent.tasks.signals.controllers import make_scripted_policies

RESULTS_DIRECTORY = Path(__file__).parents[1] / "results" / "signals"
TASKS = "signals-grid", "signals-monaco"
CONTROLLERS = "random", "fixed-time", "greedy", "max-pressure", "blockade"
METRICS = "published_reward", "trips", "time_in_system"
EPISODE_COUNTS = {"sumo": 8, "fast": 128}
HIGH_VARIANCE_EPISODE_COUNTS = {("signals-grid", "sumo", name): 24 for name in ("greedy", "max-pressure")}
"""(task, simulator, controller) -> episode count, where 8 episodes are too few to estimate the mean."""
SUMO_SEED_STRIDE = 10_000
LARGE_AGENT_COUNT = 441
LARGE_SEEDS = "0", "1", "2", "random"
RESCO_SCRIPTS = "own-plan", "actuated", "greedy", "max-pressure"
MANHATTAN_SCRIPT_EPISODES = {"max-pressure": 2, "greedy": 1, "own-plan": 1, "actuated": 1, "fixed-time": 1}

EpisodeMetrics = dict[str, list[float]]
"""Metric name -> its value in each episode."""


def evaluate_controllers(task: str) -> dict[str, dict[str, EpisodeMetrics]]:
    """Evaluate every controller on `task` in both simulators. SUMO's seeds are 10000, 20000 and so on."""

    def make_seeds(keys: jax.Array) -> np.ndarray:
        return SUMO_SEED_STRIDE * np.arange(1, len(keys) + 1)

    with mock.patch("reticent.environments.sumo.keys_to_seeds", make_seeds):
        return {
            simulator: {
                name: evaluate_controller(
                    task,
                    {"simulator": simulator},
                    name,
                    HIGH_VARIANCE_EPISODE_COUNTS.get((task, simulator, name), episode_count),
                )
                for name in CONTROLLERS
            }
            for simulator, episode_count in EPISODE_COUNTS.items()
        }


def evaluate_controller(
    task: str, settings: dict[str, Any], controller: str, episode_count: int
) -> EpisodeMetrics:
    """Roll out `controller` on `task` under `settings`, with one environment per episode."""
    rng = np.random.default_rng(0)
    with contextlib.closing(make_vector_env(RunConfig.for_task(task, settings))) as env:
        phase_counts = env.task.phase_counts
        policies = make_scripted_policies(env.task)
        policies["random"] = lambda states: rng.integers(
            phase_counts, size=(episode_count, len(phase_counts))
        )
        step = jax.jit(env.step)
        keys = jax.random.split(jax.random.key(0), (env.horizon, episode_count))
        states = jax.device_get(jax.jit(env.reset)(keys[0]))
        published_rewards = []
        for step_keys in keys:
            actions = policies[controller](states)
            states, outcome = jax.device_get(env.block_until_ready(step(states, actions, step_keys)))
            published_rewards.append(outcome.measures["published_reward"])
    metrics = outcome.measures | {"published_reward": np.mean(published_rewards, 0)}
    return {name: [round(float(value), 1) for value in metrics[name]] for name in METRICS}


def measure_speed(task: str) -> dict[str, float]:
    """Measure the training steps per second of `acr` on `task`, with each simulator's defaults.

    In SUMO, each of the 8 processes runs one episode of 720 steps.
    """
    steps_per_second = {}
    for simulator, steps in (("fast", 100_000), ("sumo", 8 * 720)):
        with tempfile.TemporaryDirectory() as directory:
            run = reticent.train(task, "acr", simulator=simulator, steps=steps, episodes=2, out=directory)
            steps_per_second[simulator] = run.summary["steps_per_second"]
    return steps_per_second


def evaluate_large_grid(seed: str) -> dict[str, Any]:
    """Train `acr` with `seed` on the large grid, and evaluate it in SUMO.

    If `seed` is "random", evaluate the random controller instead.
    """
    if seed == "random":
        from reticent.analysis.scripted import evaluate_scripted_policies

        config = RunConfig.for_task("signals-grid", {"agents": LARGE_AGENT_COUNT, "simulator": "sumo"})
        with contextlib.closing(make_vector_env(config)) as env:
            return flatten_estimates(evaluate_scripted_policies(env, {}, 2, 0)["random"])
    with tempfile.TemporaryDirectory() as directory:
        run = reticent.train(
            "signals-grid",
            "acr",
            agents=LARGE_AGENT_COUNT,
            seed=int(seed),
            episodes=2,
            judge_in_sumo=False,
            out=directory,
        )
        peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        evaluation = run.evaluate(simulator="sumo")
        metrics = {name: value for name, value in evaluation.items() if "_by_" not in name and name != "path"}
        timings = {name: run.summary[name] for name in ("steps", "steps_per_second", "wall_seconds")}
        return metrics | timings | {"peak_megabytes": peak_megabytes, "fast": run.summary["time_in_system"]}


def evaluate_manhattan(row: str) -> dict[str, Any]:
    """Return the metrics in SUMO of `row`: a script, or a run directory. An episode takes minutes."""
    if episode_count := MANHATTAN_SCRIPT_EPISODES.get(row):
        settings = {"agents": 167, "simulator": "sumo"}
        episodes = evaluate_controller("signals-newyork", settings, row, episode_count)
        metrics = {name: float(np.mean(values)) for name, values in episodes.items()}
        return {"controller": row, "episodes": episode_count} | metrics
    run = reticent.load(row)
    config = run.config.for_evaluation({"simulator": "sumo"})
    with run.experiment:  # `Run.evaluate` needs two episodes, for its intervals.
        experiment, policy = run.load_policy(config, run.read_snapshot())
        result = experiment.get_evaluator(config, 1, RngStream.EVALUATION)(policy, config.training.seed)
    ratios = get_metric_ratios(result, experiment.env)
    metrics = {name: np.divide(*ratios[name]).item() for name in (*METRICS, "range_cost")}
    return {"controller": run.config.method, "steps": run.config.training.steps, "episodes": 1} | metrics


def format_tables() -> list[str]:
    """Format the stored results as the Markdown tables of `docs/benchmarks.md`."""
    header = ["Task", "Controller", "Score, seeds 1-3", "Trips", "Fast", "Time in system", "Fast"]
    rows = [header, ["---"] * len(header)]
    for task in TASKS:
        results = json.loads((RESULTS_DIRECTORY / f"levels-{task}.json").read_text())
        for controller, sumo_metrics in results["sumo"].items():
            scores = ", ".join(f"{score:.0f}" for score in sumo_metrics["published_reward"][:3])
            row = [f"`{task}`", controller, scores]
            for metric in ("trips", "time_in_system"):
                sumo_values = sumo_metrics[metric]
                sumo_mean = np.mean(sumo_values)
                fast_mean = np.mean(results["fast"][controller][metric])
                row.append(f"{sumo_mean:,.0f} ({min(sumo_values):,.0f} to {max(sumo_values):,.0f})")
                row.append(f"{fast_mean:,.0f} ({fast_mean / sumo_mean - 1:+.0%})")
            rows.append(row)
    return [
        "\n".join(f"| {' | '.join(row)} |" for row in rows),
        format_resco_table(),
        format_manhattan_table(),
    ]


def format_resco_table() -> str:
    """Format the records of `resco.py`."""
    rows = []
    for path in sorted(RESULTS_DIRECTORY.glob("resco-*")) + sorted(RESULTS_DIRECTORY.glob("legal-*")):
        record = json.loads(path.read_text())
        values = {name: np.array([run[name] for run in record["runs"]]) for name in record["runs"][0]}
        protocol, network = path.stem.split("-")
        rows.append(
            {"Network": network, "Timing": protocol}
            | {name: f"{record['scripts'][name]:.1f}" for name in RESCO_SCRIPTS}
            | {
                "Default run": f"{values['mean_delay'].mean():.1f} ({values['mean_delay'].max():.1f})",
                "At budget 0": f"{values['silent_mean_delay'].mean():.1f}",
                "Range cost": f"{values['range_cost'].mean():.2f}",
                "Violations": str(values["violations"].sum()),
                "Longest run, s": f"{values['wall_seconds'].max():.0f}",
            }
        )
    return format_markdown(rows)


def format_manhattan_table() -> str:
    """Format the records of `evaluate_manhattan`, from the lowest time in system."""
    records = [json.loads(path.read_text()) for path in sorted(RESULTS_DIRECTORY.glob("manhattan-*"))]
    groups = collections.defaultdict(list)
    for record in records:
        groups[record["controller"], record.get("steps")].append(record)
    rows = []
    for (controller, steps), group in groups.items():
        seconds = [record["time_in_system"] for record in group]
        rows.append(
            {
                "Controller": controller,
                "Training steps": f"{steps:,}" if steps else "",
                "Episodes": str(sum(record["episodes"] for record in group)),
                "Time in system": round(np.mean(seconds)),
                "Worst seed": round(max(seconds)) if len(group) > 1 else "",
                "Trips": round(np.mean([record["trips"] for record in group])),
                "Range cost": f"{np.mean([record['range_cost'] for record in group]):.2f}" if steps else "",
            }
        )
    return format_markdown(sorted(rows, key=lambda row: row["Time in system"]))


def run_benchmark(name: str, *arguments: str) -> None:
    """Run the benchmark `name` once per argument, or on its default arguments, and store each result."""
    benchmark, default_arguments = {
        "levels": (evaluate_controllers, TASKS),
        "speed": (measure_speed, TASKS),
        "large": (evaluate_large_grid, LARGE_SEEDS),
        "manhattan": (evaluate_manhattan, MANHATTAN_SCRIPT_EPISODES),
    }[name]
    RESULTS_DIRECTORY.mkdir(exist_ok=True)
    for argument in arguments or default_arguments:
        path = RESULTS_DIRECTORY / f"{name}-{Path(argument).name}.json"
        path.write_text(json.dumps(benchmark(argument)) + "\n")


if __name__ == "__main__":
    if sys.argv[1:2] in ([], ["tables"]):
        print(*format_tables(), sep="\n\n")
    else:
        run_benchmark(*sys.argv[1:])
