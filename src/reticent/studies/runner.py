"""Execution of a study: find the pending runs, train them on workers, and store their records."""

import contextlib
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import loky

from reticent.config.detection import copy_detected_settings, is_legacy_config
from reticent.config.fields import SettingValues
from reticent.config.inputs import shorten_paths, shorten_paths_in_text
from reticent.config.run import RunConfig
from reticent.config.tasks import TASKS
from reticent.config.training import CheckpointSettings
from reticent.errors import Interrupted, UsageError, require_extra, wrap_write_errors
from reticent.files import lock_directory, require_empty_directory, write_json
from reticent.reports.collection import StudyDirectory
from reticent.runs.directory import RunDirectory
from reticent.runs.trust import trust_own_code
from reticent.studies.adoption import adopt_stored_runs
from reticent.studies.jobs import Event, Job, RunEnded, make_job_settings
from reticent.studies.plan import StudyPlan
from reticent.studies.progress import StudyProgress
from reticent.studies.scheduler import JobScheduler, WorkerProtocol
from reticent.studies.stored_defaults import keep_stored_defaults, read_saved_config
from reticent.studies.worker import LocalWorker, get_gpu_ids


def execute_study(
    plan: StudyPlan,
    directory: StudyDirectory,
    ray_address: str | None,
    max_workers: int | None,
    dry_run: bool,
    show_progress: bool,
) -> dict[str, Any]:
    """Train the pending runs of a study, write its report, and return the result of `reticent.study`.

    Args:
        plan: The study.
        directory: The output directory: new, empty, or that of an earlier call.
        ray_address: The Ray cluster to train on, or None to train on this machine.
        max_workers: The maximum worker count. None means one per GPU, or else one per core.
        dry_run: Whether to return after printing the plan, without writing anything.
        show_progress: Whether to print the plan and the progress on stderr.
    """
    start_time = time.perf_counter()
    for group in plan.groups:
        group.first_config.checkpointing.require_extras()
    if not directory.index.exists():
        require_empty_directory(directory.path)
    with contextlib.ExitStack() as stack:
        workers, uses_gpus = stack.enter_context(create_workers(directory.runs, ray_address, max_workers))
        if not dry_run:
            with wrap_write_errors(directory.path):
                directory.path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(lock_directory(directory.path))
        plan = keep_stored_defaults(adopt_stored_runs(plan, directory), directory)
        pending_runs = {
            name for name, config in plan.runs.items() if not _is_run_complete(directory, name, config)
        }
        if ray_address is not None:
            from reticent.studies.ray_inputs import require_inputs_on_nodes

            require_inputs_on_nodes(config for name, config in plan.runs.items() if name in pending_runs)
        workers = workers[: len(pending_runs)]
        progress = StudyProgress(plan, pending_runs, show_progress)
        progress.print_plan(len(workers), uses_gpus)
        result = {
            "study": plan.title,
            "path": str(directory.path),
            "runs": len(plan.runs),
            "to_do": len(pending_runs),
            "workers": len(workers),
            "estimated_seconds": progress.estimate_seconds(len(workers)),
        }
        if dry_run:
            return result

        for group in plan.groups:
            trust_own_code(group.first_config.to_dict())
        scheduler = JobScheduler(_get_pending_groups(plan, pending_runs, directory), batch_seeds=uses_gpus)
        try:
            with contextlib.closing(scheduler.run_jobs(workers)) as events:
                run_seconds = _record_events(events, plan, directory, progress)
        except KeyboardInterrupt:
            raise Interrupted("Stopped. Run the same command to resume the study.") from None
        from reticent.reports.html import write_report

        result |= write_report(directory.path, None)
    return result | {"run_seconds": run_seconds, "wall_seconds": time.perf_counter() - start_time}


def _get_pending_groups(plan: StudyPlan, pending_runs: set[str], directory: StudyDirectory) -> list[Job]:
    """Return the jobs of `pending_runs`. A task with legacy runs keeps their definition in every run."""
    saved_configs = (
        (config.task, read_saved_config(directory, name))
        for name, config in plan.runs.items()
        if config.task not in TASKS
    )
    overrides: dict[str, SettingValues] = {
        task: {"detected": {}} for task, config in saved_configs if config and is_legacy_config(config)
    }
    groups = [
        {
            name: make_job_settings(config, group.input_hashes) | overrides.get(config.task, {})
            for name, config in group.runs.items()
            if name in pending_runs
        }
        for group in plan.groups
    ]
    return [group for group in groups if group]


def _record_events(
    events: Iterable[Event], plan: StudyPlan, directory: StudyDirectory, progress: StudyProgress
) -> float:
    """Store each finished run's record and each failure. Return the sum of the runs' wall times."""
    from reticent.reports.record import build_run_record

    failed: dict[str, str] = {}
    groups = [
        {"name": group.name, "runs": list(group.runs), "inputs": group.input_hashes} for group in plan.groups
    ]
    index = {"title": plan.title, "rows": groups, "adopted": plan.adopted_names}

    def write_index() -> None:
        write_json(directory.index, index | {"failed": failed}, indent=1)

    write_index()
    with wrap_write_errors(directory.path):
        directory.records.mkdir(exist_ok=True)
    run_seconds = 0.0
    with progress.track_progress() as handle_event:
        for event in events:
            match event:
                case RunEnded(run_name, None):
                    record = build_run_record(RunDirectory(directory.runs / run_name))
                    write_json(directory.get_record_path(run_name), record.to_dict(), indent=None)
                    run_seconds += record.get_value("wall_seconds")
                case RunEnded(run_name, str(error)):
                    failed[run_name] = shorten_paths_in_text(error)
                    write_index()
            handle_event(event)
    return run_seconds


@contextlib.contextmanager
def create_workers(
    runs_directory: Path, ray_address: str | None, max_workers: int | None
) -> Iterator[tuple[Sequence[WorkerProtocol], bool]]:
    """Yield the workers, which have not started yet, and whether they use GPUs."""
    if ray_address is not None:
        require_extra("ray", "ray")
        from reticent.studies.ray_backend import create_ray_workers

        with create_ray_workers(ray_address, runs_directory) as (workers, uses_gpus):
            yield workers[:max_workers], uses_gpus
    elif gpu_ids := get_gpu_ids():
        yield [LocalWorker(runs_directory, gpu_id) for gpu_id in gpu_ids[:max_workers]], True
    else:
        yield [LocalWorker(runs_directory) for _ in range(max_workers or loky.cpu_count())], False


def _is_run_complete(directory: StudyDirectory, run_name: str, config: RunConfig) -> bool:
    """Return whether the run has a record. Raise `UsageError` if it was started with other settings."""
    record_path = directory.get_record_path(run_name)
    if saved_config := read_saved_config(directory, run_name):
        path = record_path if record_path.exists() else directory.runs / run_name
        _validate_saved_config(path, saved_config, copy_detected_settings(saved_config, config))
    return record_path.exists()


def _validate_saved_config(path: Path, saved_config: RunConfig, planned_config: RunConfig) -> None:
    """Reject the run at `path` if its results would be reported under settings that it did not use."""
    saved_settings = shorten_paths(saved_config.to_dict())
    for name, expected in shorten_paths(planned_config.to_dict()).items():
        actual = saved_settings.get(name)
        if actual != expected and name not in CheckpointSettings.get_fields():
            raise UsageError(
                f"{path} has {name} = {actual!r}, but the study now specifies {expected!r}. "
                "Delete it, or choose another --out."
            )
