"""The adapters from and to PettingZoo."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from fixtures.sumo_networks import SELF_CONTAINED_TASKS
from safetensors.numpy import load_file

import reticent
from reticent.agents.stage import Cue
from reticent.config.run import RunConfig
from reticent.config.task_settings import ADAPTER_VERSION, TaskProfile
from reticent.environments.action_spec import ActionSpec
from reticent.learning.batch import estimate_advantages
from reticent.learning.rollout import collect_rollout, init_rollout_state
from reticent.runs.experiment import Experiment
from reticent.runs.loop import ActiveRun

pettingzoo_test = pytest.importorskip("pettingzoo.test")
spaces = pytest.importorskip("gymnasium.spaces")

BIT_GUESSING_TASK = f"pettingzoo:{Path(__file__).parents[1] / 'fixtures/pettingzoo_envs.py'}:BitGuessingEnv"
CONFIGURABLE_ENV = "fixtures.pettingzoo_envs:ConfigurableEnv"
SMALL_SETTINGS = {
    "envs": 16,
    "rollout": 6,
    "minibatches": 2,
    "hidden": 16,
    "episodes": 100,
    "progress": False,
}


@pytest.fixture
def pid_directory(tmp_path):
    directory = tmp_path / "pids"
    directory.mkdir()
    return directory


def make_adapter(reference=CONFIGURABLE_ENV, version=ADAPTER_VERSION, length_bound=0, **kwargs):
    from reticent.environments.from_pettingzoo import PettingZooAdapter

    return PettingZooAdapter(reference, kwargs, TaskProfile(version, length_bound=length_bound))


def assert_workers_exited(pid_directory):
    pids = [int(path.name) for path in pid_directory.iterdir()]
    assert pids
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


@pytest.mark.parametrize("task", SELF_CONTAINED_TASKS)
@pytest.mark.filterwarnings("error::UserWarning")
def test_built_in_task_passes_pettingzoo_api_and_seed_tests(task):
    pettingzoo_test.parallel_api_test(reticent.parallel_env(task), num_cycles=45)
    pettingzoo_test.parallel_seed_test(lambda: reticent.parallel_env(task), num_cycles=2)


def test_parallel_env_returns_task_rewards_and_rejects_invalid_action():
    env = reticent.parallel_env("vote", agents=3)
    observations, _ = env.reset(seed=1)
    rows = np.array(list(observations.values()))
    _, rewards, terminations, truncations, _ = env.step({"agent_0": 0, "agent_1": 1, "agent_2": 2})
    expected_rewards = (rows[:, 0] @ rows[:, 1:]) * [1, -1, 0]
    assert list(rewards.values()) == pytest.approx(expected_rewards, abs=1e-6)
    assert not any(terminations.values())
    assert not any(truncations.values())
    with pytest.raises(reticent.UsageError, match="agent_1 needs an action"):
        env.step({"agent_0": 0, "agent_1": 3, "agent_2": 0})


def test_heterogeneous_masked_agents_learn_to_communicate_and_export(tmp_path, pid_directory):
    args = {"pid_directory": str(pid_directory)}
    run = reticent.train(
        BIT_GUESSING_TASK, "broadcast", args=args, steps=6000, out=tmp_path / "run", **SMALL_SETTINGS
    )
    assert run.summary["return"] > 2.8  # Random guessing returns 1.5.
    assert run.summary["length"] == 3
    assert run.summary["sent"] == 6 + 2 + 2  # The bystander is active only at the first step.
    assert_workers_exited(pid_directory)

    speaker = run.agent(0)
    listener = run.agent(1)
    value_specs = speaker.manifest["values"] | listener.manifest["values"]
    inputs = {name: np.zeros(spec["shape"]) for name, spec in value_specs.items()}
    inputs |= {
        "peers_present": [True, True, False],
        "legal": [True, True, False, False],
        "received_0": [1, 0, 0],
    }
    for bit in (0, 1):
        inputs["inbox_0"][0] = speaker("send_0", inputs | {"observation": np.eye(2)[bit]})["message_0"][0]
        assert listener("act", inputs | {"observation": [1, 1, 0, 0, 0.5]})["action"] == 1 + bit


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("exception", r"(?s)step raised ZeroDivisionError.*pettingzoo_envs.py\", line \d+, in step"),
        ("timeout", r"(?s)step did not return in 3 s.*time.sleep\(1000\)"),
        ("stopped process", "step did not return in 3 s"),
        ("process exit", "its process died in step, with code 7"),
        ("nan reward", "the reward of speaker is NaN"),
        ("observation shape", "the observation of listener has size 6; expected 5"),
        ("missing observation", "step returned no observation for speaker"),
        ("observation type", "the observation of listener does not fit its space"),
        ("empty action mask", "the action_mask of listener allows no action"),
        ("four-tuple result", "step must return 5 dictionaries"),
        ("unseeded", "with the same seed and actions, reset returned a different observation for"),
    ],
)
def test_check_reports_invalid_environment_and_stops_workers(fault, message, pid_directory):
    args = {"fault": fault, "pid_directory": str(pid_directory)}
    timeout = 3 if fault in ("timeout", "stopped process") else 60
    with pytest.raises(reticent.TaskError, match=message):
        reticent.check(BIT_GUESSING_TASK, args=args, timeout=timeout)
    assert_workers_exited(pid_directory)


def test_error_during_training_saves_checkpoint_and_run_resumes(tmp_path, pid_directory, monkeypatch):
    trigger_file = tmp_path / "trigger"
    run_directory = tmp_path / "run"
    commit_updates = ActiveRun.commit_updates

    def trigger_fault_and_commit(*args):
        trigger_file.touch()
        return commit_updates(*args)

    monkeypatch.setattr(ActiveRun, "commit_updates", trigger_fault_and_commit)
    args = {"fault": "exception", "trigger_file": str(trigger_file), "pid_directory": str(pid_directory)}
    with pytest.raises(reticent.TaskError, match=r"(?s)ZeroDivisionError.*last good state, from step 96"):
        reticent.train(BIT_GUESSING_TASK, "silent", args=args, steps=480, out=run_directory, **SMALL_SETTINGS)
    assert load_file(run_directory / "checkpoint.safetensors")["update"] == 1
    assert_workers_exited(pid_directory)

    monkeypatch.undo()
    trigger_file.unlink()
    run = reticent.resume(run_directory, progress=False)
    assert run.metrics["steps"].tolist() == [96, 192, 288, 384, 480]


def test_worker_modules_do_not_import_jax():
    script = "import sys, reticent.environments.from_pettingzoo; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == 0


def test_decode_action_scales_bounded_and_clips_unbounded_components():
    space = spaces.Box(np.float32([0, -np.inf]), np.float32([4, 7]))
    action_spec = ActionSpec.from_space(space, "agent")
    assert action_spec.decode_action(np.array([-0.5, -20, 9])).tolist() == [1, -20]
    assert action_spec.decode_action(np.array([3, 20, 9])).tolist() == [4, 7]


def test_decode_action_unravels_multi_discrete_index_in_row_major_order():
    action_spec = ActionSpec.from_space(spaces.MultiDiscrete([2, 3], start=[0, 10]), "agent")
    assert action_spec.size == 6
    assert jax.jit(action_spec.decode_action)(5).tolist() == [1, 12]
    assert action_spec.decode_action(1).tolist() == [0, 11]


@pytest.mark.parametrize(
    ("space", "mask", "expected"),
    [
        ("discrete", (1, 0), [1, 0]),
        ("2x2", (np.array([1, 0]), np.array([1, 1])), [1, 1, 0, 0]),
        ("2x3", (np.array([1, 0]), np.array([0, 1, 1])), [0, 1, 1, 0, 0, 0]),
        ("2x3", [[1, 0], [0, 1, 1]], [0, 1, 1, 0, 0, 0]),
        ("2x3", np.array([1, 0, 0, 1, 1]), [0, 1, 1, 0, 0, 0]),
        ("2x3", [[1, 0, 0], [0, 0, 1]], [1, 0, 0, 0, 0, 1]),
        ("dict", {"signal": [0, 1], "move": [1, 0, 1]}, [0, 1, 0, 0, 0, 1]),
        ("tuple", ([0, 1], ([1, 0], [0, 0, 1])), [0] * 8 + [1, 0, 0, 0]),
    ],
)
def test_every_form_of_action_mask_allows_only_legal_combinations(space, mask, expected):
    assert make_adapter(space=space, mask=mask).reset(0)["legal"][0].tolist() == expected


def test_ambiguous_action_mask_is_refused_except_in_a_legacy_run():
    arguments = {"space": "2x2", "mask": np.array([1, 0, 1, 1])}
    with pytest.raises(reticent.TaskError, match=r"ambiguous.*a tuple of one array per component"):
        make_adapter(**arguments).reset(0)
    assert make_adapter(version=1, **arguments).reset(0)["legal"][0].tolist() == [1, 0, 1, 1]


def test_action_mask_of_the_wrong_size_is_refused_with_the_accepted_forms():
    with pytest.raises(reticent.TaskError, match=r"has size 4.*sizes \[2, 3\].*size 5.*size 6"):
        make_adapter(space="2x3", mask=np.ones(4)).reset(0)


@pytest.mark.parametrize(
    ("space", "action", "expected"),
    [
        ("dict", 4, {"move": 2, "signal": 1}),
        ("tuple", 8, (1, [0, 2])),
        ("boxes", [-1, 0.5, 0.5], {"force": [0, 3], "torque": [1]}),
    ],
)
def test_composite_action_reaches_the_environment_in_its_own_structure(space, action, expected):
    adapter = make_adapter(space=space)
    adapter.reset(0)
    adapter.step(np.array([action, action]))
    np.testing.assert_equal(adapter.env.last_actions["agent_1"], expected)


def test_composite_space_with_discrete_and_continuous_members_is_refused():
    with pytest.raises(reticent.TaskError, match="both discrete and continuous members"):
        make_adapter(space="mixed")


def test_episode_that_exceeds_its_length_bound_is_an_error():
    adapter = make_adapter(length=3, length_bound=2)
    adapter.reset(0)
    adapter.step(np.zeros(2, int))
    with pytest.raises(reticent.TaskError, match=r"not ended after 2 steps.*--horizon"):
        adapter.step(np.zeros(2, int))


def test_agent_that_is_truncated_alone_is_inactive_and_keeps_its_last_observation():
    adapter = make_adapter("fixtures.pettingzoo_envs:EarlyDepartureEnv")
    adapter.reset(seed=0)
    _, second, third = (adapter.step(np.zeros(3, int)) for _ in range(3))
    assert second["present"].tolist() == [True, False, False]
    assert second["agent_truncated"].tolist() == [False, True, False]
    assert second["observation"][:, 0].tolist() == [2, 2, 0]
    assert not (second["cut"] or second["ended"] or third["agent_truncated"].any())


def test_own_return_is_bootstrapped_for_a_truncated_agent_and_not_for_a_terminated_one():
    """The value is 10 x the observed step count: 10 before the second step, and 20 after it."""
    task = f"pettingzoo:{Path(__file__).parents[1] / 'fixtures/pettingzoo_envs.py'}:EarlyDepartureEnv"
    settings = {"credit": "own", "discount": 0.5, "gae_lambda": 0, "envs": 1, "minibatches": 1, "hidden": 2}
    with Experiment(RunConfig.resolve({"task": task, "method": "silent", **settings})) as experiment:
        env, networks = experiment.env, experiment.recipe.networks
        critic, keys = networks.critics["reward"], jax.random.split(jax.random.key(0), 1)

        def compute_values(view, message_embeddings=None):
            return {"reward": critic.head.target_stats.normalize(10 * view.observation[..., 0])}

        def compute_advantages():
            state = init_rollout_state(env, networks.policy, keys)
            cue = Cue(np.ones(1), 1.0)
            _, rollout = collect_rollout(env, networks.policy, state, cue, keys, 3, compute_values)
            values = compute_values(rollout.view)["reward"], rollout.bootstrap_values["reward"]
            hyperparameters = experiment.trainer.hyperparameters
            return estimate_advantages(critic, *values, rollout, env.graph, hyperparameters).advantage

        advantages = env.block_until_ready(jax.jit(compute_advantages)())
    assert advantages[1, 0].tolist() == pytest.approx([1 + 10 - 10, 1 + 10 - 10, 1 - 10], abs=1e-3)


def test_registry_name_is_accepted_and_nested_time_limit_is_found():
    assert make_adapter("sisl/pursuit-v6", max_cycles=1500).get_specs()[1] == 1500
    with pytest.raises(reticent.TaskError, match="turn-based"):
        make_adapter("classic/chess_v6")


@pytest.mark.parametrize(("name", "expected"), [("speaker_listener", ("speaker_0",)), ("spread", ())])
def test_speakers_of_mpe_are_found(name, expected):
    assert make_adapter(f"mpe/simple_{name}_v4").agent_specs.speaker_names == expected


def test_environment_is_closed_before_its_worker_exits(tmp_path):
    reticent.check(f"pettingzoo:{CONFIGURABLE_ENV}", args={"close_file": str(tmp_path / "closed")})
    assert (tmp_path / "closed").exists()


@pytest.mark.parametrize(
    ("space", "action"),
    [
        (spaces.Box(-0.1, 0.1, (1,), np.float64), np.float32([0.1])),
        (spaces.MultiDiscrete([2, 3], np.int32), np.array([1, 2])),
    ],
)
def test_clip_to_space_returns_member_of_space_with_other_dtype(space, action):
    from reticent.environments.from_pettingzoo import _clip_to_space

    assert space.contains(_clip_to_space(space, action))
