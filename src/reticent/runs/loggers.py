"""Reporting on training while it runs: TensorBoard logs and the progress bar."""

import contextlib
import math
import shutil
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.table import Column

from reticent.console import ProgressConsole
from reticent.errors import require_extra, wrap_write_errors
from reticent.runs.directory import MetricsRow, RunDirectory

PRINT_INTERVAL_SECONDS = 15
"""The time between progress lines if stderr is not a terminal."""


class TensorBoardLogger:
    """Mirrors `metrics.csv` of `directory`. It starts by rewriting the log, so no update appears twice."""

    def __init__(self, directory: RunDirectory) -> None:
        require_extra("tensorboard", "tensorboard")
        from tensorboard.summary import Writer

        self.path = directory.tensorboard
        shutil.rmtree(self.path, ignore_errors=True)
        self.writer = Writer(str(self.path))
        columns = directory.read_metrics() if directory.metrics.exists() else {}
        self.log(dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True))

    def log(self, rows: Iterable[MetricsRow]) -> None:
        """Write each non-empty cell of `rows` as a scalar at the row's `steps`."""
        with wrap_write_errors(self.path):
            for row in rows:
                step = int(row["steps"] or 0)
                for name, value in row.items():
                    if name != "steps" and value is not None and not math.isnan(value):
                        self.writer.add_scalar(name, value, step)
            self.writer.flush()


@dataclass(frozen=True)
class TrainingProgress:
    """The progress of a run.

    Attributes:
        steps: Environment steps so far.
        total_steps: Environment steps at the end of training.
        steps_per_second: The mean speed in this process, without compilation.
        rows: The rows of `metrics.csv` that were logged since the last report.
    """

    steps: int
    total_steps: int
    steps_per_second: float
    rows: list[MetricsRow]

    @property
    def fraction(self) -> float:
        """The completed fraction of training."""
        return self.steps / self.total_steps

    def format_status(self, task_metrics: Sequence[str]) -> str:
        """Return one line: mean reward, `task_metrics` and cost over `rows`, speed and remaining time."""
        parts = []
        for name in ("reward", *task_metrics, "range", "usage", "transmission_rate"):
            values = [value for row in self.rows if (value := row.get(name)) is not None]
            if values:
                parts.append(f"{name} {statistics.fmean(values):.2f}")
        remaining_seconds = round((self.total_steps - self.steps) / self.steps_per_second)
        minutes, seconds = divmod(remaining_seconds, 60)
        return "  ".join([*parts, f"{self.steps_per_second:,.0f} steps/s", f"ETA {minutes}:{seconds:02}"])


UpdateCallback = Callable[[Any, MetricsRow], bool | None]
"""Receives the `Run` and the metrics of one update. If it returns False, training stops."""
ProgressCallback = Callable[[TrainingProgress], None]


@contextlib.contextmanager
def open_progress_bar(heading: str, task_metrics: Sequence[str], enabled: bool) -> Iterator[ProgressCallback]:
    """Yield a callback that shows progress on stderr: as a live bar on a terminal, and otherwise as lines.

    Args:
        heading: A line to print first.
        task_metrics: The names of the task's metrics to show.
        enabled: If false, nothing is printed.
    """
    console = ProgressConsole(enabled)
    console.print(heading, soft_wrap=True)
    is_live = enabled and console.is_terminal
    status_column = TextColumn("{task.description}", table_column=Column(no_wrap=True))
    columns = BarColumn(20), TaskProgressColumn(), status_column
    last_print_time = time.monotonic()
    with Progress(*columns, console=console, refresh_per_second=2, disable=not is_live) as bar:
        task_id = bar.add_task("compiling", total=None)

        def show_progress(progress: TrainingProgress) -> None:
            nonlocal last_print_time
            status = progress.format_status(task_metrics)
            bar.update(task_id, completed=progress.steps, total=progress.total_steps, description=status)
            if not is_live and time.monotonic() - last_print_time >= PRINT_INTERVAL_SECONDS:
                console.print(f"{progress.fraction:4.0%}  {status}", soft_wrap=True)
                last_print_time = time.monotonic()

        yield show_progress
