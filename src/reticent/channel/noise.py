"""Names of noise distributions. An exported agent's caller must draw its noise inputs from them."""

from collections.abc import Callable
from typing import Literal

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from reticent.errors import UsageError

type NoiseDistribution = Literal["uniform", "logistic", "gumbel", "normal"]
"""A standard distribution, by the name of its sampler in both `jax.random` and NumPy."""

SAMPLERS: dict[NoiseDistribution, Callable[..., Array]] = {
    "uniform": jax.random.uniform,
    "logistic": jax.random.logistic,
    "gumbel": jax.random.gumbel,
    "normal": jax.random.normal,
}
MATCH_STEP_COUNT = 16
MATCH_TOLERANCE = 0.01
"""Admits a sampler that clips its uniform input, as the gates' logistic sampler does."""


def identify_distributions(
    sample_noise: Callable[[PRNGKeyArray, int], PyTree[Array]], error_hint: str
) -> PyTree[NoiseDistribution]:
    """Name the distribution of each noise array of a user's part that declares none.

    The match is deterministic: an array must equal what a `jax.random` sampler returns for the same key.

    Args:
        sample_noise: Maps a key and a step count to the part's noise.
        error_hint: Tells the user how to declare the distribution if no sampler matches.
    """
    key = jax.random.key(0)

    def match_sampler(noise: Array) -> NoiseDistribution:
        for name, sampler in SAMPLERS.items():
            if np.allclose(noise, sampler(key, noise.shape), atol=MATCH_TOLERANCE):
                return name
        raise UsageError(f"An exported agent's noise must be one of: {', '.join(SAMPLERS)}. {error_hint}")

    return jax.tree.map(match_sampler, sample_noise(key, MATCH_STEP_COUNT))
