"""Transferring the settings that were detected on a custom task between the configs of a study's runs."""

import dataclasses

from reticent.config.run import RunConfig
from reticent.config.task_settings import CustomTaskSettings


def is_legacy_config(config: RunConfig) -> bool:
    """Return whether `config` is that of a custom task's run from before tasks were inspected."""
    return isinstance(config.task_settings, CustomTaskSettings) and config.task_settings.profile.is_legacy


def copy_detected_settings(source: RunConfig, target: RunConfig) -> RunConfig:
    """Return `target` with the `detected` table of `source`, and with its `credit` unless the user set one.

    Args:
        source: The config of a run whose task has been inspected, or of a stored run.
        target: A config of the same task. That of a built-in task is returned unchanged.
    """
    source_settings, target_settings = source.task_settings, target.task_settings
    if not (
        isinstance(source_settings, CustomTaskSettings) and isinstance(target_settings, CustomTaskSettings)
    ):
        return target
    training = target.training
    if target_settings.profile.detect_credit:
        training = dataclasses.replace(training, credit=source.training.credit)
    task_settings = dataclasses.replace(target_settings, detected=source_settings.detected)
    return dataclasses.replace(target, task_settings=task_settings, training=training)
