"""Every command as a function. Each validates its arguments before the slow import of JAX."""

from reticent.api.arguments import Result
from reticent.api.comparison import report, study, tune
from reticent.api.inspection import check, list_registry, parallel_env, scripts
from reticent.api.measurement import audit, evaluate, export, frontier, trajectories, watch
from reticent.api.training import load, resume, train

__all__ = [
    "Result", "audit", "check", "evaluate", "export", "frontier", "list_registry", "load", "parallel_env",
    "report", "resume", "scripts", "study", "train", "trajectories", "tune", "watch",
]  # fmt: skip
