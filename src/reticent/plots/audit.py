"""The plot of an audit."""

import numpy as np

from reticent.analysis.audit import Audit
from reticent.plots.style import (
    ACCENT_COLOR,
    MUTED_COLOR,
    PRIMARY_COLOR,
    make_subplot_row,
    plot_estimates,
    render_png,
)


def plot_audit(audit: Audit, title: str) -> bytes:
    """Return a PNG of the primary metric under each intervention of `audit`, which must have some."""
    results = audit.interventions
    assert results is not None
    metric = audit.primary_metric or "reward"
    figure, (condition_axes, loss_axes, delay_axes) = make_subplot_row(
        3, f"{title} (fresh episodes, 95% intervals)"
    )

    conditions = [
        ("intact", audit.baseline, PRIMARY_COLOR),
        ("rerouted", results.rerouted, ACCENT_COLOR),
        ("shuffled", results.shuffled, ACCENT_COLOR),
        ("muted", results.muted, ACCENT_COLOR),
    ]
    for label, condition, color in conditions:
        estimate = condition.summary.metrics[metric]
        condition_axes.plot([label, label], np.array([estimate.low, estimate.high]), color=color)
        condition_axes.plot([label], [estimate.value], "o", color=color)
    condition_axes.set(title=metric.replace("_", " "), xmargin=0.15)

    sweeps = [
        (loss_axes, results.loss_sweep, "loss per hop"),
        (delay_axes, results.delay_sweep, "steps of delay per hop"),
    ]
    muted_value = results.muted.summary.metrics[metric].value
    for axes, sweep, x_label in sweeps:
        estimates = [condition.summary.metrics[metric] for condition in sweep.conditions.values()]
        plot_estimates(axes, list(sweep.conditions), estimates, PRIMARY_COLOR)
        axes.axhline(muted_value, color=MUTED_COLOR, linestyle=":", label="muted")
        axes.set(xlabel=x_label, title=f"under {sweep.setting}")
        axes.sharey(condition_axes)
    condition_axes.autoscale(axis="y")
    loss_axes.legend(frameon=False)
    return render_png(figure)
