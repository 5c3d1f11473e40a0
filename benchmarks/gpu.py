"""Training speed for one batch of seeds, on the devices that JAX finds. Prints one JSON object.

python benchmarks/gpu.py TASK [--seeds N] [--settings 'envs = 4096' ...]
"""

import argparse
import json
import time
import tomllib

from reticent.config.run import RunConfig
from reticent.runs.detection import detect_task_settings
from reticent.runs.experiment import Experiment

UPDATE_COUNT = 16


def measure_speed(settings: dict[str, object], seed_count: int) -> dict[str, object]:
    """Return the compilation time, and the steps per second of each of `seed_count` seeds in one batch."""
    start_time = time.perf_counter()
    experiment = Experiment(detect_task_settings(RunConfig.resolve(settings)))
    states = [experiment.make_initial_state(seed) for seed in range(seed_count)]
    experiment.trainer.run_updates_batched(states, [1] * seed_count)
    compiled_time = time.perf_counter()
    experiment.trainer.run_updates_batched(states, [UPDATE_COUNT] * seed_count)
    seconds = time.perf_counter() - compiled_time
    return settings | {
        "device": experiment.device_description,
        "seeds": seed_count,
        "compile_seconds": round(compiled_time - start_time, 1),
        "steps_per_second": round(UPDATE_COUNT * experiment.config.training.batch_size / seconds),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("task")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--settings", nargs="*", default=[], help="Lines of TOML.")
    options = parser.parse_args()
    settings = {"task": options.task} | tomllib.loads("\n".join(options.settings))
    print(json.dumps(measure_speed(settings, options.seeds)))


if __name__ == "__main__":
    main()
