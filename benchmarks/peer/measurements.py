"""Runs of the peer and of Reticent, each in a process of its own and from a cold compilation cache."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w
from cases import Case

import reticent
from reticent.runs.directory import RunDirectory

TIME_LIMIT_SECONDS = 900
MAX_PEER_STEPS = 10_000_000
"""The length of a run in the peer's shipped configs."""
RATE_STEPS = 50_000
FINAL_FRACTION = 0.05
"""The peer's final return is the mean over this fraction of its updates."""
WINDOW_UPDATES = 20
"""Reticent has reached a target once the mean return of this many updates does."""
POLL_SECONDS = 0.2

Record = dict[str, Any]


def run_peer(python: Path, checkout: Path, case: Case, config_name: str, steps: int) -> np.ndarray:
    """Return the seconds since the start of the process, the steps and the return of each update."""
    overrides = case.make_peer_overrides(config_name) | {"TOTAL_TIMESTEPS": steps}
    command = [python, Path(__file__).with_name("mappo.py"), checkout, case.family, json.dumps(overrides)]
    start_time = time.time()
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return np.array(json.loads(output.splitlines()[-1])) - [start_time, 0, 0]


def summarize_peer_speed(curve: np.ndarray) -> Record:
    """Return the speed of a short `curve` from `run_peer`, and the steps that fit in the time limit."""
    (first_seconds, first_steps, _), (last_seconds, last_steps, _) = curve[[0, -1]]
    steps_per_second = (last_steps - first_steps) / (last_seconds - first_seconds)
    startup_seconds = first_seconds - first_steps / steps_per_second
    steps = min(int((TIME_LIMIT_SECONDS - startup_seconds) * steps_per_second), MAX_PEER_STEPS)
    return {"startup_seconds": startup_seconds, "steps_per_second": steps_per_second, "steps": steps}


def summarize_peer_learning(curve: np.ndarray) -> Record:
    """Return the final return of a whole `curve`, and the first step at which its moving mean reached it."""
    _, steps, returns = curve.T
    window = max(1, int(FINAL_FRACTION * len(returns)))
    means = np.lib.stride_tricks.sliding_window_view(returns, window).mean(-1)
    return {
        "final_return": means[-1],
        "steps_to_target": int(steps[window - 1 + (means >= means[-1]).argmax()]),
    }


def run_reticent(case: Case, settings: Record, target: float = np.inf) -> Record:
    """Train with `settings` until the return reaches `target` or the run ends, and evaluate the policy."""
    with tempfile.TemporaryDirectory() as directory:
        config_path, run_directory = Path(directory, "config.toml"), RunDirectory(Path(directory, "run"))
        config_path.write_text(
            tomli_w.dumps({"task": f"jaxmarl:{case.env_name}", "args": case.args} | settings)
        )
        command = [
            sys.executable,
            "-m",
            "reticent",
            "train",
            f"--config={config_path}",
            f"--out={run_directory.path}",
        ]
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(Path(directory, "cache"))}
        start_time = time.perf_counter()
        with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
            while not (has_reached := _has_reached(run_directory, target)) and process.poll() is None:
                time.sleep(POLL_SECONDS)
            seconds = time.perf_counter() - start_time
            process.terminate()  # The run saves its checkpoint.
        run = reticent.load(run_directory.path)
        result = run.evaluate(**({} if run.config.budget is None else {"budget": 1}))
        return {
            "seed": settings["seed"],
            "seconds": seconds,
            "reached": has_reached or result["return"] >= target,
            "steps": result["trained_steps"],
            "return": result["return"],
            "steps_per_second": run.summary["steps_per_second"] if result["finished"] else None,
        }


def _has_reached(run_directory: RunDirectory, target: float) -> bool:
    if target == np.inf or not run_directory.metrics.exists():
        return False
    returns = run_directory.read_metrics().get("return", [])[-WINDOW_UPDATES:]
    return len(returns) == WINDOW_UPDATES and bool(np.mean(returns) >= target)
