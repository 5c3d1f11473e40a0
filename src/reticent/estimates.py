"""A metric with its confidence interval, and the flat form in which JSON files and the API give it."""

from collections.abc import Container, Mapping
from typing import Any, NamedTuple

INTERVAL_SUFFIX = "_interval"


class Estimate(NamedTuple):
    """A point estimate and its 95% confidence interval. The bounds are None if the samples are too few."""

    value: float
    low: float | None = None
    high: float | None = None


def get_cost_name(metric_names: Container[str]) -> str:
    """Return the one of `metric_names` that a budget limits."""
    return next((name for name in ("range_cost", "transmission_rate") if name in metric_names), "usage")


def get_objective_name(metric_names: Container[str]) -> str:
    """Return the metric that ranks policies: "return" if it is among `metric_names`, else "reward".

    A task reports the return if its episodes can differ in length. The reward per step does not rank those.
    """
    return "return" if "return" in metric_names else "reward"


def flatten_estimates(values: Mapping[str, object]) -> dict[str, Any]:
    """Return `values` with each `Estimate` as two entries, `NAME` and `NAME_interval`."""
    flat_values: dict[str, object] = {}
    for name, value in values.items():
        if isinstance(value, Estimate):
            flat_values[name] = value.value
            if value.low is not None:
                flat_values[name + INTERVAL_SUFFIX] = [value.low, value.high]
        else:
            flat_values[name] = value
    return flat_values


def parse_estimates(flat_values: Mapping[str, Any]) -> dict[str, Estimate]:
    """Return the entries of `flat_values` that have an interval. This inverts `flatten_estimates`."""
    return {
        name: Estimate(value, *flat_values[name + INTERVAL_SUFFIX])
        for name, value in flat_values.items()
        if name + INTERVAL_SUFFIX in flat_values
    }
