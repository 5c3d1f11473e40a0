"""Importing a user's code from a `LOCATION:NAME` reference, and reporting its exceptions and timeouts."""

import contextlib
import importlib
import importlib.util
import operator
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from reticent.errors import ReticentError, TaskError, UsageError, make_unknown_name_error
from reticent.objects import get_constructor, is_object_reference

LIBRARY_PACKAGES = {
    "reticent",
    "jax",
    "jaxlib",
    "jaxtyping",
    "equinox",
    "numpy",
    "gymnasium",
    *sys.stdlib_module_names,
}
"""The packages whose stack frames are skipped when an error is attributed to a line of the user's code."""


class _AlarmTimeout(BaseException):
    """Raised on SIGALRM. It is not an `Exception`, so that the user's `except Exception` cannot catch it."""


def split_reference(reference: str) -> tuple[str, str]:
    """Split `reference` into its location (a file or a module) and its name, which is "" if omitted."""
    location, colon, name = reference.rpartition(":")
    if not colon or reference.endswith(".py"):
        return reference, ""
    return location, name


def make_reference_absolute(reference: str) -> str:
    """Make the file path in `reference` absolute, so that a run opens from any working directory."""
    location, name = split_reference(reference)
    if not location.endswith(".py"):
        return reference
    path = Path(location).expanduser().absolute()
    return f"{path}:{name}" if name else str(path)


def make_reference(definition: Any) -> str:
    """Return the reference to `definition`, a user's class or function."""
    location = definition.__module__
    if location == "__main__":
        script_path = getattr(sys.modules["__main__"], "__file__", None) or ""
        if script_path.endswith(".py"):
            location = script_path
    return f"{location}:{definition.__qualname__}"


def import_reference(reference: str, default_name: str = "") -> Any:
    """Import the object that `reference` names.

    The file's directory, or for a module the working directory, is appended to `sys.path`.

    Args:
        reference: `path/to/file.py:NAME` or `package.module:NAME`.
        default_name: The name to use if `reference` is only a location.
    """
    if is_object_reference(reference):
        return get_constructor(reference)
    location, name = split_reference(reference)
    name = name or default_name
    is_file = location.endswith(".py")
    if is_file and not Path(location).is_file():
        raise UsageError(
            f"There is no file {location}. If it has moved, correct its path in the run's config.toml."
        )
    directory = str(Path(location).parent if is_file else Path.cwd())
    if directory not in sys.path:
        sys.path.append(directory)
    with wrap_user_errors(f"Importing {location}"):
        module = _execute_file(Path(location)) if is_file else importlib.import_module(location)
    try:
        return operator.attrgetter(name)(module)
    except AttributeError:
        names = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise make_unknown_name_error(f"name in {location}:", name, names) from None


@contextlib.contextmanager
def wrap_user_errors(operation: str, timeout: float = 0) -> Iterator[None]:
    """Convert an exception or a timeout in the user's code to a `TaskError` that shows the user's line.

    Args:
        operation: What is running, as the subject of the error message.
        timeout: The time limit in seconds, or 0 for none. It uses SIGALRM, so it applies only in the main
            thread, and not on Windows.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    use_alarm = timeout > 0 and is_main_thread and hasattr(signal, "setitimer")
    if use_alarm:
        previous_handler = signal.signal(signal.SIGALRM, _raise_timeout)
        signal.setitimer(signal.ITIMER_REAL, timeout)
    try:
        yield
    except _AlarmTimeout as error:
        raise TaskError(format_timeout(operation, timeout) + _format_user_frame(error)) from None
    except ReticentError:
        raise
    except (Exception, SystemExit) as error:
        first_line = str(error).strip().partition("\n")[0]
        raise TaskError(
            f"{operation} raised {type(error).__name__}: {first_line}{_format_user_frame(error)}"
        ) from error
    finally:
        if use_alarm:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, previous_handler)


def format_timeout(operation: str, seconds: float) -> str:
    """Return the error message for an `operation` that has not returned after `seconds`."""
    return f"{operation} did not return in {seconds:.0f} s. If it is only slow, raise --timeout."


def _raise_timeout(signal_number: int, frame: FrameType | None) -> None:
    raise _AlarmTimeout


def _format_user_frame(error: BaseException) -> str:
    """Format the innermost frame of the user's code in the traceback of `error`, on a new line."""
    user_frames = [
        (frame, line_number)
        for frame, line_number in traceback.walk_tb(error.__traceback__)
        if not _is_library_frame(frame)
    ]
    if not user_frames:
        return ""
    summary = traceback.StackSummary.extract(iter(user_frames[-1:]))
    return "\n" + summary.format()[0].rstrip()


def _is_library_frame(frame: FrameType) -> bool:
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    filename = frame.f_code.co_filename
    return package in LIBRARY_PACKAGES or filename == __file__ or filename.startswith("<frozen")


def _execute_file(path: Path) -> ModuleType:
    """Execute `path` as a new module, bypassing all caches so that an edit takes effect.

    If `path` is the running script, return `__main__` instead of executing it again.
    """
    main_module = sys.modules["__main__"]
    if Path(getattr(main_module, "__file__", "")).absolute() == path:
        return main_module
    spec = importlib.util.spec_from_file_location(f"_reticent_user_{path.stem}", path)
    assert spec is not None  # It is None only for a suffix that has no loader.
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module
