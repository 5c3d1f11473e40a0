"""Flattening the image and dictionary observations of a JAX task."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from reticent.observations import WHOLE_OBSERVATION, ObservationLayout
from reticent.tasks.base import View


def find_layout(observation: PyTree, batch_axis_count: int) -> ObservationLayout:
    """Return the layout of `observation`, a pytree whose arrays have `batch_axis_count` leading axes."""
    return ObservationLayout.from_shapes(
        {
            jax.tree_util.keystr(path, simple=True, separator="/") or WHOLE_OBSERVATION: leaf.shape[
                batch_axis_count:
            ]
            for path, leaf in jax.tree.leaves_with_path(observation)
        }
    )


def flatten_view(view: View) -> View:
    """Return one environment's `view` with its observations as rows, in which large images are pooled."""
    leaves = jax.tree.leaves(view.observation)
    if leaves[0] is view.observation and leaves[0].ndim == 2:
        return view
    rows = jnp.hstack([leaf.reshape(len(leaf), -1) for leaf in leaves], dtype=float)
    return dataclasses.replace(view, observation=find_layout(view.observation, 1).pool_pixels(rows))
