"""Measures image observations, run extension, tuning and the swarm. Each writes `results/workflow/NAME.json`.

python benchmarks/workflow.py treasure|extension|tuning|swarm|swarm-scaling
"""

import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import reticent
from reticent.config.run import RunConfig
from reticent.files import write_json
from reticent.runs.experiment import Experiment

ROOT = Path(__file__).parents[1]
SEEDS = range(5)
POOR_CONFIG = "learning_rate = 0.00001\nentropy = 1.0\ndiscount = 0.997\ngae_lambda = 0.98\n"
SWARM_SIZES = 64, 256, 1024
SCALING_UPDATES = 8

Record = dict[str, Any]


def measure_treasure(directory: Path) -> Record:
    """Train the image task with no settings. The control is the policy at budget 0."""
    runs = []
    for seed in SEEDS:
        run = reticent.train(
            f"{ROOT}/examples/treasure.py:Treasure", out=directory / str(seed), seed=seed, progress=False
        )
        values = {name: run.summary[name] for name in ("success", "usage", "steps", "wall_seconds")}
        runs.append(values | {"silent_success": run.saved_frontier["points"][0]["success"]})
    return {"runs": runs}


def measure_extension(directory: Path) -> Record:
    """Compare runs of 2N steps with runs that are extended from N, while the reward still rises."""
    rewards: dict[str, list[float]] = {"N": [], "extended": [], "2N": []}
    for seed in SEEDS:
        for name, steps in ("N", 100_000), ("2N", 200_000):
            run = reticent.train(
                "vote", "broadcast", out=directory / f"{name}-{seed}", steps=steps, seed=seed, progress=False
            )
            rewards[name].append(run.summary["reward"])
        run = reticent.resume(directory / f"N-{seed}", steps=200_000, progress=False)
        rewards["extended"].append(run.summary["reward"])
    return rewards


def measure_tuning(directory: Path) -> Record:
    """Search from `POOR_CONFIG`. The default's values are never one of the trials."""
    config_path = directory / "poor.toml"
    config_path.write_text(POOR_CONFIG)
    poor = reticent.train("vote", "broadcast", config=config_path, out=directory / "poor", progress=False)
    result = reticent.tune("vote", "broadcast", config=config_path, out=directory / "search", trials=16)
    names = "best_settings", "trials", "scores", "wall_seconds"
    return {"poor": poor.summary["reward"]} | {name: result[name] for name in names}


def measure_swarm(directory: Path) -> Record:
    """Train on 64 agents, and evaluate at the default budget and in silence, on 64 and on 1,024."""
    runs = []
    for seed in SEEDS:
        run = reticent.train("swarm", out=directory / str(seed), channel="radio", seed=seed, progress=False)
        values = {name: run.summary[name] for name in ("transmission_rate", "wall_seconds")}
        for agents in 64, 1024:
            values[f"accuracy_{agents}"] = run.evaluate(agents=agents, episodes=32)["accuracy"]
            values[f"silent_accuracy_{agents}"] = run.evaluate(agents=agents, episodes=32, budget=0)[
                "accuracy"
            ]
        runs.append(values)
        print(values, flush=True)
    return {"runs": runs}


def measure_swarm_scaling(directory: Path) -> Record:
    """Return the training time and the compiler's memory for each agent-step, at equal `envs`."""
    record = {}
    for agents in SWARM_SIZES:
        experiment = Experiment(RunConfig.resolve({"task": "swarm", "channel": "radio", "agents": agents}))
        trainer = experiment.trainer
        agent_steps = agents * trainer.settings.batch_size
        memory_bytes = trainer.estimate_memory_bytes(trainer.lower().compile())
        state, _ = trainer.run_updates(trainer.init(), 2)
        update_count = min(64, SCALING_UPDATES * max(SWARM_SIZES) // agents)
        start_time = time.perf_counter()
        trainer.run_updates(state, update_count)
        seconds = (time.perf_counter() - start_time) / update_count
        record[str(agents)] = {
            "microseconds": 1e6 * seconds / agent_steps,
            "bytes": memory_bytes / agent_steps,
        }
    return record


MEASUREMENTS = {
    "treasure": measure_treasure,
    "extension": measure_extension,
    "tuning": measure_tuning,
    "swarm": measure_swarm,
    "swarm-scaling": measure_swarm_scaling,
}

if __name__ == "__main__":
    for measurement_name in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as temporary_directory:
            measured = MEASUREMENTS[measurement_name](Path(temporary_directory))
        (ROOT / "results" / "workflow").mkdir(exist_ok=True)
        write_json(ROOT / "results" / "workflow" / f"{measurement_name}.json", measured)
        print(measured)
