"""A finished run in a few kilobytes: everything that a report needs, without the run directory or JAX."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from reticent.analysis.statistics import downsample, to_rounded_list
from reticent.config.fields import SettingValues
from reticent.config.inputs import shorten_paths
from reticent.estimates import INTERVAL_SUFFIX, Estimate, flatten_estimates, parse_estimates
from reticent.files import read_json, wrap_read_errors
from reticent.reports.front_snapshots import FrontSnapshots, stack_columns
from reticent.runs.directory import RunDirectory
from reticent.runs.input_history import InputHistory

CURVE_POINT_COUNT = 40
CURVE_DIGITS = 8
"""The precision of float32. Fewer digits would flatten the curve of a reward that is far from 0."""
TRAINING_PHASES = {"early": (0.0, 0.1), "midway": (0.45, 0.55), "late": (0.9, 1.0)}
"""Each phase's start and end, as fractions of training."""
STORED_BEHAVIOR_KEYS = {
    "primary_metric": "headline",
    "primary_metric_by_step": "headline_by_step",
    "primary_metric_quantiles": "headline_quantiles",
    "event_heatmap": "marks",
}
"""The JSON keys of the `BehaviorRecord` fields that are spelled differently on disk."""

type Series = list[float | None]
"""None marks a point at which nothing was measured."""
type Matrix = list[Series]
type Summary = dict[str, Estimate | float | str | None]


@dataclass(frozen=True)
class BehaviorRecord:
    """Statistics of the policy's behavior. A field is None if it does not apply to the task or method.

    Attributes:
        steps: The central step of each segment of an episode.
        primary_metric_by_step: The mean of the primary metric, `[segment]`.
        primary_metric_quantiles: Its 0%, 5%, ..., 100% quantiles over episodes.
        event_heatmap: Events per episode in each cell of the task's map.
        usage_by_pair: Messages per step, `[sender, receiver]`.
        usage_by_hops: Usage between agents 1, 2, ... hops apart.
        range_by_step: The mean range, `[segment, agent]`.
        primary_metric: The name of the task's primary metric.
        range_by_phase: The mean range in each of `TRAINING_PHASES`, `[phase, agent]`.
        front_snapshots: The Pareto front during training.
    """

    steps: Series | None = None
    primary_metric_by_step: Series | None = None
    primary_metric_quantiles: Series | None = None
    event_heatmap: Matrix | None = None
    usage_by_pair: Matrix | None = None
    usage_by_hops: Series | None = None
    range_by_step: Matrix | None = None
    primary_metric: str | None = None
    range_by_phase: Matrix | None = None
    front_snapshots: FrontSnapshots | None = None

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Parse `behaviour.json`, or the `behaviour` object of a record."""
        names = [field.name for field in dataclasses.fields(cls)]
        values = {name: stored.get(STORED_BEHAVIOR_KEYS.get(name, name)) for name in names}
        if "front_usage" in stored:
            front_fields = dataclasses.fields(FrontSnapshots)
            values["front_snapshots"] = FrontSnapshots(*(stored[field.name] for field in front_fields))
        return cls(**values)

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON form, which omits the fields that do not apply."""
        stored: dict[str, object] = {}
        for name, value in vars(self).items():
            # `behaviour.json` always has `steps` and the primary metric's name, which may be null.
            is_required = name == "primary_metric" and self.steps is not None
            if isinstance(value, FrontSnapshots):
                stored |= vars(value)
            elif value is not None or is_required:
                stored[STORED_BEHAVIOR_KEYS.get(name, name)] = value
        return stored


