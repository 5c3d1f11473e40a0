"""The host's training loop: it calls the compiled updates, logs, saves, and handles interrupts and NaN."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import equinox as eqx

from reticent.errors import DivergedError, TaskError
from reticent.interrupts import defer_interrupt
from reticent.learning.metrics import UpdateMetrics
from reticent.learning.state import TrainState
from reticent.learning.trainer import MAX_UPDATES_PER_CALL
from reticent.runs.checkpoint import Checkpoint, save_checkpoint
from reticent.runs.directory import MetricsRow, RunDirectory
from reticent.runs.experiment import Experiment
from reticent.runs.loggers import ProgressCallback, TensorBoardLogger, TrainingProgress
from reticent.runs.resources import release_freed_memory

TARGET_SECONDS_PER_CALL = 2.0
"""The duration of one compiled call, and so the latency of logging and of Ctrl-C."""
TASK_METHOD_BY_QUANTITY = {"observation": "observe", "reward": "step"}
"""The method of a task that produces a quantity, for the message if it is not finite."""

type UpdateHandler = Callable[[RunDirectory, MetricsRow], bool]
"""Receives a run's directory and the metrics of one update, and returns whether training goes on."""


class StoppedByCallback(Exception):
    """A callback has stopped training. The run is saved, and can be resumed."""


@dataclass(frozen=True)
class Timing:
    """The timings of a training loop. The field names are keys of `summary.json`.

    Attributes:
        compile_seconds: Wall time before the first update.
        steps_per_second: Includes logging and saving, but not compilation. None if no update remained.
        processor_seconds: CPU time over the same period.
    """

    compile_seconds: float
    steps_per_second: float | None
    processor_seconds: float


class ActiveRun:
    """The state and the logs of one run in the loop. It resumes from its checkpoint if there is one.

    Args:
        experiment: Provides the trainer.
        directory: The run's directory. The caller holds its lock.
        seed: The run's seed.
    """

    def __init__(self, experiment: Experiment, directory: RunDirectory, seed: int) -> None:
        config = experiment.config
        self.directory = directory
        self.env = experiment.env
        self.trainer = experiment.trainer
        self.steps_per_update = config.training.batch_size
        has_checkpoint = directory.checkpoint.exists()
        from_parent = bool(config.training.start_from) and not has_checkpoint
        self.state = experiment.make_initial_state(seed, from_parent)
        if from_parent:
            self.save()  # After this, resuming does not need the parent run.
        elif has_checkpoint:
            checkpoint = Checkpoint(directory.checkpoint)
            checkpoint.validate_seed(seed)
            if not config.training.max_steps:
                checkpoint.discard_arrays("schedule.")  # An extension has a fixed length.
            if self.env.on_host:  # Its episodes restart, and another release may have had other metrics.
                checkpoint.discard_arrays("carry.")
                self.state = eqx.tree_at(lambda state: state.rollout_state, self.state, None)
            self.state = experiment.trainer.restore(checkpoint.load(self.state))
        self.update_count = int(self.state.update_count)
        directory.truncate_metrics(self.update_count)  # Rows may have been logged after the checkpoint.
        self.tensorboard = TensorBoardLogger(directory) if config.checkpointing.tensorboard else None

    @property
    def remaining_updates(self) -> int:
        """The updates left in the run. Under `max_steps`, more can be added."""
        return self.trainer.get_total_updates(self.state) - self.update_count

    def commit_updates(self, next_state: TrainState, metrics: Sequence[UpdateMetrics]) -> list[MetricsRow]:
        """Adopt `next_state`, log the `metrics` of the updates that led to it, and return their rows.

        Raises:
            DivergedError: If a quantity became NaN or infinite. The previous state is saved first.
        """
        rows: list[MetricsRow] = []
        for update_number, update_metrics in enumerate(metrics, self.update_count + 1):
            steps = update_number * self.steps_per_update
            if quantity := update_metrics.find_non_finite():
                checkpoint_message = self.save_last_valid_state()
                raise DivergedError(
                    f"Training stopped: {quantity} became NaN or infinite by step {steps:,}. "
                    f"{checkpoint_message}{self._format_source_location(quantity)}"
                )
            rows.append({"steps": steps} | update_metrics.to_dict())
        self.directory.append_metrics(rows)
        if self.tensorboard:
            self.tensorboard.log(rows)
        self.state = next_state
        self.update_count += len(rows)
        return rows

    def save(self) -> None:
        """Write the current state as the run's checkpoint."""
        save_checkpoint(self.directory.checkpoint, self.state)

    def save_last_valid_state(self) -> str:
        """Save the current state after an error, and return a sentence that says where."""
        self.save()
        steps = self.update_count * self.steps_per_update
        return f"{self.directory.checkpoint} holds the last good state, from step {steps:,}."

    def _format_source_location(self, quantity: str) -> str:
        task_method = TASK_METHOD_BY_QUANTITY.get(quantity)
        return "" if task_method is None else self.env.format_source_location(task_method)


