"""Output streams whose reader has gone, as in `reticent list | head -1`."""

import os
from typing import IO

from rich.console import Console


class ProgressConsole(Console):
    """Prints literal text on stderr, if `enabled`. If that pipe closes, training continues without output."""

    def __init__(self, enabled: bool) -> None:
        super().__init__(stderr=True, quiet=not enabled, markup=False, highlight=False, emoji=False)

    def on_broken_pipe(self) -> None:
        discard_output(self.file)


def discard_output(stream: IO[str]) -> None:
    """Redirect `stream` to the null device, so that neither later writes nor the flush at exit fail."""
    null_descriptor = os.open(os.devnull, os.O_WRONLY)
    os.dup2(null_descriptor, stream.fileno())
    os.close(null_descriptor)
