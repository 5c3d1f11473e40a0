"""Results of an unfinished run state how far it has trained, and its knee is not reused later."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

import reticent
from reticent.cli.main import main
from reticent.reports.record import build_run_record

STORED_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "format-1"


def read_logged_steps(directory):
    """Return the steps in the last row of `metrics.csv`."""
    return int((directory / "metrics.csv").read_text().splitlines()[-1].split(",")[0])


@pytest.mark.parametrize(
    "command",
    [
        "evaluate",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("frontier", "audit", "watch", "export")),
    ],
)
def test_command_states_that_the_run_is_unfinished(command, tmp_path, capsys):
    method = "acr" if command == "evaluate" else "dial"
    unfinished_directory = shutil.copytree(STORED_DIRECTORY / "unfinished" / method, tmp_path / "run")
    if command == "export":
        pytest.importorskip("jax2onnx")
    trained_steps = read_logged_steps(unfinished_directory)
    total_steps = read_logged_steps(STORED_DIRECTORY / "resumed" / method)

    assert main([command, str(unfinished_directory)]) == 0

    notice = f"unfinished: the policy has trained for {trained_steps:,} of {total_steps:,} steps"
    assert notice in capsys.readouterr().out
    for path in unfinished_directory.rglob("*.json"):
        saved = json.loads(path.read_text())
        assert (saved["trained_steps"], saved["finished"]) == (trained_steps, False)


def test_summary_of_a_released_run_states_that_it_is_finished():
    directory = STORED_DIRECTORY / "finished" / "cobe"
    summary = reticent.load(directory).summary
    assert (summary["trained_steps"], summary["finished"]) == (read_logged_steps(directory), True)


def test_saved_knee_is_used_only_until_training_goes_on(tmp_path):
    unfinished_directory = shutil.copytree(STORED_DIRECTORY / "unfinished" / "dial", tmp_path / "run")
    run = reticent.load(unfinished_directory)
    frontier = {"trained_steps": read_logged_steps(unfinished_directory), "knee": {"budget": 0.123}}
    (unfinished_directory / "frontier.json").write_text(json.dumps(frontier))
    assert run.resolve_budget(run.config, run.read_snapshot()).budget == 0.123

    arrays = load_file(run.directory.checkpoint)
    arrays["update"] += 1
    save_file(arrays, run.directory.checkpoint)

    assert run.directory.read_frontier(run.read_snapshot().status.trained_steps) is None


def test_frontier_that_a_release_saved_during_training_is_never_reused(tmp_path):
    directory = reticent.load(
        shutil.copytree(STORED_DIRECTORY / "finished" / "cobe", tmp_path / "run")
    ).directory
    directory.get_frontier_path(".json").write_text('{"knee": {"budget": 0.123}}')
    steps = read_logged_steps(directory.path)
    assert directory.read_frontier(steps) == {"knee": {"budget": 0.123}}

    directory.summary.rename(tmp_path / "summary.json")
    assert directory.read_frontier(steps) is None
    directory.mark_frontier_unfinished()
    (tmp_path / "summary.json").rename(directory.summary)

    assert build_run_record(directory).frontier == {}
