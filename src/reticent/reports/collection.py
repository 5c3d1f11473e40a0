"""The runs under a directory, in groups that differ only in their seeds."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from reticent.config.fields import SettingValues
from reticent.config.inputs import TASK_INPUT_SETTINGS, shorten_paths, shorten_paths_in_text
from reticent.config.methods import MethodSpec, get_method_spec
from reticent.config.run import RunConfig
from reticent.config.training import CheckpointSettings
from reticent.errors import UsageError
from reticent.estimates import Estimate, get_cost_name
from reticent.files import read_json, wrap_read_errors
from reticent.runs.directory import RunDirectory

# `reports.record` imports NumPy, and the CLI imports this module at startup.
if TYPE_CHECKING:
    from reticent.reports.record import BehaviorRecord, RunRecord, Series


@dataclass(frozen=True)
class StudyDirectory:
    """The layout of a study's output directory at `path`.

    A run is complete once it has a record, so a study can resume from a copy that omits `runs/`.
    """

    path: Path

    @property
    def index(self) -> Path:
        return self.path / "study.json"

    @property
    def runs(self) -> Path:
        return self.path / "runs"

    @property
    def records(self) -> Path:
        return self.path / "records"

    def get_record_path(self, run_name: str) -> Path:
        return self.records / f"{run_name}.json"


@dataclass(frozen=True)
class SeedGroup:
    """Finished runs that differ only in their seeds. Each `get_*` method skips the runs that lack the value.

    Attributes:
        task_label: The task and its distinguishing settings. Groups are compared only within one of these.
        label: The method and its distinguishing settings.
        records: The record of each run, by run name.
    """

    task_label: str
    label: str
    records: dict[str, "RunRecord"]

    @property
    def first_record(self) -> "RunRecord":
        return next(iter(self.records.values()))

    @property
    def config(self) -> SettingValues:
        return shorten_paths(self.first_record.config)

    @property
    def method_spec(self) -> MethodSpec:
        return get_method_spec(self.config["method"])

    @property
    def metric_names(self) -> list[str]:
        """The evaluation metrics that a report shows, `reward` first."""
        entries = self.first_record.summary.items()
        return [name for name, entry in entries if isinstance(entry, Estimate) and name != "usage_all_slots"]

    @property
    def cost_name(self) -> str:
        """The metric that measures the method's communication cost."""
        return get_cost_name(self.first_record.summary)

    def get_summary_values(self, name: str) -> list[float]:
        """Return each run's summary value `name`."""
        return [record.get_value(name) for record in self.records.values() if name in record.summary]

    def get_curves(self, name: str) -> list["Series"]:
        """Return each run's training curve `name`."""
        return [record.curves[name] for record in self.records.values() if name in record.curves]

    def get_frontier_values(self, name: str) -> list[list[float]]:
        """Return each run's values of `name` along its frontier."""
        return [record.frontier[name] for record in self.records.values() if name in record.frontier]

    def get_behavior_values[T](self, select: Callable[["BehaviorRecord"], T | None]) -> list[T]:
        """Return the field that `select` reads from each run's behavior."""
        values = (select(record.behavior) for record in self.records.values())
        return [value for value in values if value is not None]


@dataclass(frozen=True)
class RunCollection:
    """The runs of one report.

    Attributes:
        title: The study's title, or the directory's name.
        groups: The finished runs.
        failed: The error message of each failed run, by run name.
        excluded: The reason why each other run is in no group, by run name.
    """

    title: str
    groups: list[SeedGroup]
    failed: dict[str, str]
    excluded: dict[str, str]

    @property
    def groups_by_task(self) -> dict[str, list[SeedGroup]]:
        groups_by_task = defaultdict(list)
        for group in self.groups:
            groups_by_task[group.task_label].append(group)
        return dict(groups_by_task)


def collect_runs(path: Path) -> RunCollection:
    """Read the runs at `path`, which is a study, a run, or a directory of runs."""
    study_directory = StudyDirectory(path)
    if study_directory.index.exists():
        return _collect_study(study_directory)
    if RunDirectory(path).config.exists():
        directories = [RunDirectory(path)]
    else:
        directories = [RunDirectory(config_path.parent) for config_path in sorted(path.glob("*/config.toml"))]
    if not directories:
        raise UsageError(f"{path} is not a run, a study, or a directory of runs.")
    return _collect_run_directories(path.resolve().name, directories)


def make_labels(
    configs: Sequence[SettingValues], names: Sequence[str | None], versions: Sequence[Mapping[str, str]]
) -> list[tuple[str, str]]:
    """Return each group's task label and method label, with only the settings that distinguish it.

    Args:
        configs: The settings of one run of each group.
        names: Each group's name in the study file, or None to use its method's name.
        versions: The version of each group's inputs, by setting name.
    """
    configs = [shorten_paths(config) for config in configs]
    tasks = [str(config["task"]) for config in configs]
    task_settings = [_get_task_settings(config) for config in configs]
    task_labels = _add_differing_settings(tasks, tasks, task_settings)
    # The `detected` table is too long for a label, and is part of the task's definition.
    task_versions = [
        _abbreviate_versions(
            {name: version.get(name) for name in TASK_INPUT_SETTINGS}
            | {"detected": config.get("detected") or {}}
        )
        for config, version in zip(configs, versions, strict=True)
    ]
    task_labels = _add_differing_settings(task_labels, task_labels, task_versions)

    methods = [name or str(config["method"]) for name, config in zip(names, configs, strict=True)]
    scopes = list(zip(task_labels, methods, strict=True))
    labels = _add_differing_settings(methods, scopes, [_get_group_settings(config) for config in configs])
    scopes = list(zip(task_labels, labels, strict=True))
    labels = _add_differing_settings(labels, scopes, [_abbreviate_versions(version) for version in versions])
    return list(zip(task_labels, labels, strict=True))


