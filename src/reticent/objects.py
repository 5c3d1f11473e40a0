"""Tasks that exist only in this process: instances, factories, and classes defined in a notebook.

A config names one by a reference with a hash of its content. It is never stored in a run directory.
"""

import copy
import functools
import hashlib
import inspect
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import cloudpickle

from reticent.errors import UsageError

LOCATION_PATTERN = re.compile(r"object_[0-9a-f]{8}(?=:)")


class _Entry(NamedTuple):
    """A task's `constructor`, and the same for other processes."""

    constructor: Callable[..., Any]
    pickled: bytes


_entries: dict[str, _Entry] = {}
"""By the location in their references."""


def is_importable(value: object) -> bool:
    """Return whether `value` is a class or function that a later process can import by its name."""
    if not (inspect.isclass(value) or inspect.isfunction(value)) or "<" in value.__qualname__:
        return False
    return (getattr(sys.modules.get(value.__module__), "__file__", None) or "").endswith(".py")


def register_object(value: Any) -> str:
    """Return a reference to a constructor of `value`: an instance, which is copied, or a class or factory."""
    is_instance = hasattr(value, "step") and not inspect.isclass(value)
    name = getattr(getattr(value, "func", value), "__name__", type(value).__name__)
    try:
        constructor = functools.partial(_copy_instance, copy.deepcopy(value)) if is_instance else value
        pickled = cloudpickle.dumps(constructor)
    except Exception as error:
        raise UsageError(
            f"The task {name} cannot be copied: {error}. Pass a function that constructs it."
        ) from error
    location = f"object_{hashlib.sha256(pickled).hexdigest()[:8]}"
    _entries[location] = _Entry(constructor, pickled)
    return f"{location}:{name if name.isidentifier() else 'task'}"


def is_object_reference(reference: str) -> bool:
    """Return whether `reference`, which may have an adapter's prefix, comes from `register_object`."""
    return _find_location(reference) is not None


def get_constructor(reference: str) -> Callable[..., Any]:
    """Return the constructor of `reference`, or raise `UsageError` if another process registered it."""
    if (location := _find_location(reference)) not in _entries:
        raise UsageError(
            f"The task {reference.rpartition(':')[2]} was a Python object, which a run does not store. "
            "Pass it again: reticent.load(directory, task=...)"
        )
    return _entries[location].constructor


def export_objects(reference: str) -> dict[str, bytes]:
    """Return what a worker process must pass to `import_objects` to construct the task `reference`."""
    location = _find_location(reference)
    return {location: _entries[location].pickled} if location in _entries else {}


def import_objects(exported: Mapping[str, bytes]) -> None:
    """Register the result of the parent process's `export_objects`."""
    for location, pickled in exported.items():
        if location not in _entries:
            _entries[location] = _Entry(cloudpickle.loads(pickled), pickled)


def _find_location(reference: str) -> str | None:
    match = re.fullmatch(rf"(?:\w+:)?({LOCATION_PATTERN.pattern}):\w+", reference)
    return match[1] if match else None


def _copy_instance(instance: object, **args: object) -> object:
    if args:
        raise UsageError(f"args has {min(args)}, but the task is an instance. Pass its class instead.")
    return copy.deepcopy(instance)
