"""The files of a run directory. This module imports neither JAX nor NumPy."""

import contextlib
import csv
import hashlib
import itertools
import os
import platform
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import tomli_w

from reticent.config.inputs import (
    CHECKPOINT_FILE,
    PARENT_SETTING,
    InputHashes,
    hash_inputs,
    list_changed_inputs,
)
from reticent.config.run import PROVENANCE, RunConfig
from reticent.errors import Interrupted, UsageError, wrap_write_errors
from reticent.files import (
    PathLike,
    expand_path,
    lock_directory,
    read_json,
    read_toml,
    require_empty_directory,
    wrap_read_errors,
    write_atomic,
    write_json,
)
from reticent.runs.input_history import InputHistory

FORMAT_VERSION = 1
RECORDED_LIBRARIES = "reticent", "jax", "jaxlib", "equinox", "optax", "numpy"
DEFAULT_RUNS_DIRECTORY = Path("runs")

MetricsRow = dict[str, float | None]
"""The metrics of one update, by column name. None is an empty cell."""


@dataclass(frozen=True)
class RunDirectory:
    """The paths of a run's files, and the reading and writing of its config and metrics.

    Attributes:
        path: The directory. It need not exist yet.
    """

    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.toml"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.csv"

    @property
    def checkpoint(self) -> Path:
        return self.path / CHECKPOINT_FILE

    @property
    def summary(self) -> Path:
        """This file is written last, so a run is complete if it exists."""
        return self.path / "summary.json"

    @property
    def curves(self) -> Path:
        return self.path / "curves.png"

    @property
    def behavior(self) -> Path:
        return self.path / "behaviour.json"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def resume_command(self) -> str:
        """The shell command that resumes this run."""
        argument = str(self.path)
        if argument.startswith("-"):
            argument = f"./{argument}"  # It would be parsed as a flag.
        return shlex.join(["reticent", "resume", argument])

    def get_frontier_path(self, suffix: str) -> Path:
        """Return the path, ending in `suffix`, of the frontier under the run's own settings."""
        return self.get_output_path("frontier", suffix, {})

    def get_output_path(self, stem: str, suffix: str, overrides: Mapping[str, object]) -> Path:
        """Return the path of an output, such as `audit-budget-0.1.json`.

        Args:
            stem: The start of the file name.
            suffix: The file extension, with its dot.
            overrides: The settings that differ from the run's. They are part of the name, so that the output
                for the run's own settings is not overwritten.
        """
        labels = "".join(f"-{name}-{_format_label(overrides[name])}" for name in sorted(overrides))
        return self.path / f"{stem}{labels}{suffix}"

    @staticmethod
    def create(config: RunConfig, path: Path | None, input_hashes: InputHashes) -> "RunDirectory":
        """Create a run directory.

        Args:
            config: The run's settings.
            path: The directory, or None for an unused name under `runs/`.
            input_hashes: The hashes of the run's inputs, from before they were loaded.
        """
        directory = RunDirectory(path or _find_unused_path(config))
        provenance = {
            "format": FORMAT_VERSION,
            "task_version": config.task_spec.version,
            "python": platform.python_version(),
            **{library: version(library) for library in RECORDED_LIBRARIES},
            **InputHistory(input_hashes).to_provenance(),
        }
        directory.require_unoccupied()
        with wrap_write_errors(directory.path):
            directory.path.mkdir(parents=True, exist_ok=True)
        with directory.lock():
            directory.require_unoccupied()  # Another process may have taken it before the lock.
            write_atomic(
                directory.config, tomli_w.dumps(config.to_dict() | {PROVENANCE: provenance}).encode()
            )
        return directory

    def require_unoccupied(self) -> None:
        """Raise `UsageError` unless the directory is absent or empty."""
        if os.path.exists(self.config):  # noqa: PTH110 (unlike Path.exists, it never raises)
            raise UsageError(
                f"{self.path} already holds a run. Choose another --out, or resume it with: "
                f"{self.resume_command}"
            )
        require_empty_directory(self.path)

    def make_interrupt_error(self, message: str) -> Interrupted:
        """Return the error for Ctrl-C: `message`, followed by the command that resumes the run."""
        return Interrupted(f"{message} Resume with: {self.resume_command}")

    def lock(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which no other process can train in this directory."""
        return lock_directory(self.path)

    def read_config(self) -> tuple[RunConfig, dict[str, Any]]:
        """Return the run's settings, and the versions that wrote them."""
        if not self.config.is_file():
            raise UsageError(f"{self.path} is not a run directory: it has no {self.config.name}.")
        values = read_toml(self.config)
        provenance = values.get(PROVENANCE)
        if not isinstance(provenance, dict) or "format" not in provenance:
            raise UsageError(
                f"{self.path} is not a run directory: its {self.config.name} has no [{PROVENANCE}] format."
            )
        if provenance["format"] != FORMAT_VERSION:
            raise UsageError(
                f"{self.path} has format {provenance['format']!r}, and this release reads format "
                f"{FORMAT_VERSION}. Upgrade reticent."
            )
        values = self.read_input_history().relocate_inputs(values, self.path)
        return RunConfig.resolve(values, saved=True), provenance

    def read_input_history(self) -> InputHistory:
        """Return the hashes of the inputs that the run was trained on."""
        values = read_toml(self.config)
        with wrap_read_errors(self.config):
            return InputHistory.from_provenance(values[PROVENANCE])

    def record_inputs(self, config: RunConfig, trained_steps: int) -> None:
        """Record in `config.toml` that training goes on after `trained_steps` with the present inputs."""
        history = self.read_input_history()
        resumed_history = history.resume_on(self._hash_needed_inputs(config), trained_steps)
        if resumed_history != history:
            values = read_toml(self.config)
            values[PROVENANCE].pop("earlier_inputs", None)
            values[PROVENANCE] |= resumed_history.to_provenance()
            write_atomic(self.config, tomli_w.dumps(values).encode())

    def list_changed_inputs(self, config: RunConfig) -> list[str]:
        """Return the settings of `config` whose files have changed since the run was trained on them."""
        return list_changed_inputs(self.read_input_history().hashes, self._hash_needed_inputs(config))

    def require_unchanged_inputs(self, config: RunConfig) -> None:
        """Raise `UsageError` if a result would be measured on other inputs than the run was trained on."""
        if names := self.list_changed_inputs(config):
            inputs = " and ".join(f"{name}={config.to_dict()[name]}" for name in names)
            raise UsageError(
                f"The files of {inputs} have changed since {self.path} was trained. Restore them, or measure "
                "the policy on the new version with --allow-changed-inputs (allow_changed_inputs=True)."
            )

    def read_frontier(self, trained_steps: int) -> dict[str, Any] | None:
        """Return the content of `frontier.json` if it was measured after `trained_steps`, or else None."""
        path = self.get_frontier_path(".json")
        if not path.exists():
            return None
        frontier = read_json(path)
        if "trained_steps" not in frontier:  # An earlier release wrote it.
            return frontier if self.summary.exists() else None
        return frontier if frontier["trained_steps"] == trained_steps else None

    def mark_frontier_unfinished(self) -> None:
        """Mark a `frontier.json` that has no step count as outdated. Call it before the run finishes."""
        path = self.get_frontier_path(".json")
        if path.exists() and "trained_steps" not in (frontier := read_json(path)):
            write_json(path, frontier | {"trained_steps": None, "finished": False})

    def read_metrics(self) -> dict[str, list[float]]:
        """Return the columns of `metrics.csv` by name, with NaN for an empty cell."""
        with wrap_read_errors(self.metrics), self.metrics.open(encoding="utf-8-sig", newline="") as file:
            rows = [row for row in csv.reader(file) if row]
            columns = zip(*rows, strict=True)
            return {name: [float(cell or "nan") for cell in cells] for name, *cells in columns}

    def append_metrics(self, rows: Sequence[MetricsRow]) -> None:
        """Append `rows` to `metrics.csv`, under its existing header if it has one.

        Another release may have written that header. A metric that it lacks is dropped, and a column
        that `rows` lack stays empty.
        """
        if not rows:
            return
        existing_header = self._read_metrics_header()
        with wrap_write_errors(self.metrics), self.metrics.open("a", encoding="utf-8", newline="") as file:
            column_names = existing_header or list(rows[0])
            writer = csv.DictWriter(file, column_names, extrasaction="ignore", lineterminator="\n")
            if not existing_header:
                writer.writeheader()
            writer.writerows({name: _format_cell(value) for name, value in row.items()} for row in rows)

    def truncate_metrics(self, row_count: int) -> None:
        """Keep the first `row_count` rows of `metrics.csv`. With 0, the header is removed too."""
        if not self.metrics.exists():
            return
        line_count = row_count + 1 if row_count else 0
        with wrap_write_errors(self.metrics), self.metrics.open("rb") as file:
            content = b"".join(itertools.islice(file, line_count))
        write_atomic(self.metrics, content)

    def _hash_needed_inputs(self, config: RunConfig) -> InputHashes:
        """Hash the inputs of `config`, except the parent run once this one has its own checkpoint."""
        settings = config.to_dict()
        if self.checkpoint.exists():
            del settings[PARENT_SETTING]
        return hash_inputs(settings)

    def _read_metrics_header(self) -> list[str]:
        if not self.metrics.exists():
            return []
        with wrap_read_errors(self.metrics), self.metrics.open(encoding="utf-8-sig", newline="") as file:
            return next(csv.reader(file), [])


def open_run_directory(path: PathLike) -> tuple[RunDirectory, RunConfig]:
    """Return the directory at `path` and its config, or raise `UsageError` if this release cannot use it."""
    directory = RunDirectory(expand_path(path))
    config, provenance = directory.read_config()
    stored_version = provenance.get("task_version")
    if stored_version != config.task_spec.version:
        raise UsageError(
            f"{directory.path} was trained on version {stored_version} of {config.task}, "
            f"and this release has version {config.task_spec.version}."
        )
    return directory, config


def _find_unused_path(config: RunConfig) -> Path:
    """Return `runs/TASK-METHOD-SEED`, with the suffix -2, -3, ... if that exists."""
    name = f"{config.directory_prefix}-{config.training.seed}"
    path = DEFAULT_RUNS_DIRECTORY / name
    suffixes = itertools.count(2)
    while path.exists():
        path = DEFAULT_RUNS_DIRECTORY / f"{name}-{next(suffixes)}"
    return path


def _format_label(value: object) -> str:
    """Return `value` as a part of a file name, or its hash if it is a path, a list or a table."""
    text = str(value)
    return text if re.fullmatch(r"[\w.+-]*", text) else hashlib.sha256(text.encode()).hexdigest()[:8]


def _format_cell(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.8g}" if isinstance(value, float) else str(value)
