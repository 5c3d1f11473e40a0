"""All methods of a study share one learner, and a stored study keeps the defaults that it started with."""

import dataclasses

import pytest

from reticent.config.methods import METHODS
from reticent.config.run import RunConfig
from reticent.reports.collection import StudyDirectory
from reticent.runs.directory import RunDirectory
from reticent.studies.plan import read_plan
from reticent.studies.stored_defaults import keep_stored_defaults


def make_plan(directory, task, methods, text=""):
    path = directory / "study.toml"
    path.write_text(f"tasks = [{task!r}]\nmethods = {list(methods)}\nseeds = [0, 1]\n{text}")
    return read_plan(str(path), quick=False)


def get_learners(plan):
    return {config.without_seed().training for config in plan.runs.values()}


@pytest.mark.parametrize("task", ["vote", "junction", "catchup", "pettingzoo:sisl/pursuit-v6"])
def test_every_method_trains_as_the_default_method_does_for_a_fixed_number_of_steps(task, tmp_path):
    steps = RunConfig.resolve({"task": task}).training.steps
    expected = RunConfig.resolve({"task": task, "steps": steps}).training
    methods = [name for name, spec in METHODS.items() if not spec.published]
    assert get_learners(make_plan(tmp_path, task, methods)) == {expected}


def test_learner_does_not_depend_on_the_channel_or_on_the_precision(tmp_path):
    plan = make_plan(tmp_path, "junction", ["dial", "silent"], "loss = [0, 0.2]\nprecision = [4, 32]")
    assert len(plan.groups) == 5
    assert len(get_learners(plan)) == 1


def test_study_file_overrides_the_shared_learner(tmp_path):
    plan = make_plan(tmp_path, "catchup", ["dppo", "silent"], 'critic = "central"\nsteps = 7')
    [learner] = get_learners(plan)
    assert (learner.critic, learner.steps) == ("central", 7)


def test_method_that_needs_more_environments_keeps_its_own_batch(tmp_path):
    """The task has 16 environments, and the budget levels of `cobe` need 18."""
    plan = make_plan(tmp_path, "signals-grid", ["silent", "cobe"])
    silent, cobe = (group.first_config.training for group in plan.groups)
    assert (silent.envs, cobe.envs) == (16, 32)
    assert dataclasses.replace(cobe, envs=16) == silent


def test_stored_study_keeps_its_defaults_and_passes_its_learner_to_a_new_method(tmp_path):
    plan = make_plan(tmp_path, "vote", ["broadcast", "tarmac"], "epochs = [1, 2]")
    directory = StudyDirectory(tmp_path / "study")
    run_name, config = next(iter(plan.runs.items()))
    former_defaults = {"steps": 123, "learner_version": 1, "message": 3}
    stored_config = RunConfig.resolve(config.to_dict() | former_defaults)
    RunDirectory.create(stored_config, directory.runs / run_name, {})

    continued_plan = keep_stored_defaults(plan, directory)

    assert continued_plan.runs.keys() == plan.runs.keys()
    assert {config.without_seed() for config in continued_plan.groups[0].runs.values()} == {stored_config}
    learners = {(each.steps, each.learner_version, each.epochs) for each in get_learners(continued_plan)}
    assert learners == {(123, 1, 1), (123, 1, 2)}
    assert continued_plan.groups[-1].first_config.method_settings.message != 3


@pytest.mark.parametrize(("text", "expected"), [("", "sumo"), ("judge_in_sumo = false", "fast")])
def test_final_metrics_of_a_signal_task_come_from_sumo_by_default(text, expected, tmp_path):
    config = make_plan(tmp_path, "signals-grid", ["silent"], text).groups[0].first_config
    assert config.task_settings.simulator == "fast"
    assert config.for_final_evaluation({}).task_settings.simulator == expected
