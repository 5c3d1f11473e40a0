"""The commands that measure or export a saved run."""

import io
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from reticent.api.arguments import Result, expand_optional_path, make_run, open_for_measurement
from reticent.config.declarations import WATCH_SETTINGS
from reticent.config.run import RunConfig
from reticent.errors import UsageError, require_extra, validate_names
from reticent.files import (
    PathLike,
    expand_path,
    require_empty_directory,
    write_atomic,
)
from reticent.runs.directory import RunDirectory

if TYPE_CHECKING:
    pass


def evaluate(
    path: PathLike, *, trust_code: bool = False, allow_changed_inputs: bool = False, **settings: object
) -> Result:
    """Evaluate a saved run on fresh episodes.

    Args:
        path: The run directory.
        trust_code: Whether to execute a custom task or method that this user has never trained with.
        allow_changed_inputs: Whether to measure on files that have changed since training.
        **settings: `episodes`, `actions`, `seed`, `budget`, the channel's, `simulator`, `agents`, `args`
            and `graph`. Each defaults to the run's value.
    """
    directory, config = open_for_measurement(path, trust_code, allow_changed_inputs)
    config.for_evaluation(settings)
    return make_run(directory, config, allow_changed_inputs).evaluate(**settings)


def frontier(
    path: PathLike, *, trust_code: bool = False, allow_changed_inputs: bool = False, **settings: object
) -> Result:
    """Measure a budget-conditioned policy's reward against cost, draw a conclusion, and save both.

    Args:
        path: The run directory.
        trust_code: Whether to execute a custom task or method that this user has never trained with.
        allow_changed_inputs: Whether to measure on files that have changed since training.
        **settings: Those of `evaluate`, except `budget`.
    """
    directory, config = open_for_measurement(path, trust_code, allow_changed_inputs)
    config.for_frontier(settings)
    return make_run(directory, config, allow_changed_inputs).frontier(**settings)


def audit(
    path: PathLike, *, trust_code: bool = False, allow_changed_inputs: bool = False, **settings: object
) -> Result:
    """Test whether a saved run's messages matter, by intervening on the channel, and save the result.

    Args:
        path: The run directory.
        trust_code: Whether to execute a custom task or method that this user has never trained with.
        allow_changed_inputs: Whether to measure on files that have changed since training.
        **settings: Those of `evaluate`, except `loss` and `delay`.
    """
    directory, config = open_for_measurement(path, trust_code, allow_changed_inputs)
    config.for_audit(settings)
    return make_run(directory, config, allow_changed_inputs).audit(**settings)


def export(
    path: PathLike,
    *,
    agent: int = 0,
    out: PathLike | None = None,
    trust_code: bool = False,
    allow_changed_inputs: bool = False,
) -> Result:
    """Write one agent's policy as ONNX models, one for each call of a step, and return their manifest.

    Args:
        path: The run directory.
        agent: The agent's index.
        out: A new or empty output directory. By default, `agent-N` in the run directory.
        trust_code: Whether to execute a custom task or method that this user has never trained with.
        allow_changed_inputs: Whether to measure on files that have changed since training.
    """
    directory, config = open_for_measurement(path, trust_code, allow_changed_inputs)
    require_extra("jax2onnx", "onnx")
    if output_directory := expand_optional_path(out):
        require_empty_directory(output_directory)
    from reticent.deployment.onnx import write_onnx_models

    exported_agent = make_run(directory, config, allow_changed_inputs).agent(agent)
    return write_onnx_models(exported_agent, output_directory or directory.path / f"agent-{agent}")


def watch(
    path: PathLike,
    *,
    out: PathLike | None = None,
    trust_code: bool = False,
    allow_changed_inputs: bool = False,
    **settings: object,
) -> Result:
    """Render one fresh episode and its messages as a GIF.

    Args:
        path: The run directory.
        out: A new output file. By default, `episode.gif` in the run directory.
        trust_code: Whether to execute a custom task or method that this user has never trained with.
        allow_changed_inputs: Whether to measure on files that have changed since training.
        **settings: Those of `evaluate`, except `episodes`.
    """
    validate_names("setting of watch", settings, WATCH_SETTINGS)
    directory, config = open_for_measurement(path, trust_code, allow_changed_inputs)
    episode_config = config.for_evaluation(settings)
    gif_path = _choose_output_file(out, directory, episode_config, settings, "episode", ".gif")
    from reticent.reports.animation import write_animation

    return write_animation(make_run(directory, config, allow_changed_inputs), episode_config, gif_path)


def trajectories(
    path: PathLike,
    *,
    out: PathLike | None = None,
    trust_code: bool = False,
    allow_changed_inputs: bool = False,
    **settings: Any,
) -> Result:
    """Write the arrays of `Run.collect_trajectories` to an `.npz` file, and return their shapes.

    Args:
        path: The run directory.
        out: A new output file. By default, `trajectories.npz` in the run directory.
        trust_code: Whether to execute a custom task or method that this user has never trained with.
        allow_changed_inputs: Whether to measure on files that have changed since training.
        **settings: Those of `evaluate`. `episodes` is 16 by default.
    """
    directory, config = open_for_measurement(path, trust_code, allow_changed_inputs)
    output_path = _choose_output_file(
        out, directory, config.for_evaluation(settings), settings, "trajectories", ".npz"
    )
    import numpy as np

    arrays: dict[str, Any] = make_run(directory, config, allow_changed_inputs).collect_trajectories(
        **settings
    )
    content = io.BytesIO()
    np.savez_compressed(content, **arrays)
    write_atomic(output_path, content.getvalue())
    return {"file": str(output_path), "shapes": {name: list(array.shape) for name, array in arrays.items()}}


def _choose_output_file(
    out: PathLike | None,
    directory: RunDirectory,
    config: RunConfig,
    names: Iterable[str],
    stem: str,
    suffix: str,
) -> Path:
    """Return the new file `out`, or by default `stem` in `directory`, labeled with the settings `names`."""
    if out is None:
        return directory.get_output_path(stem, suffix, {name: config.to_dict()[name] for name in names})
    path = expand_path(out)
    if path.exists():
        raise UsageError(f"{path} exists already. Choose another --out.")
    if not path.parent.is_dir():
        raise UsageError(f"Cannot write {path}: there is no directory {path.parent}.")
    return path
