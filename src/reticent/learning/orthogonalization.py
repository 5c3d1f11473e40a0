"""Orthogonalised weight updates, as in Muon (Jordan et al. 2024), applied to another optimiser's steps."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PyTree

from reticent.ops import safe_divide

NEWTON_SCHULZ_COEFS = 3.4445, -4.775, 2.0315
NEWTON_SCHULZ_STEPS = 4
MIN_MATRIX_SIZE = 16
"""A matrix with fewer rows or columns, such as an action head's, keeps its update."""


def orthogonalize_matrix(matrix: Float[Array, "... row column"]) -> Float[Array, "... row column"]:
    """Make the singular values of `matrix` about equal, and keep its singular vectors and Frobenius norm."""
    if matrix.shape[-2] > matrix.shape[-1]:
        return orthogonalize_matrix(matrix.mT).mT
    norm = jnp.linalg.matrix_norm(matrix, keepdims=True)
    result = jax.lax.fori_loop(0, NEWTON_SCHULZ_STEPS, _step_newton_schulz, safe_divide(matrix, norm))
    return result * safe_divide(norm, jnp.linalg.matrix_norm(result, keepdims=True))


def _step_newton_schulz(step_index: int, matrix: Array) -> Array:
    linear, cubic, quintic = NEWTON_SCHULZ_COEFS
    gram = matrix @ matrix.mT
    return linear * matrix + (cubic * gram + quintic * gram @ gram) @ matrix


def orthogonalize_updates() -> optax.GradientTransformation:
    """Orthogonalise the update of each weight matrix, so that no few directions dominate it.

    `optax.contrib.muon` fixes the norm of each step. Keeping Adam's needs no second learning rate.
    """

    def transform_leaf(path: jax.tree_util.KeyPath, update: Array) -> Array:
        is_weight = jax.tree_util.keystr(path).endswith("weight") and update.ndim > 1
        is_selected = is_weight and min(update.shape[-2:]) >= MIN_MATRIX_SIZE
        return orthogonalize_matrix(update) if is_selected else update

    def transform_tree(updates: PyTree, parameters: PyTree) -> PyTree:
        return jax.tree.map_with_path(transform_leaf, updates)

    return optax.stateless(transform_tree)
