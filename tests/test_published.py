"""Each row of the learning tables, trained again. All of them take hours, so pick some with -k."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from fixtures.docs import ROOT
from scipy import stats

RECORDS = {
    path.stem: json.loads(path.read_text()) for path in sorted((ROOT / "results" / "learning").glob("*.json"))
}
SILENT_METHODS = "silent", "dppo"
MIN_USAGE_FRACTION = 0.25
"""The fraction of the published usage below which a policy counts as silent."""
USAGE_TOLERANCE, KNEE_USAGE_TOLERANCE = 0.05, 0.6
"""Relative to the published usage. A method that chooses its own knee may choose an adjacent level."""


def get_silent_runs(task):
    all_runs = [run for record in RECORDS.values() for run in record["runs"]]
    return [run for run in all_runs if run["task"] == task and run["method"] in SILENT_METHODS]


def compute_accepted_range(metric, runs, silent_runs):
    """Return the 95% prediction interval of `metric` for one more seed, narrowed to exclude silence.

    Other rounding makes a run as good as another seed. With three seeds, the interval alone spans five
    standard deviations on each side.
    """
    values = np.array([run[metric] for run in runs])
    mean = values.mean()
    margin = stats.t.ppf(0.975, len(values) - 1) * values.std(ddof=1) * (1 + 1 / len(values)) ** 0.5
    if metric == "usage":
        chooses_knee = runs[0]["method"].startswith(("dial", "cobe"))
        margin = max(margin, mean * (KNEE_USAGE_TOLERANCE if chooses_knee else USAGE_TOLERANCE))
        return max(mean - margin, MIN_USAGE_FRACTION * mean), mean + margin
    best_silent_value = max((run[metric] for run in silent_runs), default=np.inf)
    if mean > best_silent_value:
        return max(mean - margin, (mean + best_silent_value) / 2), mean + margin
    return mean - margin, mean + margin


def find_mismatched_metrics(summary, runs):
    """Return the metrics whose interval in `summary` lies outside the range that `runs` accept."""
    silent_runs = get_silent_runs(runs[0]["task"])
    mismatched_metrics = []
    for metric in ("reward", "success", "usage"):
        if metric in runs[0]:
            accepted_low, accepted_high = compute_accepted_range(metric, runs, silent_runs)
            low, high = summary[f"{metric}_interval"]
            if high < accepted_low or low > accepted_high:
                mismatched_metrics.append(metric)
    return mismatched_metrics


def test_accepted_range_requires_half_of_the_gain_over_silence():
    """The standard deviation is 1, so the margin is 4.303 x sqrt(4 / 3) = 4.968."""
    runs = [{"reward": reward} for reward in (-3, -2, -1)]
    assert compute_accepted_range("reward", runs, []) == pytest.approx((-6.968, 2.968), abs=1e-3)
    assert compute_accepted_range("reward", runs, [{"reward": -4}]) == pytest.approx((-3, 2.968), abs=1e-3)


def test_silent_policy_passes_no_row_of_a_method_that_communicates():
    for name, record in RECORDS.items():
        runs = record["runs"]
        if runs[0]["method"] not in SILENT_METHODS:
            muted_run = runs[0] | {"usage_interval": [0, 0]}
            for silent_run in [muted_run, *get_silent_runs(runs[0]["task"])]:
                assert "usage" in find_mismatched_metrics(silent_run, runs), name


@pytest.mark.slow
@pytest.mark.parametrize("devices", ["1", "2"])
@pytest.mark.parametrize("name", RECORDS)
def test_retraining_reproduces_the_published_reward_success_and_usage(name, devices, tmp_path):
    record = RECORDS[name]
    command = [sys.executable, "-m", "reticent", "train", *record["arguments"].split(), "--json"]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": devices, "XLA_FLAGS": ""}
    del environment["JAX_DISABLE_MOST_OPTIMIZATIONS"]
    summary = json.loads(subprocess.check_output(command, cwd=tmp_path, env=environment))
    assert summary["steps"] == record["runs"][0]["steps"]
    assert find_mismatched_metrics(summary, record["runs"]) == []
