"""Training inside a worker process, which compiles once for all seeds of a group."""

import os
import time
from collections.abc import Callable
from pathlib import Path

import jax

from reticent.config.detection import copy_detected_settings
from reticent.config.fields import SettingValues
from reticent.config.inputs import InputHashes, hash_inputs, list_changed_inputs
from reticent.config.run import PROVENANCE, RunConfig
from reticent.errors import DeviceTimeoutError, UsageError
from reticent.objects import import_objects
from reticent.runs.detection import detect_task_settings
from reticent.runs.directory import RunDirectory
from reticent.runs.experiment import Experiment
from reticent.runs.finalize import train_batch_to_completion
from reticent.runs.input_history import InputHistory
from reticent.runs.loggers import TrainingProgress
from reticent.runs.resources import release_freed_memory
from reticent.runs.run import Run
from reticent.studies.jobs import OBJECTS_KEY, Event, Job, RunEnded, RunProgress, format_error


class JobRunner:
    """Runs jobs, and keeps the compiled code of the most recent group.

    Args:
        runs_directory: The parent of the run directories.
        emit_event: Receives each event.
    """

    def __init__(self, runs_directory: Path, emit_event: Callable[[Event], None]) -> None:
        self._runs_directory = runs_directory
        self._emit_event = emit_event
        self._experiment: Experiment | None = None
        self._planned_config: RunConfig | None = None

    def run_job(self, job: Job) -> None:
        """Train the runs of `job` as one batch. If that fails, retry each alone, to isolate the failure."""
        error_message = None
        try:
            self._train_runs(job)
        except DeviceTimeoutError as error:
            for run_name in job:
                self._emit_event(RunEnded(run_name, str(error)))
            os._exit(1)  # Only the end of the process frees the device.
        except Exception as error:
            error_message = format_error(error)
        for run_name, settings in job.items():
            if error_message is not None and len(job) > 1:
                self.run_job({run_name: settings})
            else:
                self._emit_event(RunEnded(run_name, error_message))

    def _train_runs(self, job: Job) -> None:
        def emit_progress(progress: TrainingProgress) -> None:
            for run_name in job:
                self._emit_event(RunProgress(run_name, progress.fraction))

        start_time = time.perf_counter()
        pending_configs = {}
        for run_name, settings in job.items():
            directory = RunDirectory(self._runs_directory / run_name)
            if not directory.summary.exists():
                pending_configs[directory] = RunConfig.resolve(settings)
        if not pending_configs:
            return
        input_hashes = _load_planned_inputs(next(iter(job.values())))
        experiment = self._get_experiment(next(iter(pending_configs.values())))
        runs = [
            _open_or_create_run(directory, copy_detected_settings(experiment.config, config), input_hashes)
            for directory, config in pending_configs.items()
        ]
        # JAX cannot batch calls to simulators on the host.
        batches = [[run] for run in runs] if experiment.env.on_host else [runs]
        for batch in batches:
            train_batch_to_completion(batch, experiment, emit_progress, start_time)

    def _get_experiment(self, config: RunConfig) -> Experiment:
        """Return the cached experiment if `config` differs from it only in the seed, else replace it."""
        if self._experiment is None or self._planned_config != config.without_seed():
            self._experiment = None
            jax.clear_caches()
            release_freed_memory()
            experiment = Experiment(detect_task_settings(config))
            experiment.check()
            self._experiment = experiment
            self._planned_config = config.without_seed()
        return self._experiment


def _load_planned_inputs(settings: SettingValues) -> InputHashes:
    """Register the objects and hash the files that `settings` name. Those must be the planned ones."""
    provenance = settings.get(PROVENANCE, {})
    assert isinstance(provenance, dict)
    import_objects(provenance.get(OBJECTS_KEY, {}))
    input_hashes = hash_inputs(settings)
    if names := list_changed_inputs(InputHistory.from_provenance(provenance).hashes, input_hashes):
        raise UsageError(
            f"The files of {names[0]}={settings[names[0]]} differ from those with which the study started. "
            "Run the study again to train on the new version."
        )
    return input_hashes


def _open_or_create_run(directory: RunDirectory, config: RunConfig, input_hashes: InputHashes) -> Run:
    if not directory.config.exists():
        directory = RunDirectory.create(config, directory.path, input_hashes)
    return Run(directory, config)
