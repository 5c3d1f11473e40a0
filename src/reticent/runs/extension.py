"""Extending a run to more steps. Its earlier result stays, as a complete run directory inside it."""

import shutil
from pathlib import Path

import tomli_w

from reticent.config.run import RunConfig
from reticent.errors import UsageError, wrap_write_errors
from reticent.files import read_json, read_toml, write_atomic
from reticent.runs.checkpoint import Checkpoint
from reticent.runs.directory import RunDirectory
from reticent.runs.experiment import Experiment
from reticent.runs.run import Run

RESULT_PATTERNS = (
    "behaviour.json",
    "curves.png",
    "frontier*",
    "audit*",
    "episode*.gif",
    "trajectories*.npz",
    "agent-*",
)
"""The outputs that describe one policy, besides `summary.json`."""


def extend_run(run: Run, steps: object) -> RunConfig:
    """Set the length of `run` to `steps`, and return its new config.

    A finished run is first copied to `steps-N`. At every point, a killed process leaves a run that resumes.
    """
    directory, config = run.directory, run.config
    extended = RunConfig.resolve(config.to_dict() | {"steps": steps, "max_steps": 0}, saved=True)
    if extended == config:
        return config
    training = extended.training
    trained_updates = Checkpoint(directory.checkpoint).update_count if directory.checkpoint.exists() else 0
    if training.update_count <= trained_updates:
        raise UsageError(
            f"steps must be above the {trained_updates * training.batch_size:,} that {directory.path} has "
            f"trained for, not {training.steps:,}. It is the total, not a number to add."
        )
    with Experiment(extended) as experiment:  # A task that cannot be built must change nothing.
        experiment.env.check()
    with directory.lock():
        if directory.summary.exists():
            _archive_result(directory)
        values = read_toml(directory.config) | {"steps": training.steps, "max_steps": 0}
        write_atomic(directory.config, tomli_w.dumps(values).encode())
    return extended


def _archive_result(directory: RunDirectory) -> None:
    archive = directory.path / f"steps-{read_json(directory.summary)['steps']}"
    results = [
        directory.summary,
        *(path for pattern in RESULT_PATTERNS for path in directory.path.glob(pattern)),
    ]
    with wrap_write_errors(archive):
        if not archive.exists():
            partial_archive = archive.with_name(f".{archive.name}.partial")
            shutil.rmtree(partial_archive, ignore_errors=True)
            partial_archive.mkdir()
            for path in directory.config, directory.metrics, directory.checkpoint, *results:
                _copy_path(path, partial_archive / path.name)
            partial_archive.rename(archive)
        elif not RunDirectory(archive).summary.exists():
            raise UsageError(f"{archive} is needed for the run's present result, and holds something else.")
        for path in results:
            _copy_path(path, archive / path.name)  # Again, in case a killed process left the archive.
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def _copy_path(source: Path, destination: Path) -> None:
    if source.is_dir():
        shutil.copytree(source, destination, dirs_exist_ok=True)
    else:
        shutil.copy2(source, destination)
