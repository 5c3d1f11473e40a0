"""The plot of a frontier."""

from reticent.analysis.frontier import Frontier
from reticent.estimates import get_objective_name
from reticent.plots.style import (
    ACCENT_COLOR,
    MUTED_COLOR,
    PRIMARY_COLOR,
    get_metric_label,
    make_subplot_row,
    plot_estimates,
    render_png,
)

MARKER_LABELS = {
    "communication_helps": "automatic budget",
    "no_gain": "no gain for this policy",
    "inconclusive": "automatic budget (inconclusive)",
}


def plot_frontier(frontier: Frontier, title: str) -> bytes:
    """Return a PNG of the objective and the primary metric against cost, and the latter against bits."""
    default_metrics = frontier.default_point.summary.metrics
    objective_name = get_objective_name(default_metrics)
    y_metrics = list(dict.fromkeys([objective_name, frontier.primary_metric or objective_name]))
    metric_pairs = [(frontier.cost_metric, y_metric) for y_metric in y_metrics]
    metric_pairs.append(("bits", y_metrics[-1]))
    routing = {"range_cost": "ranges", "transmission_rate": "frames", "usage": "links"}[frontier.cost_metric]
    curves = [
        (frontier.random_points, MUTED_COLOR, f"random {routing}"),
        (frontier.points, PRIMARY_COLOR, f"learnt {routing}"),
    ]

    figure, all_axes = make_subplot_row(len(metric_pairs), title)
    for axes, (x_metric, y_metric) in zip(all_axes, metric_pairs, strict=True):
        for points, color, label in curves:
            costs = [point.summary.metrics[x_metric].value for point in points]
            estimates = [point.summary.metrics[y_metric] for point in points]
            plot_estimates(axes, costs, estimates, color, label)
        axes.plot(
            default_metrics[x_metric].value,
            default_metrics[y_metric].value,
            "o",
            color=ACCENT_COLOR,
            markersize=9,
            fillstyle="none",
            markeredgewidth=2,
            label=MARKER_LABELS[frontier.conclusion],
        )
        axes.set(xlabel=get_metric_label(x_metric), title=get_metric_label(y_metric))
    all_axes[0].legend(frameon=False, reverse=True, title="fresh episodes, 95% intervals", title_fontsize=8)
    return render_png(figure)
