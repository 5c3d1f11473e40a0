"""Every method on a task that needs a message: one agent observes a bit, and another must output it."""

import jax
import numpy as np
import pytest
from fixtures.tasks import METHOD_PARAMS, SILENT_METHODS, OneBitTask, make_trainer, run_training
from pytest import approx

from reticent.analysis.evaluation import Evaluator
from reticent.analysis.summary import summarize_episodes
from reticent.config.methods import METHODS

SETTINGS = {"envs": 64, "rollout": 4, "steps": 40_000, "learning_rate": 0.01, "budget": 1.0, "start": 0.9}
# By default, a penalty would close the link, and so would I2C's labels, which depend only on actions.
SETTINGS |= {"penalty": 0.0, "percentile": 15}


@pytest.mark.parametrize("method", METHOD_PARAMS)
def test_receiver_outputs_the_bit_when_its_link_is_open(method):
    _, metric_rows = run_training(make_trainer(OneBitTask(), method, **SETTINGS))
    success = np.mean([row["success"] for row in metric_rows[-10:]])
    usage = np.mean([row["usage"] for row in metric_rows[-10:]])
    if method in SILENT_METHODS:
        assert success == approx(0.5, abs=0.04)
    elif method == "cppo-sampling":
        assert success == approx(0.5 + 0.5 * 0.2, abs=0.04)
    elif method == "cobe-min":
        assert usage < 0.25 and success < 0.7
    elif method in ("periodic", "send-on-change"):
        # A rule cannot tell the link that matters from the other, so it does as well as random links.
        assert success == approx(0.5 + 0.5 * usage, abs=0.04) and usage > 0.2
    elif METHODS[method].trains_all_budgets and method != "ndq":
        # The metrics are means over budgets. Random links would give 0.5 + 0.5 * usage.
        assert success > 0.5 + 0.6 * usage > 0.6
    else:
        assert success > 0.94


@pytest.mark.parametrize("method", ["cobe", "acr"])
def test_success_is_one_half_when_every_message_is_lost(method):
    state, _ = run_training(make_trainer(OneBitTask(), method, **SETTINGS))
    lossy_trainer = make_trainer(OneBitTask(), method, **SETTINGS, loss=1.0)
    lossy_structure = jax.tree.structure(lossy_trainer.recipe.networks.policy)
    policy = jax.tree.unflatten(lossy_structure, jax.tree.leaves(state.networks.policy))
    summary = summarize_episodes(Evaluator(lossy_trainer.env, 1000)(policy, 0), lossy_trainer.env)
    assert summary.metrics["success"].value == approx(0.5, abs=0.06)
