"""A run's inputs are identified by their content, and only trusted code is executed."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import reticent
from reticent.cli.main import main
from reticent.config.inputs import hash_inputs, shorten_paths, shorten_paths_in_text
from reticent.config.run import RunConfig
from reticent.reports.collection import collect_runs
from reticent.runs.directory import RunDirectory
from reticent.runs.input_history import EarlierInputs, InputHistory
from reticent.runs.trust import trust_own_code

FINISHED_RUN = Path(__file__).parents[1] / "fixtures" / "format-1" / "finished" / "cobe"
TASK_SOURCE = """
from pathlib import Path
import reticent
from reticent.tasks.vote import Vote
from reticent.config.task_settings import AgentCountSettings

Path(__file__).with_name("imported.marker").touch()
REWARD_SCALE = 1.0

class Scaled(Vote):
    def __init__(self):
        super().__init__(AgentCountSettings(agents=2))

    def step(self, state, action, key):
        state, outcome = super().step(state, action, key)
        return state, reticent.Outcome(outcome.reward * REWARD_SCALE)
"""
SMALL_RUN = {"steps": 64, "envs": 4, "minibatches": 1, "rollout": 4, "hidden": 4, "episodes": 8}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """A project directory with `task.py`, for a user with an empty trust store."""
    monkeypatch.setenv("RETICENT_TRUST_DIRECTORY", str(tmp_path / "trust"))
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "task.py").write_text(TASK_SOURCE)
    return tmp_path / "project"


def edit_task(project):
    (project / "task.py").write_text(TASK_SOURCE.replace("SCALE = 1.0", "SCALE = 10.0"))


def create_run(project, name="run", **settings):
    """Create a run directory on the project's task, with another run's results and without training."""
    config = RunConfig.resolve({"task": f"{project / 'task.py'}:Scaled", "method": "silent", **settings})
    directory = RunDirectory.create(config, project / name, hash_inputs(config.to_dict()))
    for file_name in ("summary.json", "metrics.csv"):
        shutil.copy(FINISHED_RUN / file_name, directory.path)
    return directory, config


@pytest.mark.parametrize("location", ["package/task.py", "package.task"])
@pytest.mark.parametrize(
    ("edited_file", "is_input"),
    [("task.py", True), ("helper.py", True), ("constants.py", True), ("unrelated.py", False)],
)
def test_hash_covers_the_imported_modules_and_executes_none(
    location, edited_file, is_input, project, monkeypatch
):
    monkeypatch.chdir(project)
    (project / "package").mkdir()
    task_import = "import helper" if location.endswith(".py") else "from package import helper"
    sources = {"task": task_import, "helper": "from .constants import SIZE", "constants": "", "unrelated": ""}
    for name, source in (sources | {"__init__": ""}).items():
        (project / "package" / f"{name}.py").write_text(f"import numpy\n{source}\nraise SystemExit\n")
    original_hashes = hash_inputs({"task": f"{location}:Task"})

    with (project / "package" / edited_file).open("a") as file:
        file.write("SIZE = 2\n")

    assert (hash_inputs({"task": f"{location}:Task"}) != original_hashes) == is_input


@pytest.mark.parametrize("edited_file", ["a.net.xml", "b.rou.xml", "c.add.xml", "included.xml", "trips.xml"])
def test_hash_covers_the_inputs_that_a_sumocfg_names_but_no_output(edited_file, project):
    for name in ("a.net.xml", "a.rou.xml", "b.rou.xml", "included.xml", "trips.xml"):
        (project / name).write_text("<root/>")
    (project / "c.add.xml").write_text('<additional><include href="included.xml"/></additional>')
    (project / "a.sumocfg").write_text(
        '<configuration><input><net-file value="a.net.xml"/><route-files value="a.rou.xml, b.rou.xml"/>'
        '<a v="c.add.xml"/></input><tripinfo-output value="trips.xml"/></configuration>'
    )
    settings = {"net": str(project / "a.sumocfg")}
    original_hashes = hash_inputs(settings)

    (project / edited_file).write_text("<edited/>")

    assert (hash_inputs(settings) == original_hashes) == (edited_file == "trips.xml")


@pytest.mark.parametrize("task", ["vote", "jaxmarl:MPE_simple_v3", "pettingzoo:sisl/pursuit-v6"])
def test_built_in_or_registered_task_is_not_an_input(task):
    assert hash_inputs({"task": task}) == {}
    assert shorten_paths({"task": task}) == {"task": task}


def test_shared_outputs_keep_only_file_names():
    settings = {"task": "pettingzoo:/a/b.py:make", "method": r"C:\a\m.py:f", "routes": "/a/x.xml,/b/y.xml"}
    assert shorten_paths(settings) == {
        "task": "pettingzoo:b.py:make",
        "method": "m.py:f",
        "routes": "x.xml,y.xml",
    }
    message = '/my files/t.py:T: 1/2 of /a/b and /c/d\n  File "/my files/t.py", line 3'
    assert shorten_paths_in_text(message) == 't.py:T: 1/2 of b and d\n  File "t.py", line 3'


@pytest.mark.parametrize("command", ["evaluate", "audit", "export", "watch", "resume"])
def test_command_refuses_untrusted_code_without_executing_it(command, project, capsys):
    directory, _ = create_run(project)
    assert main([command, str(directory.path)]) == 2
    assert "--trust-code" in capsys.readouterr().err
    assert not (project / "imported.marker").exists()


def test_training_refuses_untrusted_code_that_only_a_stored_run_names(project):
    directory, _ = create_run(project)
    for arguments in ({"start_from": directory.path}, {"config": directory.config}):
        with pytest.raises(reticent.UsageError, match="trust_code=True"):
            reticent.train(out=project / "child", **arguments)
    assert not (project / "imported.marker").exists()


def test_module_that_has_no_source_file_is_untrusted(project):
    directory, _ = create_run(project, method="builtins:print")
    trust_own_code({"task": f"{project / 'task.py'}:Scaled"})
    with pytest.raises(reticent.UsageError, match="names the code builtins:print"):
        reticent.load(directory.path)


def test_allowed_code_stays_trusted_only_with_the_same_content(project):
    directory, _ = create_run(project)
    reticent.load(directory.path, trust_code=True)
    reticent.load(directory.path)
    edit_task(project)
    with pytest.raises(reticent.UsageError, match="--trust-code"):
        reticent.load(directory.path)


def test_edited_own_task_is_trusted_but_not_evaluated(project):
    directory, config = create_run(project)
    trust_own_code(config.to_dict())
    edit_task(project)

    run = reticent.load(directory.path)

    with pytest.raises(reticent.UsageError, match=r"task=\S+task.py:Scaled have changed"):
        reticent.evaluate(directory.path)
    with pytest.raises(reticent.UsageError, match="--allow-changed-inputs"):
        _ = run.experiment


def test_run_finds_its_task_after_the_project_is_renamed(project):
    _, config = create_run(project, "runs/first")
    trust_own_code(config.to_dict())
    renamed = project.rename(project.with_name("renamed"))
    assert reticent.load(renamed / "runs" / "first").config.task == f"{renamed / 'task.py'}:Scaled"


def test_history_lists_only_the_versions_that_were_trained_on():
    first, second, third = ({"task": digest} for digest in "abc")
    assert InputHistory(first).resume_on(second, 0) == InputHistory(second)
    resumed = InputHistory(first).resume_on(second, 100)
    assert resumed == InputHistory(second, [EarlierInputs(100, first)])
    assert resumed.resume_on(third, 100) == InputHistory(third, [EarlierInputs(100, first)])
    assert resumed.resume_on(first, 100) == InputHistory(first)
    assert InputHistory({}).resume_on(second, 100) == InputHistory({})


def test_report_never_pools_versions_and_has_short_labels(project):
    create_run(project, "old-0", seed=0)
    create_run(project, "old-1", seed=1)
    resumed_directory, config = create_run(project, "resumed", seed=2)
    create_run(project, "released", seed=4, detected={})
    edit_task(project)
    create_run(project, "new", seed=3)
    resumed_directory.record_inputs(config, trained_steps=100)

    groups = collect_runs(project).groups

    assert [list(group.records) for group in groups] == [
        ["new"],
        ["old-0", "old-1"],
        ["released"],
        ["resumed"],
    ]
    assert len({group.task_label for group in groups}) == 4
    assert {group.task_label.partition("=")[0] for group in groups} == {"task.py:Scaled version"}
    assert str(project) not in json.dumps(groups[0].first_record.to_dict())


def test_training_seed_differs_from_the_parent_and_between_children():
    seeds = [
        InputHistory({"start_from": parent}).derive_training_seed(seed) for parent in "ab" for seed in (0, 1)
    ]
    assert len({0, 1, *seeds}) == 6
    assert InputHistory({"task": "a"}).derive_training_seed(7) == 7


@pytest.mark.slow
def test_edited_task_is_measured_on_request_and_resumed_with_a_record(project, capsys):
    run = reticent.train(f"{project / 'task.py'}:Scaled", "silent", out=project / "run", **SMALL_RUN)
    original_reward = run.summary["reward"]
    assert run.summary["task"] == run.agent().manifest["task"] == "task.py:Scaled"
    edit_task(project)

    result = reticent.evaluate(run.path, allow_changed_inputs=True)
    assert (result["reward"], result["changed_inputs"]) == (pytest.approx(10 * original_reward), ["task"])
    assert main(["audit", str(run.path), "--allow-changed-inputs"]) == 0
    assert "The files of task have changed" in capsys.readouterr().out
    assert [path.name for path in run.path.glob("audit*.json")] == ["audit-task-changed.json"]

    run.directory.summary.unlink()
    run.directory.config.write_text(run.directory.config.read_text().replace("steps = 64", "steps = 96"))
    summary = reticent.resume(run.path).summary
    assert [entry.until_steps for entry in run.directory.read_input_history().earlier] == [64]
    assert reticent.evaluate(run.path)["reward"] == summary["reward"]


@pytest.mark.slow
def test_child_run_trains_on_new_episodes_and_resumes(project):
    parent = reticent.train("vote", "silent", agents=2, out=project / "parent", **SMALL_RUN)
    child = reticent.train(start_from=parent.path, out=project / "child", **SMALL_RUN)

    # The episodes of `vote` do not depend on the actions, so equal streams give equal environment states.
    parent_arrays, child_arrays = (load_file(run.directory.checkpoint) for run in (parent, child))
    assert not np.array_equal(parent_arrays["carry.states.weight"], child_arrays["carry.states.weight"])
    assert child_arrays["seed"] != parent_arrays["seed"]

    expected_reward = child.summary["reward"]
    shutil.rmtree(parent.path)
    child.directory.summary.unlink()
    assert reticent.resume(child.path).summary["reward"] == expected_reward
