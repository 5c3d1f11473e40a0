"""Studies end to end: interruption, worker failures, batching, relocation, and Ray."""

import contextlib
import json
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pytest
from fixtures import tasks as fixture_tasks

import reticent
from reticent.files import lock_directory
from reticent.studies.job_runner import JobRunner
from reticent.studies.jobs import RunEnded
from reticent.studies.plan import read_plan

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="runs are bit-exact only on a CPU")
UPDATE_COUNT = 300
STUDY_TOML = f"""
tasks = ["vote"]
methods = ["random"]
seeds = [0, 1, 2]
steps = {8 * 7 * UPDATE_COUNT}
agents = 3
envs = 8
minibatches = 2
rollout = 7
hidden = 8
episodes = 50
save_every = 0
"""
# `ray start --address` replaces the loopback address with the machine's own, and `Cluster` keeps it.
# The arguments are the directory for Ray's sockets, and the second node's TMPDIR.
RAY_CLUSTER_SCRIPT = """
import json, os, signal, sys
import psutil
from ray.cluster_utils import Cluster

node_options = dict(node_ip_address="127.0.0.1", num_cpus=1, num_gpus=0, object_store_memory=80_000_000)
cluster = Cluster()
cluster.add_node(temp_dir=sys.argv[1], include_dashboard=False, **node_options)
head_processes = psutil.Process().children()
os.environ["TMPDIR"] = sys.argv[2]
cluster.add_node(**node_options)
second_node_pids = [child.pid for child in psutil.Process().children() if child not in head_processes]
print(json.dumps([cluster.address, second_node_pids]), flush=True)
signal.pause()
"""


class ReferenceStudy(NamedTuple):
    source: Path
    output_directory: Path


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """A study that ran to completion on one worker, without interruption."""
    directory = tmp_path_factory.mktemp("reference")
    study = ReferenceStudy(directory / "study.toml", directory / "out")
    study.source.write_text(STUDY_TOML)
    result = reticent.study(study.source, out=study.output_directory, workers=1, progress=False)
    assert (result["to_do"], result["failed"], result["rows"][0]["seeds"]) == (3, {}, 3)
    return study


def start_study(source, output_directory, *flags, **variables):
    """Start `reticent study` in its own process group, with the extra environment `variables`."""
    return subprocess.Popen(
        [sys.executable, "-m", "reticent", "study", source, "--out", output_directory, "--json", *flags],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | variables,
        process_group=0,
    )


def wait_until(condition, process):
    """Poll `condition`, and fail if `process` exits first."""
    while not condition():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)


def count_checkpoints(output_directory):
    return len(list(output_directory.glob("runs/*/checkpoint.safetensors")))


def read_rewards(output_directory):
    paths = sorted(output_directory.glob("records/*.json"))
    return [json.loads(path.read_bytes())["summary"]["reward"] for path in paths]


def assert_same_runs(expected_directory, actual_directory):
    paths = [
        *expected_directory.glob("runs/*/checkpoint.safetensors"),
        *expected_directory.glob("runs/*/metrics.csv"),
    ]
    assert len(paths) == 6
    for path in paths:
        assert (actual_directory / path.relative_to(expected_directory)).read_bytes() == path.read_bytes(), (
            path
        )
    expected_rewards = read_rewards(expected_directory)
    assert read_rewards(actual_directory) == expected_rewards
    assert len(set(expected_rewards)) == 3


def get_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def kill_process_tree(pid):
    psutil = pytest.importorskip("psutil")
    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in [*root.children(recursive=True), root]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def test_study_resumes_to_identical_results_after_sigkill(reference, tmp_path):
    process = start_study(reference.source, tmp_path, "--workers=1")
    wait_until(lambda: count_checkpoints(tmp_path) == 2, process)
    process.kill()
    process.communicate(timeout=30)  # This also waits for the worker, which inherits stderr.
    [summary_path] = tmp_path.glob("runs/*/summary.json")
    expected_summary = summary_path.read_bytes()
    # The signal may have arrived between the end of a run and the writing of its record.
    record_count = len(list(tmp_path.glob("records/*.json")))
    assert (
        reticent.study(reference.source, out=tmp_path, workers=2, progress=False)["to_do"] == 3 - record_count
    )
    assert summary_path.read_bytes() == expected_summary
    assert_same_runs(reference.output_directory, tmp_path)


