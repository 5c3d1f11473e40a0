"""Data parallelism over environments. Random keys are per environment, never per device."""

import enum
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree

ENV_AXIS_NAME = "env"
REPLICATED = PartitionSpec()
SHARDED_OVER_ENVS = PartitionSpec(ENV_AXIS_NAME)
SEQUENCE_SHARDED_OVER_ENVS = PartitionSpec(None, ENV_AXIS_NAME)
"""For arrays with leading axes `[time, env]`. Only the environment axis is sharded."""
MIN_ENVS_PER_DEVICE = 2


class RngStream(enum.IntEnum):
    """Independent random streams, so that evaluation neither repeats nor affects training.

    The integers are folded into the keys, so changing one changes results.
    """

    INITIAL_RESET = 0
    TRAINING = 1
    EVALUATION = 2
    FRONTIER = 3
    SCRIPTED_POLICY = 4
    RENDER = 5
    AUDIT = 6
    MINIBATCH_ORDER = 7


def make_env_keys(
    seed: ArrayLike, stream: RngStream | ArrayLike, batch_index: ArrayLike, env_count: int
) -> PRNGKeyArray:
    """Derive one random key per environment.

    Args:
        seed: The run's seed.
        stream: What the keys are for.
        batch_index: The position in that stream, such as the index of the update.
        env_count: Number of keys.
    """
    stream_key = jax.random.fold_in(jax.random.key(seed), stream)
    batch_key = jax.random.fold_in(stream_key, batch_index)
    return jax.vmap(jax.random.fold_in, (None, 0))(batch_key, jnp.arange(env_count))


def make_mesh(env_count: int) -> Mesh:
    """Return a mesh of the largest number of local devices that divides `env_count`."""
    max_device_count = max(1, min(jax.local_device_count(), env_count // MIN_ENVS_PER_DEVICE))
    device_count = next(count for count in range(max_device_count, 0, -1) if env_count % count == 0)
    return Mesh(jax.local_devices()[:device_count], (ENV_AXIS_NAME,))


def shard_over_envs(function: Callable, mesh: Mesh, in_specs: PyTree, out_specs: PyTree) -> Callable:
    """Wrap a function in `jax.shard_map`, so that each device runs it on its own environments.

    Args:
        function: Takes and returns pytrees of arrays, which may have size 0.
        mesh: The devices.
        in_specs: A partition spec for each argument.
        out_specs: The partition specs of the results.
    """

    @jax.jit  # Keeps the function's constants inside the shard_map, since they may be empty too.
    def run_shard(*args: PyTree) -> PyTree:
        return _replace_empty_arrays(function(*_restore_empty_arrays(args)))

    sharded = jax.shard_map(run_shard, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
    return lambda *args: _restore_empty_arrays(sharded(*_replace_empty_arrays(args)))


class _EmptyArrayPlaceholder(eqx.Module):
    """Replaces an array of size 0, which crashes JAX 0.11's compiler if it crosses a `shard_map`.

    Attributes:
        zeros: Has the array's dtype and shape, but size 1 along each empty axis.
        empty_axes: The indices of those axes.
    """

    zeros: Array
    empty_axes: tuple[int, ...] = eqx.field(static=True)


def _replace_empty_arrays(tree: PyTree) -> PyTree:
    def replace_leaf(leaf: Array) -> Array | _EmptyArrayPlaceholder:
        empty_axes = tuple(axis for axis, size in enumerate(jnp.shape(leaf)) if size == 0)
        if not empty_axes:
            return leaf
        padded_shape = [max(size, 1) for size in leaf.shape]
        return _EmptyArrayPlaceholder(jnp.zeros(padded_shape, leaf.dtype), empty_axes)

    return jax.tree.map(replace_leaf, tree)


def _restore_empty_arrays(tree: PyTree) -> PyTree:
    def restore_leaf(node: Array | _EmptyArrayPlaceholder) -> Array:
        if not isinstance(node, _EmptyArrayPlaceholder):
            return node
        shape = [0 if axis in node.empty_axes else size for axis, size in enumerate(node.zeros.shape)]
        return jnp.zeros(shape, node.zeros.dtype)

    return jax.tree.map(restore_leaf, tree, is_leaf=lambda node: isinstance(node, _EmptyArrayPlaceholder))
