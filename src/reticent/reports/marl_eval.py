"""`marl-eval.json`: the layout of Gorsane et al. (2022), as the marl-eval library reads it.

The library requires the same methods, metrics, number of runs and number of points on every task of an
environment. A study need not have those, so it is written as several environments that do.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from reticent.reports.collection import RunCollection, SeedGroup
from reticent.reports.record import RunRecord

ALL_TASKS_ENVIRONMENT = "reticent"
RANGE_METRICS = "range", "range_cost"

type Run = dict[str, dict[str, int | list[float]]]
"""Metrics by point, and then by name."""
type Environment = dict[str, dict[str, dict[str, Run]]]
"""Runs by task, method and run name."""


def to_marl_eval(collection: RunCollection) -> dict[str, Environment]:
    """Return the environments of `collection` by name.

    `ALL_TASKS_ENVIRONMENT` has the methods that ran on every task, with as many runs as all of them have.
    Each task is also an environment with all of its runs: one per seed count, if its methods differ in it.
    """
    groups_by_task = collection.groups_by_task
    environments = {}
    label_sets = [{group.label for group in groups} for groups in groups_by_task.values()]
    if common_labels := set.intersection(*label_sets):
        environments[ALL_TASKS_ENVIRONMENT] = _make_environment(
            {
                task_label: [group for group in groups if group.label in common_labels]
                for task_label, groups in groups_by_task.items()
            }
        )
    for task_name, (task_label, groups) in zip(
        _make_keys([*groups_by_task]), groups_by_task.items(), strict=True
    ):
        groups_by_seed_count = defaultdict(list)
        for group in groups:
            groups_by_seed_count[len(group.records)].append(group)
        for seed_count, matching_groups in groups_by_seed_count.items():
            name = f"{task_name} seeds={seed_count}" if len(groups_by_seed_count) > 1 else task_name
            environments[name] = _make_environment({task_label: matching_groups})
    return environments


def _make_environment(groups_by_task: Mapping[str, Sequence[SeedGroup]]) -> Environment:
    """Convert `groups_by_task`, which has the same labels on every task."""
    all_groups = [group for groups in groups_by_task.values() for group in groups]
    all_records = [record for group in all_groups for record in group.records.values()]
    run_count = min(len(group.records) for group in all_groups)
    point_count = max(len(record.curves["steps"]) for record in all_records)
    metric_names = [
        name
        for name in dict.fromkeys(name for group in all_groups for name in group.metric_names)
        if all(_has_curve(record, name) or _is_implicitly_zero(record, name) for record in all_records)
    ]

    environment: Environment = {}
    for task_name, groups in zip(_make_keys([*groups_by_task]), groups_by_task.values(), strict=True):
        step_counts = _make_step_grid(groups, point_count)
        sorted_labels = sorted(group.label for group in groups)
        method_names = dict(zip(sorted_labels, _make_keys(sorted_labels), strict=True))
        environment[task_name] = {
            method_names[group.label]: {
                f"run_{number}": _make_run(record, metric_names, step_counts)
                for number, record in enumerate(list(group.records.values())[:run_count], 1)
            }
            for group in groups
        }
    return environment


def _make_step_grid(groups: Sequence[SeedGroup], point_count: int) -> np.ndarray:
    """Return `point_count` step counts that span the curves of the longest run of `groups`."""
    all_steps = [np.array(group.first_record.curves["steps"], float) for group in groups]
    longest_steps = max(all_steps, key=lambda steps: steps[-1])
    indices = np.linspace(0, len(longest_steps) - 1, point_count)
    return np.interp(indices, np.arange(len(longest_steps)), longest_steps)


def _make_run(record: RunRecord, metric_names: Sequence[str], step_counts: np.ndarray) -> Run:
    """Interpolate the curves of `record` at `step_counts`. Beyond its ends a curve is constant."""
    run: Run = {
        f"step_{number}": {"step_count": round(step_count)}
        for number, step_count in enumerate(step_counts.tolist(), 1)
    }
    final_metrics: dict[str, int | list[float]] = {}
    for name in metric_names:
        if _is_implicitly_zero(record, name):
            values, final_value = np.zeros(len(step_counts)), 0.0
        else:
            steps, curve = np.array([record.curves["steps"], record.curves[name]], float)
            valid_mask = ~np.isnan(curve)
            values = np.interp(step_counts, steps[valid_mask], curve[valid_mask])
            final_value = record.get_value(name)
        for point, value in zip(run.values(), values.tolist(), strict=True):
            point[name] = [value]
        final_metrics[name] = [final_value]
    return run | {"absolute_metrics": final_metrics}


def _has_curve(record: RunRecord, name: str) -> bool:
    return name in record.summary and any(value is not None for value in record.curves.get(name, []))


def _is_implicitly_zero(record: RunRecord, name: str) -> bool:
    """Test whether `name` is a range metric that `record` lacks because its method never sends a message."""
    is_missing = name in RANGE_METRICS and name not in record.summary
    return is_missing and not any(record.curves["usage"]) and not record.get_value("usage")


def _make_keys(labels: Sequence[str]) -> list[str]:
    """Return `labels` without commas, which marl-eval refuses, and distinct once it lowercases them."""
    keys: dict[str, str] = {}
    for label in labels:
        key = label.replace(",", ";")
        while key.lower() in keys:
            key += "'"
        keys[key.lower()] = key
    return list(keys.values())
