"""A random subset of a rollout's steps, for a loss that is too expensive to compute on all of them."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree


@dataclasses.dataclass(frozen=True)
class StepSample:
    """Evenly spaced steps of each environment. Every step is equally likely to be among them.

    Attributes:
        indices: The time indices.
        step_count: The length of the rollout.
    """

    indices: Int[Array, "sample env"]
    step_count: int

    @staticmethod
    def create(noise: Float[Array, "time env"], stride: int) -> "StepSample":
        """Select one step in `stride`, starting from each environment's step with the largest `noise`."""
        step_count = len(noise)
        offsets = stride * np.arange(math.ceil(step_count / stride))[:, None]
        start = noise.argmax(0) * (stride > 1)
        return StepSample((start + offsets) % step_count, step_count)

    @property
    def valid_mask(self) -> Bool[Array, "sample env"]:
        """Which indices lie inside the rollout."""
        return (self.indices >= 0) & (self.indices < self.step_count)

    def shift(self, offset: int) -> "StepSample":
        """Return the steps that are `offset` later."""
        return StepSample(self.indices + offset, self.step_count)

    def select[Tree: PyTree](self, tree: Tree) -> Tree:
        """Gather the steps from each leaf `[time, env, ...]`, clipping the indices. Scalars are kept."""
        index = jnp.clip(self.indices, 0, self.step_count - 1), np.arange(self.indices.shape[1])
        return jax.tree.map(
            lambda leaf: leaf.at[index].get(mode="promise_in_bounds") if jnp.ndim(leaf) else leaf, tree
        )

    def scatter(self, values: Float[Array, "sample env ..."]) -> Float[Array, "time env ..."]:
        """Return an unbiased estimate of all steps' values: the scaled `values`, and 0 at the other steps."""
        zeros = jnp.zeros((self.step_count, *values.shape[1:]))
        scaled_values = values * self.step_count / len(values)
        return zeros.at[self.indices, np.arange(self.indices.shape[1])].add(scaled_values)
