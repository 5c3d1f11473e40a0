"""Invariants of a training update, for every registered method."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fixtures.tasks import (
    VARIANT_METHODS,
    MaskedAgentsTask,
    assert_trees_close,
    make_trainer,
    perturb_parameters,
)

from reticent.config.methods import METHODS

SLOW_METHODS = (
    *VARIANT_METHODS,
    "random",
    "tarmac",
    "ic3net",
    "lagrangian",
    "fixed-range",
    "acr-literal",
    "cobe-literal",
)
"""They need --slow here. `test_one_bit.py` trains those that are not variants."""
pytestmark = pytest.mark.parametrize(
    "method",
    [pytest.param(name, marks=[pytest.mark.slow] if name in SLOW_METHODS else []) for name in METHODS],
    scope="module",
)

# With one minibatch, the logged KL is that of the first replay.
SETTINGS = {
    "memory": "gru",
    "minibatches": 1,
    "delay": 1,
    "loss": 0.2,
    "addressed": True,
    "rollout": 3,
    "l1": 0,
}


@functools.lru_cache(maxsize=1)
def make_trainer_and_state(method):
    """Return a trainer for `method` on a task with inactive agents, and a state with perturbed weights."""
    trainer = make_trainer(MaskedAgentsTask(), method, **SETTINGS)
    state = trainer.init()
    networks = dataclasses.replace(state.networks, policy=perturb_parameters(state.networks.policy))
    return trainer, trainer.restore(dataclasses.replace(state, networks=networks))


def replace_rollout_state(trainer, state, **changes):
    rollout_state = dataclasses.replace(state.rollout_state, **changes)
    return trainer.restore(dataclasses.replace(state, rollout_state=rollout_state))


def test_replay_has_ppo_ratio_1_with_memory_loss_and_delay(method):
    trainer, state = make_trainer_and_state(method)
    _, update_metrics = trainer.run_updates(state, 4)
    # The KL is the mean of half the squared log-ratio, so the ratios are 1 within 1e-6, root mean square.
    assert max(metrics.to_dict()["kl"] for metrics in update_metrics) < 1e-12 / 2


@pytest.mark.parametrize("fill_value", [1e30, np.nan])
def test_update_ignores_values_of_inactive_agents_and_padding(method, fill_value):
    trainer, state = make_trainer_and_state(method)
    env_state = state.rollout_state.env_state | {"padding_value": np.full(20, fill_value, np.float32)}
    expected, [expected_metrics] = trainer.run_updates(state, 1)
    actual, [metrics] = trainer.run_updates(replace_rollout_state(trainer, state, env_state=env_state), 1)
    assert_trees_close(
        (actual.networks, actual.opt_state, actual.cost_objective),
        (expected.networks, expected.opt_state, expected.cost_objective),
    )
    assert_trees_close(actual.rollout_state.policy_state, expected.rollout_state.policy_state)
    assert metrics.to_dict() == expected_metrics.to_dict()
    assert metrics.find_non_finite() is None


@pytest.mark.parametrize("bias", [-100, 100])
def test_update_is_finite_with_saturated_gates_at_minimum_temperature(method, bias):
    trainer, state = make_trainer_and_state(method)

    def saturate_logit(path, leaf):
        is_gate_logit = jax.tree_util.keystr(path).endswith((".score_layer.bias", ".budget_logit"))
        return jnp.full_like(leaf, bias) if is_gate_logit else leaf

    networks = jax.tree.map_with_path(saturate_logit, state.networks)
    assert networks.policy.budget_logit == bias
    last_update = np.int32(trainer.settings.update_count - 1)
    state = trainer.restore(dataclasses.replace(state, networks=networks, update_count=last_update))
    _, [metrics] = trainer.run_updates(state, 1)
    assert metrics.find_non_finite() is None


def test_update_without_active_agents_is_finite_and_leaves_the_policy_unchanged(method):
    trainer, state = make_trainer_and_state(method)
    env_state = state.rollout_state.env_state | {"active_probability": np.zeros(20, np.float32)}
    view = dataclasses.replace(state.rollout_state.view, present=np.zeros((20, 4), bool))
    inactive_state = replace_rollout_state(trainer, state, env_state=env_state, view=view)
    next_state, [metrics] = trainer.run_updates(inactive_state, 1)
    assert metrics.find_non_finite() is None
    assert metrics.to_dict()["usage"] is None
    assert_trees_close(next_state.networks.policy, state.networks.policy)
