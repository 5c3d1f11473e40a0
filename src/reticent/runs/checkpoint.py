"""Checkpoints: a training state as one safetensors file, unsharded, keyed by tree path, without pickle."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
from jax.tree_util import KeyPath
from jaxtyping import Array, PyTree

from reticent.config.training import TrainingSettings
from reticent.errors import UsageError
from reticent.files import write_atomic
from reticent.runs.stored_names import get_stored_key

type Leaf = Array | np.ndarray


class ArrayMismatchError(UsageError):
    """The checkpoint at `path` has other arrays than expected. `mismatch` names the first."""

    def __init__(self, path: Path, mismatch: str) -> None:
        super().__init__(f"{path} does not match its config.toml: {mismatch}.")
        self.mismatch = mismatch


def save_checkpoint(path: Path, state: PyTree) -> None:
    """Write the arrays of `state` to `path`, atomically."""
    host_state = jax.device_get(jax.tree.map(_unwrap_prng_key, state))
    # safetensors writes the raw buffer, so an array that is not C-contiguous would load transposed.
    arrays = {key: np.asarray(leaf, order="C") for key, leaf in list_stored_arrays(host_state)}
    write_atomic(path, safetensors.numpy.save(arrays))


class Checkpoint:
    """The arrays of the file at `path`, read once, so that they stay consistent while training replaces it.

    Raises:
        UsageError: If the file is unreadable.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._arrays = _read_arrays(path)

    @property
    def update_count(self) -> int:
        """Number of completed updates."""
        return int(self.load(np.int32(0), "update"))

    def get_total_updates(self, training: TrainingSettings) -> int:
        """Return the number of updates of the whole run with the settings `training`, as planned so far."""
        return (
            int(self.load(np.int32(0), "schedule.total_updates"))
            if training.max_steps
            else training.update_count
        )

    def load[Tree](self, template: Tree, prefix: str = "") -> Tree:
        """Return the training state, or a part of it.

        Args:
            template: A pytree with the expected structure, shapes and dtypes.
            prefix: The start of the stored keys of the part to read, such as "networks.".

        Raises:
            UsageError: If the arrays under `prefix` differ from those of `template`.
        """
        unread_arrays = dict(self._arrays)

        def load_leaf(key_path: KeyPath, template_leaf: Leaf) -> Leaf:
            key = prefix + get_stored_key(template, key_path)
            array = unread_arrays.pop(key, None)
            expected_type = _format_array_type(_unwrap_prng_key(template_leaf))
            actual_type = "missing" if array is None else _format_array_type(array)
            if array is None or actual_type != expected_type:
                raise ArrayMismatchError(self.path, f"{key} is {actual_type}, not {expected_type}")
            if _is_prng_key(template_leaf):
                return jax.random.wrap_key_data(jnp.asarray(array), impl=jax.random.key_impl(template_leaf))
            return array

        tree = jax.tree.map_with_path(load_leaf, template)
        if unexpected_keys := [key for key in unread_arrays if key.startswith(prefix)]:
            raise ArrayMismatchError(self.path, f"{unexpected_keys[0]} is unexpected")
        return tree

    def discard_arrays(self, prefix: str) -> None:
        """Forget the arrays whose stored keys start with `prefix`."""
        self._arrays = {key: array for key, array in self._arrays.items() if not key.startswith(prefix)}

    def validate_seed(self, expected_seed: int) -> None:
        """Raise `UsageError` unless the stored seed is `expected_seed`. Shapes cannot tell."""
        stored_seed = int(self.load(np.int32(0), "seed"))
        if stored_seed != expected_seed:
            raise UsageError(
                f"{self.path} belongs to another run: it has seed={stored_seed}, "
                f"and its config.toml has seed={expected_seed}."
            )


def load_checkpoint[Tree](path: Path, template: Tree, prefix: str = "") -> Tree:
    """Read the file at `path`, and return its `Checkpoint.load(template, prefix)`."""
    return Checkpoint(path).load(template, prefix)


def list_stored_arrays(state: PyTree) -> list[tuple[str, Leaf]]:
    """Return each leaf of `state` with its checkpoint key, in leaf order."""
    return [(get_stored_key(state, path), leaf) for path, leaf in jax.tree.leaves_with_path(state)]


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        return safetensors.numpy.load_file(path)
    except FileNotFoundError:
        raise UsageError(f"{path.parent} has no checkpoint yet. Resume it first.") from None
    except (OSError, safetensors.SafetensorError) as error:
        raise UsageError(f"{path} is damaged, or is not a checkpoint: {error}.") from error


def _is_prng_key(leaf: Leaf) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _unwrap_prng_key(leaf: Leaf) -> Leaf:
    """Return a typed PRNG key as integers. A task's state may hold one, and NumPy has no dtype for it."""
    return jax.random.key_data(leaf) if _is_prng_key(leaf) else leaf


def _format_array_type(array: Leaf) -> str:
    return f"{array.dtype}{list(array.shape)}"