def test_ctrl_c_stops_study_and_workers_without_traceback(reference, tmp_path):
    process = start_study(reference.source, tmp_path, "--workers=1")
    wait_until(lambda: count_checkpoints(tmp_path) > 0, process)
    os.killpg(process.pid, signal.SIGINT)
    _, stderr = process.communicate(timeout=30)
    assert process.returncode == 130
    assert "same command to resume" in stderr
    assert "Traceback" not in stderr


@pytest.mark.slow
def test_sigterm_saves_the_active_run_of_a_study(tmp_path):
    source = tmp_path / "study.toml"
    source.write_text(re.sub(r"steps = \d+", 'steps = "1G"', STUDY_TOML).replace("every = 0", "every = 3600"))
    process = start_study(source, tmp_path / "out", "--workers=1")
    wait_until(lambda: any(tmp_path.glob("out/runs/*/metrics.csv")), process)
    process.terminate()
    _, stderr = process.communicate(timeout=60)
    assert (process.returncode, count_checkpoints(tmp_path / "out")) == (130, 1)
    assert "same command to resume" in stderr
    assert "Traceback" not in stderr


@pytest.mark.slow
def test_killed_worker_is_restarted_and_resumes_to_identical_results(reference, tmp_path):
    psutil = pytest.importorskip("psutil")
    process = start_study(reference.source, tmp_path, "--workers=1")
    wait_until(lambda: count_checkpoints(tmp_path) > 0, process)
    [worker] = psutil.Process(process.pid).children()
    worker.kill()
    _, stderr = process.communicate(timeout=400)
    assert process.returncode == 0, stderr
    assert_same_runs(reference.output_directory, tmp_path)


def test_run_that_reuses_compiled_code_matches_standalone_training(reference, tmp_path):
    last_run_path = max(reference.output_directory.glob("runs/*"))
    run = reticent.train(config=last_run_path / "config.toml", out=tmp_path, progress=False)
    study_rewards = reticent.load(last_run_path).metrics["reward"]
    np.testing.assert_allclose(run.metrics["reward"][:20], study_rewards[:20], atol=1e-4)


@pytest.mark.slow
def test_batched_seeds_match_unbatched_runs_when_starting_from_different_updates(reference, tmp_path):
    job = {
        name: config.to_dict() for name, config in read_plan(str(reference.source), quick=False).runs.items()
    }
    trained_run_path = shutil.copytree(min(reference.output_directory.glob("runs/*")), tmp_path / min(job))
    (trained_run_path / "summary.json").unlink()
    events = []
    JobRunner(tmp_path, events.append).run_job(job)
    assert [event.error for event in events if isinstance(event, RunEnded)] == [None] * 3
    # Each progress report has an event for all three runs, so they were one batch.
    assert [event.run_name for event in events[:3]] == list(job)
    for run_name in job:
        batched_rewards = reticent.load(tmp_path / run_name).metrics["reward"]
        unbatched_rewards = reticent.load(reference.output_directory / "runs" / run_name).metrics["reward"]
        assert len(batched_rewards) == UPDATE_COUNT
        np.testing.assert_allclose(batched_rewards[:20], unbatched_rewards[:20], atol=1e-4)


def test_study_resumes_from_records_alone_and_rejects_changed_settings(reference, tmp_path):
    output_directory = tmp_path / "out"
    shutil.copytree(
        reference.output_directory, output_directory, ignore=shutil.ignore_patterns("runs", "report")
    )
    assert reticent.study(reference.source, out=output_directory, progress=False)["to_do"] == 0
    expected_table = (reference.output_directory / "report" / "results.csv").read_bytes()
    assert (output_directory / "report" / "results.csv").read_bytes() == expected_table
    record_path = min(output_directory.glob("records/*.json"))
    record_path.write_text(record_path.read_text().replace('"clip": 0.2', '"clip": 0.3'))
    with pytest.raises(reticent.UsageError, match=r"has clip = 0\.3, but the study now specifies 0\.2"):
        reticent.study(reference.source, out=output_directory, progress=False)


