"""Combines the presets of a task and a method into the default settings of a run."""

import dataclasses
import math
from collections.abc import Collection

from reticent.config.fields import SettingValues
from reticent.config.methods import MethodSpec, get_method_spec
from reticent.config.presets import NEW_RUN_PRESET, RADIO_PRESET
from reticent.config.tasks import TaskSpec, get_task_spec
from reticent.config.training import MAX_STEPS, EvaluationSettings, TrainingSettings

MAX_TUNED_AGENTS = 63
"""Presets suit networks up to this size. Each doubling beyond it halves the batch."""
MIN_ENVS, MIN_ROLLOUT = 4, 20
MIN_SHRUNK_ROLLOUT = 2
"""The shortest rollout to which a default is reduced if memory requires it."""
FINETUNE_LR_DIVISOR = 10


def merge_presets(task: str, method: str) -> SettingValues:
    """Merge the presets of `method`, of `task` and of the pair, and the paper's settings. Later ones win."""
    task_spec, method_spec = get_task_spec(task), get_method_spec(method)
    presets = (
        NEW_RUN_PRESET | method_spec.preset | task_spec.preset | task_spec.method_presets.get(method, {})
    )
    return presets | method_spec.get_published_settings(task)


def get_default_settings(task: str, method: str, values: SettingValues) -> SettingValues:
    """Return the defaults of a run. They may include settings that the method does not declare.

    Args:
        task: The task's name or reference.
        method: The method's name or reference.
        values: The user's settings, on which some defaults depend.
    """
    task_spec, method_spec = get_task_spec(task), get_method_spec(method)
    defaults = merge_presets(task, method)
    if "steps" in values:
        defaults.pop("max_steps", None)
    elif "max_steps" in values:
        max_steps = TrainingSettings.from_mapping({"steps": 1, "max_steps": values["max_steps"]}).max_steps
        defaults["steps"] = min(TrainingSettings.from_mapping(defaults).steps, max_steps or MAX_STEPS)
        defaults["max_steps"] = max_steps
    if values.get("start_from"):
        defaults |= _get_finetune_overrides(TrainingSettings.from_mapping(defaults))
    if task_spec.get_overrides:
        defaults |= task_spec.get_overrides(method, values)
    if values.get("channel") == "radio":
        defaults |= RADIO_PRESET
    if task_spec.network:
        agent_count = getattr(task_spec.settings.from_mapping(values), "agents", 1)
        defaults |= _scale_to_agent_count(defaults, agent_count, task_spec, method_spec)
    return defaults


def shrink_batch(
    training: TrainingSettings, divisor: float, explicit_names: Collection[str], min_envs: int
) -> TrainingSettings:
    """Reduce `envs`, and then `rollout`, until the batch is `divisor` times smaller or at its minimum.

    Args:
        training: The settings that do not fit in memory.
        divisor: The factor by which the batch must shrink.
        explicit_names: The settings that the user gave, which are kept.
        min_envs: The method's minimum number of environments.
    """
    if divisor <= 1:
        return training
    max_batch_size = training.batch_size / divisor
    envs, rollout = training.envs, training.rollout
    envs_multiple = training.minibatches if "minibatches" in explicit_names else 1
    while "envs" not in explicit_names and envs * rollout > max_batch_size:
        if envs % (2 * envs_multiple) or envs // 2 < max(MIN_ENVS, min_envs):
            break
        envs //= 2
    if "rollout" not in explicit_names:
        rollout = min(rollout, max(int(max_batch_size / envs), MIN_SHRUNK_ROLLOUT))
    minibatches = math.gcd(training.minibatches, envs)
    return dataclasses.replace(training, envs=envs, rollout=rollout, minibatches=minibatches)


def _get_finetune_overrides(training: TrainingSettings) -> SettingValues:
    """Lower the learning rate, and hold the entropy coefficient at its final value."""
    return {
        "learning_rate": training.learning_rate / FINETUNE_LR_DIVISOR,
        "entropy": 0.0 if training.entropy == "auto" else training.entropy * training.entropy_kept,
        "entropy_kept": 1.0,
    }


def _scale_to_agent_count(
    defaults: SettingValues, agent_count: int, task_spec: TaskSpec, method_spec: MethodSpec
) -> SettingValues:
    """Reduce `envs`, and then `rollout`, so that an update of a large network fits in memory."""
    training, evaluation = TrainingSettings.from_mapping(defaults), EvaluationSettings.from_mapping(defaults)
    divisor = 2 ** max(0, agent_count.bit_length() - MAX_TUNED_AGENTS.bit_length())
    min_envs_power_of_two = 2 ** (method_spec.min_envs - 1).bit_length()
    envs = max(training.envs // divisor, MIN_ENVS, min_envs_power_of_two)
    max_minibatches = min(training.minibatches, envs // MIN_ENVS)
    return {
        "steps": training.steps // divisor if task_spec.scale_steps_with_agents else training.steps,
        "envs": envs,
        "rollout": min(training.rollout, max(training.batch_size // (divisor * envs), MIN_ROLLOUT)),
        "minibatches": max(count for count in range(1, max_minibatches + 1) if envs % count == 0),
        "episodes": max(evaluation.episodes // divisor, MIN_ENVS),
    }
