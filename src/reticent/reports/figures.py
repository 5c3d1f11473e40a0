"""The figures of one task: a grid of line charts, and a grid for each kind of heatmap.

Layouts are fixed and a heatmap grid uses one `Axes`, because matplotlib's time grows with the axes count.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib import color_sequences
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from reticent.config.tasks import TASKS
from reticent.plots.style import apply_axes_style
from reticent.reports.charts import average_over_seeds, filter_by_range_selection, select_charts
from reticent.reports.collection import SeedGroup
from reticent.reports.record import BehaviorRecord, Matrix

BASE_COLORS = color_sequences["petroff10"]
"""Ten colors that stay distinct under the common forms of color blindness (Petroff 2021)."""
PALETTE = [*BASE_COLORS, *(tuple(0.55 * np.array(to_rgb(color))) for color in BASE_COLORS)]
"""Further groups get darker shades."""
MAX_PLOTTED_GROUPS = len(PALETTE)
FIGURE_WIDTH_INCHES = 12.0
CHART_HEIGHT_INCHES = 2.9
CHART_COLUMNS = 3
LEGEND_COLUMNS = 5
MIN_HEATMAP_COLUMNS, MAX_HEATMAP_COLUMNS = 5, 7
HEATMAP_SIDE = 0.8
"""As a fraction of a column's width. The rest holds the labels."""
MAX_HEATMAP_TICKS = 10


@dataclass(frozen=True)
class HeatmapSpec:
    """One kind of heatmap.

    Attributes:
        name: The suffix of the figure's file name.
        caption: The text above the figure.
        select: Reads the matrix from a run's behavior.
        axis_names: What its rows and its columns stand for, as it is drawn.
        shows_ranges: Whether the matrix holds ranges, `[time, agent]`. It is then transposed, and drawn
            only for methods that learn their ranges.
    """

    name: str
    caption: str
    select: Callable[[BehaviorRecord], Matrix | None]
    axis_names: tuple[str, str] = ("row", "column")
    shows_ranges: bool = False


CRASH_HEATMAP = HeatmapSpec(
    "crashes",
    "Crash locations: crashed cars per episode, in each cell of the map.",
    lambda behavior: behavior.event_heatmap,
)
"""The only events that built-in tasks mark are crashes."""
EVENT_HEATMAP = HeatmapSpec(
    "events",
    "Event locations: the sum of the task's marks per episode, in each cell of its map.",
    lambda behavior: behavior.event_heatmap,
)
COMMUNICATION_HEATMAPS = (
    HeatmapSpec(
        "links",
        "Usage of each link: messages per step, from each sender (rows) to each receiver (columns).",
        lambda behavior: behavior.usage_by_pair,
        ("sender", "receiver"),
    ),
    HeatmapSpec(
        "ranges",
        "Range of each agent (rows), from the first step of an episode to the last (columns).",
        lambda behavior: behavior.range_by_step,
        ("agent", "part of the episode"),
        shows_ranges=True,
    ),
    HeatmapSpec(
        "ranges-in-training",
        "Range of each agent (rows): early, midway and late in training (columns).",
        lambda behavior: behavior.range_by_phase,
        ("agent", "phase of training"),
        shows_ranges=True,
    ),
)


@dataclass(frozen=True)
class CaptionedFigure:
    """A figure of the report.

    Attributes:
        name: The suffix of its file name.
        caption: The text above it on the page.
        figure: The matplotlib figure.
    """

    name: str
    caption: str
    figure: Figure


def make_figures(groups: Sequence[SeedGroup]) -> Iterator[CaptionedFigure]:
    """Yield the chart grid of one task's `groups`, then each heatmap grid for which they have data."""
    caption = (
        "Each line or small point is one seed, and a ring on its frontier marks its budget. "
        "Large points are means over seeds, and their bars are 95% intervals, cut at the edge of the chart."
    )
    if len(groups) > MAX_PLOTTED_GROUPS:
        caption += f" Only the first {MAX_PLOTTED_GROUPS} rows are drawn."
        groups = groups[:MAX_PLOTTED_GROUPS]
    yield CaptionedFigure("charts", caption, _make_chart_grid(groups))
    event_spec = CRASH_HEATMAP if groups[0].config["task"] in TASKS else EVENT_HEATMAP
    for spec in (event_spec, *COMMUNICATION_HEATMAPS):
        heatmaps = {}
        for group in filter_by_range_selection(groups, "learned") if spec.shows_ranges else groups:
            if matrices := group.get_behavior_values(spec.select):
                mean = average_over_seeds(matrices)
                heatmaps[group.label] = mean.T if spec.shows_ranges else mean
        if heatmaps:
            yield CaptionedFigure(spec.name, spec.caption, _make_heatmap_grid(heatmaps, spec.axis_names))


