"""Table lookups, which take most of the traffic simulator's time."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Int


def gather_unchecked(table: ArrayLike, index: Array | np.ndarray) -> Array:
    """Return `table[index]` without bounds checks. Each index must be in range and not negative."""
    return jnp.asarray(table).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


class RowTable[Row]:
    """Integer `columns` of equal length, stored by row so that a lookup reads one cache line."""

    def __init__(self, columns: Row) -> None:
        leaves, self.treedef = jax.tree.flatten(columns)
        self.rows = np.stack(leaves, -1).astype(np.int32)

    def gather(self, index: Int[Array, " query"]) -> Row:
        """Return the entries of every column at `index`."""
        rows = jax.lax.optimization_barrier(gather_unchecked(self.rows, index))
        return jax.tree.unflatten(self.treedef, jnp.unstack(rows, axis=-1))
