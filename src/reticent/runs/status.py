"""The state of a run when a result was measured, which every result carries."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class RunStatus:
    """How far the measured policy was trained, and whether it is measured on the same inputs.

    Attributes:
        trained_steps: The environment steps that its checkpoint was trained for.
        total_steps: The steps of the whole run.
        finished: Whether the policy is the run's final one.
        changed_inputs: The settings whose files differ from those that it was trained on.
    """

    trained_steps: int
    total_steps: int
    finished: bool
    changed_inputs: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, object]:
        """Return the entries of a result. `changed_inputs` is omitted if it is empty."""
        values: dict[str, object] = {
            "trained_steps": self.trained_steps,
            "total_steps": self.total_steps,
            "finished": self.finished,
        }
        if self.changed_inputs:
            values["changed_inputs"] = list(self.changed_inputs)
        return values

    def format_caption(self) -> str:
        """Return the phrase that marks an image, or "" for a finished run on its own inputs."""
        phrases = [] if self.finished else [f"unfinished ({self.trained_steps / self.total_steps:.1%})"]
        return ", ".join(phrases + [f"changed {name}" for name in self.changed_inputs])


def format_status_notices(result: Mapping[str, Any]) -> list[str]:
    """Return the sentences that state the `RunStatus` in `result`, if it is not the usual one."""
    notices = []
    trained_steps, total_steps = result.get("trained_steps"), result.get("total_steps")
    # A task's own metric may be named "finished", and then replaces that entry.
    if result.get("finished") is False or trained_steps != total_steps:
        notices.append(
            f"This run is unfinished: the policy has trained for {trained_steps:,} of {total_steps:,} steps."
        )
    if names := result.get("changed_inputs"):
        notices.append(f"The files of {' and '.join(names)} have changed since the policy was trained.")
    return notices
