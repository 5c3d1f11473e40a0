"""Run and study directories of format 1, and the results that the release which wrote them gives."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import reticent
from reticent.api.arguments import merge_settings
from reticent.config.run import RunConfig
from reticent.runs.directory import open_run_directory

STORED_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "format-1"
METHODS = "dial", "dial-range", "acr", "cobe"
TOLERANCE = {"rtol": 1e-3, "atol": 1e-5}
"""Allows for the rounding of another JAX release or processor."""
requires_cpu = pytest.mark.skipif(
    jax.default_backend() != "cpu", reason="the expected results are from a CPU"
)


def read_metrics(directory):
    return np.genfromtxt(directory / "metrics.csv", delimiter=",", names=True)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@requires_cpu
@pytest.mark.parametrize("method", METHODS)
def test_unfinished_run_resumes_to_the_released_result(method, tmp_path):
    directory = shutil.copytree(STORED_DIRECTORY / "unfinished" / method, tmp_path / "run")
    expected_directory = STORED_DIRECTORY / "resumed" / method

    summary = reticent.resume(directory, progress=False).summary

    arrays = load_file(directory / "checkpoint.safetensors")
    for key, expected in load_file(expected_directory / "checkpoint.safetensors").items():
        np.testing.assert_allclose(arrays[key], expected, err_msg=key, **TOLERANCE)
    metrics, expected_metrics = read_metrics(directory), read_metrics(expected_directory)
    assert metrics.dtype.names == expected_metrics.dtype.names
    np.testing.assert_allclose(metrics.tolist(), expected_metrics.tolist(), **TOLERANCE)
    expected_summary = json.loads((expected_directory / "summary.json").read_text())
    assert summary.keys() >= expected_summary.keys()
    for key in ("steps", "reward", "usage", "bits"):
        assert summary[key] == pytest.approx(expected_summary[key], rel=1e-3, abs=1e-5), key


@pytest.mark.parametrize("method", METHODS)
def test_unfinished_run_evaluates_and_exports(method, tmp_path):
    directory = shutil.copytree(STORED_DIRECTORY / "unfinished" / method, tmp_path / "run")

    metrics = reticent.evaluate(directory)
    assert metrics["episodes"] == 16
    assert metrics["reward_interval"][0] <= metrics["reward"] <= metrics["reward_interval"][1]

    pytest.importorskip("jax2onnx")
    manifest = reticent.export(directory, agent=1)
    assert manifest["calls"][-1]["name"] == "act"
    assert all((directory / "agent-1" / call["file"]).stat().st_size for call in manifest["calls"])


def test_reading_a_run_without_a_frontier_writes_no_files(tmp_path):
    directory = shutil.copytree(STORED_DIRECTORY / "unfinished" / "dial", tmp_path / "run")
    original_files = read_files(directory)
    run = reticent.load(directory)
    assert run.config.budget == "knee"
    assert "frontier.json" not in original_files

    policy_budget = float(run.policy.budget)
    metrics = run.evaluate()
    run.agent(1)
    unsaved_frontier = run.saved_frontier

    assert read_files(directory) == original_files
    frontier = run.frontier()
    assert frontier == run.saved_frontier == unsaved_frontier | {"plot": str(directory / "frontier.png")}
    assert frontier["conclusion"] == "inconclusive" and "still_improving" in frontier["reasons"]
    assert metrics["budget"] == frontier["knee"]["budget"] == pytest.approx(policy_budget, abs=1e-3)


@pytest.mark.parametrize("method", METHODS)
def test_config_of_an_earlier_release_repeats_its_run(method):
    directory, stored_config = open_run_directory(STORED_DIRECTORY / "unfinished" / method)
    config = RunConfig.resolve(merge_settings(directory.config, {"seed": 7}, trust_code=False))
    assert config.to_dict() == stored_config.to_dict() | {"seed": 7}
    assert config.training.learner_version == 1


def test_finished_run_evaluates_to_its_stored_summary(tmp_path):
    directory = shutil.copytree(STORED_DIRECTORY / "finished" / "cobe", tmp_path / "run")
    stored = reticent.load(directory).summary
    (directory / "summary.json").unlink()

    summary = reticent.resume(directory, progress=False).summary

    assert summary["steps"] == stored["steps"]
    assert (summary["reward"], summary["usage"]) == pytest.approx(
        (stored["reward"], stored["usage"]), rel=0.05
    )


@requires_cpu
def test_half_finished_study_continues_without_retraining(tmp_path):
    """Seeds 0 and 1 have records, seed 2 has a checkpoint after 3 of 6 updates, and seed 3 has nothing."""
    directory = shutil.copytree(STORED_DIRECTORY / "study", tmp_path / "study")
    stored_records = {path: path.read_bytes() for path in directory.glob("records/*")}
    [metrics_path] = directory.glob("runs/*/metrics.csv")
    # Retraining would rewrite the first row, and so remove this marker.
    header, first_row, *other_rows = metrics_path.read_text().splitlines(keepends=True)
    metrics_path.write_text("".join([header, "0" + first_row, *other_rows]))

    result = reticent.study(STORED_DIRECTORY / "study.toml", out=directory, workers=1, progress=False)

    assert (result["runs"], result["to_do"], result["failed"]) == (4, 2, {})
    assert sorted(path.name[-1] for path in directory.glob("runs/*")) == ["2", "3"]
    assert all(path.read_bytes() == content for path, content in stored_records.items())
    assert metrics_path.read_text().splitlines(keepends=True)[1] == "0" + first_row
    for path in (STORED_DIRECTORY / "resumed" / "study").iterdir():
        expected = json.loads(path.read_text())
        actual = json.loads((directory / "records" / path.name).read_text())
        assert actual["summary"]["reward"] == pytest.approx(expected["summary"]["reward"], rel=1e-3)
