"""Matching a study's plan to the runs of an earlier release, which were named by the paths of their inputs.

Such a run has no input hashes. It is assumed to have used the inputs as they are when it is first matched.
The study's index keeps that match, so that a later edit of an input is detected.
"""

import dataclasses
import difflib
from collections import defaultdict
from collections.abc import Iterator, Mapping

from reticent.config.fields import SettingValues
from reticent.config.inputs import hash_inputs, list_changed_inputs, select_inputs, shorten_paths
from reticent.config.run import PROVENANCE
from reticent.files import read_json, read_toml, wrap_read_errors
from reticent.reports.collection import StudyDirectory
from reticent.runs.directory import RunDirectory
from reticent.runs.input_history import InputHistory
from reticent.studies.plan import PlannedGroup, StudyPlan, hash_settings


def adopt_stored_runs(plan: StudyPlan, directory: StudyDirectory) -> StudyPlan:
    """Return `plan` with the name of each matching run in `directory` in place of the planned name."""
    if not directory.index.exists():
        return plan
    with wrap_read_errors(directory.index):
        adopted_names = dict(read_json(directory.index).get("adopted", {}))
    groups = [group for group in plan.groups if group.input_hashes]
    if groups:
        stored_runs = dict(_read_runs_without_hashes(directory))
        # Files in different directories can have one name, so the most similar paths are matched first.
        for _, planned_name, stored_name in sorted(_find_matches(groups, stored_runs), reverse=True):
            if planned_name not in adopted_names and stored_name not in adopted_names.values():
                adopted_names[planned_name] = stored_name
    renamed_groups = [
        dataclasses.replace(
            group, runs={adopted_names.get(name, name): run for name, run in group.runs.items()}
        )
        for group in plan.groups
    ]
    return dataclasses.replace(plan, groups=renamed_groups, adopted_names=adopted_names)


def _read_runs_without_hashes(directory: StudyDirectory) -> Iterator[tuple[str, SettingValues]]:
    """Yield the name and the settings of each stored run that has no input hashes."""
    for path in directory.runs.glob("*"):
        if (config_path := RunDirectory(path).config).exists():
            settings = read_toml(config_path)
            if not InputHistory.from_provenance(settings.get(PROVENANCE, {})).hashes:
                yield path.name, settings
    for path in directory.records.glob("*.json"):
        with wrap_read_errors(path):
            record = read_json(path)
            if not InputHistory.from_provenance(record[PROVENANCE]).hashes:
                yield path.stem, record["config"]


def _find_matches(
    groups: list[PlannedGroup], stored_runs: Mapping[str, SettingValues]
) -> Iterator[tuple[float, str, str]]:
    """Yield the path similarity, the planned name and the stored name of each pair that may be one run."""
    stored_names_by_seed = defaultdict(list)
    for stored_name, stored in stored_runs.items():
        stored_names_by_seed[stored.get("seed")].append(stored_name)
    for group in groups:
        for planned_name, config in group.runs.items():
            planned = config.to_dict()
            short_digest = hash_settings(shorten_paths(planned), group.explicit_names)
            for stored_name in stored_names_by_seed[config.training.seed]:
                stored = stored_runs[stored_name]
                if (
                    hash_settings(stored, group.explicit_names) in stored_name
                    and hash_settings(shorten_paths(stored), group.explicit_names) == short_digest
                    and not list_changed_inputs(group.input_hashes, hash_inputs(stored))
                ):
                    yield _measure_path_similarity(stored, planned), planned_name, stored_name


def _measure_path_similarity(first: SettingValues, second: SettingValues) -> float:
    """Return the similarity of the input paths of two runs, from 0 to 1."""
    first_paths, second_paths = (" ".join(select_inputs(settings).values()) for settings in (first, second))
    return difflib.SequenceMatcher(None, first_paths, second_paths, autojunk=False).ratio()
