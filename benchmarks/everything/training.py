"""`reticent train` with its defaults, observed from another process and stopped once its speed is known."""

import functools
import math
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params
from processes import format_flags, get_peak_megabytes, start_process

from reticent.config.diagnostics import DIAGNOSTICS
from reticent.config.methods import METHODS
from reticent.config.run import RunConfig
from reticent.config.tasks import TASKS
from reticent.runs.experiment import Experiment

SECONDS = 3.0
LARGE_AGENT_COUNTS = {"powergrid": None, "signals-grid": 256, "signals-newyork": None}
FILES = {"signals-newyork": {"agents": 167}}
"""The task `signals` is that of the cities, on a network of the user's."""


def list_cases() -> dict[str, Callable[[], dict[str, str]]]:
    """Ten times the size is ten times the agents, or where a team is fixed, ten times the environments."""
    tasks = [task for task in TASKS if task not in ("signals", *DIAGNOSTICS)]
    default_cases = [{"task": task} | FILES.get(task, {}) for task in tasks]
    default_cases += [{"task": "junction", "method": method} for method in METHODS if method != "dial"]
    large_cases = []
    for settings in default_cases:
        values = RunConfig.resolve(settings).to_dict()
        agents = LARGE_AGENT_COUNTS.get(settings["task"], 10 * values.get("agents", 0))
        large_cases.append(settings | ({"agents": agents} if agents else {"envs": 10 * values["envs"]}))
    return {
        " ".join(_make_arguments(settings)): functools.partial(measure_case, settings)
        for settings in default_cases + large_cases
    }


def measure_case(settings: dict[str, Any]) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as cache:
        (cold, _, cold_peak), (warm, updates, warm_peak) = (
            _observe_training(settings, cache, seconds) for seconds in (0, SECONDS)
        )
    config = RunConfig.resolve(settings)
    trainer = Experiment(config).trainer
    state = jax.eval_shape(trainer.init)
    flops_per_update = _count_matmul_flops(
        jax.make_jaxpr(trainer.update_step)(state, trainer.hyperparameters).jaxpr
    )
    return {
        "Steps/s": f"{updates * config.training.batch_size:,.0f}",
        "First update, cold / warm": f"{cold:.0f} / {warm:.1f} s",
        "Peak MiB, cold / warm": f"{cold_peak} / {warm_peak}",
        "Share of product rate": f"{updates * flops_per_update / measure_matmul_flops():.0%}",
    }


@functools.cache
def measure_matmul_flops() -> float:
    """Operations a second in large float32 products, on all devices at once."""
    matrices = [jax.device_put(np.ones((2048, 2048), "f"), device) for device in jax.local_devices()]
    repeats = []
    for _ in range(6):
        start_time = time.perf_counter()
        jax.block_until_ready([matrix @ matrix for matrix in matrices])
        repeats.append(time.perf_counter() - start_time)
    return 2 * 2048**3 * len(matrices) / min(repeats)


def _make_arguments(settings: dict[str, Any]) -> list[str]:
    return [
        "train",
        settings["task"],
        *format_flags({name: settings[name] for name in settings if name != "task"}),
    ]


def _observe_training(settings: dict[str, Any], cache: str, seconds: float) -> tuple[float, float, str]:
    """The seconds to the first logged update, the updates a second after it, and the peak memory."""
    with tempfile.TemporaryDirectory() as directory:
        start_time, metrics, samples = time.perf_counter(), Path(directory, "metrics.csv"), []
        process, size = (
            start_process(
                ["-m", "reticent", *_make_arguments(settings), "--steps=1e9", "--out", directory], cache
            ),
            0,
        )
        while not samples or samples[-1][0] - samples[0][0] < seconds:
            time.sleep(0.02)
            if process.poll() is not None:
                raise RuntimeError(f"This failed: reticent {' '.join(_make_arguments(settings))}")
            if metrics.exists() and size < (size := metrics.stat().st_size):
                samples.append((time.perf_counter(), metrics.read_bytes().count(b"\n")))
        peak = get_peak_megabytes(process)
        process.kill()
        process.wait()
        (first, before), (last, after) = samples[0], samples[-1]
        return first - start_time, (after - before) / max(last - first, 1e-9), f"{peak:,}"


def _count_matmul_flops(jaxpr: Any) -> int:
    """In matrix products. A branch that is seldom taken does not count."""
    total = 0
    for equation in jaxpr.eqns:
        name, inner = (
            equation.primitive.name,
            [_count_matmul_flops(part) for part in jaxprs_in_params(equation.params)],
        )
        if name == "dot_general":
            (contracted_axes, _), _ = equation.params["dimension_numbers"]
            total += (
                2
                * equation.outvars[0].aval.size
                * math.prod(equation.invars[0].aval.shape[axis] for axis in contracted_axes)
            )
        repeats = equation.params["mesh"].size if name == "shard_map" else equation.params.get("length", 1)
        total += min(inner) if name == "cond" else repeats * sum(inner)
    return total
