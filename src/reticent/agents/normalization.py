"""Running mean and variance, for normalising observations and value targets."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from reticent.agents.layers import to_float32
from reticent.ops import safe_divide

MIN_STD = 1e-4


class RunningMeanStd(eqx.Module):
    """Running statistics per feature. Only `update` changes them, never the optimiser.

    Attributes:
        count: Number of samples so far, including the initial pseudo-count.
        mean: Running mean.
        variance: Running variance.
    """

    count: Float[Array, "*feature"]
    mean: Float[Array, "*feature"]
    variance: Float[Array, "*feature"]

    @staticmethod
    def create(*shape: int, initial_count: float = 0.0) -> "RunningMeanStd":
        """Return statistics of `shape` with mean 0 and variance 1, worth `initial_count` samples."""
        return RunningMeanStd(
            count=to_float32(np.full(shape, initial_count)),
            mean=to_float32(np.zeros(shape)),
            variance=to_float32(np.ones(shape)),
        )

    @property
    def std(self) -> Float[Array, "*feature"]:
        """The standard deviation, plus `MIN_STD`."""
        return jnp.sqrt(self.variance) + MIN_STD

    def normalize(self, values: Float[Array, "..."]) -> Float[Array, "..."]:
        """Return (`values` - mean) / std. No gradient flows to the statistics."""
        mean, inverse_std = jax.lax.stop_gradient((self.mean, 1 / self.std))
        return (values - mean) * inverse_std

    def denormalize(self, normalized_values: Float[Array, "..."]) -> Float[Array, "..."]:
        """Return `normalized_values` * std + mean."""
        return normalized_values * self.std + self.mean

    def update(
        self, values: Float[Array, "..."], mask: Bool[Array, "..."], min_rate: float = 0.0
    ) -> "RunningMeanStd":
        """Merge a batch into the statistics (Chan et al.'s parallel algorithm).

        Args:
            values: Samples, with batch axes before the feature axes.
            mask: The entries of `values` to include.
            min_rate: Lower bound on the batch's weight. Above 0, old samples decay exponentially.
        """
        batch_axes = tuple(range(values.ndim - self.mean.ndim))
        batch_count = mask.sum(batch_axes, dtype=float)
        batch_mean = safe_divide(jnp.where(mask, values, 0).sum(batch_axes), batch_count)
        squared_deviations = jnp.where(mask, (values - batch_mean) ** 2, 0)
        batch_variance = safe_divide(squared_deviations.sum(batch_axes), batch_count)

        count = self.count + batch_count
        rate = jnp.maximum(safe_divide(batch_count, count), jnp.where(batch_count > 0, min_rate, 0.0))
        delta = batch_mean - self.mean
        variance = (1 - rate) * self.variance + rate * batch_variance + rate * (1 - rate) * delta**2
        return RunningMeanStd(count, self.mean + rate * delta, variance)
