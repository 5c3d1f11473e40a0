"""Training a run to completion, and writing its final results."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Sequence

import equinox as eqx

from reticent.agents.policy import Policy
from reticent.analysis.behavior import summarize_behavior
from reticent.analysis.calibration import recalibrate_offsets
from reticent.analysis.frontier import BudgetExceededError
from reticent.analysis.summary import summarize_episodes
from reticent.errors import Interrupted
from reticent.files import write_atomic, write_json
from reticent.learning.sharding import RngStream
from reticent.learning.state import TrainState
from reticent.runs import results
from reticent.runs.checkpoint import save_checkpoint
from reticent.runs.directory import MetricsRow, RunDirectory
from reticent.runs.experiment import Experiment
from reticent.runs.loggers import ProgressCallback, UpdateCallback, open_progress_bar
from reticent.runs.loop import StoppedByCallback, Timing, UpdateHandler, run_training_loop
from reticent.runs.run import Run
from reticent.runs.status import RunStatus
from reticent.runs.wandb_logger import open_wandb_logger


def train_to_completion(
    run: Run,
    show_progress: bool,
    start_time: float,
    is_resumed: bool = False,
    callbacks: Sequence[UpdateCallback] = (),
) -> None:
    """Train a run from its checkpoint to the last update, and finalize it. A complete run is unchanged.

    Args:
        run: The run to train.
        show_progress: Whether to show progress on stderr.
        start_time: The `time.perf_counter()` from which `wall_seconds` counts.
        is_resumed: Whether the run has yet to load its inputs, which may have changed since it was created.
        callbacks: Called after each update. If one stops training, the run is saved but not finalized.
    """
    directory = run.directory
    # Checked before locking too, since a complete run's directory may be read-only.
    if directory.summary.exists():
        return
    try:
        with directory.lock():
            if directory.summary.exists():
                return
            if is_resumed:
                _record_inputs(run)
            with run.experiment as experiment, _open_update_handler([run], callbacks) as on_update:
                heading = f"Training {run.config.title} with {experiment.device_description}, into {run.path}"
                seeds = {directory: run.read_training_seed()}
                with open_progress_bar(heading, experiment.env.final_metrics, show_progress) as on_progress:
                    [state], timing = run_training_loop(experiment, seeds, on_progress, on_update)
                finalize_run(run, state, timing, start_time)
                del experiment.trainer  # A program may keep many runs, but not all of their compiled code.
    except StoppedByCallback:
        return
    except Interrupted:
        raise
    except KeyboardInterrupt:
        raise directory.make_interrupt_error("Stopped.") from None


def train_batch_to_completion(
    runs: Sequence[Run], experiment: Experiment, on_progress: ProgressCallback, start_time: float
) -> None:
    """Train several runs as one batch, and finalize each.

    Args:
        runs: Incomplete runs that differ only in their seeds.
        experiment: The experiment of any of them. All share its compiled code.
        on_progress: Receives the progress of the batch.
        start_time: The `time.perf_counter()` from which `wall_seconds` counts.
    """
    with experiment, contextlib.ExitStack() as locks:
        for run in runs:
            locks.enter_context(run.directory.lock())
            run.experiment = experiment
        seeds = {run.directory: run.read_training_seed() for run in runs}
        on_update = locks.enter_context(_open_update_handler(runs, ()))
        states, timing = run_training_loop(experiment, seeds, on_progress, on_update)
        training_seconds = time.perf_counter() - start_time
        for run, state in zip(runs, states, strict=True):
            # A run's wall time includes the shared training, but not the finalization of the others.
            finalize_run(run, state, timing, time.perf_counter() - training_seconds)


def finalize_run(run: Run, state: TrainState, timing: Timing, start_time: float) -> None:
    """Evaluate a trained run and write its results. `summary.json` comes last, and marks it as complete.

    Args:
        run: The run. The caller holds its lock.
        state: The state after the last update.
        timing: The timings of the training loop.
        start_time: The `time.perf_counter()` from which `wall_seconds` counts.
    """
    from reticent.plots.curves import plot_curves

    experiment = run.experiment
    policy = state.networks.policy
    steps = int(state.update_count) * run.config.training.batch_size
    status = RunStatus(trained_steps=steps, total_steps=steps, finished=True)
    run.directory.mark_frontier_unfinished()
    if run.config.method_spec.trains_all_budgets:
        policy = _save_calibrated_frontier(run, state, status)

    evaluation_config = run.resolve_budget(run.config.for_final_evaluation({}), run.read_snapshot())
    with experiment:
        evaluation_experiment = experiment.with_config(evaluation_config)
        policy = results.apply_budget(policy, evaluation_config)
        result = results.evaluate_policy(evaluation_experiment, policy, evaluation_config)
    summary = summarize_episodes(result, evaluation_experiment.env)

    assert result.behavior is not None
    behavior = summarize_behavior(result.behavior, result.episode_stats, experiment.env)
    write_json(run.directory.behavior, behavior.to_dict(), indent=None)

    budget = results.get_numeric_budget(evaluation_config)
    title = results.format_plot_title(run.config, status)
    curves_png = plot_curves(
        run.metrics, summary, budget, experiment.scripted_baselines, experiment.env, title
    )
    write_atomic(run.directory.curves, curves_png)

    summary_values = {
        **results.flatten_evaluation(summary, evaluation_config, status),
        "steps": steps,
        **dataclasses.asdict(timing),
        "wall_seconds": time.perf_counter() - start_time,
        "devices": experiment.device_description,
    }
    write_json(run.directory.summary, summary_values)


@contextlib.contextmanager
def _open_update_handler(
    runs: Sequence[Run], callbacks: Sequence[UpdateCallback]
) -> Iterator[UpdateHandler | None]:
    """Yield a handler that calls `callbacks` and each run's W&B logger, or None if there are none."""
    with contextlib.ExitStack() as stack:
        runs_by_directory = {run.directory: run for run in runs}
        loggers = {
            run.directory: [stack.enter_context(open_wandb_logger(run))]
            for run in runs
            if run.config.checkpointing.wandb
        }

        def handle_update(directory: RunDirectory, row: MetricsRow) -> bool:
            run = runs_by_directory[directory]
            results = [callback(run, dict(row)) for callback in (*loggers.get(directory, []), *callbacks)]
            return all(result is None or result for result in results)

        yield handle_update if loggers or callbacks else None


