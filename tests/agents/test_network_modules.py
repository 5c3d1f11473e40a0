"""Layers, the GRU, running statistics and action heads, against independent references."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fixtures.tasks import assert_trees_close
from numpy.testing import assert_allclose
from pytest import approx
from scipy import stats

from reticent.agents.gru import ResidualGRU, scan_gru
from reticent.agents.heads import ActionHead, Categorical, DiagonalGaussian
from reticent.agents.layers import Initializer, apply_weight, compute_weight_gradient
from reticent.agents.normalization import RunningMeanStd
from reticent.ops import softplus
from reticent.tasks.base import Continuous, Discrete


def sample_normal(rng, *shape):
    return jnp.array(rng.normal(size=shape), float)


def apply_reference_weight(inputs, weight):
    return (inputs[..., None] * weight).sum(-2)


@pytest.mark.parametrize("weight_shape", [(8, 6), (8, 1), (3, 8, 6)])
def test_apply_weight_gradient_matches_autodiff(weight_shape, rng):
    inputs = sample_normal(rng, 2, 5, 3, 8)
    weight = sample_normal(rng, *weight_shape)

    def compute_gradients(function):
        return jax.grad(lambda *arguments: jnp.sin(function(*arguments)).sum(), (0, 1))(inputs, weight)

    assert_trees_close(compute_gradients(apply_weight), compute_gradients(apply_reference_weight), 1e-4)


@pytest.mark.parametrize("output_size", [2, 7])
def test_blocked_weight_gradient_matches_one_matrix_product(output_size, rng):
    inputs = sample_normal(rng, 4, 9000, 6)
    output_grad = sample_normal(rng, 4, 9000, output_size)
    expected = np.einsum("abi,abo->io", np.asarray(inputs, float), np.asarray(output_grad, float))
    actual = compute_weight_gradient(inputs, output_grad, jnp.zeros((6, output_size)))
    assert_allclose(actual, expected, atol=5e-3)


def scan_reference_gru(gru, features, state, continuing_mask):
    states = []
    input_terms = [apply_reference_weight(features, layer.weight) + layer.bias for layer in gru.input_layers]
    for step in range(len(features)):
        state = state * continuing_mask[step]
        recurrent_terms = [apply_reference_weight(state, weight) for weight in gru.recurrent_weights]
        reset = jax.nn.sigmoid(input_terms[0][step] + recurrent_terms[0])
        update = jax.nn.sigmoid(input_terms[1][step] + recurrent_terms[1])
        candidate = jnp.tanh(input_terms[2][step] + reset * recurrent_terms[2])
        state = (1 - update) * candidate + update * state
        states.append(state)
    return jnp.stack(states)


@pytest.mark.parametrize("agent_shape", [(), (3,)])
def test_scan_gru_and_its_gradient_match_a_python_loop(agent_shape, rng):
    batch_shape = (2, *agent_shape)
    continuing_mask = rng.random((5, *batch_shape, 1)) < 0.7
    gru = ResidualGRU(4, Initializer(rng, agent_shape))
    gru = jax.tree.map(lambda leaf: sample_normal(rng, *leaf.shape), gru)
    features = sample_normal(rng, 5, *batch_shape, 4)
    state = sample_normal(rng, *batch_shape, 4)

    def compute_value_and_gradients(scan):
        def compute_loss(gru, features, state):
            return jnp.sin(scan(gru, features, state, continuing_mask)).sum()

        return jax.jit(jax.value_and_grad(compute_loss, (0, 1, 2)))(gru, features, state)

    expected = compute_value_and_gradients(scan_reference_gru)
    assert_trees_close(compute_value_and_gradients(scan_gru), expected, 1e-4)


def test_running_mean_std_matches_numpy_on_unmasked_values(rng):
    values = rng.normal(3, 2, (4, 50, 3))
    masks = rng.random((4, 50, 1)) < 0.6
    running_stats = RunningMeanStd.create(3)
    for batch, mask in zip(np.where(masks, values, np.nan), masks, strict=True):
        running_stats = running_stats.update(jnp.array(batch), jnp.array(mask))
    assert_allclose(running_stats.mean, values[masks[..., 0]].mean(0), 1e-5)
    assert_allclose(running_stats.variance, values[masks[..., 0]].var(0), 1e-5)


def test_masked_actions_have_zero_probability_and_entropy(rng):
    action_mask = jnp.arange(6) < jnp.array([[1], [2], [4], [6]])
    distribution = ActionHead(3, Discrete(6), Initializer(rng))(jnp.zeros((4, 3)), action_mask)
    assert_allclose(np.exp(distribution.log_probs), action_mask / action_mask.sum(-1, keepdims=True), 1e-6)
    assert_allclose(distribution.entropy(), np.log([1, 2, 4, 6]), 1e-6)


def test_gaussian_matches_scipy_on_unmasked_dimensions(rng):
    head = ActionHead(3, Continuous(3), Initializer(rng))
    distribution = head(50 * sample_normal(rng, 3), jnp.array([True, True, False]))
    action = distribution.sample(sample_normal(rng, 3))
    reference = stats.norm(distribution.mean[:2], np.exp(-0.5))
    assert action[2] == 0
    assert distribution.log_prob(action) == approx(reference.logpdf(action[:2]).sum(), 1e-5)
    assert distribution.entropy() == approx(reference.entropy().sum(), 1e-5)


def test_categorical_kl_divergence_matches_scipy():
    p, q = np.array([0.2, 0.5, 0.3]), np.array([0.6, 0.3, 0.1])
    assert Categorical(np.log(p)).kl_divergence(Categorical(np.log(q))) == approx(stats.entropy(p, q))


def test_gaussian_kl_divergence_matches_closed_form():
    action_mask = np.array([True, False])
    p = DiagonalGaussian(np.zeros(2), np.zeros(2), action_mask)
    q = DiagonalGaussian(np.ones(2), np.log([2, 2]), action_mask)
    assert p.kl_divergence(q) == approx(np.log(2) + (1 + 1) / (2 * 4) - 0.5)


def test_softplus_and_its_gradient_match_jax():
    values = jnp.array([-200, -20, -1, 0, 0.3, 20, 200])
    expected = jax.vmap(jax.value_and_grad(jax.nn.softplus))(values)
    assert_allclose(jax.vmap(jax.value_and_grad(softplus))(values), expected, atol=1e-6)
