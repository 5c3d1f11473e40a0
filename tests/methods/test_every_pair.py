"""Every task trains with every method. This takes hundreds of compilations."""

import jax
import pytest
from fixtures.sumo_networks import SELF_CONTAINED_TASKS

import reticent
from reticent.config.methods import METHODS
from reticent.config.run import RunConfig
from reticent.runs.experiment import Experiment

SMALL_SETTINGS = {
    "envs": 18,
    "minibatches": 1,
    "epochs": 1,
    "rollout": 4,
    "hidden": 8,
    "critic_hidden": 8,
    "steps": 216,
}


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("task", SELF_CONTAINED_TASKS)
def test_three_updates_are_finite_or_the_pair_is_rejected(task, method):
    settings = {"task": task, "method": method} | SMALL_SETTINGS
    if "signals" in task:
        settings["agents"] = 4
    if method == "i2c" and task in ("ring", "eight"):
        with pytest.raises(reticent.UsageError, match="are continuous"):
            RunConfig.resolve(settings)
        return
    trainer = Experiment(RunConfig.resolve(settings)).trainer
    _, update_metrics = trainer.run_updates(trainer.init(), 3)
    assert [metrics.find_non_finite() for metrics in update_metrics] == [None] * 3
    jax.clear_caches()
