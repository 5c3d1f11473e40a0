"""The tables of a report: each group over its seeds, and each method over all tasks."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from reticent.analysis import statistics
from reticent.config.training import CheckpointSettings, TrainingSettings
from reticent.estimates import Estimate, flatten_estimates, get_objective_name
from reticent.reports.collection import RunCollection, SeedGroup

type Cell = str | float | Estimate | None
type Row = dict[str, Cell]
"""Cells by column name. A row omits the columns that do not apply to it."""
type Table = list[Row]

CONTROL_METHOD = "silent"


def estimate_over_seeds(group: SeedGroup, name: str) -> Estimate:
    """Estimate the mean of the summary value `name` over the seeds of `group`."""
    return statistics.clip_interval(statistics.estimate_mean([group.get_summary_values(name)]), name)


def is_improving(group: SeedGroup) -> bool:
    """Return whether the learning curves of `group` were still increasing at the end of training."""
    return statistics.is_still_improving(group.get_curves(get_objective_name(group.first_record.curves)))


def get_simulator_cells(group: SeedGroup) -> Row:
    """Return the `simulator` that evaluated `group`, if its task has several, and another that trained it.

    The curves and the frontier are from the `training_simulator`.
    """
    simulator = group.first_record.summary.get("simulator")
    if simulator is None:
        return {}
    if (training_simulator := str(group.config.get("simulator", simulator))) == simulator:
        return {"simulator": simulator}
    return {"simulator": simulator, "training_simulator": training_simulator}


def get_unmetered_cells(group: SeedGroup) -> Row:
    """Return the agents of `group`'s task whose own communication actions `usage` omits, if it has any."""
    speakers = group.first_record.summary.get("unmetered_speakers")
    return {"unmetered_speakers": speakers} if speakers else {}


def make_group_table(collection: RunCollection) -> Table:
    """Tabulate each group's metrics over its seeds, ordered by task."""
    return [_make_group_row(group) for groups in collection.groups_by_task.values() for group in groups]


def make_run_table(collection: RunCollection) -> Table:
    """Tabulate each run's metrics."""
    table = []
    for group in collection.groups:
        names = "seed", "steps", *group.metric_names, "wall_seconds"
        for run_name, record in group.records.items():
            row: Row = {"run": run_name, "task": group.task_label, "method": group.label}
            row |= get_simulator_cells(group) | get_unmetered_cells(group)
            table.append(row | {name: record.get_value(name) for name in names})
    return table


def make_settings_table(collection: RunCollection) -> Table:
    """Tabulate each setting that differs between the methods of a task, with a row for each of its values."""
    table: Table = []
    for task_label, groups in collection.groups_by_task.items():
        for name, labels_by_value in _group_labels_by_setting(groups).items():
            if len(labels_by_value) > 1:
                table += [
                    {"task": task_label, "setting": name, "value": value, "methods": ", ".join(labels)}
                    for value, labels in labels_by_value.items()
                ]
    return table


def make_overall_table(collection: RunCollection) -> Table:
    """Tabulate the mean and IQM of the normalized scores of each method that ran on all of several tasks."""
    task_count = len(collection.groups_by_task)
    return [
        {
            "method": label,
            "mean": statistics.estimate_mean(list(scores_by_task.values())),
            "iqm": statistics.estimate_interquartile_mean(list(scores_by_task.values())),
        }
        for label, scores_by_task in _compute_normalized_scores(collection).items()
        if task_count > 1 and len(scores_by_task) == task_count
    ]


def make_improvement_table(collection: RunCollection) -> Table:
    """Tabulate the probability of improvement (Agarwal et al. 2021) on the tasks common to two methods.

    The first method is compared with every other method, and every method with each control: a group of
    `CONTROL_METHOD`, whatever its label.
    """
    scores = _compute_normalized_scores(collection)
    pairs = [(next(iter(scores)), baseline) for baseline in scores]
    control_labels = [group.label for group in collection.groups if group.config["method"] == CONTROL_METHOD]
    pairs += [(label, control_label) for control_label in control_labels for label in scores]
    table: Table = []
    for label, baseline in dict.fromkeys(pairs):
        common_tasks = [task for task in scores[label] if task in scores[baseline]]
        if label == baseline or not common_tasks:
            continue
        probability = statistics.estimate_improvement_probability(
            [scores[label][task] for task in common_tasks], [scores[baseline][task] for task in common_tasks]
        )
        table.append(
            {"method": label, "over": baseline, "tasks": len(common_tasks), "probability": probability}
        )
    return table


def to_json_row(row: Row) -> dict[str, Any]:
    """Flatten the estimates of `row`. The columns keep their order, and the intervals follow them."""
    return row | flatten_estimates(row)


def _make_group_row(group: SeedGroup) -> Row:
    objective_name = get_objective_name(group.metric_names)
    row: Row = {
        "task": group.task_label,
        "method": group.label,
        **get_simulator_cells(group),
        **get_unmetered_cells(group),
        "seeds": len(group.records),
    }
    # A seed whose frontier shows no gain is evaluated at budget 0, which lowers the row's mean cost.
    if isinstance(group.config.get("budget"), str):
        row["silent_seeds"] = group.get_summary_values("budget").count(0)
    if conclusion_counts := Counter(
        filter(None, (run.summary.get("conclusion") for run in group.records.values()))
    ):
        row["conclusions"] = ", ".join(f"{count} {name}" for name, count in conclusion_counts.most_common())
    row |= {"steps": group.first_record.get_value("steps"), "rising": is_improving(group)}
    for name in dict.fromkeys([objective_name, "reward"]):
        row[name] = estimate_over_seeds(group, name)
        row[f"{name}_iqm"] = statistics.estimate_interquartile_mean([group.get_summary_values(name)])
    row |= {name: estimate_over_seeds(group, name) for name in group.metric_names if name not in row}
    frontiers = [record.frontier for record in group.records.values()]
    if all(objective_name in frontier for frontier in frontiers):
        areas = [
            statistics.compute_normalized_area(frontier[group.cost_name], frontier[objective_name])
            for frontier in frontiers
        ]
        row["frontier_area"] = statistics.estimate_mean([areas])
    row["wall_seconds"] = float(np.mean(group.get_summary_values("wall_seconds")))
    return row


def _group_labels_by_setting(groups: Sequence[SeedGroup]) -> dict[str, dict[str, list[str]]]:
    """Return the labels of `groups` by setting name and then by value. A method may lack a setting."""
    ignored_names = {"task", "method", "seed", *CheckpointSettings.get_fields()}
    labels: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for group in groups:
        # A record lacks the settings that were added later, and was trained with their defaults.
        for name, value in (dataclasses.asdict(TrainingSettings()) | group.config).items():
            if name not in ignored_names:
                labels[name][str(value)].append(group.label)
    return labels


def _get_returns(group: SeedGroup) -> list[float]:
    """Return each run's objective: the episode return if episode lengths vary, else the reward per step."""
    return group.get_summary_values(get_objective_name(group.metric_names))


def _compute_normalized_scores(collection: RunCollection) -> dict[str, dict[str, list[float]]]:
    """Min-max normalize the returns within each task. The result is keyed by method label, then by task."""
    scores: dict[str, dict[str, list[float]]] = {group.label: {} for group in collection.groups}
    for task_label, groups in collection.groups_by_task.items():
        task_returns = np.concatenate([_get_returns(group) for group in groups])
        scale = np.ptp(task_returns) or 1
        for group in groups:
            normalized = (np.array(_get_returns(group)) - task_returns.min()) / scale
            scores[group.label][task_label] = normalized.tolist()
    return scores
