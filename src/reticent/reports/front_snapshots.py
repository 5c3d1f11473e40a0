"""The Pareto front of value against usage at five points of training, for methods that log one."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from reticent.analysis.statistics import to_rounded_list

if TYPE_CHECKING:
    from matplotlib.axes import Axes

SNAPSHOT_FRACTIONS = 0.1, 0.25, 0.5, 0.75, 1.0
SIGNIFICANT_DIGITS = 4


@dataclass(frozen=True)
class FrontSnapshots:
    """One front and its knee for each of `SNAPSHOT_FRACTIONS`. The field names are keys of a record's JSON.

    Attributes:
        front_usage: The usage of each point, `[snapshot, point]`. None pads a short front.
        front_value: The value of each point, `[snapshot, point]`.
        knee_usage: The usage of the target point, `[snapshot]`.
        knee_value: The value of the target point, `[snapshot]`.
    """

    front_usage: list[list[float | None]]
    front_value: list[list[float | None]]
    knee_usage: list[float | None]
    knee_value: list[float | None]

    @classmethod
    def from_metrics(cls, metrics: Mapping[str, np.ndarray]) -> Self | None:
        """Sample the columns of `metrics.csv`. Return None if the run logged no front."""
        if "target_usage" not in metrics:
            return None
        last_update = len(metrics["steps"]) - 1
        updates = [round(fraction * last_update) for fraction in SNAPSHOT_FRACTIONS]
        columns = (
            stack_columns(metrics, "front_usage_"),
            stack_columns(metrics, "front_value_"),
            metrics["target_usage"],
            metrics["target_value"],
        )
        return cls(*(to_rounded_list(column[updates], SIGNIFICANT_DIGITS) for column in columns))

    def plot(self, axes: "Axes", label: str) -> None:
        """Draw each front on `axes`, with a circle at its knee. `label` names the method in the title."""
        # A study imports this module for its records, and matplotlib is slow to import.
        from matplotlib import colormaps

        usages = np.array(self.front_usage, float)
        values = np.array(self.front_value, float)
        knees = np.array([self.knee_usage, self.knee_value], float).T
        for fraction, usage, value, knee in zip(SNAPSHOT_FRACTIONS, usages, values, knees, strict=True):
            valid_mask = ~np.isnan(usage)
            color = colormaps["viridis_r"](0.1 + 0.9 * fraction)
            axes.plot(usage[valid_mask], value[valid_mask], ".-", color=color, lw=1, label=f"{fraction:.0%}")
            axes.plot(*knee, "o", color=color, markersize=9, fillstyle="none")
        axes.legend(
            title="trained", fontsize="x-small", title_fontsize="x-small", frameon=False, loc="lower right"
        )
        axes.set(xlabel="usage", title=f"fronts and knees of {label}, one seed", xlim=(-0.05, 1.35))
        axes.set_xticks([0, 0.5, 1])


def stack_columns(metrics: Mapping[str, np.ndarray], prefix: str) -> np.ndarray:
    """Return the columns of `metrics` whose names start with `prefix`, as `[update, column]`."""
    return np.array([column for name, column in metrics.items() if name.startswith(prefix)]).T
