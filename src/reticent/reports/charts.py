"""The line charts of a report. Each `plot_*` function draws the groups of one task on one `Axes`.

Seeds are drawn one by one: the mean of failed and successful seeds is a curve that no run had.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter
from matplotlib.typing import ColorType

from reticent.estimates import get_cost_name, get_objective_name
from reticent.reports.collection import SeedGroup
from reticent.reports.record import RunRecord
from reticent.reports.results import estimate_over_seeds, get_simulator_cells

type Groups = Sequence[SeedGroup]
type Colors = Mapping[str, ColorType]
"""The color of each group, by its label."""
type Chart = Callable[[Axes, Groups, Colors], None]

OUTCOME_METRICS = "success", "collision_rate", "time_in_system", "trips"
"""Metrics that get a chart on any task that reports them, custom tasks included, in order of priority.

A record does not say which of its metrics are outcomes and which are diagnostics, such as `length`.
"""
FRACTION_METRICS = "usage", "target_usage", "success", "collision_rate"
DISPLAY_NAMES = {"reward": "team reward per step", "target_usage": "usage at the knee"}
MIN_SWEEP_GROUPS = 3
SEED_LINE_WIDTH = 0.9
SEED_OPACITY = 0.8


def select_charts(groups: Groups) -> Iterator[Chart]:
    """Yield the charts for which `groups` have data."""
    records = [record for group in groups for record in group.records.values()]
    behaviors = [record.behavior for record in records]
    cost_name = get_cost_name([group.cost_name for group in groups])
    primary_metric = next(filter(None, (behavior.primary_metric for behavior in behaviors)), None)
    objective_name = get_objective_name(groups[0].metric_names)
    outcome_metrics = [name for name in OUTCOME_METRICS if name in groups[0].metric_names]

    for name in dict.fromkeys([objective_name, *outcome_metrics, primary_metric, cost_name, "target_usage"]):
        if name and any(name in record.curves for record in records):
            yield partial(plot_training_curves, name=name)
    for name in (objective_name, *outcome_metrics[:1]):
        yield partial(plot_metric_against_cost, name=name, cost_name=cost_name)
    if any(behavior.front_snapshots for behavior in behaviors):
        yield plot_fronts
    if primary_metric:
        yield partial(plot_episode_profile, name=primary_metric)
        yield partial(plot_quantiles, name=primary_metric)
    if any(behavior.usage_by_hops is not None for behavior in behaviors):
        yield plot_usage_by_hops
    if len(filter_by_range_selection(groups, "fixed")) >= MIN_SWEEP_GROUPS:
        yield partial(plot_range_sweep, name=objective_name)
        yield partial(plot_range_sweep, name="range_cost")


def average_over_seeds(values: Sequence[Sequence[object]]) -> np.ndarray:
    """Average the nested lists `values` over their first axis, skipping None. NaN marks no value at all."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return np.nanmean(np.array(values, float), 0)


def filter_by_range_selection(groups: Groups, range_selection: str) -> list[SeedGroup]:
    """Return the `groups` whose method has this `MethodSpec.range_selection`."""
    return [group for group in groups if group.method_spec.range_selection == range_selection]


def plot_training_curves(axes: Axes, groups: Groups, colors: Colors, name: str) -> None:
    """Plot metric `name` against environment steps, for each seed."""
    for group in groups:
        for record in group.records.values():
            if name in record.curves:
                _plot_seed_line(axes, record.curves["steps"], record.curves[name], colors[group.label])
    axes.set(xlabel="environment steps", title=f"{_get_display_name(name)}, in training")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if name in FRACTION_METRICS:
        _set_fraction_limits(axes)
    else:
        _clip_initial_transient(axes)


def plot_metric_against_cost(axes: Axes, groups: Groups, colors: Colors, name: str, cost_name: str) -> None:
    """Plot the evaluated metric `name` against `cost_name`: each seed's frontier, or else each seed's point.

    A group that does not measure `cost_name` is drawn only if it sends no messages. A frontier that was
    measured in another simulator than the points is not drawn.
    """
    for group in groups:
        color = colors[group.label]
        records = group.records.values()
        has_frontiers = all(name in record.frontier and cost_name in record.frontier for record in records)
        if has_frontiers and "training_simulator" not in get_simulator_cells(group):
            for record in records:
                _plot_frontier(axes, record, name, cost_name, color)
        elif costs := group.get_summary_values(cost_name):
            _plot_seed_points(axes, costs, group, name, color)
        elif not any(usages := group.get_summary_values("usage")):
            _plot_seed_points(axes, usages, group, name, color)
    axes.set(xlabel=_get_display_name(cost_name), title=f"{_get_display_name(name)}, evaluated")
    if name in FRACTION_METRICS:
        _set_fraction_limits(axes)


def plot_fronts(axes: Axes, groups: Groups, colors: Colors) -> None:
    """Plot the Pareto front snapshots of the first run that has them."""
    for group in groups:
        if snapshots := group.get_behavior_values(lambda behavior: behavior.front_snapshots):
            snapshots[0].plot(axes, group.label)
            return


