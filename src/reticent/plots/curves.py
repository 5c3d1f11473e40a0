"""The plot of a run's learning curves. The columns of `metrics.csv` decide which subplots it has."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, MaxNLocator

from reticent.analysis.scripted import ScriptedResults
from reticent.analysis.summary import EvaluationSummary, RangeProfile
from reticent.environments.base import AbstractVectorEnv
from reticent.plots.style import ACCENT_COLOR, PRIMARY_COLOR, get_metric_label, make_subplot_row, render_png

MAX_POINTS = 100
MIN_POINTS_WITHOUT_MARKERS = 10
UNIT_INTERVAL_LIMITS = -0.03, 1.03

Columns = Mapping[str, np.ndarray]


def plot_curves(
    columns: Columns,
    summary: EvaluationSummary,
    budget: float | None,
    baselines: ScriptedResults,
    env: AbstractVectorEnv,
    title: str,
) -> bytes:
    """Return a PNG of reward, the task's final metrics and the communication cost over training.

    A column `target_COST` is drawn beside the cost. Columns `front_usage_K` and `front_value_K` add a
    subplot of the last Pareto front. A policy that chooses ranges gets two subplots of those.

    Args:
        columns: The columns of `metrics.csv`.
        summary: The final evaluation.
        budget: The budget of the final evaluation, if the method has one.
        baselines: The results of the task's scripted policies.
        env: The environment that was trained in.
        title: The figure's title.
    """
    cost_metric = summary.cost_metric
    curve_names = ["reward", *env.final_metrics, cost_metric]
    has_front = "front_usage_0" in columns
    range_profile = summary.range_profiles.get("range")
    column_count = len(curve_names)
    if has_front:
        column_count += 1
    if range_profile is not None:
        column_count += 2
    figure, all_axes = make_subplot_row(column_count, f"{title} (training episodes)")

    curve_axes = dict(zip(curve_names, all_axes, strict=False))
    for name, axes in curve_axes.items():
        _plot_curve(axes, columns["steps"], columns[name], PRIMARY_COLOR, name)
        axes.set(xlabel="environment steps", title=get_metric_label(name))
        axes.xaxis.set(major_formatter=EngFormatter(sep=""), major_locator=MaxNLocator(5))
        if name in ("usage", *env.final_binary_metrics):
            axes.set_ylim(UNIT_INTERVAL_LIMITS)
    _plot_baselines(curve_axes, baselines)

    cost_axes = curve_axes[cost_metric]
    target_costs = columns.get(f"target_{cost_metric}")
    if target_costs is not None:
        _plot_curve(cost_axes, columns["steps"], target_costs, ACCENT_COLOR, "target")
        cost_axes.legend(frameon=False)
    if has_front:
        _plot_last_front(all_axes[len(curve_names)], columns)
    if range_profile is not None:
        _plot_ranges(cost_axes, all_axes[-2], all_axes[-1], range_profile, budget)
    return render_png(figure)


def _plot_curve(axes: Axes, steps: np.ndarray, values: np.ndarray, color: str, label: str) -> None:
    """Plot the means of up to `MAX_POINTS` segments of the updates at which `values` is not NaN."""
    valid_indices = np.flatnonzero(~np.isnan(values))
    segments = [indices for indices in np.array_split(valid_indices, MAX_POINTS) if len(indices)]
    mean_steps = [steps[indices].mean() for indices in segments]
    mean_values = [values[indices].mean() for indices in segments]
    marker = "." if len(segments) < MIN_POINTS_WITHOUT_MARKERS else None
    axes.plot(mean_steps, mean_values, color=color, label=label, marker=marker)


def _plot_baselines(curve_axes: Mapping[str, Axes], baselines: ScriptedResults) -> None:
    """Draw a horizontal line per baseline. One below the whole reward curve would compress the y-axis."""
    min_reward, _ = curve_axes["reward"].get_ylim()
    rewards = {name: metrics["reward"].value for name, metrics in baselines.items()}
    visible_names = [name for name, reward in rewards.items() if reward >= min_reward]
    visible_names.sort(key=lambda name: rewards[name], reverse=True)
    lines = {}
    for color_index, name in enumerate(visible_names, 1):
        for metric in curve_axes.keys() & baselines[name].keys():
            lines[name] = curve_axes[metric].axhline(
                baselines[name][metric].value, color=f"C{color_index}", linestyle=":", linewidth=1.2
            )
    if lines:
        curve_axes["reward"].legend(
            lines.values(), lines, title="scripts", loc="lower right", fontsize="small", edgecolor="none"
        )


def _plot_ranges(
    cost_axes: Axes, agent_axes: Axes, step_axes: Axes, profile: RangeProfile, budget: float | None
) -> None:
    if budget is not None:
        cost_axes.axhline(budget, color=ACCENT_COLOR, linestyle="--", label="budget")
        cost_axes.legend(frameon=False)
    for axes, x_label, ranges in (
        (agent_axes, "agent", profile.by_agent),
        (step_axes, "step", profile.by_step),
    ):
        bin_edges = np.arange(len(ranges) + 1) - 0.5
        axes.stairs(ranges, bin_edges, color=PRIMARY_COLOR, fill=True, alpha=0.7)
        axes.set(xlabel=x_label, title=f"range by {x_label}, evaluated")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    for axes in (cost_axes, agent_axes, step_axes):
        axes.set_ylim(0, max(1.15 * axes.dataLim.ymax, 0.1))


def _plot_last_front(axes: Axes, columns: Columns) -> None:
    def get_last_values(prefix: str) -> np.ndarray:
        return np.array([column[-1] for name, column in columns.items() if name.startswith(prefix)])

    usages = get_last_values("front_usage_")
    values = get_last_values("front_value_")
    valid_mask = ~np.isnan(usages)
    axes.plot(usages[valid_mask], values[valid_mask], "o-", color=PRIMARY_COLOR, markersize=4)
    if "target_usage" in columns:
        axes.axvline(columns["target_usage"][-1], color=ACCENT_COLOR, linestyle="--")
    axes.set(xlabel="usage", title="last front: critic's value", xlim=UNIT_INTERVAL_LIMITS)
