"""Orthogonalised updates against a singular value decomposition, and the log barrier by hand."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from reticent.agents.heads import Categorical
from reticent.agents.layers import Linear
from reticent.learning.orthogonalization import orthogonalize_matrix, orthogonalize_updates


@pytest.mark.parametrize("shape", [(16, 40), (40, 16), (3, 16, 16)])
def test_singular_values_become_similar_and_the_vectors_and_the_norm_are_kept(shape):
    left, _, right = np.linalg.svd(np.random.default_rng(0).normal(size=shape), full_matrices=False)
    matrix = left * np.geomspace(1e-4, 3e-3, 16) @ right

    result = np.asarray(orthogonalize_matrix(jnp.asarray(matrix)))

    projected = left.mT @ result @ right.mT
    singular_values = np.linalg.diagonal(projected)
    assert_allclose(projected, singular_values[..., None] * np.eye(16), atol=1e-7)
    assert singular_values.max() < 2 * singular_values.min()
    assert_allclose(np.linalg.matrix_norm(result), np.linalg.matrix_norm(matrix), rtol=1e-5)


def test_only_large_weight_matrices_change_and_a_zero_update_stays_zero():
    values = jnp.asarray(np.random.default_rng(0).normal(size=(16, 16)))
    updates = Linear(values, bias=values), Linear(values[:, :2], values[0]), Linear(0 * values, values[0])

    (large, *others), _ = orthogonalize_updates().update(updates, ())

    assert_allclose(large.weight, orthogonalize_matrix(values))
    assert_array_equal(large.bias, values)
    for actual, expected in zip(others, updates[1:], strict=True):
        assert_array_equal(actual.weight, expected.weight)


def test_log_barrier_averages_over_the_legal_actions():
    actions = Categorical(jnp.array([-1.0, -2.0, -9.0]))
    assert actions.compute_mean_log_prob(None) == -4
    assert actions.compute_mean_log_prob(jnp.array([True, True, False])) == -1.5
