"""Complete runs, in subprocesses where signals or a fresh interpreter matter."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import reticent
from reticent.runs.checkpoint import load_checkpoint, save_checkpoint
from reticent.tasks.base import Outcome
from reticent.tasks.vote import Vote

STEPS_PER_UPDATE = 24 * 7
UPDATE_COUNT = 400
# The rollout is not a multiple of the horizon, so every checkpoint has GRU state and delayed messages.
SETTINGS = {"agents": 3, "envs": 24, "minibatches": 2, "rollout": 7, "hidden": 8, "delay": 1, "episodes": 50}
SETTINGS |= {"method": "cobe", "steps": STEPS_PER_UPDATE * UPDATE_COUNT, "save_every": 0}
TRAIN_ARGUMENTS = ["vote", *(f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items())]
requires_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="runs are bit-exact only on a CPU")


def start_cli(*arguments, **environment_variables):
    return subprocess.Popen(
        [sys.executable, "-m", "reticent", *map(str, arguments)],
        text=True,
        env=os.environ | environment_variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )


def wait_for_json(process):
    stdout, stderr = process.communicate(timeout=600)
    assert process.returncode == 0, stderr
    return json.loads(stdout)


def train_until_first_checkpoint(directory):
    """Start training in `directory`, and return the running process once it has saved a checkpoint."""
    process = start_cli("train", *TRAIN_ARGUMENTS, "--out", directory)
    while not (directory / "checkpoint.safetensors").exists():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)
    return process


def assert_same_run(expected_directory, actual_directory):
    for name in ("checkpoint.safetensors", "metrics.csv"):
        assert (actual_directory / name).read_bytes() == (expected_directory / name).read_bytes(), name


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return reticent.train("vote", out=tmp_path_factory.mktemp("run"), progress=False, **SETTINGS)


@pytest.fixture
def copied_directory(run, tmp_path):
    return shutil.copytree(run.path, tmp_path / "moved here")


def test_run_directory_has_all_files_and_keys(run):
    assert {path.name for path in run.path.glob("[!.]*")} == {
        "config.toml",
        "metrics.csv",
        "checkpoint.safetensors",
        "summary.json",
        "curves.png",
        "behaviour.json",
    }
    for key in ("reward", "usage", "bits", "steps_per_second", "compile_seconds", "wall_seconds"):
        assert isinstance(run.summary[key], float)
    assert run.summary["steps"] == run.metrics["steps"][-1] == SETTINGS["steps"]
    assert {"target_usage", "fallback", "front_usage_0", "front_value_0"} <= run.metrics.keys()


@requires_cpu
def test_config_file_reproduces_the_run_in_a_new_process_only_with_the_same_seed(run, tmp_path):
    config_path = run.path / "config.toml"

    summary = wait_for_json(start_cli("train", "--config", config_path, "--out", tmp_path / "same", "--json"))
    reseeded_run = reticent.train(config=config_path, seed=1, out=tmp_path / "reseeded", progress=False)

    assert_same_run(run.path, tmp_path / "same")
    assert summary["reward"] == run.summary["reward"]
    assert not np.allclose(reseeded_run.policy.encoder.weight, run.policy.encoder.weight)


@requires_cpu
def test_killed_run_resumes_to_the_same_result(run, tmp_path):
    process = train_until_first_checkpoint(tmp_path / "killed")
    process.kill()
    process.communicate()
    directory = (tmp_path / "killed").rename(tmp_path / "moved")
    assert 0 < load_file(directory / "checkpoint.safetensors")["update"] < UPDATE_COUNT
    # Simulate a kill during logging, and one during a save.
    with (directory / "metrics.csv").open("a") as file:
        file.write("999,0.")
    (directory / ".checkpoint.safetensors.partial").write_bytes(b"half")

    assert reticent.resume(directory, progress=False).summary["reward"] == run.summary["reward"]
    assert_same_run(run.path, directory)


def test_sigint_saves_a_checkpoint_that_resumes_on_one_device(run, tmp_path):
    directory = tmp_path / "a run"
    process = train_until_first_checkpoint(directory)

    process.send_signal(signal.SIGINT)
    _, stderr = process.communicate(timeout=60)

    assert process.returncode == 130
    assert f"reticent resume '{directory}'" in stderr
    saved_steps = STEPS_PER_UPDATE * int(load_file(directory / "checkpoint.safetensors")["update"])
    assert f"Saved at step {saved_steps:,}" in stderr
    assert "Traceback" not in stderr
    summary = wait_for_json(start_cli("resume", directory, "--json", JAX_NUM_CPU_DEVICES="1"))
    assert summary["steps"] == SETTINGS["steps"]
    assert summary["devices"].startswith("1 x ")


def test_nan_reward_stops_training_and_saves_the_last_valid_state(tmp_path, monkeypatch):
    def step(self, state, action, key):
        reward = jnp.where(jax.random.uniform(key) < 2e-4, jnp.nan, 1.0)
        return state, Outcome(jnp.full(3, reward))

    monkeypatch.setattr(Vote, "step", step)
    with pytest.raises(reticent.DivergedError, match=r"reward became NaN or infinite by step \d"):
        reticent.train(
            "vote", "silent", agents=3, envs=8, minibatches=1, hidden=4, out=tmp_path, progress=False
        )

    arrays = load_file(tmp_path / "checkpoint.safetensors")
    assert arrays["update"] > 0
    assert all(np.isfinite(array).all() for array in arrays.values())


def test_moved_run_evaluates_to_its_summary_and_under_packet_loss(run, copied_directory):
    assert reticent.evaluate(copied_directory)["reward"] == run.summary["reward"]
    lossy_metrics = reticent.load(copied_directory).evaluate(loss=1.0, delay=0, episodes=400)
    assert lossy_metrics["usage"] == pytest.approx(run.summary["usage"], abs=0.05)
    assert lossy_metrics["reward"] == pytest.approx(0, abs=0.1)


def test_resuming_a_finished_run_changes_nothing(run, copied_directory):
    assert reticent.resume(copied_directory).summary == run.summary


def test_second_process_cannot_train_in_a_locked_directory(copied_directory):
    (copied_directory / "summary.json").unlink()
    with reticent.load(copied_directory).directory.lock():
        process = start_cli("resume", copied_directory)
        assert "Another process" in process.communicate()[1]
    assert process.returncode == 2


@pytest.mark.parametrize(
    ("file_name", "original", "replacement", "message"),
    [
        (
            "config.toml",
            b"hidden = 8",
            b"hidden = 9",
            r"encoder.weight is float32\[4, 8\], not float32\[4, 9\]",
        ),
        ("config.toml", b'memory = "gru"', b'memory = "none"', r"networks\.policy\.\S+ is unexpected"),
        ("config.toml", b"format = 1", b"format = 2", "has format 2"),
        ("config.toml", b"task_version = 1", b"task_version = 7", "version 7 of vote"),
        ("checkpoint.safetensors", b"dtype", b"", "is damaged"),
    ],
)
def test_inconsistent_directory_is_rejected_with_the_cause(
    copied_directory, file_name, original, replacement, message
):
    path = copied_directory / file_name
    path.write_bytes(path.read_bytes().replace(original, replacement))
    with pytest.raises(reticent.UsageError, match=message):
        reticent.evaluate(copied_directory)


def test_checkpoint_round_trips_a_prng_key(tmp_path):
    save_checkpoint(tmp_path / "state", [jax.random.key(3)])
    assert load_checkpoint(tmp_path / "state", [jax.random.key(0)]) == [jax.random.key(3)]


def test_checkpoint_round_trips_a_transposed_array(tmp_path):
    state = {"weight": np.arange(6.0).reshape(2, 3).T, "count": np.array(3)}
    save_checkpoint(tmp_path / "state", state)
    np.testing.assert_equal(load_checkpoint(tmp_path / "state", state), state)


def test_tensorboard_has_each_update_once_after_a_resume(run, copied_directory):
    event_accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    config_text = run.directory.config.read_text().replace("tensorboard = false", "tensorboard = true")
    (copied_directory / "config.toml").write_text(config_text)
    for _ in range(2):
        (copied_directory / "summary.json").unlink()
        reticent.resume(copied_directory, progress=False)

    log = event_accumulator.EventAccumulator(
        str(copied_directory / "tensorboard"), {event_accumulator.TENSORS: 0}
    )
    events = log.Reload().Tensors("reward")

    assert [event.step for event in events] == run.metrics["steps"].tolist()
    assert events[-1].tensor_proto.float_val == pytest.approx([run.metrics["reward"][-1]])
