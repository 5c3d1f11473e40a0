"""Failures around a run: killed processes, full disks, foreign checkpoints and insufficient memory."""

import errno
import gc
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import filelock
import jax
import pytest
from safetensors.numpy import load_file

import reticent
from reticent.config.run import RunConfig
from reticent.memory_limit import MemoryLimit
from reticent.runs import memory
from reticent.runs.directory import RunDirectory
from reticent.runs.experiment import Experiment

SETTINGS = {
    "agents": 3,
    "envs": 8,
    "minibatches": 1,
    "rollout": 7,
    "hidden": 8,
    "episodes": 8,
    "save_every": 0,
}
CHECKPOINT_FILE = "checkpoint.safetensors"
METRICS_FILE = "metrics.csv"


def train_run(directory, method="broadcast", **overrides):
    return reticent.train("vote", method, out=directory, progress=False, **SETTINGS | overrides)


def make_trainer(**settings):
    return Experiment(RunConfig.resolve(settings)).trainer


def start_resume_process(directory, setup_code="pass"):
    script = f"{setup_code}; from reticent.cli.main import main; raise SystemExit(main())"
    return subprocess.Popen([sys.executable, "-c", script, "resume", directory], stderr=subprocess.PIPE)


def suspend_during_save(process, partial_path):
    """Return once `process` is suspended while it writes `partial_path`."""
    while True:
        while not partial_path.exists():
            assert process.poll() is None, process.stderr.read()
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        if partial_path.exists():
            return
        process.send_signal(signal.SIGCONT)


def read_training_files(directory):
    return {name: (directory / name).read_bytes() for name in (CHECKPOINT_FILE, METRICS_FILE)}


@pytest.fixture(scope="module")
def run(tmp_path_factory, request):
    update_count = 1000 * request.config.getoption("--kills")
    steps = SETTINGS["envs"] * SETTINGS["rollout"] * update_count
    return train_run(tmp_path_factory.mktemp("run"), steps=steps)


@pytest.fixture
def untrained_directory(run, tmp_path):
    """The directory of `run` before its first update."""
    directory = tmp_path / "run"
    directory.mkdir()
    shutil.copy(run.directory.config, directory)
    return directory


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="runs are bit-exact only on a CPU")
@pytest.mark.slow
def test_kills_at_random_times_lose_no_checkpoint_and_change_no_result(
    run, untrained_directory, rng, request
):
    checkpoint_path = untrained_directory / CHECKPOINT_FILE
    partial_path = untrained_directory / f".{CHECKPOINT_FILE}.partial"
    saved_updates = 0
    kills_during_save = 0
    kill_count = request.config.getoption("--kills")
    for kill_index in range(kill_count):
        partial_path.unlink(missing_ok=True)
        process = start_resume_process(untrained_directory)
        suspend_during_save(process, partial_path)
        if kill_index % 2 == 1:
            process.send_signal(signal.SIGCONT)
            time.sleep(rng.uniform(0, 0.1))
        process.kill()
        process.communicate()
        kills_during_save += partial_path.exists()
        previous_saved_updates = saved_updates
        saved_updates = int(load_file(checkpoint_path)["update"]) if checkpoint_path.exists() else 0
        assert saved_updates >= previous_saved_updates
    assert kills_during_save >= kill_count / 2

    assert reticent.resume(untrained_directory, progress=False).summary["reward"] == run.summary["reward"]
    assert read_training_files(untrained_directory) == read_training_files(run.path)


@pytest.mark.slow
def test_sigterm_saves_a_checkpoint_and_names_the_resume_command(untrained_directory, monkeypatch):
    config_path = untrained_directory / "config.toml"
    config_path.write_text(config_path.read_text().replace("save_every = 0.0", "save_every = 3600.0"))
    append_metrics = RunDirectory.append_metrics

    def append_and_terminate(directory, rows):
        append_metrics(directory, rows)
        for _ in range(2):  # `timeout` signals both the process and its process group.
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(RunDirectory, "append_metrics", append_and_terminate)
    with pytest.raises(reticent.Interrupted, match=r"Saved at step 56\. Resume with: reticent resume"):
        reticent.resume(untrained_directory, progress=False)

    assert load_file(untrained_directory / CHECKPOINT_FILE)["update"] == 1


def test_64_bit_mode_is_refused_with_its_cause(tmp_path):
    with jax.enable_x64(True), pytest.raises(reticent.UsageError, match="Unset JAX_ENABLE_X64"):
        train_run(tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_full_disk_is_a_usage_error_and_the_run_resumes_afterwards(run, untrained_directory):
    max_bytes = run.directory.metrics.stat().st_size // 2
    setup_code = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({max_bytes}, {max_bytes}))"

    process = start_resume_process(untrained_directory, setup_code)
    stderr = process.communicate()[1].decode()

    assert process.returncode == 2
    assert "Cannot write" in stderr
    assert "Traceback" not in stderr
    reticent.resume(untrained_directory, progress=False)
    if jax.default_backend() == "cpu":
        assert read_training_files(untrained_directory) == read_training_files(run.path)


