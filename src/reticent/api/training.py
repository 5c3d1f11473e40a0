"""The commands that train or open one run."""

import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, cast

from reticent.api.arguments import expand_optional_path, make_run, merge_settings, open_trusted_run
from reticent.config.inputs import hash_inputs
from reticent.config.run import RunConfig
from reticent.errors import UsageError
from reticent.files import (
    PathLike,
    require_writable,
)
from reticent.runs.directory import DEFAULT_RUNS_DIRECTORY, RunDirectory
from reticent.runs.trust import trust_own_code

if TYPE_CHECKING:
    from reticent.runs.run import Run

type Callbacks = Callable | Sequence[Callable]


def train(
    task: object = None,
    method: str | Callable | None = None,
    *,
    out: PathLike | None = None,
    config: PathLike | None = None,
    callbacks: Callbacks = (),
    progress: bool = True,
    trust_code: bool = False,
    **settings: object,
) -> "Run":
    """Train a method on a task, and evaluate it.

    Args:
        task: A built-in task's name, a reference such as `file.py:Class`, or a class, an instance or a
            factory of an `AbstractTask`, or of a PettingZoo or JaxMARL environment.
        method: A built-in method's name, a reference such as `file.py:function`, or that function.
        out: A new or empty run directory. By default, a new one under `runs/`.
        config: A TOML file of settings, which override the defaults of the task and method.
        callbacks: Functions of the `Run` and one update's metrics. If one returns False, training stops.
        progress: Whether to show progress on stderr.
        trust_code: Whether to execute a custom task or method that only a stored run names, in `config` or
            `start_from`, and that this user has never trained with.
        **settings: Settings by name, which override those in `config`.
    """
    start_time = time.perf_counter()
    names = {name: value for name, value in (("task", task), ("method", method)) if value is not None}
    values = merge_settings(config, names | settings, trust_code)
    run_config = RunConfig.resolve(values)
    output_directory = expand_optional_path(out)
    run_config.checkpointing.require_extras()
    callbacks = _validate_callbacks(callbacks)
    if output_directory:
        RunDirectory(output_directory).require_unoccupied()
    require_writable(output_directory or DEFAULT_RUNS_DIRECTORY)
    input_hashes = hash_inputs(run_config.to_dict())
    trust_own_code(run_config.to_dict())
    from reticent.runs.detection import apply_detected_presets, detect_task_settings
    from reticent.runs.finalize import train_to_completion
    from reticent.runs.fitting import make_fitted_experiment
    from reticent.runs.run import Run

    # All validation precedes `RunDirectory.create`, so that a rejected run leaves no directory.
    run_config = apply_detected_presets(detect_task_settings(run_config), values.keys())
    with make_fitted_experiment(run_config, values.keys()) as experiment:
        run_config = experiment.config
        if run_config.training.start_from:
            experiment.load_parent_parameters()
        run = Run(RunDirectory.create(run_config, output_directory, input_hashes), run_config, experiment)
        train_to_completion(run, progress, start_time, callbacks=callbacks)
    return run


def resume(
    path: PathLike,
    *,
    steps: int | str | None = None,
    task: object = None,
    callbacks: Callbacks = (),
    progress: bool = True,
    trust_code: bool = False,
) -> "Run":
    """Finish a run from its last checkpoint. A finished run is left unchanged, unless `steps` extends it.

    If its input files have changed, it trains on the new version, and records that in `config.toml`.

    Args:
        path: The run directory.
        steps: A new total number of steps. The earlier result is kept in `steps-N`, in the run directory.
        task: As in `load`.
        callbacks: As in `train`.
        progress: Whether to show progress on stderr.
        trust_code: Whether to execute a custom task or method that this user has never trained with.
    """
    start_time = time.perf_counter()
    callbacks = _validate_callbacks(callbacks)
    run = load(path, task=task, trust_code=trust_code)
    if steps is not None:
        from reticent.runs.extension import extend_run

        run = make_run(run.directory, extend_run(run, steps), allow_changed_inputs=False)
    if not run.directory.summary.exists():
        trust_own_code(run.config.to_dict())
    from reticent.runs.finalize import train_to_completion

    train_to_completion(run, progress, start_time, is_resumed=True, callbacks=callbacks)
    return run


def load(
    path: PathLike, *, task: object = None, trust_code: bool = False, allow_changed_inputs: bool = False
) -> "Run":
    """Open a saved run.

    Args:
        path: The run directory.
        task: The run's task again, if it was an instance, a factory or a class defined in a notebook.
        trust_code: Whether to execute a custom task or method that this user has never trained with.
        allow_changed_inputs: Whether to measure on files that have changed since training.
    """
    directory, config = open_trusted_run(path, trust_code, task)
    return make_run(directory, config, allow_changed_inputs)


def _validate_callbacks(callbacks: Callbacks) -> list[Callable]:
    """Return one callback, or several, as a list."""
    items = list(callbacks) if isinstance(callbacks, list | tuple) else [callbacks]
    if not all(map(callable, items)):
        raise UsageError(f"callbacks must be functions of (run, metrics), not {callbacks!r}.")
    return cast(list[Callable], items)
