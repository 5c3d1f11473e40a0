"""Reticent trains teams of agents that communicate only when it pays."""

import importlib
from typing import TYPE_CHECKING

from reticent.api import (
    audit,
    check,
    evaluate,
    export,
    frontier,
    load,
    parallel_env,
    report,
    resume,
    scripts,
    study,
    train,
    trajectories,
    tune,
    watch,
)
from reticent.api import list_registry as list  # noqa: F401
from reticent.errors import DivergedError, Interrupted, ReticentError, TaskError, UsageError

if TYPE_CHECKING:
    from reticent.graph import Graph
    from reticent.runs.run import Run
    from reticent.tasks.base import AbstractTask, Continuous, Discrete, Outcome, View

# `list` is left out, so that a star import does not hide the built-in.
__all__ = [
    "AbstractTask",
    "Continuous",
    "Discrete",
    "DivergedError",
    "Graph",
    "Interrupted",
    "Outcome",
    "ReticentError",
    "Run",
    "TaskError",
    "UsageError",
    "View",
    "audit",
    "check",
    "evaluate",
    "export",
    "frontier",
    "load",
    "parallel_env",
    "report",
    "resume",
    "scripts",
    "study",
    "train",
    "trajectories",
    "tune",
    "watch",
]


def __getattr__(name: str) -> type:
    """Import the public classes on first use, because they import JAX."""
    if name not in __all__:
        raise AttributeError(f"module 'reticent' has no attribute {name!r}")
    module = {"Run": "reticent.runs.run", "Graph": "reticent.graph"}.get(name, "reticent.tasks.base")
    return getattr(importlib.import_module(module), name)
