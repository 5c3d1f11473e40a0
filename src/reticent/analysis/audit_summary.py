"""An audit's findings as sentences."""

from reticent.analysis.audit import (
    RETAINED_GAIN_FRACTION,
    Audit,
    AuditCondition,
    ChannelSweep,
    InterventionResults,
)

CONTENT_FINDINGS = {
    (True, True): "The agents listen.",
    (True, False): "The agents listen, but do as well without messages.",
    (False, True): "The agents need messages to arrive, but what those say makes no measurable difference.",
    (False, False): "The agents signal without listening: their messages make no measurable difference.",
}
"""By whether shuffling, and whether muting, lowers the return."""


def format_findings(audit: Audit, has_budget: bool = False) -> list[str]:
    """Return one string per finding of `audit`. `has_budget` is whether the method has a `budget` setting."""
    results = audit.interventions
    if results is None:
        hint = " Try another --budget." if has_budget else ""
        return [f"The agents send no messages, so there is nothing to listen to or to lose.{hint}"]
    findings = [_format_content_finding(results), _format_routing_finding(results, audit.baseline)]
    if not results.muting_lowers_return:
        return [*findings, "No loss can be shown to matter, since muting makes no measurable difference."]
    return [
        *findings,
        _format_tolerance_finding(results.loss_sweep, "{:.0%} loss"),
        _format_tolerance_finding(results.delay_sweep, "a delay of {:g}"),
    ]


def _format_content_finding(results: InterventionResults) -> str:
    conclusion = CONTENT_FINDINGS[results.shuffling_lowers_return, results.muting_lowers_return]
    return (
        f"{conclusion} Muting changes {_format_changes(results.muted)}. "
        f"Messages from other episodes change {_format_changes(results.shuffled)}."
    )


def _format_routing_finding(results: InterventionResults, baseline: AuditCondition) -> str:
    cost_metric = baseline.summary.cost_metric
    routing = "ranges" if cost_metric == "range_cost" else "links"
    if not results.rerouting_changes_return:
        return (
            f"Random {routing} at equal cost change nothing at all: there is no choice, or it has no effect."
        )
    conclusion = "matters" if results.rerouting_lowers_return else "makes no measurable difference"
    rerouted_cost = results.rerouted.summary.metrics[cost_metric].value
    baseline_cost = baseline.summary.metrics[cost_metric].value
    return (
        f"The choice of {routing} {conclusion}. Random {routing}, at {cost_metric} {rerouted_cost:.2f} "
        f"against {baseline_cost:.2f}, change {_format_changes(results.rerouted)}."
    )


def _format_tolerance_finding(sweep: ChannelSweep, level_template: str) -> str:
    assert sweep.tolerated_level is not None
    level, low, high = sweep.tolerated_level
    format_level = level_template.format
    gain = f"{RETAINED_GAIN_FRACTION:.0%} of its gain over being muted"
    if high == 0:
        min_nonzero_level = list(sweep.conditions)[1]
        return f"Even under {format_level(min_nonzero_level)}, the team keeps less than {gain}."
    interval = "" if low == high else f" (95% interval: {format_level(low)} to {format_level(high)})"
    return f"The team keeps {gain} up to {format_level(level)}{interval}."


def _format_changes(condition: AuditCondition) -> str:
    return " and ".join(
        f"{name} by {change.value:+.3g} ({change.low:+.3g} to {change.high:+.3g})"
        for name, change in condition.changes.items()
    )
