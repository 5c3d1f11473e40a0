"""Users' JAX tasks: references, arguments, graphs and validation errors."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from fixtures import tasks as task_fixtures
from safetensors.numpy import load_file

import reticent
from reticent.cli.main import main
from reticent.environments.custom import CheckedVectorEnv

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"
FIXTURE_FILE = task_fixtures.__file__
INVALID_TASK = f"{FIXTURE_FILE}:InvalidTask"
SMALL_RUN_FLAGS = ["--method=silent", "--envs=8", "--minibatches=1", "--hidden=4", "--rollout=5"]


def test_check_accepts_networkx_graph():
    networkx = pytest.importorskip("networkx")
    assert reticent.check(INVALID_TASK, graph=networkx.path_graph(3))["links"] == 4


@pytest.mark.parametrize("task", ["catchup", "eight", "junction", "navigation", "pursuit", "relay", "vote"])
def test_built_in_task_passes_validation(task):
    assert reticent.check(task)["ok"]


@pytest.mark.parametrize("adapter", ["", "pettingzoo", "jaxmarl"])
def test_standard_library_function_is_refused_without_being_called(adapter, tmp_path):
    if adapter:
        pytest.importorskip(adapter)
    with pytest.raises(reticent.TaskError, match=r"must (subclass|name an environment's class)"):
        reticent.check(f"{adapter}:os:makedirs".lstrip(":"), args={"name": str(tmp_path / "created")})
    assert not list(tmp_path.iterdir())


def test_unrelated_task_attributes_do_not_enable_optional_features():
    task = task_fixtures.InvalidTask()
    task.max_hops = 2
    task.agent_specs = ["a", "b", "c"]
    env = CheckedVectorEnv("task", task, routing_hops=1, timeout=60)
    assert env.get_observation_spec().hops is None
    assert env.agent_specs is None


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("not a view", "observe must return a View"),
        ("observation rank", r"observation must be number\[agent, feature\], not float32\[3\]"),
        ("mask dtype", r"present must be bool\[agent: 3\], not float32\[3\]"),
        ("no legal action", "no legal action for agent 1, at step 1"),
        ("nan", "NaN or infinite observation for agent 2"),
        ("unseeded", "reset returns a different result for the same arguments"),
        ("raises", r"(?s)step raised KeyError: 'missing_key'.*tasks.py\", line \d+, in step"),
        ("python branch", r"(?s)step raised TracerBoolConversionError.*if action\[0\]"),
        ("timeout", r"(?s)step did not return in 2 s.*time.sleep\(1000\)"),
        ("team reward", r"reward must be number\[agent: 3\], not float32\[\]"),
        ("state shape", r"state\['observation'\] is float32\[3, 2\] after reset, but float32\[3, 3\]"),
        ("reserved metric", "cannot be named 'usage'"),
    ],
)
def test_train_rejects_invalid_task_before_creating_run_directory(fault, message, tmp_path):
    timeout = 2 if "did not return" in message else 60
    with pytest.raises(reticent.TaskError, match=message):
        reticent.train(INVALID_TASK, args={"fault": fault}, timeout=timeout, out=tmp_path / "run")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.py:Task"], "There is no file"),
        (["absent:Task"], "No module named 'absent'"),
        ([FIXTURE_FILE], "Name the class too"),
        ([f"{FIXTURE_FILE}:InvlaidTask"], "Did you mean 'InvalidTask'?"),
        (["fractions:Fraction"], "must subclass reticent.AbstractTask"),
        ([INVALID_TASK, "--args", "fualt=1"], "unexpected keyword argument 'fualt'"),
        ([INVALID_TASK, "--args", "a=1,b=2"], "with spaces between them"),
        ([INVALID_TASK, "--args", "fault=None"], "args can hold only"),
        ([INVALID_TASK, "--agents", "4"], "--args NAME=VALUE"),
        (["vote", "--args", "N=3"], "vote has no setting 'args'"),
        (["pettingzoo:"], "lacks a name"),
    ],
)
def test_invalid_task_reference_or_args_exit_with_code_2(arguments, message, capsys):
    assert main(["check", *arguments]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fault", "exit_code", "message"),
    [("rare nan", 1, "reward became NaN"), ("rare loop", 2, "did not return")],
)
def test_error_during_training_names_task_file_and_saves_checkpoint(fault, exit_code, message, tmp_path):
    command = [sys.executable, "-m", "reticent", "train", INVALID_TASK, "--args", f"fault={fault}"]
    command += ["--timeout=4", *SMALL_RUN_FLAGS, "--out", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert result.returncode == exit_code, result.stderr
    assert message in result.stderr
    assert f'File "{FIXTURE_FILE}"' in result.stderr
    assert "Traceback" not in result.stderr
    assert load_file(tmp_path / "checkpoint.safetensors")["update"] > 0


@pytest.mark.parametrize(("filename", "line_limit"), [("lookout.py", 60), ("spokesman.py", 40)])
def test_example_is_under_line_limit(filename, line_limit):
    assert len((EXAMPLES_DIRECTORY / filename).read_text().splitlines()) < line_limit


@pytest.mark.slow
def test_example_method_learns_to_communicate_on_example_task(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(EXAMPLES_DIRECTORY)
    # The file has a byte order mark and Windows line endings, and a flag overrides its `walkers`.
    config_path = tmp_path / "run.toml"
    config_path.write_bytes("\ufeffsteps = 150_000\r\n[args]\r\nwalkers = 9\r\n".encode())
    arguments = ["train", "lookout.py:Lookout", "--method", "spokesman.py:spokesman"]
    arguments += ["--args", "walkers=3", "both_ways=true", "--rollout", "10", "--hidden", "32"]
    arguments += ["--config", str(config_path), "--out", str(tmp_path / "run"), "--json"]
    assert main(arguments) == 0
    summary = json.loads(capsys.readouterr().out)
    assert summary["success"] > 0.8  # Without communication, the success rate of three walkers is 1/125.
    assert summary["usage"] == 0.5
    assert summary["length"] == 10
    assert summary["sent"] == 30

    monkeypatch.chdir(tmp_path)
    assert reticent.evaluate("run")["reward"] == summary["reward"]
