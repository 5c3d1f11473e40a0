"""The exceptions that are reported to users, and helpers that raise them."""

import contextlib
import difflib
import importlib.util
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path


class ReticentError(Exception):
    """Base class of the errors whose message names the cause and the fix."""


class UsageError(ReticentError, ValueError):
    """An invalid setting, name or path."""


class TaskError(UsageError):
    """A user's task violated the task interface, raised an exception, or timed out."""


class DeviceTimeoutError(TaskError):
    """Compiled code timed out. It cannot be interrupted, and occupies its device until the process exits."""


class DivergedError(ReticentError, FloatingPointError):
    """A quantity became NaN or infinite."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped a run. The message says how to resume it."""


@contextlib.contextmanager
def wrap_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` in writing `path` to `UsageError`."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from error


def require_extra(module: str, extra: str) -> None:
    """Raise `UsageError` if the optional `module` is not installed, naming the `extra` that provides it."""
    if importlib.util.find_spec(module) is None:
        raise UsageError(f'This needs {module}. In a checkout of reticent: pip install ".[{extra}]"')


def make_unknown_name_error(kind: str, name: object, valid_names: Iterable[str]) -> UsageError:
    """Return the error for an unknown name, which suggests the closest valid name or lists them all.

    Args:
        kind: What the name denotes, such as "task".
        name: The unknown name.
        valid_names: The names that would be accepted.
    """
    choices = sorted(valid_names)
    close_matches = difflib.get_close_matches(str(name).lower(), choices, n=1)
    hint = f"Did you mean {close_matches[0]!r}?" if close_matches else f"Choose from: {', '.join(choices)}."
    return UsageError(f"Unknown {kind} {name!r}. {hint}")


def validate_names(kind: str, names: Iterable[str], valid_names: Collection[str]) -> None:
    """Raise `UsageError` if any of `names` is not in `valid_names`. `kind` is what the names denote."""
    unknown_names = set(names).difference(valid_names)
    if unknown_names:
        raise make_unknown_name_error(kind, min(unknown_names), valid_names)
