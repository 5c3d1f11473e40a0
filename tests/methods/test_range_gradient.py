import itertools

import jax
import jax.numpy as jnp
import numpy as np
from fixtures.policies import PolicyFixture
from numpy.testing import assert_allclose

from reticent.config.run import RunConfig
from reticent.learning.batch import ValueTarget
from reticent.learning.ppo import compute_value_loss
from reticent.methods.range_gradient import compute_paired_surrogate
from reticent.studies.shared_settings import resolve_with_shared_learner


def test_paired_estimate_has_the_exact_gradient_as_its_mean(rng):
    logits, rewards = rng.normal(size=3), rng.normal(size=4)
    action_probs = rng.dirichlet(np.ones(4), 3)
    first, second, action = np.array(list(itertools.product(range(3), range(3), range(4)))).T

    def compute_mean_surrogate(logits):
        log_probs = jax.nn.log_softmax(logits)
        weight = (
            jax.lax.stop_gradient(jnp.exp(log_probs[first] + log_probs[second])) * action_probs[first, action]
        )
        action_log_ratio = np.log(action_probs[first, action] / action_probs[second, action])
        return weight @ compute_paired_surrogate(
            rewards[action], action_log_ratio, log_probs[first] - log_probs[second]
        )

    expected = jax.grad(lambda logits: jax.nn.softmax(logits) @ action_probs @ rewards)(logits)
    assert_allclose(jax.jit(jax.grad(compute_mean_surrogate))(logits), expected, atol=1e-5)


def test_clipped_value_loss_takes_the_larger_error():
    target = ValueTarget(jnp.ones(3), jnp.ones(3), old_values=jnp.zeros(3))
    assert_allclose(
        compute_value_loss(jnp.array([0.1, 0.9, -0.5]), target, 0.2), [0.81, 0.64, 2.25], rtol=1e-6
    )


def test_random_ranges_cost_their_budget():
    fixture = PolicyFixture("random-range", budget=0.03)
    assert_allclose(fixture.run_policy(fixture.observation).range_output.expected_cost.mean(), 0.03, rtol=0.2)


def test_literal_methods_keep_their_published_settings_in_a_study():
    for resolve in RunConfig.resolve, resolve_with_shared_learner:
        acr = resolve({"task": "catchup", "method": "acr-literal"})
        assert (acr.budget, acr.training.learning_rate, acr.training.value_clip) == (2, 5e-5, 0.2)
        assert acr.training.batch_size == 15 * 256
        cobe = resolve({"task": "junction", "method": "cobe-literal"})
        assert (cobe.training.memory, cobe.training.parameters) == ("gru", "per-agent")


def test_gate_with_memory_depends_on_earlier_observations():
    for gate_memory in False, True:
        fixture = PolicyFixture("cobe-literal", gate_memory=gate_memory)
        before, after = (
            each.exchange_outputs[0].route.edge_probs for each in fixture.run_with_perturbation(0, 0)
        )
        assert (before[1] != after[1]).any() == gate_memory
