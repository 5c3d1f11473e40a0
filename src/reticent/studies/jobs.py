"""The messages between a study and its workers: jobs in, events out."""

from dataclasses import dataclass

from reticent.config.fields import SettingValues
from reticent.config.inputs import InputHashes
from reticent.config.run import PROVENANCE, RunConfig
from reticent.errors import ReticentError
from reticent.objects import export_objects
from reticent.runs.input_history import InputHistory

OBJECTS_KEY = "objects"

type Job = dict[str, SettingValues]
"""The settings of runs that differ only in their seeds, by run name.

Their `written_by` table holds the hashes of the inputs with which they were planned, and under
`OBJECTS_KEY` a task that is a Python object.
"""


@dataclass(frozen=True)
class RunProgress:
    """The run `run_name` has completed `fraction` of its training steps."""

    run_name: str
    fraction: float


@dataclass(frozen=True)
class RunEnded:
    """The run `run_name` has failed with the message `error`, or has finished if that is None."""

    run_name: str
    error: str | None = None


type Event = RunProgress | RunEnded


class WorkerLostError(Exception):
    """A worker died during a job. Its runs can resume from their checkpoints."""


def make_job_settings(config: RunConfig, input_hashes: InputHashes) -> SettingValues:
    """Return the entry of a `Job` for `config`, whose inputs have `input_hashes`."""
    provenance = InputHistory(input_hashes).to_provenance() | {OBJECTS_KEY: export_objects(config.task)}
    return config.to_dict() | {PROVENANCE: provenance}


def format_error(error: Exception) -> str:
    """Return the message of `error`, prefixed with its type unless it is a `ReticentError`."""
    return str(error) if isinstance(error, ReticentError) else f"{type(error).__name__}: {error}"
