"""A rough estimate of a run's time on one CPU core. A running study corrects it with the measured rate."""

from reticent.config.defaults import merge_presets
from reticent.config.run import RunConfig
from reticent.config.training import TrainingSettings

COMPILE_SECONDS, FINALIZE_SECONDS = 15.0, 4.0


def estimate_run_seconds(config: RunConfig) -> float:
    """Estimate the seconds to train and evaluate `config`, without compilation.

    The registered speed at the default settings is scaled by the agent count, epochs and hidden size.
    """
    task_spec, training = config.task_spec, config.training
    defaults = merge_presets(config.task, config.method)
    relative_size = training.epochs * training.hidden / TrainingSettings.from_mapping(defaults).hidden
    if agents_field := task_spec.settings.get_fields().get("agents"):
        relative_size *= vars(config.task_settings)["agents"] / defaults.get("agents", agents_field.default)
    step_seconds = relative_size * config.method_spec.relative_step_cost / task_spec.silent_steps_per_second
    seconds = config.task_settings.estimate_seconds(training.steps * step_seconds, config.evaluation.episodes)
    return FINALIZE_SECONDS + seconds
