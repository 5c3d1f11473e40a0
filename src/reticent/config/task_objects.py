"""The reference of a task that the user passes as a Python object."""

import inspect
from collections.abc import Mapping
from typing import Any

from reticent.config.array_args import decode_arrays, encode_arrays
from reticent.objects import is_importable, register_object
from reticent.user_code import make_reference, wrap_user_errors


def make_task_reference(task: Any, args: object) -> Any:
    """Return the reference of a class, an instance or a factory, or any other value unchanged.

    Args:
        task: What the user passed as the task.
        args: The constructor's arguments. A factory is called once with them, to find its library.
    """
    if not (callable(task) or hasattr(task, "step")):
        return task
    reference = make_reference(task) if is_importable(task) else register_object(task)
    if hasattr(task, "step"):
        return _get_adapter_prefix(task) + reference
    kwargs = decode_arrays(encode_arrays(args)) if isinstance(args, Mapping) else {}
    with wrap_user_errors(f"The factory {reference.rpartition(':')[2]}"):
        env = task(**kwargs)
        if hasattr(env, "close"):
            env.close()
    return _get_adapter_prefix(env) + reference


def _get_adapter_prefix(env: object) -> str:
    """Return the prefix of the library whose base class the class or instance `env` has, if any."""
    env_class = env if inspect.isclass(env) else type(env)
    packages = {base.__module__.partition(".")[0] for base in env_class.__mro__}
    return next((f"{adapter}:" for adapter in ("pettingzoo", "jaxmarl") if adapter in packages), "")
