"""Workers on a Ray cluster. No file system is shared: a run's files are sent with its job and its events."""

import contextlib
import logging
import shutil
import socket
import tempfile
import threading
import urllib.parse
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import loky
import ray

from reticent.errors import UsageError, wrap_write_errors
from reticent.files import write_atomic
from reticent.interrupts import interrupt_on_sigterm
from reticent.runs.directory import RunDirectory
from reticent.studies.jobs import Event, Job, RunEnded, WorkerLostError
from reticent.studies.worker import SAVE_TIMEOUT_SECONDS, LocalWorker

type RunFiles = dict[str, bytes]
"""The content of each file of a run directory, by relative path."""

CONNECT_TIMEOUT_SECONDS = 5
READY_TIMEOUT_SECONDS = 1
CLOSE_TIMEOUT_SECONDS = SAVE_TIMEOUT_SECONDS + 5


class WorkerActor:
    """The Ray actor: a `LocalWorker` in a temporary directory on its node."""

    def __init__(self) -> None:
        self._temporary_directory = tempfile.TemporaryDirectory(prefix="reticent-")
        self._runs_directory = Path(self._temporary_directory.name)
        gpu_ids = ray.get_gpu_ids()
        self._worker = LocalWorker(self._runs_directory, str(gpu_ids[0]) if gpu_ids else None)
        self._events: Iterator[Event] = iter(())
        self._synced_mtimes: dict[str, int] = {}

    def get_version(self) -> str:
        return version("reticent")

    def start_job(self, job: Job, files_by_run: Mapping[str, RunFiles], worker_count: int) -> None:
        """Replace the previous job's run directories with `files_by_run`, and start `job`.

        At most `worker_count` workers, and one per core, share this node's memory.
        """
        for path in self._runs_directory.iterdir():
            shutil.rmtree(path)
        for run_name, files in files_by_run.items():
            write_run_files(self._runs_directory / run_name, files)
        self._events = self._worker.run_job(job, min(worker_count, loky.cpu_count()))
        self._synced_mtimes = dict.fromkeys(job, 0)

    def get_next_event(self) -> tuple[Event, RunFiles] | None:
        """Wait for the job's next event, or return None after the last.

        The event comes with its run's files if the run has ended or has a new checkpoint.
        """
        event = next(self._events, None)
        if event is None:
            return None
        return event, self._read_changed_run(event.run_name, has_ended=isinstance(event, RunEnded))

    def close(self) -> dict[str, RunFiles]:
        """Stop the worker, and return the files of the runs that it saved on stopping, by run name."""
        self._worker.close()
        files_by_run = {run_name: self._read_changed_run(run_name) for run_name in self._synced_mtimes}
        self._temporary_directory.cleanup()
        return files_by_run

    def _read_changed_run(self, run_name: str, has_ended: bool = False) -> RunFiles:
        """Return the run's files if it `has_ended` or has a new checkpoint, and otherwise none."""
        directory = RunDirectory(self._runs_directory / run_name)
        mtime = directory.checkpoint.stat().st_mtime_ns if directory.checkpoint.exists() else 0
        needs_sync = has_ended or mtime != self._synced_mtimes[run_name]
        self._synced_mtimes[run_name] = mtime
        return read_run_files(directory.path) if needs_sync else {}


