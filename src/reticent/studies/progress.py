"""A study's plan and progress, printed on stderr."""

import contextlib
import time
from collections.abc import Callable, Collection, Iterator

from rich import box
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.table import Table

from reticent.console import ProgressConsole
from reticent.reports.collection import make_labels
from reticent.studies.estimate import COMPILE_SECONDS, estimate_run_seconds
from reticent.studies.jobs import Event, RunEnded, RunProgress
from reticent.studies.plan import StudyPlan


class StudyProgress:
    """Estimates a study's remaining time, and prints its progress.

    Args:
        plan: The study.
        pending_runs: The names of the runs that are not complete.
        enabled: Whether to print.
    """

    def __init__(self, plan: StudyPlan, pending_runs: Collection[str], enabled: bool) -> None:
        self._console = ProgressConsole(enabled)
        self._plan = plan
        self._run_seconds: dict[str, float] = {}
        for group in plan.groups:
            configs = {name: config for name, config in group.runs.items() if name in pending_runs}
            for name, config in configs.items():
                self._run_seconds[name] = estimate_run_seconds(config) + COMPILE_SECONDS / len(configs)

    def estimate_seconds(self, worker_count: int) -> float:
        """Estimate the wall time on `worker_count` workers. It is at least that of the longest run."""
        run_seconds = self._run_seconds.values()
        return max([sum(run_seconds) / max(worker_count, 1), *run_seconds])

    def print_plan(self, worker_count: int, uses_gpus: bool) -> None:
        """Print a row for each seed group, and the estimated time on `worker_count` workers."""
        groups = self._plan.groups
        configs = [next(iter(group.runs.values())) for group in groups]
        labels = make_labels(
            [config.to_dict() for config in configs],
            [group.name for group in groups],
            [group.input_hashes for group in groups],
        )
        table = Table("task", "method", "steps", "seeds", "to do", box=box.SIMPLE_HEAD, pad_edge=False)
        for group, config, (task_label, label) in zip(groups, configs, labels, strict=True):
            pending_count = len(group.runs.keys() & self._run_seconds.keys())
            counts = config.training.steps, len(group.runs), pending_count
            table.add_row(task_label, label, *(f"{count:,}" for count in counts))
        self._console.print(self._plan.title, table)
        hardware = "on as many CPU cores, and less on GPUs" if uses_gpus else "on a recent CPU"
        self._console.print(
            f"{len(self._run_seconds):,} of {len(self._plan.runs):,} runs to do, {worker_count} at a time: "
            f"roughly {format_duration(self.estimate_seconds(worker_count))} {hardware}.",
            soft_wrap=True,
        )

    @contextlib.contextmanager
    def track_progress(self) -> Iterator[Callable[[Event], None]]:
        """Yield an event handler that prints a line when a run ends and, in a terminal, updates a bar."""
        start_time = time.monotonic()
        run_seconds = self._run_seconds
        fractions = dict.fromkeys(run_seconds, 0.0)
        # A resumed run starts above 0, and its earlier steps must not count toward the measured rate.
        initial_fractions: dict[str, float] = {}
        ended_count = 0
        columns = BarColumn(20), TaskProgressColumn(), TextColumn("{task.description}", markup=False)
        show_bar = self._console.is_terminal and not self._console.quiet
        bar = Progress(*columns, console=self._console, refresh_per_second=2, disable=not show_bar)

        def handle_event(event: Event) -> None:
            nonlocal ended_count
            if isinstance(event, RunProgress):
                fractions[event.run_name] = event.fraction
                initial_fractions.setdefault(event.run_name, event.fraction)
            else:
                fractions[event.run_name] = 1.0
                initial_fractions.setdefault(event.run_name, 0.0)
            completed_work = sum(
                run_seconds[name] * (fractions[name] - initial) for name, initial in initial_fractions.items()
            )
            remaining_work = sum(run_seconds[name] * (1 - fraction) for name, fraction in fractions.items())
            eta = ""
            if completed_work > 0:
                elapsed_seconds = time.monotonic() - start_time
                eta = f"{format_duration(elapsed_seconds * remaining_work / completed_work)} left"
            bar.update(task_id, completed=1 - remaining_work / sum(run_seconds.values()), description=eta)
            if isinstance(event, RunEnded):
                ended_count += 1
                status = f"failed: {event.error}" if event.error else f"finished; {eta}"
                self._console.print(
                    f"{ended_count}/{len(fractions)} {event.run_name} {status}", soft_wrap=True
                )

        with bar:
            task_id = bar.add_task("compiling", total=1)
            yield handle_event


def format_duration(seconds: float) -> str:
    """Format `seconds` in seconds, minutes or hours."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"
