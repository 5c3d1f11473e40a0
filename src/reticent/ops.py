"""Small array operations: masked statistics, selection between pytrees, and a fast softplus."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

VARIANCE_EPSILON = 1e-12


def safe_divide(numerator: Array, denominator: Array) -> Array:
    """Return `numerator / denominator`, dividing by 1 where `denominator <= 0`, so that 0 / 0 is 0."""
    return numerator / jnp.where(denominator > 0, denominator, 1)


def masked_mean(values: Array, mask: Bool[Array, "..."], axis: int | tuple[int, ...] | None = None) -> Array:
    """Return the mean of `values` along `axis` where `mask` is true, or 0 if it never is."""
    values, mask = jnp.broadcast_arrays(values, mask)
    return safe_divide(jnp.where(mask, values, 0).sum(axis), mask.sum(axis))


def masked_std(values: Array, mask: Bool[Array, "..."]) -> Float[Array, ""]:
    """Return the standard deviation of `values` where `mask` is true. It is always positive."""
    variance = masked_mean((values - masked_mean(values, mask)) ** 2, mask)
    return jnp.sqrt(variance + VARIANCE_EPSILON)


def masked_normalize(values: Array, mask: Bool[Array, "..."], floor: Array | None = None) -> Array:
    """Center `values` over the entries in `mask`, and divide by sqrt(their variance + `floor`^2)."""
    std = masked_std(values, mask)
    return (values - masked_mean(values, mask)) / (std if floor is None else jnp.hypot(std, floor))


def tree_where(condition: Bool[Array, "..."], on_true: PyTree, on_false: PyTree) -> PyTree:
    """Apply `jnp.where` to each pair of leaves.

    Args:
        condition: Matches the leading axes of every leaf.
        on_true: The pytree to select where `condition` is true.
        on_false: A pytree of the same structure, selected elsewhere.
    """

    def select_leaf(true_leaf: Array, false_leaf: Array) -> Array:
        trailing_axes = range(condition.ndim, true_leaf.ndim)
        return jnp.where(jnp.expand_dims(condition, trailing_axes), true_leaf, false_leaf)

    return jax.tree.map(select_leaf, on_true, on_false)


@jax.custom_jvp
def softplus(values: Array) -> Array:
    """Compute log(1 + exp(`values`)). `jax.nn.softplus` uses `log1p`, several times slower on a CPU."""
    return jnp.maximum(values, 0) + jnp.log(1 + jnp.exp(-jnp.abs(values)))


softplus.defjvps(lambda tangent, output, values: tangent * jax.nn.sigmoid(values))


def apply_straight_through(hard: Array, soft: Array) -> Array:
    """Return the value of `hard` with the gradient of `soft` (the straight-through estimator)."""
    return jax.lax.stop_gradient(hard) + (soft - jax.lax.stop_gradient(soft))


def binary_cross_entropy(logits: Array, targets: Array) -> Array:
    """Compute the cross-entropy of sigmoid(`logits`) against the probabilities `targets`, elementwise."""
    return softplus(logits) - targets * logits


def compute_minibatch_weights(mask: Array, minibatch_count: int) -> Array:
    """Return equal weights for the entries in `mask`, which sum to 1 in each of `minibatch_count` parts."""
    return safe_divide(minibatch_count * mask, mask.sum())