def test_study_rejects_locked_or_nonempty_output_directory(reference):
    with lock_directory(reference.output_directory):
        _, stderr = start_study(reference.source, reference.output_directory).communicate()
        assert "Another process" in stderr
    with pytest.raises(reticent.UsageError, match="not an empty directory"):
        reticent.study(reference.source, out=reference.source.parent)


def test_failed_run_is_reported_with_its_error_and_other_runs_continue(tmp_path):
    products = f"""
[[product]]
tasks = ['{fixture_tasks.__file__}:InvalidTask']
args.fault = 'raises'
seeds = [0]
[[product]]
seeds = [0]
"""
    (tmp_path / "study.toml").write_text(STUDY_TOML + products)
    process = start_study(tmp_path / "study.toml", tmp_path / "out", "--workers=1")
    stdout, _ = process.communicate()
    result = json.loads(stdout)
    [error_message] = result["failed"].values()
    assert process.returncode == 1
    assert "step raised KeyError" in error_message
    assert len(result["rows"]) == 1
    assert "step raised KeyError" in Path(result["report"]).read_text()


@pytest.mark.slow
def test_run_that_hangs_on_the_device_fails_and_its_worker_is_replaced(tmp_path):
    products = f"""
[[product]]
tasks = ['{fixture_tasks.__file__}:InvalidTask']
args.fault = 'rare loop'
timeout = 4
steps = 1_000_000
seeds = [0]
[[product]]
seeds = [0]
"""
    (tmp_path / "study.toml").write_text(STUDY_TOML + products)
    result = reticent.study(tmp_path / "study.toml", out=tmp_path / "out", workers=1, progress=False)
    [error_message] = result["failed"].values()
    assert "did not return" in error_message
    assert [row["task"] for row in result["rows"]] == ["vote"]


def test_study_rejects_unreachable_ray_address_immediately(reference, tmp_path):
    pytest.importorskip("ray")
    with pytest.raises(reticent.UsageError, match="Cannot join a Ray cluster"):
        reticent.study(reference.source, out=tmp_path / "out", ray=f"127.0.0.1:{get_free_port()}")
    assert not (tmp_path / "out").exists()


def test_study_gives_identical_results_after_losing_a_ray_node(reference, tmp_path):
    pytest.importorskip("ray")
    pytest.importorskip("psutil")
    ray_variables = {
        "RAY_USAGE_STATS_ENABLED": "0",
        # Without this, Ray replaces the loopback address with the machine's own.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }
    head_directory, second_node_directory = tmp_path / "head", tmp_path / "second"
    (head_directory / "ray").mkdir(parents=True)  # `Cluster` writes its address to TMPDIR/ray.
    second_node_directory.mkdir()
    # Without this file in HOME, Ray queries cloud metadata hosts, even with usage statistics disabled.
    (head_directory / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    cluster_variables = ray_variables | {"TMPDIR": str(head_directory), "HOME": str(head_directory)}
    output_directory = tmp_path / "out"

    def find_checkpoints_from_second_node():
        run_names = [path.name for path in second_node_directory.glob("reticent-*/*")]
        paths = [output_directory / "runs" / run_name / "checkpoint.safetensors" for run_name in run_names]
        return [path for path in paths if path.exists()]

    # Ray's Unix sockets need a shorter path than `tmp_path`.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as socket_directory:
        command = [sys.executable, "-c", RAY_CLUSTER_SCRIPT, socket_directory, second_node_directory]
        cluster = subprocess.Popen(
            command, env=os.environ | cluster_variables, stdout=subprocess.PIPE, text=True
        )
        try:
            address, second_node_pids = json.loads(cluster.stdout.readline())
            assert address.startswith("127.0.0.1:")
            process = start_study(reference.source, output_directory, f"--ray={address}", **ray_variables)
            wait_until(find_checkpoints_from_second_node, process)
            for pid in second_node_pids:
                kill_process_tree(pid)
            assert not find_checkpoints_from_second_node()[0].with_name("summary.json").exists()
            stdout, stderr = process.communicate(timeout=400)
            assert process.returncode == 0, stderr
        finally:
            kill_process_tree(cluster.pid)
            cluster.communicate()
    assert json.loads(stdout)["workers"] == 2
    assert_same_runs(reference.output_directory, output_directory)
