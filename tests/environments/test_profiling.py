"""The settings that follow from inspecting a custom task: its episode length and its credit assignment."""

import json
import tomllib
from pathlib import Path

import jax
import numpy as np
import pytest
import tomli_w

import reticent
from reticent.agents.stage import Cue
from reticent.config.detection import copy_detected_settings
from reticent.config.run import RunConfig
from reticent.environments import profiling
from reticent.environments.profiling import RandomPlay, compute_length_bound, has_opposed_rewards
from reticent.learning.rollout import collect_rollout, init_rollout_state
from reticent.runs.detection import detect_task_settings
from reticent.runs.experiment import Experiment, make_vector_env

TASK = f"pettingzoo:{Path(__file__).parents[1] / 'fixtures/pettingzoo_envs.py'}:ConfigurableEnv"
SMALL_SETTINGS = {"envs": 8, "rollout": 16, "minibatches": 1, "hidden": 16, "episodes": 8, "progress": False}


def detect_settings(args, **settings):
    pytest.importorskip("pettingzoo")
    return detect_task_settings(RunConfig.resolve({"task": TASK, "args": args, **settings}))


def make_play(lengths, truncated):
    """Return the play of one environment with episodes of `lengths`, which all end in the same way."""
    done = np.zeros((sum(lengths), 1), bool)
    done[np.cumsum(lengths) - 1] = True
    return RandomPlay(
        np.zeros((len(done), 1, 2)),
        done & (not truncated),
        done & truncated,
        np.ones((len(done), 1, 2), bool),
        True,
        np.zeros((len(done), 1, 2, 1)),
    )


@pytest.mark.parametrize(
    ("lengths", "truncated", "time_limit", "expected"),
    [
        ([25, 25], True, 25, 0),
        ([11, 11], True, 10, 11),
        ([1440, 1440], True, 0, 1440),
        ([150, 300], True, 0, 3000),
        ([7, 7], False, 0, 1000),
    ],
)
def test_length_bound_is_exact_only_for_a_fixed_time_limit(lengths, truncated, time_limit, expected):
    assert compute_length_bound(make_play(lengths, truncated), time_limit) == expected


def test_long_episode_sets_the_horizon_but_a_stored_run_keeps_its_own():
    config = detect_settings({"length": 1440})
    assert make_vector_env(config).horizon == 1440
    assert config.training.credit == "team"
    stored_values = {name: value for name, value in config.to_dict().items() if name != "detected"}
    stored_config = RunConfig.resolve(stored_values, saved=True).for_evaluation({})
    assert detect_task_settings(stored_config) == stored_config
    assert make_vector_env(stored_config).horizon == 1000


def test_endless_episode_is_refused_unless_horizon_is_set(monkeypatch):
    monkeypatch.setattr(profiling, "MAX_SAMPLE_LENGTH", 200)
    with pytest.raises(reticent.TaskError, match=r"not ended after 200 steps.*--horizon"):
        detect_settings({"length": 0})
    assert detect_settings({"length": 0}, horizon=20).task_settings.profile.length_bound == 0


def test_zero_sum_task_gets_own_credit_unless_the_user_set_credit():
    config = detect_settings({"zero_sum": True})
    assert config.training.credit == "own"
    assert detect_settings({"zero_sum": True}, credit="team").training.credit == "team"
    planned_config = RunConfig.resolve({"task": TASK, "args": {"zero_sum": True}})
    assert copy_detected_settings(config, planned_config) == config


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        ([[1, 0, 0], [-1, 0, 0]], True),
        ([[2, -1, -1], [-1, 2, -1], [-1, -1, 2]], True),  # Zero-sum, with no two sides.
        ([[1, 0, 0], [1, 0, 0], [1, 0, 0], [-1, 0.5, 0]], True),  # Three against one, with its own penalty.
        ([[1, 0, 0], [1, 0, 0]], False),
        ([[1, 0, 0], [0, 1, 0], [0, 0, 1]], False),
        ([[1, 0, 0], [-0.1, 0, 0]], False),  # One agent pays a small cost for the other's gain.
        ([[0, 0, 0], [0, 0, 0]], False),
    ],
)
def test_opposed_rewards_are_detected_at_any_offset(weights, expected, rng):
    rewards = rng.normal(size=(200, 2, 3)) @ np.transpose(weights)
    active_mask = np.ones(rewards.shape, bool)
    assert has_opposed_rewards(rewards, active_mask) == expected
    assert has_opposed_rewards(rewards + 1000, active_mask) == expected


