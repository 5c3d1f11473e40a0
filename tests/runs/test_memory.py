"""Memory limits, and defaults that shrink to fit them."""

import os
import sys

import pytest

import reticent
from reticent import memory_limit
from reticent.config.defaults import shrink_batch
from reticent.config.run import RunConfig
from reticent.config.training import TrainingSettings
from reticent.learning.trainer import Trainer
from reticent.memory_limit import MemoryLimit, get_host_memory_limit
from reticent.runs import memory
from reticent.runs.fitting import make_fitted_experiment


@pytest.fixture
def slurm_job(tmp_path, monkeypatch):
    """A process with 1,000 mapped pages, whose cgroup's parent is limited to 120 MB."""
    (tmp_path / "job" / "step").mkdir(parents=True)
    (tmp_path / "job" / "memory.max").write_text("120000000\n")
    (tmp_path / "job" / "step" / "memory.max").write_text("max\n")
    (tmp_path / "cgroup").write_text("0::/job/step\n")
    (tmp_path / "statm").write_text("1000 10 5 1 0 7 0\n")
    monkeypatch.setattr(memory_limit, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory_limit, "PROCESS_DIRECTORY", tmp_path)


def test_workers_share_the_limit_of_their_cgroup(slurm_job, monkeypatch):
    assert get_host_memory_limit().byte_count == 120_000_000
    monkeypatch.setenv(memory_limit.WORKER_COUNT_VARIABLE, "4")
    assert get_host_memory_limit().byte_count == 30_000_000
    assert "--workers" in get_host_memory_limit().source


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces an address-space limit")
def test_address_space_limit_excludes_what_is_already_mapped(slurm_job, monkeypatch):
    monkeypatch.setattr("resource.getrlimit", lambda kind: (100_000_000, 100_000_000))
    assert get_host_memory_limit().byte_count == 100_000_000 - 1000 * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.parametrize(
    ("divisor", "explicit_names", "expected"),
    [
        (2, [], (64, 40, 8)),
        (16, [], (16, 20, 8)),
        (1000, [], (16, 2, 8)),
        (4, ["envs"], (128, 10, 8)),
        (16, ["rollout"], (16, 40, 8)),
        (16, ["envs", "rollout"], (128, 40, 8)),
    ],
)
def test_shrink_batch_changes_only_defaults(divisor, explicit_names, expected):
    training = shrink_batch(TrainingSettings(envs=128, rollout=40), divisor, explicit_names, min_envs=16)
    assert (training.envs, training.rollout, training.minibatches) == expected


def test_shrink_batch_keeps_envs_a_multiple_of_minibatches():
    settings = TrainingSettings(envs=128, rollout=40, minibatches=32)
    assert shrink_batch(settings, 16, ["minibatches"], min_envs=1).envs == 32
    assert shrink_batch(settings, 16, [], min_envs=1).minibatches == 8


def test_defaults_shrink_to_the_compiler_estimate_and_explicit_settings_are_refused(monkeypatch):
    """At 1 MB a step, 128 x 10 steps exceed 500 MB. With the headroom, 32 environments remain."""
    monkeypatch.setattr(memory, "get_memory_limit", lambda device_count: MemoryLimit(500_000_000, "here"))
    monkeypatch.setattr(
        Trainer, "estimate_memory_bytes", lambda self, _: 1_000_000 * self.settings.batch_size
    )
    config = RunConfig.resolve({"task": "vote", "method": "silent"})

    training = make_fitted_experiment(config, []).config.training

    assert (training.envs, training.rollout, training.steps) == (32, 10, config.training.steps)
    with pytest.raises(reticent.UsageError, match=r"need at least 1.2 GiB.* envs \(128\) x rollout \(10\)"):
        make_fitted_experiment(config, ["envs", "rollout"])


def test_defaults_leave_headroom_but_explicit_settings_may_use_it(monkeypatch):
    """1,280 MB fit in 1,500 MB, but 1.5 times as much does not."""
    monkeypatch.setattr(memory, "get_memory_limit", lambda device_count: MemoryLimit(1_500_000_000, "here"))
    monkeypatch.setattr(
        Trainer, "estimate_memory_bytes", lambda self, _: 1_000_000 * self.settings.batch_size
    )
    config = RunConfig.resolve({"task": "vote", "method": "silent"})
    assert make_fitted_experiment(config, []).config.training.envs == 64
    assert make_fitted_experiment(config, ["envs", "rollout"]).config == config


def test_delay_queue_that_cannot_fit_is_refused_before_compilation(tmp_path, monkeypatch):
    """It holds 128 x 100 steps x 100 x 99 edges x 1,024 floats, before and after an update: 967 GiB."""
    monkeypatch.setattr(memory, "get_memory_limit", lambda device_count: MemoryLimit(2**34, "here"))
    monkeypatch.setattr(Trainer, "lower", lambda self: pytest.fail("compiled"))
    with pytest.raises(reticent.UsageError, match=r"need at least 9\d\d\.\d GiB"):
        reticent.train("vote", "broadcast", out=tmp_path, agents=100, envs=128, delay=100, message=1024)
