import json
import os
import signal
import subprocess
import sys

import pytest

from reticent.cli.commands import COMMANDS
from reticent.cli.flags import parse_arguments
from reticent.cli.main import main
from reticent.console import ProgressConsole


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trian", "Did you mean 'train'?"),
        ("train", "Name a task"),
        ("train junctoin", "Did you mean 'junction'?"),
        ("train vote --method tarmak", "Did you mean 'tarmac'?"),
        ("train vote --stpes 5", "Did you mean '--steps'?"),
        ("train vote --steps -5", "steps must be an integer"),
        ("train vote --steps many", "not 'many'"),
        ("train vote --method random --budget 1.5", "budget must be a number from 0 to 1"),
        ("train catchup --budget -1", "budget must be a number from 0 to"),
        ("train powergrid --agents 30", "20 or 40 to fit a power grid's graph"),
        ("train powergrid --agents 40 --wiring reference", "only for 20 agents"),
        ("train catchup --method cppo --budget 1", "cppo has no setting 'budget'"),
        ("train junction --agents 3", "junction has no setting 'agents'"),
        ("train vote --config typo.toml", "Did you mean 'entropy'?"),
        ("train vote --config broken.toml", "line 1"),
        ("train vote --config absent.toml", "No such file"),
        ("train vote --out .", "not an empty directory"),
        ("train vote --out typo.toml/run", "Cannot write"),
        ("train vote extra", "one argument too many"),
        ("train ring --method i2c", "those of ring are continuous"),
        ("train junction --method magic --message 6", "multiple of magic's 4 heads"),
        ("scripts vote", "vote has no scripts"),
        ("scripts junction --agents 3", "junction has no setting 'agents'"),
        ("resume", "Name a run directory"),
        ("evaluate nowhere", "not a run directory"),
    ],
)
def test_usage_error_prints_one_line_exits_with_2_and_writes_nothing(
    arguments, message, capsys, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "typo.toml").write_text("entorpy = 0.1")
    (tmp_path / "broken.toml").write_text("steps: 5\n")
    assert main(arguments.split()) == 2
    output, errors = capsys.readouterr()
    assert message in errors
    assert (output, errors.count("\n")) == ("", 1)
    assert len(list(tmp_path.iterdir())) == 2


def test_usage_errors_and_list_do_not_import_jax(tmp_path):
    (tmp_path / "config.toml").touch()
    script = (
        "import sys; from reticent.cli.main import main\n"
        "commands = 'list', 'train vot', 'train vote --out .', 'train vote --out config.toml/run'\n"
        "assert [main(words.split()) for words in commands] == [0, 2, 2, 2] and 'jax' not in sys.modules"
    )
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "already holds a run" in result.stderr


def test_training_does_not_import_scipy_stats_or_matplotlib_at_start_up():
    script = "import sys, reticent.runs.finalize; print({'scipy.stats', 'matplotlib'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.parametrize("arguments", ["list", "list --json", "--help", "train --help"])
def test_closed_stdout_gives_no_traceback(arguments):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    command = [sys.executable, "-m", "reticent", *arguments.split()]
    result = subprocess.run(command, stdout=write_descriptor, stderr=subprocess.PIPE, text=True)
    os.close(write_descriptor)
    assert result.stderr == ""


def test_progress_output_survives_a_closed_pipe(monkeypatch):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with os.fdopen(write_descriptor, "w") as stderr:
        monkeypatch.setattr(sys, "stderr", stderr)
        ProgressConsole(enabled=True).print("progress")


def test_sigterm_outside_training_stops_a_command_as_ctrl_c_does(capsys, monkeypatch):
    monkeypatch.setattr("reticent.api.inspection.read_toml", lambda path: signal.raise_signal(signal.SIGTERM))
    assert main(["list"]) == 130
    assert capsys.readouterr().err == "reticent: Stopped.\n"


def test_list_as_json(capsys):
    assert main(["list", "--json"]) == 0
    listed = json.loads(capsys.readouterr().out)
    assert listed.keys() == {"tasks", "methods", "studies"}
    assert listed["tasks"]["junction"]["settings"] == ["vision", "reward", "reward_version"]


def test_train_then_evaluate_at_another_budget(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs" / "junction-random-0").mkdir(parents=True)
    small_flags = "--steps 1 --envs 8 --minibatches 2 --hidden 8 --episodes 100"
    assert main(f"train junction --method random --budget 0.2 {small_flags}".split()) == 0
    printed = capsys.readouterr().out
    for text in ("runs/junction-random-0-2", "the team's sum per step", "320 environment steps"):
        assert text in printed
    for flags, usage in (([], 0.2), (["--budget", "0.7"], 0.7)):
        assert main(["evaluate", "runs/junction-random-0-2", "--json", *flags]) == 0
        metrics = json.loads(capsys.readouterr().out)
        assert (metrics["usage"], metrics["success"]) == pytest.approx((usage, 0), abs=0.01)


def test_train_prints_its_devices_and_reports_an_exceeded_budget(capsys, tmp_path):
    """After one update, the gates are still at their initial usage."""
    small_flags = "--agents 3 --steps 1 --envs 8 --minibatches 2 --hidden 8 --episodes 100"
    assert (
        main([*f"train vote --method lagrangian --budget 0.01 {small_flags} --out".split(), str(tmp_path)])
        == 0
    )
    output, errors = capsys.readouterr()
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert f"with {summary['devices']}" in errors
    assert summary["usage"] > 0.02 and not summary["budget_kept"] and "0.01 was not kept" in output


@pytest.mark.parametrize(
    ("arguments", "extra"),
    [
        ("check signals-grid", "sumo"),
        ("check jaxmarl:x", "jaxmarl"),
        ("train vote --tensorboard", "tensorboard"),
    ],
)
def test_missing_extra_is_named_in_the_error(arguments, extra, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "libsumo" if extra == "sumo" else extra, None)
    assert main(arguments.split()) == 2
    assert f'pip install ".[{extra}]"' in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("vote --steps 5e6 --budget knee", {"task": "vote", "steps": 5_000_000, "budget": "knee"}),
        ("--no-standardise --loss=0.5", {"standardise": False, "loss": 0.5}),
        ("--out 123 --graph [[0,1]]", {"out": "123", "graph": [[0, 1]]}),
        ("--args N=3 on=true a:B --args=name=x", {"task": "a:B", "args": {"N": 3, "on": True, "name": "x"}}),
    ],
)
def test_parse_arguments_returns_only_the_given_flags_with_their_types(arguments, expected):
    assert parse_arguments("train", "", COMMANDS["train"].flags, arguments.split()) == expected


def test_train_help_groups_flags_by_topic_and_shows_defaults(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "400")
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    text = capsys.readouterr().out
    assert text.index("PPO options") < text.index("--gae-lambda") < text.index("channel options")
    assert "between checkpoints. (default: 15)" in text and "epsilon. (default: 0.2, or a preset)" in text
    assert text.count("cppo-sampling") == 1
