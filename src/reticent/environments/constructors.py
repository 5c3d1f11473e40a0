"""Importing the constructor of a user's environment, and checking what it is before it is called."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from reticent.errors import TaskError
from reticent.user_code import import_reference


def is_user_callable(value: object) -> bool:
    """Return whether `value` can be called, and is defined outside the standard library."""
    if isinstance(value, functools.partial):
        return is_user_callable(value.func)
    module = getattr(value, "__module__", None) or "builtins"
    return callable(value) and module.partition(".")[0] not in sys.stdlib_module_names


def import_env_constructor(reference: str, default_name: str = "") -> Callable[..., Any]:
    """Import the class or function that `reference` names, with the arguments of `import_reference`."""
    constructor = import_reference(reference, default_name)
    if not is_user_callable(constructor):
        raise TaskError(f"{reference} must name an environment's class, or a function that constructs one.")
    return constructor
