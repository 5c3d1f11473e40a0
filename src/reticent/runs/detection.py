"""The settings of a new run that follow from inspecting its custom task."""

import contextlib
import dataclasses
from collections.abc import Collection

from reticent.config.presets import SPEECH_PRESET, SPEECH_STEPS
from reticent.config.run import RunConfig
from reticent.config.task_settings import ADAPTER_VERSION, CustomTaskSettings, TaskProfile
from reticent.environments.custom import make_custom_env
from reticent.environments.profiling import measure_task_profile
from reticent.runs.resources import configure_jax


def detect_task_settings(config: RunConfig) -> RunConfig:
    """Return `config` with the `detected` table filled in, and with the `credit` that follows from it.

    A config is returned unchanged if its task is built in, or if it continues a legacy run.
    """
    settings = config.task_settings
    if not isinstance(settings, CustomTaskSettings) or settings.profile.is_legacy:
        return config
    configure_jax()
    unprofiled_settings = settings.with_profile(TaskProfile(ADAPTER_VERSION))
    with contextlib.closing(make_custom_env(config.task, unprofiled_settings, None, worker_count=1)) as env:
        profile = measure_task_profile(env, config.task, settings)
    training = config.training
    if settings.profile.detect_credit and profile.opposed_rewards:
        training = dataclasses.replace(training, credit="own")
    return dataclasses.replace(config, task_settings=settings.with_profile(profile), training=training)


def apply_detected_presets(config: RunConfig, explicit_names: Collection[str]) -> RunConfig:
    """Return `config` with the defaults that follow from its `detected` table, except `explicit_names`."""
    if "unmetered_speakers" not in config.task_settings.get_result_labels():
        return config
    defaults = {name: value for name, value in SPEECH_PRESET.items() if name not in explicit_names}
    if "max_steps" in explicit_names:
        defaults.pop("steps", None)
    elif "steps" in defaults:
        defaults["max_steps"] = max(SPEECH_STEPS, config.training.max_steps)
    return RunConfig.resolve(config.to_dict() | defaults, saved=True)


def describe_detected_settings(config: RunConfig) -> dict[str, str]:
    """Return the `credit` and the result labels of a `config` from `detect_task_settings`."""
    if not isinstance(config.task_settings, CustomTaskSettings):
        return {}
    return {"credit": config.training.credit} | config.task_settings.get_result_labels()