def plot_episode_profile(axes: Axes, groups: Groups, colors: Colors, name: str) -> None:
    """Plot the primary metric, called `name`, against the step of the episode."""
    for group in groups:
        for record in group.records.values():
            steps, profile = record.behavior.steps, record.behavior.primary_metric_by_step
            if steps is not None and profile is not None:
                _plot_seed_line(axes, steps, profile, colors[group.label])
    axes.set(xlabel="step of the episode", title=f"{_get_display_name(name)}, over an episode")


def plot_quantiles(axes: Axes, groups: Groups, colors: Colors, name: str) -> None:
    """Draw a box plot over episodes of the primary metric, called `name`."""
    for index, group in enumerate(groups):
        if quantiles := group.get_behavior_values(lambda behavior: behavior.primary_metric_quantiles):
            percentiles = dict(zip(range(0, 101, 5), average_over_seeds(quantiles), strict=True))
            for low, high, width in ((5, 95, 1), (25, 75, 5)):
                bounds = [percentiles[low], percentiles[high]]
                axes.plot([index, index], bounds, color=colors[group.label], lw=width, solid_capstyle="butt")
            axes.plot(index, percentiles[50], "_", color="black", markersize=8)
    title = f"{_get_display_name(name)}, by episode"
    axes.set(xlabel="5th, 25th, 50th, 75th, 95th percentiles", title=title, xticks=[])


def plot_usage_by_hops(axes: Axes, groups: Groups, colors: Colors) -> None:
    """Plot usage against the hop count between sender and receiver."""
    for group in groups:
        for usages in group.get_behavior_values(lambda behavior: behavior.usage_by_hops):
            _plot_seed_line(axes, range(1, len(usages) + 1), usages, colors[group.label])
    axes.set(xlabel="hops apart", title="usage, by distance")
    _set_fraction_limits(axes)


def plot_range_sweep(axes: Axes, groups: Groups, colors: Colors, name: str) -> None:
    """Plot metric `name` against the mean range. A line joins the fixed ranges, but not the learned ones."""
    fixed_groups = sorted(filter_by_range_selection(groups, "fixed"), key=_compute_mean_range)
    ranges = [_compute_mean_range(group) for group in fixed_groups]
    values = [estimate_over_seeds(group, name).value for group in fixed_groups]
    axes.plot(ranges, values, color="gray", lw=1, zorder=1)
    for group in fixed_groups + filter_by_range_selection(groups, "learned"):
        _plot_seed_points(axes, group.get_summary_values("range"), group, name, colors[group.label])
    axes.set(xlabel="range", title=f"{_get_display_name(name)}, by range")


def _plot_seed_line(
    axes: Axes, x_values: Sequence[float | None], y_values: Sequence[float | None], color: ColorType
) -> None:
    points = np.array([x_values, y_values], float)
    x, y = points[:, ~np.isnan(points).any(0)]
    axes.plot(x, y, color=color, lw=SEED_LINE_WIDTH, alpha=SEED_OPACITY, marker="." if len(x) < 3 else None)


def _plot_frontier(axes: Axes, record: RunRecord, name: str, cost_name: str, color: ColorType) -> None:
    """Plot the frontier of `record`, with a ring on it at the budget of the run's final evaluation."""
    costs, values = record.frontier[cost_name], record.frontier[name]
    _plot_seed_line(axes, costs, values, color)
    budget, budgets = record.get_value("budget"), record.frontier["budget"]
    cost, value = np.interp(budget, budgets, costs), np.interp(budget, budgets, values)
    axes.plot(cost, value, "o", color=color, markersize=6, fillstyle="none")


def _plot_seed_points(
    axes: Axes, x_values: Sequence[float], group: SeedGroup, name: str, color: ColorType
) -> None:
    """Plot each seed's metric `name` at its entry of `x_values`, and their mean with its interval."""
    axes.plot(x_values, group.get_summary_values(name), ".", color=color, markersize=4, alpha=SEED_OPACITY)
    mean_x = float(np.mean(x_values))
    value, low, high = estimate_over_seeds(group, name)
    axes.plot(mean_x, value, "o", color=color, markersize=5)
    if low is not None and high is not None:
        # `add_artist` keeps the axis limits: an interval over few seeds can be much wider than the data.
        axes.add_artist(Line2D([mean_x, mean_x], [low, high], color=color, lw=0.6))


def _clip_initial_transient(axes: Axes) -> None:
    """Fit the y limits to the last three quarters of training, if those span under a fifth of the data."""
    curves = [np.asarray(line.get_ydata()) for line in axes.lines]
    late_values = np.concatenate([curve[len(curve) // 4 :] for curve in curves])
    if len(late_values) == 0:
        return
    span = np.ptp(late_values)
    if 0 < span < axes.dataLim.height / 5:
        bottom, top = axes.get_ylim()
        axes.set_ylim(max(late_values.min() - span, bottom), min(late_values.max() + span / 2, top))


def _set_fraction_limits(axes: Axes) -> None:
    """Make the y axis cover at least 0 to 1, so that noise does not look like a trend."""
    axes.set_ylim(-0.04, 1.04 * max(axes.dataLim.y1, 1))  # `dataLim.ymax` is infinite on empty axes.


def _compute_mean_range(group: SeedGroup) -> float:
    return float(np.mean(group.get_summary_values("range")))


def _get_display_name(name: str) -> str:
    return DISPLAY_NAMES.get(name, name.replace("_", " "))