@dataclass(frozen=True)
class RunRecord:
    """The settings and results of one finished run.

    Attributes:
        config: Every setting, as in `config.toml`.
        provenance: The versions of the format, the task and the libraries that wrote the run, and its
            input hashes.
        summary: The entries of `summary.json`, and the frontier's `conclusion`. Each evaluation metric is an
            `Estimate` over episodes.
        curves: The training curves and their `steps`, downsampled to at most `CURVE_POINT_COUNT` points.
        behavior: Statistics of the policy's behavior.
        frontier: The budget, cost and performance of each frontier point. Empty if none was measured.
    """

    config: SettingValues
    provenance: dict[str, object]
    summary: Summary
    curves: dict[str, Series]
    behavior: BehaviorRecord
    frontier: dict[str, list[float]]

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Parse the JSON form that `to_dict` returns."""
        return cls(
            config=stored["config"],
            provenance=stored["written_by"],
            summary=_parse_summary(stored["summary"]),
            curves=stored["curves"],
            behavior=BehaviorRecord.from_dict(stored["behaviour"]),
            frontier=stored.get("frontier", {}),
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON form, which a study stores in `records/`. Paths are cut to their file names."""
        stored = {
            "config": shorten_paths(self.config),
            "written_by": self.provenance,
            "summary": shorten_paths(flatten_estimates(self.summary)),
            "curves": self.curves,
            "behaviour": self.behavior.to_dict(),
        }
        return stored | {"frontier": self.frontier} if self.frontier else stored

    @property
    def input_history(self) -> InputHistory:
        return InputHistory.from_provenance(self.provenance)

    @property
    def input_versions(self) -> dict[str, str]:
        """The version of each input, by setting name. Runs are pooled only if these are equal."""
        return self.input_history.get_versions(self.config)

    def get_value(self, name: str) -> float:
        """Return the numeric summary entry `name`, without its interval."""
        entry = self.summary[name]
        if isinstance(entry, str) or entry is None:
            raise TypeError(f"Summary entry {name}={entry!r} is not a number.")
        return entry.value if isinstance(entry, Estimate) else entry


def read_run_record(path: Path) -> RunRecord:
    """Read the record that a study stored at `path`."""
    with wrap_read_errors(path):
        return RunRecord.from_dict(read_json(path))


def build_run_record(directory: RunDirectory) -> RunRecord:
    """Build the record of the finished run in `directory`."""
    config, provenance = directory.read_config()
    metrics = {name: np.array(column) for name, column in directory.read_metrics().items()}
    # Breakdowns such as `range_by_agent` grow with the agent count, and no report shows them.
    flat_summary = {name: value for name, value in read_json(directory.summary).items() if "_by_" not in name}
    curve_names = "steps", *parse_estimates(flat_summary), "target_usage", "fallback"
    curves = {
        name: to_rounded_list(downsample(metrics[name], CURVE_POINT_COUNT), CURVE_DIGITS)
        for name in curve_names
        if name in metrics
    }
    behavior = dataclasses.replace(
        BehaviorRecord.from_dict(read_json(directory.behavior) if directory.behavior.exists() else {}),
        range_by_phase=_compute_range_by_phase(metrics),
        front_snapshots=FrontSnapshots.from_metrics(metrics),
    )
    summary = _parse_summary(flat_summary)
    frontier = directory.read_frontier(flat_summary["steps"])
    if frontier is not None and "conclusion" in frontier:
        summary["conclusion"] = frontier["conclusion"]
    return RunRecord(config.to_dict(), provenance, summary, curves, behavior, _tabulate_frontier(frontier))


def _parse_summary(flat_summary: Mapping[str, Any]) -> Summary:
    """Merge each metric of `flat_summary` with its interval, and keep the order of the entries."""
    estimates = parse_estimates(flat_summary)
    interval_keys = {name + INTERVAL_SUFFIX for name in estimates}
    return {name: value for name, value in flat_summary.items() if name not in interval_keys} | estimates


def _tabulate_frontier(frontier: Mapping[str, Any] | None) -> dict[str, list[float]]:
    if frontier is None:
        return {}
    points = frontier["points"]
    return {
        name: to_rounded_list([point[name] for point in points], CURVE_DIGITS)
        for name in ("budget", frontier["cost"], "bits", "reward", "return", frontier["measure"])
        if name in points[0]
    }


def _compute_range_by_phase(metrics: Mapping[str, np.ndarray]) -> Matrix | None:
    """Average each agent's range over each of `TRAINING_PHASES`. Return None if no range was logged."""
    ranges = stack_columns(metrics, "range_of_")
    if len(ranges) == 0:
        return None
    last_update = len(ranges) - 1
    means = []
    for start, end in TRAINING_PHASES.values():
        phase_ranges = ranges[round(start * last_update) : round(end * last_update) + 1]
        means.append([downsample(agent_ranges, 1)[0] for agent_ranges in phase_ranges.T])
    return to_rounded_list(means, 3)