class RayWorker:
    """The study's handle on a `WorkerActor`. If the actor dies, it takes no job until Ray starts another.

    Args:
        runs_directory: The parent of the run directories on this machine.
        gpu_count: The number of GPUs that the actor reserves, besides one CPU.
    """

    def __init__(self, runs_directory: Path, gpu_count: int) -> None:
        self._runs_directory = runs_directory
        self._actor_class = ray.remote(num_cpus=1, num_gpus=gpu_count)(WorkerActor)
        self._actor: Any = None  # Ray generates the methods of an actor handle at run time.
        self._write_lock = threading.Lock()  # `close` and `run_job` are called in different threads.

    def is_ready(self) -> bool:
        if self._actor is None:
            self._actor = self._actor_class.remote()
            self._version_ref = self._actor.get_version.remote()
        ready_refs, _ = ray.wait([self._version_ref], timeout=READY_TIMEOUT_SECONDS)
        return bool(ready_refs)

    def run_job(self, job: Job, worker_count: int) -> Iterator[Event]:
        """Yield the events of `job`, and copy its checkpoints and results to this machine."""
        try:
            node_version = ray.get(self._version_ref)
            if node_version != version("reticent"):
                raise UsageError(f"A Ray node has reticent {node_version}; expected {version('reticent')}.")
            files_by_run = {run_name: read_run_files(self._runs_directory / run_name) for run_name in job}
            ray.get(self._actor.start_job.remote(job, files_by_run, worker_count))
            while reply := ray.get(self._actor.get_next_event.remote()):
                event, files = reply
                self._write_run(event.run_name, files)
                yield event
        except (ray.exceptions.RayError, WorkerLostError) as error:
            self.close()
            reason = str(error).strip().splitlines()[-1]
            raise WorkerLostError(f"the Ray worker was lost: {reason}") from error

    def close(self) -> None:
        actor, self._actor = self._actor, None
        if actor is None:
            return
        try:
            has_started, _ = ray.wait([self._version_ref], timeout=0)
            if has_started:
                with contextlib.suppress(ray.exceptions.RayError):
                    for run_name, files in ray.get(
                        actor.close.remote(), timeout=CLOSE_TIMEOUT_SECONDS
                    ).items():
                        self._write_run(run_name, files)
        finally:
            ray.kill(actor)

    def _write_run(self, run_name: str, files: RunFiles) -> None:
        with self._write_lock:
            write_run_files(self._runs_directory / run_name, files)


@contextlib.contextmanager
def create_ray_workers(address: str, runs_directory: Path) -> Iterator[tuple[list[RayWorker], bool]]:
    """Yield one worker per GPU of a cluster, or else one per core, and whether they use GPUs.

    Args:
        address: `HOST:PORT` or `auto`. It is ignored if this process is already connected to Ray.
        runs_directory: The parent of the run directories on this machine.
    """
    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            _connect_to_cluster(address)
            stack.callback(ray.shutdown)
        resources = ray.cluster_resources()
        gpu_count = int(resources.get("GPU", 0))
        cpu_count = int(resources.get("CPU", 0))
        if cpu_count == 0:
            raise UsageError(f"The Ray cluster at {address} has no CPUs.")
        workers = [RayWorker(runs_directory, min(gpu_count, 1)) for _ in range(gpu_count or cpu_count)]
        yield workers, gpu_count > 0


def read_run_files(path: Path) -> RunFiles:
    """Read the run directory at `path`. The checkpoint is read first, so the metrics never end before it."""
    checkpoint = RunDirectory(path).checkpoint
    files = sorted(path.rglob("[!.]*"), key=lambda file: file != checkpoint)
    return {file.relative_to(path).as_posix(): file.read_bytes() for file in files if file.is_file()}


def write_run_files(path: Path, files: RunFiles) -> None:
    """Write `files` under `path`, in an order that leaves a resumable run if the process is killed."""
    directory = RunDirectory(path)
    write_order = {directory.config: -1, directory.checkpoint: 1, directory.summary: 2}
    if files:
        shutil.rmtree(directory.tensorboard, ignore_errors=True)
    for name in sorted(files, key=lambda name: write_order.get(path / name, 0)):
        with wrap_write_errors(path):
            (path / name).parent.mkdir(parents=True, exist_ok=True)
        write_atomic(path / name, files[name])


def _connect_to_cluster(address: str) -> None:
    try:
        # Check the port first, because Ray retries an unreachable address for many minutes.
        if address != "auto":
            url = urllib.parse.urlsplit(address if "://" in address else f"//{address}")
            socket.create_connection((url.hostname, url.port or 0), CONNECT_TIMEOUT_SECONDS).close()
        with interrupt_on_sigterm():  # On exit, this also removes the SIGTERM handler that Ray installs.
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise UsageError(f"Cannot join a Ray cluster at {address} (HOST:PORT, or auto): {error}") from error
