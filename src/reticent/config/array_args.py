"""Arrays among a task's `args`, as tables that TOML can store."""

from typing import Any

from reticent.errors import UsageError

DTYPE_KEY, SHAPE_KEY, VALUES_KEY = "array_dtype", "array_shape", "array_values"
MAX_ARRAY_SIZE = 100_000


def encode_arrays(value: Any) -> Any:
    """Replace each NumPy or JAX array in the nested `value` by a table, and each scalar by a built-in one."""
    if isinstance(value, dict):
        return {name: encode_arrays(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [encode_arrays(item) for item in value]
    if not (hasattr(value, "dtype") and hasattr(value, "tolist")):
        return value
    if not value.shape:
        return value.item()
    if value.size > MAX_ARRAY_SIZE:
        raise UsageError(
            f"An array in args has {value.size:,} values, and config.toml holds at most {MAX_ARRAY_SIZE:,}. "
            "Construct the task yourself, and pass the instance."
        )
    return {DTYPE_KEY: str(value.dtype), SHAPE_KEY: list(value.shape), VALUES_KEY: value.ravel().tolist()}


def decode_arrays(value: Any) -> Any:
    """Return a copy of the nested `value`, with a NumPy array for each table of `encode_arrays`."""
    import numpy as np

    if isinstance(value, list):
        return [decode_arrays(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {DTYPE_KEY, SHAPE_KEY, VALUES_KEY}:
        return np.array(value[VALUES_KEY], value[DTYPE_KEY]).reshape(value[SHAPE_KEY])
    return {name: decode_arrays(item) for name, item in value.items()}
