"""The structure of an image or dictionary observation, which the trainer stores as one flat vector.

It accepts JAX arrays but imports no JAX, since simulators' worker processes use it.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import jax

MAX_IMAGE_SIDE = 64
"""A larger image is reduced to at most this size, by averaging square blocks of pixels."""
MIN_IMAGE_SIDE = 3
MIN_GRAYSCALE_SIDE = 32
"""A smaller matrix is taken to be a list of entities, not an image."""
MAX_LEADING_CHANNELS = 4
WHOLE_OBSERVATION = "observation"
"""The name of the only part of an observation that is not a dictionary."""


@dataclass(frozen=True)
class ObservationPart:
    """One array of an observation.

    Attributes:
        name: Its key. Those of nested dictionaries are joined by slashes.
        raw_shape: Its shape as the task returns it.
    """

    name: str
    raw_shape: tuple[int, ...]

    @property
    def is_channels_first(self) -> bool:
        """Whether it has few channels and then a square or a large image, as in (3, 7, 7) or (1, 60, 80)."""
        if len(self.raw_shape) != 3:
            return False
        first, height, width = self.raw_shape
        is_image_plane = height == width or min(height, width) >= MIN_GRAYSCALE_SIDE
        return first <= MAX_LEADING_CHANNELS < width and is_image_plane

    @property
    def image_shape(self) -> tuple[int, ...] | None:
        """Its height, width and channels before pooling, or None if it is not an image."""
        shape = self.raw_shape
        if len(shape) == 2:
            return (*shape, 1) if min(shape) >= MIN_GRAYSCALE_SIDE else None
        if self.is_channels_first:
            return (*shape[1:], shape[0])
        return shape if len(shape) == 3 and min(shape[:2]) >= MIN_IMAGE_SIDE else None

    @property
    def block_size(self) -> int:
        """The side of the blocks of pixels that are averaged."""
        sides = (self.image_shape or (1,))[:2]
        return min(math.ceil(max(sides) / MAX_IMAGE_SIDE), *sides)

    @property
    def shape(self) -> tuple[int, ...]:
        """Its shape as an encoder receives it. An image has its channels last."""
        if self.image_shape is None:
            return self.raw_shape
        height, width, channel_count = self.image_shape
        return height // self.block_size, width // self.block_size, channel_count

    def pool_pixels[ArrayT: (np.ndarray, "jax.Array")](self, values: ArrayT) -> ArrayT:
        """Convert the flat `values` of `raw_shape`, with any leading axes, to the flat values of `shape`."""
        if self.image_shape is None:
            return values
        batch_shape, (height, width, channel_count), block = values.shape[:-1], self.shape, self.block_size
        if self.is_channels_first:
            values = values.reshape(*batch_shape, channel_count, -1).swapaxes(-1, -2)
        image = values.reshape(*batch_shape, *self.image_shape)[..., : height * block, : width * block, :]
        rows = image.reshape(*batch_shape, height, block, -1).mean(-2)
        return (
            rows.reshape(*batch_shape, height * width, block, channel_count)
            .mean(-2)
            .reshape(*batch_shape, -1)
        )


@dataclass(frozen=True)
class ObservationLayout:
    """The `parts` of an observation, in the order in which they are flattened."""

    parts: tuple[ObservationPart, ...]

    @staticmethod
    def from_shapes(shapes: Mapping[str, tuple[int, ...]]) -> "ObservationLayout":
        """Build the layout of the arrays with `shapes`, by name and in order."""
        return ObservationLayout(tuple(ObservationPart(name, tuple(shape)) for name, shape in shapes.items()))

    @property
    def raw_size(self) -> int:
        return sum(math.prod(part.raw_shape) for part in self.parts)

    @property
    def size(self) -> int:
        """The number of values after `pool_pixels`."""
        return sum(math.prod(part.shape) for part in self.parts)

    @property
    def has_images(self) -> bool:
        return any(part.image_shape for part in self.parts)

    def pool_pixels(self, raw_values: Any) -> Any:
        """Convert NumPy or JAX vectors of `raw_size` to vectors of `size`."""
        if not self.has_images:
            return raw_values
        arrays = _split(raw_values, [math.prod(part.raw_shape) for part in self.parts])
        pooled = [part.pool_pixels(array) for part, array in zip(self.parts, arrays, strict=True)]
        return raw_values.__array_namespace__().concat(pooled, axis=-1)

    def unflatten(self, values: Any) -> dict[str, Any]:
        """Return the parts of vectors of `size` by name, each with its `shape`. Others are ignored."""
        arrays = _split(values, [math.prod(part.shape) for part in self.parts])
        return {
            part.name: array.reshape(*values.shape[:-1], *part.shape)
            for part, array in zip(self.parts, arrays, strict=True)
        }


def _split(values: Any, sizes: list[int]) -> list[Any]:
    ends = np.cumsum(sizes).tolist()
    return [values[..., end - size : end] for size, end in zip(sizes, ends, strict=True)]
