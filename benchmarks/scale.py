"""Time and memory per agent-step as a platoon grows, with the range held to 3. Run it on an idle machine.

python benchmarks/scale.py [CARS ...]

Each size runs in a process of its own, with its default settings and a cold compilation cache.
"""

import json
import math
import multiprocessing
import resource
import sys
import time

import jax

from reticent.config.run import RunConfig
from reticent.runs.experiment import Experiment

AGENT_STEPS = 6_000_000


def measure_platoon(car_count: int) -> dict[str, float]:
    jax.config.update("jax_enable_compilation_cache", False)
    config = RunConfig.resolve({"task": "catchup", "method": "acr", "agents": car_count, "range": 3})
    start_time = time.perf_counter()
    trainer = Experiment(config).trainer
    state, _ = trainer.run_updates(trainer.init(), 0)
    compiled_time = time.perf_counter()
    agent_steps_per_update = car_count * config.training.batch_size
    update_count = math.ceil(AGENT_STEPS / agent_steps_per_update)
    trainer.run_updates(state, update_count)
    seconds, peak = (
        time.perf_counter() - compiled_time,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
    )
    return {
        "envs": config.training.envs,
        "compile_seconds": round(compiled_time - start_time, 1),
        "microseconds_per_agent_step": round(1e6 * seconds / update_count / agent_steps_per_update, 2),
        "peak_megabytes": round(peak / 2**20),
        "peak_bytes_per_agent_step": round(peak / agent_steps_per_update),
    }


if __name__ == "__main__":
    sizes = [int(car_count) for car_count in sys.argv[1:]] or [100, 1000, 10_000]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        print(
            json.dumps(dict(zip(sizes, pool.map(measure_platoon, sizes, chunksize=1), strict=True)), indent=2)
        )
