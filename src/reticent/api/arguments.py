"""What the commands share: merging settings, and opening a run that the user trusts."""

import dataclasses
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from reticent.config.fields import SettingValues
from reticent.config.run import PROVENANCE, RunConfig
from reticent.config.tasks import TASKS
from reticent.config.training import TrainingSettings
from reticent.errors import UsageError
from reticent.files import (
    PathLike,
    expand_path,
    read_toml,
)
from reticent.runs.directory import RunDirectory, open_run_directory
from reticent.runs.trust import require_trusted_code

if TYPE_CHECKING:
    from reticent.runs.run import Run

Result = dict[str, Any]
"""A result as `--json` prints it: each metric is a number, and its interval is under `NAME_interval`."""


def merge_settings(config_path: PathLike | None, overrides: SettingValues, trust_code: bool) -> SettingValues:
    """Merge the settings of the `start_from` run, the config file and `overrides`. Later ones win."""
    file_values = {} if config_path is None else read_toml(expand_path(config_path))
    if config_path is not None and PROVENANCE in file_values:  # It is a stored run's config.toml.
        require_trusted_code(_exclude_settings(file_values, overrides), expand_path(config_path), trust_code)
        if overrides.keys().isdisjoint(("task", "method")):
            file_values = _pin_newer_settings(file_values)
    values = file_values | overrides
    for name in "args", "method_args":
        file_table, override_table = file_values.get(name), overrides.get(name)
        if isinstance(file_table, dict) and isinstance(override_table, dict):
            values[name] = file_table | override_table
    if parent_path := TrainingSettings.from_mapping({"start_from": values.get("start_from", "")}).start_from:
        parent_directory, parent_config = open_run_directory(parent_path)
        inherited = parent_config.get_inherited_settings()
        require_trusted_code(_exclude_settings(inherited, values), parent_directory.config, trust_code)
        return inherited | values
    return values


def open_trusted_run(path: PathLike, trust_code: bool, task: object = None) -> tuple[RunDirectory, RunConfig]:
    """Open the run at `path`, on `task` if that is given. Raise `UsageError` if it names untrusted code."""
    directory, config = open_run_directory(path)
    settings = config.to_dict()
    if task is None:
        require_trusted_code(settings, directory.config, trust_code)
        return directory, config
    if config.task in TASKS:
        raise UsageError(
            f"{directory.path} is a run of the built-in task {config.task}, so it takes no task."
        )
    require_trusted_code(_exclude_settings(settings, {"task": task}), directory.config, trust_code)
    reference = RunConfig.for_task(task, {"args": settings["args"]}).task
    return directory, dataclasses.replace(config, task=reference)


def open_for_measurement(
    path: PathLike, trust_code: bool, allow_changed_inputs: bool
) -> tuple[RunDirectory, RunConfig]:
    """Open the run at `path`. Raise `UsageError` if its code is untrusted, or if its inputs have changed."""
    directory, config = open_trusted_run(path, trust_code)
    if not allow_changed_inputs:
        directory.require_unchanged_inputs(config)
    return directory, config


def make_run(directory: RunDirectory, config: RunConfig, allow_changed_inputs: bool) -> "Run":
    try:
        from reticent.runs.run import Run  # Imports JAX, which takes long enough to be interrupted.
    except KeyboardInterrupt:
        raise directory.make_interrupt_error("Stopped.") from None
    return Run(directory, config, allow_changed_inputs=allow_changed_inputs)


def expand_optional_path(path: PathLike | None) -> Path | None:
    return None if path is None else expand_path(path)


def _pin_newer_settings(stored_values: SettingValues) -> SettingValues:
    """Add the settings that an earlier release lacked, with the values that reproduce its training."""
    provenance = stored_values[PROVENANCE]
    if not isinstance(provenance, dict) or provenance.get("reticent") == version("reticent"):
        return stored_values
    return RunConfig.resolve(stored_values, saved=True).to_dict() | stored_values


def _exclude_settings(settings: SettingValues, overrides: SettingValues) -> SettingValues:
    """Return the entries of `settings` that `overrides` does not replace."""
    return {name: value for name, value in settings.items() if name not in overrides}
