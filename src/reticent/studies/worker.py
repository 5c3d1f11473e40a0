"""A process that trains runs on one core or one GPU, and the study's handle on it.

A run in a study always has one device, so its result depends neither on the core count nor on Ray.
"""

import contextlib
import importlib.util
import os
import subprocess
import sys
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

from reticent.memory_limit import WORKER_COUNT_VARIABLE
from reticent.studies.jobs import Event, Job, WorkerLostError
from reticent.worker_process import WorkerProcess

# PJRT_NPROC is the size of XLA's thread pool.
SINGLE_CORE_VARIABLES = {
    "JAX_PLATFORMS": "cpu",
    "JAX_NUM_CPU_DEVICES": "1",
    "PJRT_NPROC": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
SAVE_TIMEOUT_SECONDS = 20
"""The time that a stopped worker has to finish its update and save. Slurm kills a job after 30 seconds."""


class LocalWorker:
    """A worker process, which starts with the first job and exits as soon as its parent does.

    Args:
        runs_directory: The parent of the run directories.
        gpu_id: The worker's `CUDA_VISIBLE_DEVICES`, or None to train on one CPU core.
    """

    def __init__(self, runs_directory: Path, gpu_id: str | None = None) -> None:
        self._runs_directory = runs_directory
        self._variables = SINGLE_CORE_VARIABLES if gpu_id is None else {"CUDA_VISIBLE_DEVICES": gpu_id}
        self._process: WorkerProcess | None = None

    def is_ready(self) -> bool:
        return True

    def run_job(self, job: Job, worker_count: int) -> Iterator[Event]:
        """Yield the events of `job`. Raise `WorkerLostError` if the process dies. A new job restarts it."""
        is_new_process = self._process is None
        variables = self._variables | {WORKER_COUNT_VARIABLE: str(worker_count)}
        process = self._process = self._process or WorkerProcess(_serve_jobs, variables)
        with contextlib.suppress(EOFError, OSError):
            if is_new_process:
                process.connection.send(self._runs_directory.absolute())
            process.connection.send(job)
            yield from iter(process.connection.recv, None)
            return
        exit_code = process.wait_for_exit()
        self.close()
        if exit_code < 0:
            raise WorkerLostError(f"the worker process was killed by signal {-exit_code}")
        raise WorkerLostError(f"the worker process exited with code {exit_code}")

    def close(self) -> None:
        """Let the process save its runs, and kill it. Another thread may be inside `run_job`."""
        process, self._process = self._process, None
        if process is not None:
            process.interrupt(SAVE_TIMEOUT_SECONDS)
            process.kill()


def get_gpu_ids() -> list[str]:
    """Return the IDs of the GPUs that JAX can use. A subprocess asks, so this one allocates no GPU memory."""
    if importlib.util.find_spec("jax_plugins") is None:
        return []
    script = "import jax; print(jax.local_device_count() if jax.default_backend() == 'gpu' else 0)"
    gpu_count = int(subprocess.check_output([sys.executable, "-P", "-c", script]))
    if visible_devices := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return visible_devices.split(",")[:gpu_count]
    return [str(index) for index in range(gpu_count)]


def _serve_jobs(connection: Connection) -> None:
    """Receive the runs directory, then run each job and reply with its events followed by None."""
    from reticent.studies.job_runner import JobRunner

    runner = JobRunner(connection.recv(), connection.send)
    while True:
        runner.run_job(connection.recv())
        connection.send(None)
