"""Logging a run to Weights & Biases. W&B's own environment variables choose the project and the mode."""

import contextlib
import hashlib
import os
from collections.abc import Iterator

from reticent.config.inputs import shorten_paths
from reticent.errors import UsageError, require_extra
from reticent.runs.directory import MetricsRow
from reticent.runs.loggers import UpdateCallback
from reticent.runs.run import Run

DEFAULT_PROJECT = "reticent"


@contextlib.contextmanager
def open_wandb_logger(run: Run) -> Iterator[UpdateCallback]:
    """Yield a callback that logs each update of `run`. On exit, log its final evaluation if it has one."""
    require_extra("wandb", "wandb")
    import wandb

    # The ID is kept in the run directory, so that a resumed run continues its charts.
    id_path = run.path / "wandb" / "id"
    id_path.parent.mkdir(exist_ok=True)
    if not id_path.exists():
        id_path.write_text(hashlib.sha256(os.urandom(16)).hexdigest()[:16])
    try:
        wandb_run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", DEFAULT_PROJECT),
            dir=run.path,
            id=id_path.read_text(),
            name=run.path.resolve().name,
            config=shorten_paths(run.config.to_dict()),
            allow_val_change=True,
            resume="allow",
            reinit="create_new",
            # No code, git state, command line, console output or host statistics leave the machine.
            settings=wandb.Settings(
                console="off",
                quiet=True,
                disable_git=True,
                save_code=False,
                x_disable_meta=True,
                x_disable_stats=True,
            ),
        )
    except wandb.Error as error:
        raise UsageError(
            f"Cannot start Weights & Biases: {error} Log in, or set WANDB_MODE=offline, and then run: "
            f"{run.directory.resume_command}"
        ) from error
    wandb_run.define_metric("*", step_metric="steps")

    def log_update(run: Run, metrics: MetricsRow) -> None:
        wandb_run.log({name: value for name, value in metrics.items() if value is not None})

    with wandb_run:
        yield log_update
        if run.directory.summary.exists():
            wandb_run.summary.update({f"evaluation/{name}": value for name, value in run.summary.items()})
