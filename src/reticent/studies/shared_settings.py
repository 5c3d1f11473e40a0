"""The settings that all methods of a study share, so that its rows differ only in their communication."""

from reticent.config.declarations import get_setting_names
from reticent.config.defaults import get_default_settings
from reticent.config.fields import SettingValues
from reticent.config.methods import DEFAULT_LINK_METHOD, DEFAULT_NETWORK_METHOD
from reticent.config.run import RunConfig
from reticent.config.training import TrainingSettings

BATCH_SETTINGS = "envs", "rollout", "minibatches"


def resolve_with_shared_learner(settings: SettingValues) -> RunConfig:
    """Resolve a study's `settings` with the training defaults of the task's default method.

    They depend on no setting of the method or the channel, and training has a fixed length unless `settings`
    has `max_steps`. A literal method keeps the settings of its paper.
    """
    config = RunConfig.resolve(settings)
    default_method = DEFAULT_NETWORK_METHOD if config.task_spec.network else DEFAULT_LINK_METHOD
    values = select_shared_settings(config.task, settings)
    # An explicit `steps` disables the default of training until the policy stops improving.
    steps = get_default_settings(config.task, default_method, values).get("steps", TrainingSettings.steps)
    values = {"steps": steps} | values
    values = get_default_settings(config.task, default_method, values) | values
    learner = {name: values.get(name, field.default) for name, field in TrainingSettings.get_fields().items()}
    published = config.method_spec.get_published_settings(config.task)
    return override_settings(config, {name: learner[name] for name in learner.keys() - published.keys()})


def select_shared_settings(task: str, settings: SettingValues) -> SettingValues:
    """Return the entries of `settings` that every method accepts on `task`."""
    names = get_setting_names(task, "silent")
    return {name: value for name, value in settings.items() if name in names}


def override_settings(config: RunConfig, overrides: SettingValues) -> RunConfig:
    """Return `config` with `overrides`. It keeps its own batch if its method cannot use theirs."""
    settings = config.to_dict()
    envs, minibatches = ((settings | overrides)[name] for name in ("envs", "minibatches"))
    assert isinstance(envs, int) and isinstance(minibatches, int)
    if envs < config.method_spec.min_envs or envs % minibatches:
        overrides = {name: value for name, value in overrides.items() if name not in BATCH_SETTINGS}
    return RunConfig.resolve(settings | overrides, saved=True)