def _record_inputs(run: Run) -> None:
    """Record the inputs on which `run` goes on training. The caller holds its lock."""
    trained_steps = run.read_snapshot().status.trained_steps if run.directory.checkpoint.exists() else 0
    run.directory.record_inputs(run.config, trained_steps)


def _save_calibrated_frontier(run: Run, state: TrainState, status: RunStatus) -> Policy:
    """Measure and save the frontier of a budget-conditioned policy, and return the policy.

    If it is uncalibrated, or its usage exceeds any budget, it is first calibrated and checkpointed.
    """
    config, experiment = run.config, run.experiment
    policy = state.networks.policy
    is_improving = run.is_improving(status)
    frontier = None
    if not config.method_spec.calibrates_after_training:
        with contextlib.suppress(BudgetExceededError):
            frontier = results.measure_policy_frontier(
                experiment, policy, config, is_improving, enforce_budgets=policy.has_budget_gate
            )
    if frontier is None:
        evaluator = experiment.get_evaluator(config, experiment.default_episode_count, RngStream.FRONTIER)
        policy = recalibrate_offsets(evaluator, policy, config.training.seed, status.trained_steps)
        calibrated_state = eqx.tree_at(lambda node: node.networks.policy, state, policy)
        save_checkpoint(run.directory.checkpoint, calibrated_state)
        frontier = results.measure_policy_frontier(experiment, policy, config, is_improving)
    results.save_frontier(frontier, run.directory, config, status, overrides={})
    return policy