def _make_chart_grid(groups: Sequence[SeedGroup]) -> Figure:
    charts = list(select_charts(groups))
    colors = {group.label: color for group, color in zip(groups, PALETTE, strict=False)}
    row_count = math.ceil(len(charts) / CHART_COLUMNS)
    legend_row_count = math.ceil(len(groups) / LEGEND_COLUMNS)
    height = row_count * CHART_HEIGHT_INCHES + 0.22 * legend_row_count + 0.1
    figure = Figure(figsize=(FIGURE_WIDTH_INCHES, height))
    top = (row_count * CHART_HEIGHT_INCHES - 0.35) / height
    grid = figure.add_gridspec(
        row_count, CHART_COLUMNS, left=0.055, right=0.985, bottom=0.5 / height, top=top, hspace=0.42
    )
    for index, plot_chart in enumerate(charts):
        axes = apply_axes_style(figure.add_subplot(grid[index]))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(4, steps=[1, 2, 4, 5, 10]))
        plot_chart(axes, groups, colors)

    handles = [Line2D([], [], color=color, lw=3) for color in colors.values()]
    placeholders = ["."] * len(handles)
    legend = figure.legend(handles, placeholders, loc="upper center", ncols=LEGEND_COLUMNS, frameon=False)
    # The labels are set afterwards, because `legend` hides a label that starts with an underscore.
    for text, label in zip(legend.get_texts(), colors, strict=True):
        text.set_text(label)
    return figure


def _make_heatmap_grid(heatmaps: Mapping[str, np.ndarray], axis_names: tuple[str, str]) -> Figure:
    """Draw `heatmaps` as labeled squares on one color scale. One data unit is the width of a column."""
    column_count = min(MAX_HEATMAP_COLUMNS, max(len(heatmaps), MIN_HEATMAP_COLUMNS))
    row_count = math.ceil(len(heatmaps) / column_count)
    column_width = (FIGURE_WIDTH_INCHES - 1) / column_count
    row_height = HEATMAP_SIDE * column_width + 0.6
    height = row_count * row_height
    figure = Figure(figsize=(FIGURE_WIDTH_INCHES, height))
    bounds = 0, 0, column_count * column_width / FIGURE_WIDTH_INCHES, 1
    axes = figure.add_axes(bounds, xlim=(0, column_count), ylim=(height / column_width, 0))
    axes.set_axis_off()
    max_value = max(np.nan_to_num(heatmap).max() for heatmap in heatmaps.values()) or 1
    for index, (label, heatmap) in enumerate(heatmaps.items()):
        row, column = divmod(index, column_count)
        left = column + 1 - HEATMAP_SIDE - 0.02
        top = (row * row_height + 0.25) / column_width
        extent = left, left + HEATMAP_SIDE, top + HEATMAP_SIDE, top
        image = axes.imshow(
            heatmap,
            cmap="magma_r",
            vmin=0,
            vmax=max_value,
            extent=extent,
            aspect="auto",
            interpolation="none",
        )
        axes.text(left + HEATMAP_SIDE / 2, top - 0.03, label, ha="center", va="bottom", fontsize=8)
        _label_heatmap(axes, left, top, heatmap.shape, axis_names)
    colorbar_left = (min(len(heatmaps), column_count) * column_width + 0.15) / FIGURE_WIDTH_INCHES
    figure.colorbar(image, cax=figure.add_axes((colorbar_left, 0.08, 0.012, 0.8)), ticks=MaxNLocator(3))
    return figure


def _label_heatmap(
    axes: Axes, left: float, top: float, shape: tuple[int, ...], axis_names: tuple[str, str]
) -> None:
    """Write the indices and the `axis_names` beside the heatmap of `shape` at (`left`, `top`)."""
    row_count, column_count = shape
    bottom = top + HEATMAP_SIDE
    for index in range(0, row_count, math.ceil(row_count / MAX_HEATMAP_TICKS)):
        y = top + HEATMAP_SIDE * (index + 0.5) / row_count
        axes.text(left - 0.01, y, str(index), ha="right", va="center", fontsize=6)
    for index in range(0, column_count, math.ceil(column_count / MAX_HEATMAP_TICKS)):
        x = left + HEATMAP_SIDE * (index + 0.5) / column_count
        axes.text(x, bottom + 0.01, str(index), ha="center", va="top", fontsize=6)
    axes.text(
        left - 0.09, top + HEATMAP_SIDE / 2, axis_names[0], ha="right", va="center", fontsize=7, rotation=90
    )
    axes.text(left + HEATMAP_SIDE / 2, bottom + 0.08, axis_names[1], ha="center", va="top", fontsize=7)
