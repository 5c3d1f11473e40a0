"""The commands that describe or run a task without training."""

import contextlib
from typing import TYPE_CHECKING, cast

from reticent.api.arguments import (
    Result,
)
from reticent.config.declarations import get_method_groups, list_setting_names
from reticent.config.methods import METHODS
from reticent.config.run import RunConfig
from reticent.config.tasks import TASKS, split_adapter_prefix
from reticent.errors import UsageError, require_extra
from reticent.estimates import flatten_estimates
from reticent.files import (
    read_toml,
)
from reticent.studies.plan import BUILT_IN_STUDIES

if TYPE_CHECKING:
    from reticent.environments.to_pettingzoo import TaskParallelEnv
    from reticent.tasks.base import AbstractTask


def check(task: object = None, **settings: object) -> Result:
    """Validate `task` under its own `settings` against the task interface, and return its sizes."""
    config = RunConfig.for_task(task, settings)
    from reticent.runs.detection import describe_detected_settings, detect_task_settings
    from reticent.runs.experiment import describe_task

    config = detect_task_settings(config)
    return describe_task(config) | describe_detected_settings(config)


def parallel_env(task: object, **settings: object) -> "TaskParallelEnv":
    """Return `task` under its own `settings` as a PettingZoo parallel environment."""
    config = RunConfig.for_task(task, settings)
    require_extra("pettingzoo", "pettingzoo")
    adapter, _ = split_adapter_prefix(config.task)
    if adapter == "pettingzoo":
        raise UsageError(f"{task} is a PettingZoo environment already.")
    from reticent.environments.to_pettingzoo import TaskParallelEnv
    from reticent.runs.detection import detect_task_settings
    from reticent.runs.experiment import make_vector_env

    config = detect_task_settings(config)
    return TaskParallelEnv(cast("AbstractTask", make_vector_env(config).task), config.task)


def scripts(task: str | None = None, **settings: object) -> Result:
    """Evaluate a random policy and the scripted policies of a built-in task.

    Args:
        task: The task's name.
        **settings: The task's own settings, `episodes` and `seed`.
    """
    config = RunConfig.for_scripts(task, settings)
    from reticent.runs.experiment import evaluate_scripted_baselines, make_vector_env

    episode_count = config.evaluation.episodes
    with contextlib.closing(make_vector_env(config)) as env:
        baselines = evaluate_scripted_baselines(config, env, episode_count, config.training.seed)
    return {
        "task": task,
        **config.task_settings.get_result_labels(),
        "episodes": episode_count,
        "scripts": {name: flatten_estimates(metrics) for name, metrics in baselines.items()},
    }


def list_registry() -> Result:
    """Return the built-in tasks, methods and studies by name, each with its summary and own settings."""
    return {
        "tasks": {
            name: {"summary": spec.summary, "settings": list(spec.settings.get_fields())}
            for name, spec in TASKS.items()
        },
        "methods": {
            name: {"summary": spec.summary, "settings": list(list_setting_names(get_method_groups(spec)))}
            for name, spec in METHODS.items()
        },
        "studies": {
            name: {"summary": read_toml(path)["title"], "settings": []}
            for name, path in BUILT_IN_STUDIES.items()
        },
    }
