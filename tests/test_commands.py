"""The manual's commands, run for one small update each. A study is only planned, and with no cluster."""

import importlib.util
import re
import shlex
import shutil

import pytest
from fixtures.docs import ROOT, get_code_blocks

import reticent
from reticent.cli.main import main
from reticent.config.defaults import get_default_settings

SMALL = {"steps": 1, "envs": 18, "rollout": 4, "epochs": 1, "minibatches": 1, "episodes": 2, "hidden": 8}
REQUIRED_MODULES = {"export": "jax2onnx", "pettingzoo:": "mpe2", "jaxmarl:": "jaxmarl", "signals": "libsumo"}


def find_commands(block):
    """Return the commands in `block`, without comments and optional flags."""
    return re.findall(r"reticent ([a-z]+ [^&\n]*)", re.sub(r"#.*|\[--.*|--ray \S+", "", block))


def get_small_settings(task, method, values):
    return (
        get_default_settings(task, method, values) | SMALL | ({"agents": 4} if task == "signals-grid" else {})
    )


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("reticent.config.run.get_default_settings", get_small_settings)
        patch.setattr("reticent.runs.experiment.get_default_episode_count", lambda env: 2)
        yield reticent.train("junction", out=tmp_path_factory.mktemp("run"), progress=False).path


def make_case(block):
    """Each block that trains has a compilation of its own."""
    slow = "reticent train" in block and "reticent frontier" not in block
    return pytest.param(block, id=find_commands(block)[0], marks=[pytest.mark.slow] if slow else [])


@pytest.mark.parametrize(
    "line",
    [
        command
        for block in get_code_blocks("sh")
        for command in find_commands(block)
        if re.match("train [a-z]", command)
    ],
)
def test_training_commands_of_the_docs_pass_validation(line, tmp_path, monkeypatch):
    def stop(config):
        raise StopIteration(config.task)

    monkeypatch.chdir(tmp_path)
    # This is the first call after validation, and precedes any import of an extra.
    monkeypatch.setattr("reticent.runs.detection.detect_task_settings", stop)
    shutil.copytree(ROOT / "examples", "examples")
    with pytest.raises(StopIteration, match=line.split()[1].rpartition("/")[2]):
        main(shlex.split(line))


@pytest.mark.parametrize("block", [*map(make_case, filter(find_commands, get_code_blocks("sh")))])
def test_commands_of_the_docs_run(block, run_directory, tmp_path, monkeypatch):
    for keyword, module in REQUIRED_MODULES.items():
        if keyword in block and not importlib.util.find_spec(module):
            pytest.skip(f"needs {module}")
    monkeypatch.chdir(tmp_path)
    for source, name in (
        (run_directory, "DIR"),
        (ROOT / "examples", "examples"),
        (ROOT / "benchmarks", "benchmarks"),
    ):
        shutil.copytree(source, name)
    for arguments in map(shlex.split, find_commands(block)):
        assert main([*arguments, "--dry-run"] if arguments[0] == "study" else arguments) == 0, arguments
