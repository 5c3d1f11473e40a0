"""The table of the usage and the bits that each method needs for most of the gain from communication."""

import numpy as np

from reticent.estimates import get_objective_name
from reticent.reports.collection import RunCollection, SeedGroup
from reticent.reports.results import CONTROL_METHOD, Row, Table

GAIN_FRACTION = 0.95
COST_NAMES = "usage", "transmission_rate", "bits"

type OperatingPoint = dict[str, float]


def make_efficiency_table(collection: RunCollection) -> Table:
    """Tabulate each group's cheapest point that keeps `GAIN_FRACTION` of the gain, on tasks with a control.

    The gain is from the control's mean return to the best mean of any group at any budget. A group that falls
    short has no costs.
    """
    table = []
    for task_label, groups in collection.groups_by_task.items():
        objective = get_objective_name(groups[0].metric_names)
        points = {group.label: list_operating_points(group, objective) for group in groups}
        control_labels = [group.label for group in groups if group.config["method"] == CONTROL_METHOD]
        if not control_labels:
            continue
        control_return = max(points.pop(label)[0][objective] for label in control_labels)
        best_returns = {label: max(point[objective] for point in each) for label, each in points.items()}
        gain = max(best_returns.values(), default=control_return) - control_return
        for label, group_points in points.items() if gain > 0 else ():
            row: Row = {"task": task_label, "method": label}
            row["best_gain"] = (best_returns[label] - control_return) / gain
            target = control_return + GAIN_FRACTION * gain
            sufficient: OperatingPoint = next(
                (point for point in group_points if point[objective] >= target), {}
            )
            table.append(row | {name: sufficient[name] for name in COST_NAMES if name in sufficient})
    return table


def list_operating_points(group: SeedGroup, objective: str) -> list[OperatingPoint]:
    """Return the means over seeds of `objective` and the costs, at each budget that all frontiers share.

    A group without frontiers from its final simulator has one point: its final evaluation.
    """
    records = group.records.values()
    names = objective, *COST_NAMES
    simulator = group.config.get("simulator")
    if not all(record.frontier and record.summary.get("simulator") == simulator for record in records):
        return [
            {name: float(np.mean(values)) for name in names if (values := group.get_summary_values(name))}
        ]
    frontiers = [record.frontier for record in records]
    return [
        {
            name: float(np.mean([each[name][each["budget"].index(budget)] for each in frontiers]))
            for name in names
            if all(name in each for each in frontiers)
        }
        for budget in sorted(set.intersection(*(set(each["budget"]) for each in frontiers)))
    ]
