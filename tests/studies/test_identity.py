"""A study identifies its runs by the content of their inputs, and keeps the runs of the earlier release."""

import hashlib
import json
from pathlib import Path

import pytest

import reticent
from reticent.reports.collection import collect_runs
from reticent.studies.job_runner import JobRunner
from reticent.studies.plan import read_plan

STORED_RECORD = Path(__file__).parents[1] / "fixtures/format-1/study/records/vote-silent-9b111c07-0.json"
TASK_SOURCE = """
import reticent
from reticent.config.task_settings import AgentCountSettings
from reticent.tasks.vote import Vote

REWARD_SCALE = 1.0

class Scaled(Vote):
    def __init__(self):
        super().__init__(AgentCountSettings(agents=2))

    def step(self, state, action, key):
        state, outcome = super().step(state, action, key)
        return state, reticent.Outcome(outcome.reward * 0 + REWARD_SCALE)
"""
STUDY_TOML = 'tasks = ["task.py:Scaled"]\nmethods = ["silent"]\nseeds = [0]\n'
SMALL_RUN_TOML = "steps = 64\nenvs = 4\nminibatches = 1\nrollout = 4\nhidden = 4\nepisodes = 8\n"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    Path("task.py").write_text(TASK_SOURCE)
    Path("study.toml").write_text(STUDY_TOML)
    return tmp_path / "project"


def run_study(**arguments):
    return reticent.study("study.toml", out="results", workers=1, progress=False, **arguments)


def edit_task():
    Path("task.py").write_text(TASK_SOURCE.replace("SCALE = 1.0", "SCALE = 10.0"))


def store_released_study():
    """Write the study's one run as the earlier release did: named by its path, and without hashes."""
    [config] = read_plan("study.toml", quick=False).runs.values()
    explicit_settings = json.dumps({"method": "silent", "task": config.task})
    run_name = f"Scaled-silent-{hashlib.sha256(explicit_settings.encode()).hexdigest()[:8]}-0"
    settings = {name: value for name, value in config.to_dict().items() if name != "detected"}
    record = json.loads(STORED_RECORD.read_text()) | {"config": settings}
    Path("results/records").mkdir(parents=True)
    Path(f"results/records/{run_name}.json").write_text(json.dumps(record))
    index = {"title": "study", "rows": [{"name": None, "runs": [run_name]}], "failed": {}}
    Path("results/study.json").write_text(json.dumps(index))


def test_run_name_depends_on_the_content_and_not_on_the_directory(project):
    original_names = read_plan("study.toml", quick=False).runs.keys()
    project.rename(project.with_name("renamed"))
    assert read_plan("study.toml", quick=False).runs.keys() == original_names
    edit_task()
    assert read_plan("study.toml", quick=False).runs.keys().isdisjoint(original_names)


def test_released_study_is_kept_after_a_move_and_until_its_task_is_edited(project, monkeypatch):
    monkeypatch.setattr("reticent.reports.html.write_report", lambda *arguments: {})
    store_released_study()
    assert run_study(dry_run=True)["to_do"] == 0
    project.rename(project.with_name("renamed"))

    assert run_study()["to_do"] == 0
    assert [group.task_label for group in collect_runs(Path("results")).groups] == ["task.py:Scaled"]

    edit_task()
    assert run_study(dry_run=True)["to_do"] == 1
    Path("task.py").write_text(TASK_SOURCE)
    assert run_study(dry_run=True)["to_do"] == 0


def test_released_run_is_not_kept_for_another_file_of_the_same_name():
    store_released_study()
    Path("other").mkdir()
    Path("other/task.py").write_text(TASK_SOURCE + "# Another version.")
    Path("study.toml").write_text(STUDY_TOML.replace("task.py", "other/task.py"))
    assert run_study(dry_run=True)["to_do"] == 1


def test_worker_refuses_a_task_that_was_edited_after_the_study_started(project):
    [group] = read_plan("study.toml", quick=False).groups
    [(run_name, config)] = group.runs.items()
    job = {run_name: config.to_dict() | {"written_by": {"inputs": group.input_hashes}}}
    edit_task()
    events = []

    JobRunner(project, events.append).run_job(job)

    assert "differ from those with which the study started" in events[0].error
    assert not (project / run_name).exists()


@pytest.mark.slow
def test_study_trains_each_version_keeps_the_old_one_and_shares_no_path(project, tmp_path):
    Path("study.toml").write_text(STUDY_TOML + SMALL_RUN_TOML)
    assert [row["reward"] for row in run_study()["rows"]] == [2]
    [first_run_path] = Path("results/runs").iterdir()

    project.rename(project.with_name("renamed"))
    assert run_study(dry_run=True)["to_do"] == 0
    assert reticent.evaluate(first_run_path)["reward"] == 2

    edit_task()
    Path("study.toml").write_text(STUDY_TOML.replace("[0]", "[0, 1]") + SMALL_RUN_TOML)
    [row] = run_study()["rows"]
    assert (row["task"], row["seeds"], row["reward"]) == ("task.py:Scaled", 2, 20)
    assert len(list(Path("results/records").iterdir())) == 3
    for path in Path("results").rglob("*.*"):
        assert path.name == "config.toml" or str(tmp_path).encode() not in path.read_bytes(), path
