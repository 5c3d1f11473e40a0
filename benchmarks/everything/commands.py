"""Each command through the CLI, cold and warm, and through the API. Most work on a short run of the dial."""

import atexit
import functools
import json
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from processes import format_flags, get_peak_megabytes, start_process

import reticent

STEPS = 100_000
SIZES: dict[str, tuple[str, int] | None] = {
    "list": None,
    "check": ("agents", 7),
    "scripts": ("episodes", 200),
    "train": ("steps", STEPS),
    "resume": ("steps", STEPS),
    "evaluate": ("episodes", 2000),
    "frontier": ("episodes", 256),
    "audit": ("episodes", 512),
    "export": ("agents", 7),
    "watch": ("agents", 7),
    "report": ("runs", 1),
    "study": ("runs", 3),
}
POSITIONALS = {"list": [], "check": ["navigation"], "scripts": ["junction"], "train": ["junction"]}
STUDY = f'tasks = ["vote"]\nmethods = ["broadcast"]\nsteps = {STEPS}\n'
API = """
import json, sys, time, reticent
command, positionals, settings = json.loads(sys.argv[1])
start_time = time.perf_counter()
getattr(reticent, command)(*positionals, **settings)
print(time.perf_counter() - start_time)
"""


def list_cases() -> dict[str, Callable[[], dict[str, str]]]:
    cases = {}
    for command_name, size in SIZES.items():
        for settings in [{size[0]: factor * size[1]} for factor in (1, 10)] if size else [{}]:
            name = ", ".join(
                [f"reticent {command_name}", *(f"{key}: {count:,}" for key, count in settings.items())]
            )
            cases[name] = functools.partial(measure_case, command_name, settings)
    return cases


def measure_case(command_name: str, settings: dict[str, int]) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as cache:
        (cold, _), (warm, peak), (call, _) = (
            _time_command(command_name, settings, cache, api) for api in (False, False, True)
        )
    return {
        "CLI, cold / warm": f"{cold:.1f} / {warm:.1f} s",
        "API, warm": f"{call:.1f} s",
        "Peak MiB, warm": peak,
    }


@functools.cache
def _train_small_run(agents: int | None) -> Path:
    """Train on `junction`, or on `vote` if `agents` is given, and return the run directory."""
    atexit.register(shutil.rmtree, directory := tempfile.mkdtemp())
    case: Any = (
        {"task": "vote", "agents": agents, "steps": 1} if agents else {"task": "junction", "steps": STEPS}
    )
    return reticent.train(**case, budget=0.25, out=directory, progress=False).path


def _prepare_inputs(
    command_name: str, case: dict[str, Any], directory: Path
) -> tuple[list[str], dict[str, Any]]:
    """Return the positional arguments and settings, on fresh copies of the command's inputs."""
    out = {"out": str(directory / "out")} if command_name in ("train", "study") else {}
    if command_name in POSITIONALS:
        return POSITIONALS[command_name], case | out
    seeds = list(range(case.get("runs", 1)))
    if command_name == "study":
        (directory / "study.toml").write_text(f"{STUDY}seeds = {seeds}")
        return [str(directory / "study.toml")], out
    for seed in seeds:
        config = shutil.copytree(_train_small_run(case.get("agents")), directory / str(seed)) / "config.toml"
        text = config.read_text().replace("seed = 0", f"seed = {seed}")
        config.write_text(text.replace(f"steps = {STEPS}", f"steps = {STEPS + case.get('steps', 0)}"))
    if command_name == "resume":
        (directory / "0" / "summary.json").unlink()
    settings = {name: value for name, value in case.items() if name == "episodes"}
    return [str(directory if command_name == "report" else directory / "0")], settings


def _time_command(command_name: str, case: dict[str, int], cache: str, api: bool) -> tuple[float, str]:
    with tempfile.TemporaryDirectory() as directory:
        positionals, settings = _prepare_inputs(command_name, case, Path(directory))
        arguments = ["-m", "reticent", command_name, *positionals, *format_flags(settings)]
        start_time = time.perf_counter()
        arguments = ["-c", API, json.dumps([command_name, positionals, settings])] if api else arguments
        process: Any = start_process(arguments, cache, stdout=subprocess.PIPE)
        peak = 0
        while process.poll() is None:
            peak = max(peak, get_peak_megabytes(process))
            time.sleep(0.02)
        if process.returncode:
            raise RuntimeError(f"{command_name} failed with code {process.returncode}.")
        return float(process.stdout.read()) if api else time.perf_counter() - start_time, f"{peak:,}"