def test_read_only_directory_can_be_evaluated_but_not_trained_in(run, untrained_directory, monkeypatch):
    """File permissions do not restrict root, so the writes are mocked."""
    original_open = Path.open

    def raise_read_only_error(*args, **kwargs):
        raise OSError(errno.EROFS, "Read-only file system")

    def open_read_only(path, mode="r", *args, **kwargs):
        if "r" not in mode:
            raise_read_only_error()
        return original_open(path, mode, *args, **kwargs)

    monkeypatch.setattr(Path, "open", open_read_only)
    monkeypatch.setattr(filelock.FileLock, "acquire", raise_read_only_error)

    assert reticent.evaluate(run.path)["reward"] == reticent.resume(run.path).summary["reward"]
    with pytest.raises(reticent.UsageError, match=r"Cannot write .*run: Read-only file system"):
        reticent.resume(untrained_directory)


@pytest.mark.parametrize("command", [reticent.resume, reticent.evaluate])
@pytest.mark.parametrize(
    ("byte_limit", "message"), [(-9, "is damaged"), (None, "belongs to another run: it has seed=0")]
)
def test_truncated_or_foreign_checkpoint_is_rejected_and_not_modified(
    run, untrained_directory, command, byte_limit, message
):
    (untrained_directory / CHECKPOINT_FILE).write_bytes(run.directory.checkpoint.read_bytes()[:byte_limit])
    shutil.copy(run.directory.metrics, untrained_directory)
    config_text = run.directory.config.read_text()
    (untrained_directory / "config.toml").write_text(config_text.replace("seed = 0", "seed = 1"))
    original_files = read_training_files(untrained_directory)

    with pytest.raises(reticent.UsageError, match=message):
        command(untrained_directory)

    assert read_training_files(untrained_directory) == original_files


def test_memory_lower_bound_rejects_settings_before_compilation(tmp_path):
    """65,536 x 10,000 steps of 100 agents, with 101 observation features and 4 more floats, of 4 bytes."""
    with pytest.raises(reticent.UsageError, match=r"need at least 25,634.8 GiB.* envs \(65,536\)"):
        train_run(tmp_path / "run", agents=100, envs=2**16, rollout=10_000)
    assert not (tmp_path / "run").exists()


def test_compiler_memory_estimate_rejects_settings_before_training(tmp_path, monkeypatch):
    """The delay queue alone is 8 x 100 x 3 x 3 x 1,024 floats, or 29 MB."""
    monkeypatch.setattr(memory, "get_memory_limit", lambda device_count: MemoryLimit(29_000_000, "here"))
    monkeypatch.setattr(memory, "estimate_min_update_bytes", lambda trainer: 0)
    with pytest.raises(reticent.UsageError, match="These settings need at least"):
        train_run(tmp_path / "run", delay=100, message=1024)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("task", "method"), [("vote", "lagrangian"), ("relay", "acr")])
def test_seed_budget_and_steps_do_not_change_the_compiled_program(task, method):
    def lower_program(**settings):
        trainer = make_trainer(task=task, method=method, **settings)
        state = trainer._jit_make_initial_state.eval_shape(trainer.recipe.networks, trainer.recipe.rule, 0)
        return trainer._jit_scan_updates.lower(state, trainer.hyperparameters, 1).as_text()

    assert lower_program(seed=0, budget=0.1, steps=10) == lower_program(seed=1, budget=0.3, steps=10**7)


def test_live_runs_do_not_retain_compiled_code(tmp_path):
    client = jax.devices()[0].client

    def count_executables():
        gc.collect()
        return len(client.live_executables())

    live_runs = [train_run(tmp_path / "0", "silent", steps=1)]
    for _ in range(4):  # Fill the evaluator cache.
        live_runs.append(reticent.load(tmp_path / "0"))
        live_runs[-1].evaluate()
    initial_count = count_executables()

    live_runs.append(train_run(tmp_path / "1", "silent", steps=1))

    assert count_executables() <= initial_count


@pytest.mark.slow
def test_memory_is_constant_over_updates_and_linear_in_agent_count():
    settings = {"task": "catchup", "method": "cppo", "range": 2}
    settings |= {"envs": 4, "minibatches": 1, "rollout": 10, "hidden": 8}
    trainer = make_trainer(agents=16, **settings)
    state = trainer.init()
    live_bytes = []
    for _ in range(16):
        state, _ = trainer.run_updates(state, 64)
        live_bytes.append(sum(array.nbytes for array in jax.live_arrays()))

    assert live_bytes[-1] <= live_bytes[1]
    large_trainer = make_trainer(agents=436, **settings)
    small_bytes, large_bytes = (
        each.estimate_memory_bytes(each.lower().compile()) for each in (trainer, large_trainer)
    )
    assert large_bytes < 1.2 * 436 / 16 * small_bytes
