"""Gate sampling, gate gradients and budget calibration."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pytest import approx

from reticent.agents.budget import project_out_cost_gradient
from reticent.agents.gates import sample_annealed_edges, sample_logistic_noise
from reticent.agents.layers import Linear
from reticent.agents.routers import Ports
from reticent.agents.stage import Cue
from reticent.methods.cobe import StraightThroughBudgetGate


def make_ports(*shape):
    return Ports(jnp.ones(shape, bool), jnp.ones(shape), jnp.zeros((*shape, 0)))


def test_sampled_edges_are_binary_with_sigmoid_probability():
    logits = jnp.broadcast_to(jnp.array([-100, -1, 0, 2, 100.0]), (20_000, 5))
    noise = sample_logistic_noise(jax.random.key(0), logits.shape)
    route = sample_annealed_edges(logits, make_ports(5), Cue(None), noise)
    assert set(np.unique(route.edge_mask)) == {0, 1}
    assert_allclose(route.edge_mask.mean(0), [0, 0.269, 0.5, 0.881, 1], atol=0.01)


@pytest.mark.parametrize(("anneal_factor", "expected_gradient"), [(1.0, 0.25), (0.0, 0.5)])
def test_gate_gradient_is_finite_and_grows_as_temperature_falls(anneal_factor, expected_gradient):
    def compute_loss(logits):
        route = sample_annealed_edges(logits, make_ports(3), Cue(None, anneal_factor), jnp.zeros(3))
        return route.edge_mask.sum() + route.entropy

    gradient = jax.grad(compute_loss)(jnp.array([-100, 0, 100.0]))
    assert gradient.tolist() == approx([0, expected_gradient, 0], abs=1e-6)


def test_projected_gradient_sums_to_zero_in_each_environment(rng):
    shape = (4, 3, 2, 2)
    logits = jnp.array(rng.normal(size=shape), float)
    output_grad = jnp.array(rng.normal(size=shape), float) + 1
    cost_grad = jnp.array(rng.random(shape))

    def compute_loss(logits):
        return (project_out_cost_gradient(logits, cost_grad, 1.0) * output_grad).sum()

    gradient = jax.grad(compute_loss)(logits)
    assert_allclose(gradient.sum((0, 2, 3)), 0, atol=1e-4)
    assert np.ptp((output_grad - gradient) / cost_grad, axis=(0, 2, 3)) == approx(0, abs=1e-3)


def test_update_offsets_converges_to_every_budget_with_nonuniform_scores(rng):
    gate = StraightThroughBudgetGate(
        logit_offsets=jnp.zeros(9),
        level_exponent=1.0,
        score_layer=Linear(jnp.ones((1, 1)), jnp.zeros(1)),
        projects_cost_gradient=True,
        entropy_bonus=False,
    )
    features = jnp.broadcast_to(jnp.array(rng.normal(2, 3, (200, 1, 1, 1)), float), (200, 9, 1, 1))
    edge_shape = (200, 9, 1, 4)
    noise = gate.noise(jax.random.key(0), edge_shape)

    @jax.jit
    def compute_route(gate):
        return gate.route(features, make_ports(*edge_shape), Cue(gate.levels), noise, None)

    for _ in range(20):
        gate = gate.update_offsets(compute_route(gate).edge_probs.mean((0, 2, 3)), True)
    route = compute_route(gate)
    assert_allclose(route.edge_probs.mean((0, 2, 3)), np.linspace(0, 1, 9), atol=0.005)
    assert_array_equal(route.edge_mask.mean((0, 2, 3))[::8], [0, 1])
