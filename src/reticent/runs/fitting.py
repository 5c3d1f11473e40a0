"""Reducing a run's default batch size until training fits in memory."""

import contextlib
import dataclasses
from collections.abc import Collection

from reticent.config.defaults import shrink_batch
from reticent.config.run import RunConfig
from reticent.runs.experiment import Experiment, make_vector_env
from reticent.runs.memory import InsufficientMemoryError

HEADROOM_FACTOR = 1.5
"""Defaults must fit this many times in memory, because the estimate omits the compiler and host buffers."""


def make_fitted_experiment(config: RunConfig, explicit_names: Collection[str]) -> Experiment:
    """Return a checked experiment, with a smaller batch than that of `config` if that does not fit.

    Args:
        config: The run's settings.
        explicit_names: The settings that the user gave. They are never changed.

    Raises:
        InsufficientMemoryError: If the smallest batch that `explicit_names` allow does not fit.
    """
    env = make_vector_env(config)

    def shrink_config(config: RunConfig, required_fraction: float) -> RunConfig:
        divisor = HEADROOM_FACTOR * required_fraction
        training = shrink_batch(config.training, divisor, explicit_names, config.method_spec.min_envs)
        return dataclasses.replace(config, training=training)

    with contextlib.ExitStack() as cleanup:
        cleanup.callback(env.close)
        while True:
            try:
                experiment = Experiment(config, env)
                experiment.check()
                smaller_config = shrink_config(config, experiment.memory_fraction)
            except InsufficientMemoryError as error:
                smaller_config = shrink_config(config, error.required_fraction)
                if smaller_config.training.batch_size * error.required_fraction > config.training.batch_size:
                    raise
            if smaller_config.training == config.training:
                cleanup.pop_all()
                return experiment
            config = smaller_config
