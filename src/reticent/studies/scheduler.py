"""Assignment of jobs to workers, local or remote, with retries when a worker dies."""

import collections
import queue
import threading
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from reticent.interrupts import interrupt_on_sigterm
from reticent.studies.jobs import Event, Job, RunEnded, RunProgress, WorkerLostError, format_error

MAX_ATTEMPTS = 3
"""The limit on a run's consecutive attempts, counted from the last one that advanced it."""
POLL_INTERVAL_SECONDS = 0.2


class WorkerProtocol(Protocol):
    """What the scheduler requires of a worker."""

    def is_ready(self) -> bool:
        """Return whether the worker can accept a job now. This may block for a second."""

    def run_job(self, job: Job, worker_count: int) -> Iterator[Event]:
        """Yield the events of `job`, or raise `WorkerLostError`. `worker_count` workers share the memory."""

    def close(self) -> None:
        """Stop the worker. The runs of its current job are saved first."""


class JobScheduler:
    """Keeps each worker on one seed group, whose code it has compiled.

    Once every group is claimed, an idle worker steals from the group with the most pending runs.

    Args:
        groups: The pending runs of each seed group.
        batch_seeds: Whether a job holds all pending runs of a group, rather than one.
    """

    def __init__(self, groups: Sequence[Job], batch_seeds: bool) -> None:
        self._pending_groups = [dict(group) for group in groups]
        self._unclaimed_groups = collections.deque(self._pending_groups)
        self._batch_seeds = batch_seeds
        self._failure_counts = collections.Counter[str]()
        self._max_fractions = collections.defaultdict[str, float](float)
        self._worker_count = 0
        self._failed_worker_count = 0
        self._events = queue.SimpleQueue[Event]()
        self._lock = threading.Lock()
        self._stopped = threading.Event()

    def run_jobs(self, workers: Sequence[WorkerProtocol]) -> Generator[Event]:
        """Yield events until every run has ended. `workers` are closed then, or when the generator is."""
        remaining_count = sum(map(len, self._pending_groups))
        self._worker_count = len(workers)
        with interrupt_on_sigterm():
            try:
                for worker in workers:
                    threading.Thread(target=self._run_worker_loop, args=[worker], daemon=True).start()
                while remaining_count > 0:
                    event = self._events.get()
                    yield event
                    if isinstance(event, RunEnded):
                        remaining_count -= 1
            finally:
                self._stopped.set()
                # In parallel, because each worker may take seconds to save.
                with ThreadPoolExecutor(max(len(workers), 1)) as executor:
                    for worker in workers:
                        executor.submit(worker.close)

    def _run_worker_loop(self, worker: WorkerProtocol) -> None:
        group: Job = {}
        while not self._stopped.is_set():
            job: Job = {}
            try:
                can_start_job = any(self._pending_groups) and worker.is_ready()
            except Exception as error:
                self._remove_worker(error)
                return
            if can_start_job:
                with self._lock:
                    group = group or self._claim_group()
                    run_names = list(group) if self._batch_seeds else list(group)[:1]
                    job = {run_name: group.pop(run_name) for run_name in run_names}
            if job:
                self._run_job(worker, job, group)
            else:
                self._stopped.wait(POLL_INTERVAL_SECONDS)

    def _remove_worker(self, error: Exception) -> None:
        """Count a worker that raised `error` outside a job. If it was the last, the pending runs fail."""
        with self._lock:
            self._failed_worker_count += 1
            if self._failed_worker_count < self._worker_count:
                return
        for group in self._pending_groups:
            for run_name in group:
                self._events.put(RunEnded(run_name, f"No worker is available: {format_error(error)}"))

    def _record_progress(self, progress: RunProgress) -> None:
        """Reset the run's failure count, if it has advanced beyond all of its earlier attempts."""
        if progress.fraction > self._max_fractions[progress.run_name]:
            self._max_fractions[progress.run_name] = progress.fraction
            self._failure_counts[progress.run_name] = 0

    def _claim_group(self) -> Job:
        if self._unclaimed_groups:
            return self._unclaimed_groups.popleft()
        return max(self._pending_groups, key=len)

    def _run_job(self, worker: WorkerProtocol, job: Job, group: Job) -> None:
        """Forward the events of `job`. If `worker` dies, return the unfinished runs to `group`."""
        unfinished_runs = dict(job)
        try:
            for event in worker.run_job(job, self._worker_count):
                if isinstance(event, RunEnded):
                    del unfinished_runs[event.run_name]
                else:
                    self._record_progress(event)
                self._events.put(event)
        except WorkerLostError as error:
            for run_name, settings in unfinished_runs.items():
                self._failure_counts[run_name] += 1
                if self._failure_counts[run_name] < MAX_ATTEMPTS:
                    with self._lock:
                        group[run_name] = settings
                else:
                    self._events.put(RunEnded(run_name, f"Failed after {MAX_ATTEMPTS} attempts: {error}."))
        except Exception as error:
            for run_name in unfinished_runs:
                self._events.put(RunEnded(run_name, format_error(error)))
