"""Continuing a study under the defaults that it started with, so that none of its runs is trained again."""

import dataclasses
from typing import NamedTuple

from reticent.config.detection import copy_detected_settings
from reticent.config.fields import SettingValues
from reticent.config.run import RunConfig
from reticent.config.training import CheckpointSettings
from reticent.reports.collection import StudyDirectory
from reticent.runs.directory import RunDirectory
from reticent.studies.plan import PlannedGroup, StudyPlan
from reticent.studies.shared_settings import override_settings, select_shared_settings


class _StoredGroup(NamedTuple):
    """A group that has started, and the defaults of its stored runs that differ from the planned ones."""

    group: PlannedGroup
    defaults: SettingValues


def keep_stored_defaults(plan: StudyPlan, directory: StudyDirectory) -> StudyPlan:
    """Return `plan` with the defaults of the runs in `directory` in place of this release's.

    A group that has started keeps all of its own. Any other takes the task's and the learner's from the most
    similar group of its task that has started, so that the two stay comparable.
    """
    stored_defaults = [_read_stored_defaults(group, directory) for group in plan.groups]
    stored_groups = [
        _StoredGroup(group, defaults)
        for group, defaults in zip(plan.groups, stored_defaults, strict=True)
        if defaults is not None
    ]
    if not any(stored.defaults for stored in stored_groups):
        return plan
    groups = []
    for group, defaults in zip(plan.groups, stored_defaults, strict=True):
        overrides = _inherit_defaults(group, stored_groups) if defaults is None else defaults
        runs = {name: override_settings(config, overrides) for name, config in group.runs.items()}
        groups.append(dataclasses.replace(group, runs=runs))
    return dataclasses.replace(plan, groups=groups)


def read_saved_config(directory: StudyDirectory, run_name: str) -> RunConfig | None:
    """Return the config in the run's record, or else in its directory. None if it has not been started."""
    record_path = directory.get_record_path(run_name)
    if record_path.exists():
        from reticent.reports.record import read_run_record

        return RunConfig.resolve(read_run_record(record_path).config, saved=True)
    run_directory = RunDirectory(directory.runs / run_name)
    return run_directory.read_config()[0] if run_directory.config.exists() else None


def _read_stored_defaults(group: PlannedGroup, directory: StudyDirectory) -> SettingValues | None:
    """Return the defaults in which the stored runs of `group` differ from it, or None if it has no such run.

    If those runs disagree, the one that is closest to the plan decides, and the study rejects the others.
    """
    ignored_names = group.explicit_names | CheckpointSettings.get_fields().keys()
    differences = []
    for run_name, config in group.runs.items():
        if saved_config := read_saved_config(directory, run_name):
            planned = copy_detected_settings(saved_config, config).to_dict()
            differences.append(
                {
                    name: value
                    for name, value in saved_config.to_dict().items()
                    if value != planned.get(name) and name not in ignored_names
                }
            )
    return min(differences, key=len, default=None)


def _inherit_defaults(group: PlannedGroup, stored_groups: list[_StoredGroup]) -> SettingValues:
    """Return the shared defaults of the entry of `stored_groups` that is most similar to `group`."""
    task = group.first_config.task
    settings = select_shared_settings(task, group.first_config.without_seed().to_dict())

    def measure_distance(stored: _StoredGroup) -> tuple[int, int]:
        other_settings = stored.group.first_config.without_seed().to_dict()
        return sum(value != other_settings[name] for name, value in settings.items()), len(stored.defaults)

    candidates = [stored for stored in stored_groups if stored.group.first_config.task == task]
    if not candidates:
        return {}
    defaults = select_shared_settings(task, min(candidates, key=measure_distance).defaults)
    return {name: value for name, value in defaults.items() if name not in group.explicit_names}
