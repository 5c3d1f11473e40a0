"""The colors, axes style and PNG output that all plots share."""

import io
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from reticent.estimates import Estimate

PRIMARY_COLOR = "#1f5fa8"
ACCENT_COLOR = "#d9730d"
MUTED_COLOR = "#8a8f98"
METRIC_LABELS = {
    "reward": "team reward per step",
    "bits": "bits per agent per step",
    "transmission_rate": "frames per agent per step",
}


def make_subplot_row(column_count: int, title: str) -> tuple[Figure, list[Axes]]:
    """Return a figure with `title`, and its `column_count` axes."""
    figure = Figure(figsize=(3.4 * column_count, 3.2), layout="constrained")
    figure.suptitle(title, parse_math=False)
    return figure, [apply_axes_style(axes) for axes in figure.subplots(1, column_count)]


def apply_axes_style(axes: Axes) -> Axes:
    """Give `axes` a light grid and no top or right spine, and return it."""
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)
    return axes


def get_metric_label(name: str) -> str:
    """Return the axis label of the metric `name`."""
    return METRIC_LABELS.get(name, name.replace("_", " "))


def plot_estimates(
    axes: Axes, x_values: Sequence[float], estimates: Sequence[Estimate], color: str, label: str | None = None
) -> None:
    """Draw a line with its confidence band.

    Args:
        axes: Where to draw.
        x_values: The position of each estimate.
        estimates: The heights, each with its interval.
        color: Of both the line and the band.
        label: The line's legend entry.
    """
    values, lows, highs = np.array(estimates).T
    axes.fill_between(x_values, lows, highs, color=color, alpha=0.2, linewidth=0)
    axes.plot(x_values, values, "o-", color=color, markersize=3, label=label)


def render_png(figure: Figure) -> bytes:
    """Return `figure` as the content of a PNG file."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    return buffer.getvalue()
