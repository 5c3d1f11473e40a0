"""Starts SUMO and reports its errors. libsumo runs one simulation per process, so only workers use it."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from typing import BinaryIO

import libsumo

from reticent.errors import TaskError
from reticent.tasks.signals.cache import make_cache_directory
from reticent.tasks.signals.scenario import Scenario, SumoOptions

QUIET_OPTIONS: SumoOptions = {"--no-step-log": "true", "--no-warnings": "true"}
SUMO_TRUE_VALUES = "true", "t", "yes", "on", "x", "1"
MAX_PATH_DEPTH = 64
MAX_ERROR_LINES = 8
STDOUT_DESCRIPTOR, STDERR_DESCRIPTOR = 1, 2


class SumoRuntime:
    """The SUMO instance of this process. Constructing it redirects stdout and stderr to unnamed files."""

    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self.output_file = _redirect_to_file(STDOUT_DESCRIPTOR)
        self.log_file = _redirect_to_file(STDERR_DESCRIPTOR)

    def start(self, overrides: SumoOptions) -> None:
        """Start or restart SUMO with the scenario's options and `overrides`.

        Output files that its additional files request are redirected to the cache directory.
        """
        output_directory = make_cache_directory() / "outputs"
        output_directory.mkdir(exist_ok=True)
        # SUMO inserts the prefix between an output's directory and its name, so the prefix starts with a
        # relative path to the root.
        output_prefix = "../" * MAX_PATH_DEPTH + f"{output_directory.relative_to('/')}/"
        options = self.scenario.sumo_options | QUIET_OPTIONS | {"--output-prefix": output_prefix} | overrides
        command = ["sumo"]
        for option, value in options.items():
            command += [option, str(value)]
        if libsumo.isLoaded():
            libsumo.close()
        libsumo.start(command)

    def read_output(self) -> str:
        """Return what SUMO has written to stdout since the previous call."""
        self.output_file.seek(0)
        output = self.output_file.read()
        self.output_file.seek(0)  # SUMO's descriptor shares this offset.
        self.output_file.truncate()
        return output.decode(errors="replace")

    @contextlib.contextmanager
    def wrap_sumo_errors(self) -> Iterator[None]:
        """Convert libsumo's exceptions to a `TaskError` that quotes SUMO's log."""
        try:
            yield
        except (libsumo.TraCIException, libsumo.FatalTraCIError) as error:
            self.log_file.seek(0)
            lines = self.log_file.read().decode(errors="replace").splitlines() + str(error).splitlines()
            distinct_lines = dict.fromkeys(line.removeprefix("Error:").strip() for line in lines)
            messages = [line for line in distinct_lines if line not in ("", "Process Error")]
            raise TaskError(f"SUMO error: {' '.join(messages[:MAX_ERROR_LINES])}") from None


def is_option_enabled(name: str) -> bool:
    """Return the value of the boolean option `name` in the running SUMO."""
    return libsumo.simulation.getOption(name).lower() in SUMO_TRUE_VALUES


def _redirect_to_file(descriptor: int) -> BinaryIO:
    """Redirect `descriptor` to a new temporary file, which stays open until the process exits."""
    file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
    os.dup2(file.fileno(), descriptor)
    return file