def run_training_loop(
    experiment: Experiment,
    seeds: Mapping[RunDirectory, int],
    on_progress: ProgressCallback,
    on_update: UpdateHandler | None = None,
) -> tuple[list[TrainState], Timing]:
    """Train several seeds to the last update as one batch, and return their final states.

    Args:
        experiment: Provides the trainer.
        seeds: The seed of each run, by its directory. The caller holds their locks.
        on_progress: Called after each compiled call, with the rows of the first run.
        on_update: Called after each update of each run. Each compiled call is then one update.

    Raises:
        Interrupted: On Ctrl-C or SIGTERM, after every run is saved.
        StoppedByCallback: If `on_update` returns False, after every run is saved.
    """
    training = experiment.config.training
    setup_start_time = time.perf_counter() - experiment.compile_seconds
    experiment.compile_seconds = 0.0  # Later runs reuse the compiled code.
    runs = [ActiveRun(experiment, directory, seed) for directory, seed in seeds.items()]
    if any(run.remaining_updates for run in runs):
        _run_updates(experiment, runs, max_updates=0)  # Compile before the timer starts.
        release_freed_memory()

    start_time = last_save_time = time.perf_counter()
    start_cpu_time = time.process_time()
    steps_per_second = None
    completed_updates = 0
    updates_per_call = 1
    with defer_interrupt() as interrupt_event:
        while any(run.remaining_updates for run in runs):
            results = _run_updates(experiment, runs, updates_per_call)
            rows_by_run = [run.commit_updates(*result) for run, result in zip(runs, results, strict=True)]
            completed_updates += max(map(len, rows_by_run))
            slowest_run = max(runs, key=lambda run: (run.remaining_updates, run.update_count))
            steps = slowest_run.update_count * training.batch_size

            if on_update is not None:
                _notify_handler(on_update, runs, rows_by_run)
            is_interrupted = interrupt_event.is_set()
            is_save_due = time.perf_counter() - last_save_time >= experiment.config.checkpointing.save_every
            if is_interrupted or is_save_due or not slowest_run.remaining_updates:
                for run in runs:
                    run.save()
                last_save_time = time.perf_counter()
            if is_interrupted:
                raise runs[0].directory.make_interrupt_error(f"Saved at step {steps:,}.")

            updates_per_second = completed_updates / (time.perf_counter() - start_time)
            updates_per_call = max(
                1,
                min(
                    1 if on_update else MAX_UPDATES_PER_CALL,
                    int(TARGET_SECONDS_PER_CALL * updates_per_second),
                ),
            )
            steps_per_second = updates_per_second * training.batch_size
            total_steps = steps + slowest_run.remaining_updates * training.batch_size
            on_progress(TrainingProgress(steps, total_steps, steps_per_second, rows_by_run[0]))
    timing = Timing(start_time - setup_start_time, steps_per_second, time.process_time() - start_cpu_time)
    return [run.state for run in runs], timing


def _notify_handler(
    on_update: UpdateHandler, runs: Sequence[ActiveRun], rows_by_run: Sequence[list[MetricsRow]]
) -> None:
    """Pass each new row to `on_update`. If that raises or stops training, save every run first."""
    try:
        for run, rows in zip(runs, rows_by_run, strict=True):
            if not all(on_update(run.directory, row) for row in rows) and run.remaining_updates:
                raise StoppedByCallback
    except BaseException:
        for run in runs:
            run.save()
        raise


def _run_updates(
    experiment: Experiment, runs: Sequence[ActiveRun], max_updates: int
) -> list[tuple[TrainState, list[UpdateMetrics]]]:
    """Advance each run by up to `max_updates`, uncommitted. If the task fails, save all and re-raise."""
    update_counts = [min(max_updates, run.remaining_updates) for run in runs]
    try:
        return experiment.trainer.run_updates_batched([run.state for run in runs], update_counts)
    except TaskError as error:
        checkpoint_messages = [run.save_last_valid_state() for run in runs]
        raise type(error)("\n".join([str(error), *checkpoint_messages])) from None
