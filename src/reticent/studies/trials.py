"""Running the trials of a search: each is an ordinary run on a worker, which may be stopped early."""

import contextlib
import queue
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import optuna
from optuna.distributions import BaseDistribution
from optuna.trial import TrialState

from reticent.config.inputs import InputHashes
from reticent.config.run import RunConfig
from reticent.console import ProgressConsole
from reticent.errors import Interrupted, UsageError
from reticent.estimates import get_objective_name
from reticent.files import read_json
from reticent.runs.directory import RunDirectory
from reticent.studies.jobs import Event, RunEnded, format_error, make_job_settings
from reticent.studies.plan import hash_settings
from reticent.studies.scheduler import POLL_INTERVAL_SECONDS, WorkerProtocol

PRUNING_PERCENTS = 40, 60
"""The points of training at which a trial is compared with the others, by its last tenth of updates."""
MAX_CONSECUTIVE_FAILURES = 4


@dataclass
class _ActiveTrial:
    """A `trial` that trains into `directory` on `worker`, and the `pending_percents` of its pruning."""

    trial: optuna.Trial
    worker: WorkerProtocol
    directory: RunDirectory
    pending_percents: list[int] = field(default_factory=lambda: list(PRUNING_PERCENTS))
    is_pruned: bool = False


class TrialRunner:
    """Asks `study` for trials, trains them, and tells it their results.

    Args:
        study: Optuna's study.
        start: The config whose settings the trials replace. It is the first trial, within the search space.
        input_hashes: The hashes of its inputs.
        runs_directory: The parent of the trials' run directories.
        console: Receives a line for each trial.

    Attributes:
        last_error: The message of the last trial that failed.
    """

    def __init__(
        self,
        study: optuna.Study,
        start: RunConfig,
        input_hashes: InputHashes,
        runs_directory: Path,
        console: ProgressConsole,
    ) -> None:
        self.last_error = ""
        self._study = study
        self._start = start
        self._input_hashes = input_hashes
        self._runs_directory = runs_directory
        self._console = console
        self._events = queue.SimpleQueue[tuple[_ActiveTrial, Event]]()
        self._failure_count = 0

    def run_trials(
        self,
        workers: Sequence[WorkerProtocol],
        space: Mapping[str, optuna.distributions.FloatDistribution],
        trial_count: int,
        time_limit: float,
    ) -> None:
        """Keep `workers` busy with samples of `space`, until `trial_count` or `time_limit` is reached."""
        deadline = time.monotonic() + time_limit
        if not self._study.trials:
            values = self._start.to_dict()
            self._study.enqueue_trial(
                {
                    name: float(np.clip(float(str(values[name])), each.low, each.high))
                    for name, each in space.items()
                }
            )
        idle_workers = list(workers)
        try:
            while time.monotonic() < deadline and self._failure_count < MAX_CONSECUTIVE_FAILURES:
                states = TrialState.COMPLETE, TrialState.PRUNED, TrialState.RUNNING
                has_trials_left = len(self._study.get_trials(deepcopy=False, states=states)) < trial_count
                if not has_trials_left and len(idle_workers) == len(workers):
                    return
                if has_trials_left and (
                    worker := next((each for each in idle_workers if each.is_ready()), None)
                ):
                    idle_workers.remove(worker)
                    self._start_trial(worker, dict(space), len(workers))
                    continue
                with contextlib.suppress(queue.Empty):
                    active, event = self._events.get(timeout=POLL_INTERVAL_SECONDS)
                    if isinstance(event, RunEnded):
                        self._finish_trial(active, event.error)
                        idle_workers.append(active.worker)
                    else:
                        self._prune_if_behind(active, event.fraction)
        except KeyboardInterrupt:
            raise Interrupted("Stopped. Run the same command to resume the search.") from None
        finally:
            for worker in workers:
                worker.close()

    def _start_trial(
        self, worker: WorkerProtocol, space: dict[str, BaseDistribution], worker_count: int
    ) -> None:
        trial = self._study.ask(space)
        config = RunConfig.resolve(self._start.to_dict() | trial.params, saved=True)
        # Named by its settings, so that an interrupted trial resumes from its checkpoint.
        run_name = hash_settings(trial.params, trial.params)
        active = _ActiveTrial(trial, worker, RunDirectory(self._runs_directory / run_name))
        job = {run_name: make_job_settings(config, self._input_hashes)}

        def forward_events() -> None:
            ended = RunEnded(run_name, "The worker stopped.")
            try:
                for event in worker.run_job(job, worker_count):
                    if isinstance(event, RunEnded):
                        ended = event
                    else:
                        self._events.put((active, event))
            except Exception as error:
                ended = RunEnded(run_name, format_error(error))
            self._events.put((active, ended))

        threading.Thread(target=forward_events, daemon=True).start()

    def _prune_if_behind(self, active: _ActiveTrial, fraction: float) -> None:
        """Report the trial's training curve at the next pruning point, once it has passed that."""
        if active.is_pruned or not active.pending_percents or 100 * fraction < active.pending_percents[0]:
            return
        try:
            curves = active.directory.read_metrics()
        except UsageError:  # The row is being written, or a Ray worker has not sent the file yet.
            return
        percent, update_count = active.pending_percents[0], self._start.training.update_count
        end = max(1, update_count * percent // 100)
        curve = np.array(curves[get_objective_name(curves)])
        if len(curve) < end:
            return
        active.pending_percents.pop(0)
        window = curve[max(0, end - 1 - update_count // 10) : end]
        if np.isfinite(window).any():
            active.trial.report(float(np.nanmean(window)), percent)
            if active.trial.should_prune():
                active.is_pruned = True
                active.worker.close()

    def _finish_trial(self, active: _ActiveTrial, error: str | None) -> None:
        if error is None:
            summary = read_json(active.directory.summary)
            name = get_objective_name(summary)
            self._study.tell(active.trial, summary[name])
            outcome, self._failure_count = f"{name} {summary[name]:.4g}", 0
        elif active.is_pruned:
            self._study.tell(active.trial, state=TrialState.PRUNED)
            outcome = "pruned"
        else:
            self._study.tell(active.trial, state=TrialState.FAIL)
            outcome, self.last_error = f"failed: {error}", error
            self._failure_count += 1
        settings = ", ".join(f"{name} {value:.3g}" for name, value in active.trial.params.items())
        self._console.print(f"Trial {active.trial.number} ({settings}): {outcome}", soft_wrap=True)
