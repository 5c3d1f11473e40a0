"""The entry point of the `reticent` command: dispatch, JSON output and exit codes."""

import atexit
import contextlib
import gc
import io
import json
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from reticent.cli.commands import COMMANDS
from reticent.cli.flags import Flag, parse_arguments
from reticent.console import discard_output
from reticent.errors import DeviceTimeoutError, ReticentError, UsageError, make_unknown_name_error
from reticent.interrupts import interrupt_on_sigterm

JSON_FLAG = Flag("json", "Print one JSON object on stdout, and nothing else.")
EXIT_SUCCESS, EXIT_FAILURE, EXIT_USAGE_ERROR, EXIT_INTERRUPTED, EXIT_BROKEN_PIPE = 0, 1, 2, 130, 141


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments` (by default `sys.argv[1:]`), and return the exit code."""
    gc.set_threshold(100_000)  # Importing and tracing allocate many objects, but little garbage.
    atexit.register(gc.freeze)  # Collecting them at exit would take most of a second.
    _prepare_output_streams()
    try:
        try:
            with interrupt_on_sigterm():
                return _dispatch_command(sys.argv[1:] if arguments is None else arguments)
        finally:
            sys.stdout.flush()  # Also after --help, which raises `SystemExit`.
    except BrokenPipeError:
        discard_output(sys.stdout)
        discard_output(sys.stderr)
        return EXIT_BROKEN_PIPE


def _prepare_output_streams() -> None:
    """Make printing safe: if stdout or stderr is absent, as after `>&-`, and in an ASCII locale."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open("w"))  # noqa: SIM115 (open until exit)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")


def _dispatch_command(arguments: Sequence[str]) -> int:
    """Run the command in `arguments`, and convert its errors to a message and an exit code."""
    command_name, *command_arguments = arguments or ["--help"]
    if command_name in ("-h", "--help"):
        print(_format_usage())
        return EXIT_SUCCESS
    if command_name == "--version":
        print(version("reticent"))
        return EXIT_SUCCESS
    try:
        return _run_command(command_name, command_arguments)
    except ReticentError as error:
        print(f"reticent: {error}", file=sys.stderr)
        if isinstance(error, DeviceTimeoutError):
            os._exit(EXIT_USAGE_ERROR)  # JAX would wait for the blocked device at exit.
        return EXIT_USAGE_ERROR if isinstance(error, UsageError) else EXIT_FAILURE
    except KeyboardInterrupt as interrupt:
        print(f"reticent: {str(interrupt) or 'Stopped.'}", file=sys.stderr)
        return EXIT_INTERRUPTED


def _run_command(name: str, arguments: Sequence[str]) -> int:
    if name not in COMMANDS:
        raise make_unknown_name_error("command", name, COMMANDS)
    command = COMMANDS[name]
    values = parse_arguments(name, command.description, [*command.flags, JSON_FLAG], arguments)
    print_json = values.pop("json", False)
    if "path" not in values and any(flag.name == "path" for flag in command.flags):
        raise UsageError(f"Name a run directory: reticent {name} DIR")
    # A user's task may print, and stdout is reserved for the result.
    with contextlib.redirect_stdout(sys.stderr):
        result = command.function(**values)
    if print_json:
        print(json.dumps(result if isinstance(result, dict) else result.summary | {"path": str(result.path)}))
    else:
        command.print_result(result)
    return EXIT_FAILURE if name in ("study", "tune") and result.get("failed") else EXIT_SUCCESS


def _format_usage() -> str:
    lines = [f"  {name:<14}{command.description}" for name, command in COMMANDS.items()]
    heading = (
        "usage: reticent COMMAND [--help]\n\nTrain teams of agents that communicate only when it pays.\n"
    )
    return "\n".join([heading, *lines, "\nStart with: reticent train junction"])
