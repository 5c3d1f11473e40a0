"""The commands that work on many runs."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from reticent.api.arguments import Result, expand_optional_path, merge_settings
from reticent.config.run import RunConfig
from reticent.errors import UsageError, require_extra
from reticent.files import (
    PathLike,
    expand_path,
    require_writable,
)
from reticent.reports.collection import StudyDirectory
from reticent.runs.trust import trust_own_code
from reticent.studies.plan import BUILT_IN_STUDIES, read_plan

if TYPE_CHECKING:
    pass

MAX_WORKERS = 1024
MAX_TRIALS = 100_000


def tune(
    task: object = None,
    method: str | Callable | None = None,
    *,
    out: PathLike | None = None,
    config: PathLike | None = None,
    trials: int = 40,
    time_limit: float = 600,
    ray: str | None = None,
    workers: int | None = None,
    progress: bool = True,
    trust_code: bool = False,
    **settings: object,
) -> Result:
    """Search for PPO's coefficients, write the best as `config.toml`, and compare it with the default.

    Args:
        task: As in `train`.
        method: As in `train`.
        out: The output directory. A search in it is resumed.
        config: A TOML file of settings. Its values of the searched settings are the first trial.
        trials: The total number of trials, including pruned ones and those of earlier calls.
        time_limit: The seconds after which this call stops searching. The confirmation follows.
        ray: The address of a Ray cluster to run on.
        workers: The number of parallel trials. By default, one per GPU or core.
        progress: Whether to show progress on stderr.
        trust_code: As in `train`.
        **settings: Settings by name. They are not searched, and the default has them too.
    """
    names = {name: value for name, value in (("task", task), ("method", method)) if value is not None}
    values = merge_settings(config, names | settings, trust_code)
    start = RunConfig.resolve(values)
    if out is None:
        raise UsageError("Name a directory for the search with --out.")
    _validate_count("workers", workers, MAX_WORKERS)
    _validate_count("trials", trials, MAX_TRIALS)
    if type(time_limit) not in (int, float) or not time_limit > 0:
        raise UsageError(f"time_limit must be a positive number of seconds, not {time_limit!r}.")
    require_extra("optuna", "tune")
    require_writable(expand_path(out))
    trust_own_code(start.to_dict())
    from reticent.studies.tuning import TuningPlan, execute_tuning

    plan = TuningPlan.create(start, values, frozenset(settings), trials, time_limit)
    return execute_tuning(plan, expand_path(out), ray, workers, progress)


def study(
    source: PathLike | None = None,
    *,
    out: PathLike | None = None,
    quick: bool = False,
    ray: str | None = None,
    workers: int | None = None,
    dry_run: bool = False,
    progress: bool = True,
) -> Result:
    """Run a study and write its report. A failed run is listed under `failed`, and stops no other.

    Args:
        source: A built-in study's name, or a study file.
        out: The study directory. Finished runs in it are skipped, and unfinished ones resumed.
        quick: Whether to use the study's smaller scale.
        ray: The address of a Ray cluster to run on.
        workers: The number of parallel runs. By default, one per GPU or core.
        dry_run: Whether to return after printing the plan and the estimated time.
        progress: Whether to show progress on stderr.
    """
    if source is None:
        raise UsageError(f"Name a study file, or one of: {', '.join(BUILT_IN_STUDIES)}.")
    plan = read_plan(str(source), quick)
    if out is None:
        raise UsageError("Name a directory for the study with --out.")
    _validate_count("workers", workers, MAX_WORKERS)
    from reticent.studies.runner import execute_study

    return execute_study(plan, StudyDirectory(expand_path(out)), ray, workers, dry_run, progress)


def report(path: PathLike, *, out: PathLike | None = None) -> Result:
    """Write one HTML page, with its tables and figures as files.

    Args:
        path: A run directory, a study directory, or a directory of runs.
        out: The output directory. By default, `report` in `path`.
    """
    from reticent.reports.html import write_report

    return write_report(expand_path(path), expand_optional_path(out))


def _validate_count(name: str, count: object, maximum: int) -> None:
    if count is not None and (type(count) is not int or not 1 <= count <= maximum):
        raise UsageError(f"{name} must be an integer from 1 to {maximum:,}, not {count!r}.")