def _get_task_settings(config: SettingValues) -> SettingValues:
    """Return the task's own settings that a label may show."""
    settings = shorten_paths(vars(RunConfig.resolve(config, saved=True).task_settings))
    return {name: value for name, value in settings.items() if name != "detected"}


def _abbreviate_versions(versions: Mapping[str, object]) -> SettingValues:
    """Return the entry that distinguishes two labels which differ only in the `versions` of their inputs."""
    return {"version": hashlib.sha256(json.dumps(versions, sort_keys=True).encode()).hexdigest()[:8]}


def _add_differing_settings(
    prefixes: Sequence[str], scopes: Sequence[Hashable], settings: Sequence[SettingValues]
) -> list[str]:
    """Append `name=value` to each prefix for every setting that varies among the entries of its scope."""
    distinct_values = defaultdict(set)
    for scope, values in zip(scopes, settings, strict=True):
        for name, value in values.items():
            distinct_values[scope, name].add(repr(value))
    labels = []
    for prefix, scope, values in zip(prefixes, scopes, settings, strict=True):
        differing = [
            f"{name}={value}" for name, value in values.items() if len(distinct_values[scope, name]) > 1
        ]
        labels.append(" ".join([prefix, *differing]))
    return labels


def _collect_study(directory: StudyDirectory) -> RunCollection:
    from reticent.reports.record import read_run_record

    index = read_json(directory.index)
    group_names = []
    group_records = []
    group_versions = []
    excluded = {}
    with wrap_read_errors(directory.index):
        for group in index["rows"]:
            records = {}
            planned_versions = group.get("inputs", {})
            for run_name in group["runs"]:
                if run_name in index["failed"]:
                    continue
                if not (record_path := directory.get_record_path(run_name)).exists():
                    excluded[run_name] = "The run has not finished."
                    continue
                record = read_run_record(record_path)
                if (
                    record.input_history.hashes
                    and not planned_versions.items() <= record.input_versions.items()
                ):
                    excluded[run_name] = "The run was resumed on another version of its input files."
                else:
                    records[run_name] = record
            if records:
                group_names.append(group["name"])
                group_records.append(records)
                group_versions.append(planned_versions or next(iter(records.values())).input_versions)
        failed = {run_name: shorten_paths_in_text(error) for run_name, error in index["failed"].items()}
        return RunCollection(
            index["title"], _make_groups(group_records, group_names, group_versions), failed, excluded
        )


def _collect_run_directories(title: str, directories: Sequence[RunDirectory]) -> RunCollection:
    from reticent.reports.record import build_run_record

    records_by_settings: dict[str, dict[str, RunRecord]] = defaultdict(dict)
    first_run_names: dict[tuple[str, object], str] = {}
    excluded = {}
    for directory in directories:
        run_name = directory.path.resolve().name
        try:
            if not directory.summary.exists():
                raise UsageError(
                    f"{directory.path} has not finished. Resume it with: {directory.resume_command}"
                )
            record = build_run_record(directory)
        except UsageError as error:
            if len(directories) == 1:
                raise
            excluded[run_name] = shorten_paths_in_text(str(error))
            continue
        settings_key = json.dumps([_get_group_settings(shorten_paths(record.config)), record.input_versions])
        run_key = settings_key, record.config["seed"]
        if run_key in first_run_names:
            excluded[run_name] = f"The run has the same settings and seed as {first_run_names[run_key]}."
        else:
            first_run_names[run_key] = run_name
            records_by_settings[settings_key][run_name] = record
    group_records = list(records_by_settings.values())
    versions = [next(iter(records.values())).input_versions for records in group_records]
    return RunCollection(
        title, _make_groups(group_records, [None] * len(group_records), versions), {}, excluded
    )


def _make_groups(
    group_records: Sequence[dict[str, "RunRecord"]],
    names: Sequence[str | None],
    versions: Sequence[Mapping[str, str]],
) -> list[SeedGroup]:
    configs = [next(iter(records.values())).config for records in group_records]
    return [
        SeedGroup(task_label, label, records)
        for (task_label, label), records in zip(
            make_labels(configs, names, versions), group_records, strict=True
        )
    ]


def _get_group_settings(config: SettingValues) -> SettingValues:
    """Return the settings that all runs of a group have in common: all but the seed and checkpointing."""
    ignored_names = {"seed", *CheckpointSettings.get_fields()}
    return {name: value for name, value in config.items() if name not in ignored_names}