def test_independent_random_walks_are_not_opposed(rng):
    rewards = rng.normal(size=(200, 2, 100)).cumsum(0)
    assert not has_opposed_rewards(rewards, np.ones(rewards.shape, bool))


def test_shared_reward_stays_identical_when_an_agent_dies():
    rewards = np.array([[[2, 2, 2]], [[3, 3, 0]]], float)  # The third agent's share goes to the others.
    assert profiling.has_identical_rewards(rewards, rewards > 0)
    assert not has_opposed_rewards(rewards, rewards > 0)
    assert not profiling.has_identical_rewards(rewards, rewards >= 0)


@pytest.mark.slow
def test_terminal_reward_of_a_long_episode_is_reported(tmp_path):
    run = reticent.train(TASK, "silent", args={"length": 1440}, steps=128, out=tmp_path, **SMALL_SETTINGS)
    assert (run.summary["return"], run.summary["length"]) == (200, 1440)


@pytest.mark.slow
def test_study_stores_detected_settings_and_a_legacy_study_keeps_its_definition(tmp_path):
    study_path, output_directory = tmp_path / "study.toml", tmp_path / "study"
    settings = {"tasks": [TASK], "methods": ["silent"], "args": {"zero_sum": True}, "steps": 1, "episodes": 2}

    def run_study(seed_count):
        study_path.write_text(tomli_w.dumps(settings | {"seeds": list(range(seed_count))}))
        assert reticent.study(study_path, out=output_directory, workers=1, progress=False)["to_do"] == 1
        [config_path] = output_directory.glob(f"runs/*-{seed_count - 1}/config.toml")
        return tomllib.loads(config_path.read_text())

    assert run_study(1)["credit"] == "own"
    [record_path] = output_directory.glob("records/*.json")
    record = json.loads(record_path.read_text())
    del record["config"]["detected"]
    record["config"]["credit"] = "team"
    record_path.write_text(json.dumps(record))
    config = run_study(2)
    assert (config["credit"], config["detected"]) == ("team", {})


@pytest.mark.slow
def test_zero_sum_agent_learns_its_dominant_action(tmp_path):
    settings = SMALL_SETTINGS | {"steps": 8000, "learning_rate": 0.01}
    agent = reticent.train(TASK, "silent", args={"zero_sum": True}, out=tmp_path, **settings).agent(0)
    assert tomllib.loads((tmp_path / "config.toml").read_text())["credit"] == "own"
    values = {name: np.zeros(spec["shape"], spec["dtype"]) for name, spec in agent.manifest["values"].items()}
    # The action is 1 although the noise favors 0, so its odds exceed e to 1.
    assert agent("act", values | {"legal": [True, True], "noise_action": [1, 0]})["action"] == 1


@pytest.mark.parametrize(
    ("encode_step", "expected"),
    [
        (lambda steps: steps[:, None] / 6, True),
        (lambda steps: np.eye(6)[steps], True),
        (lambda steps: steps[:, None] % 3, False),
        (lambda steps: np.ones((len(steps), 1)), False),
    ],
)
def test_clock_is_found_among_random_features_only_if_it_identifies_every_step(encode_step, expected, rng):
    lengths = [6, 4, 6, 5, 6]
    clock = encode_step(np.concatenate([np.arange(length) for length in lengths]))
    observations = np.hstack([rng.integers(2, size=(len(clock), 30)), clock])[:, None, None]
    play = make_play(lengths, truncated=True)._replace(observations=observations)
    assert profiling.has_clock(play) == expected


def test_observed_time_limit_is_terminal_in_training_only():
    task = f"{Path(__file__).parents[2] / 'examples/treasure.py'}:Treasure"
    config = detect_task_settings(RunConfig.resolve({"task": task, "method": "silent", "encoder": "flat"}))
    experiment = Experiment(config)
    env, policy = experiment.env, experiment.recipe.networks.policy
    keys = jax.random.split(jax.random.key(0), 1)

    def collect_terminations(value_fn):
        state = init_rollout_state(env, policy, keys)
        return collect_rollout(env, policy, state, Cue(np.ones(1)), keys, 5, value_fn)[1].terminated.ravel()

    assert jax.jit(lambda: collect_terminations(lambda *inputs: {}))().tolist() == [0, 0, 0, 0, 1]
    assert not jax.jit(lambda: collect_terminations(None))().any()
