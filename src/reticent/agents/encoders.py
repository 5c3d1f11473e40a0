"""Encoders of image and dictionary observations: a small CNN, or a network of the user's."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from reticent.agents.layers import RELU_GAIN, Initializer, Linear
from reticent.agents.normalization import RunningMeanStd
from reticent.errors import UsageError
from reticent.observations import ObservationLayout

CHANNEL_COUNT = 16
KERNEL_SIZE = 3
MAX_FEATURE_MAP_SIDE = 8
"""Layers of stride 2 are added until the feature map is no larger."""

type NetworkBuilder = Callable[
    [dict[str, tuple[int, ...]], PRNGKeyArray], Callable[[dict[str, Array]], Array]
]
"""Maps the shape of each part of an observation, and a key, to an Equinox module for one observation."""


def convolve(layer: eqx.nn.Conv2d, image: Float[Array, "row column channel"]) -> Array:
    """Apply `layer` to a channels-last `image` as one matrix product, which a CPU differentiates faster."""
    assert layer.bias is not None
    padded, (height, width, _), (stride, _) = (
        jnp.pad(image, ((1, 1), (1, 1), (0, 0))),
        image.shape,
        layer.stride,
    )
    patches = [
        jax.lax.slice(
            padded, (row, column, 0), (row + height, column + width, image.shape[-1]), (stride, stride, 1)
        )
        for row, column in itertools.product(range(KERNEL_SIZE), repeat=2)
    ]
    weight = layer.weight.transpose(2, 3, 1, 0).reshape(-1, layer.out_channels)
    return jnp.concatenate(patches, -1) @ weight + layer.bias.ravel()


class ImageNetwork(eqx.Module):
    """Passes each image through its own convolutions, and concatenates the results with the other parts.

    Attributes:
        layers: The convolutions of each image, by its name.
    """

    layers: dict[str, list[eqx.nn.Conv2d]]

    def __init__(self, image_shapes: Mapping[str, tuple[int, ...]], key: PRNGKeyArray) -> None:
        self.layers = {}
        for name, (*sides, channel_count) in image_shapes.items():
            self.layers[name] = []
            while not self.layers[name] or max(sides) > MAX_FEATURE_MAP_SIDE:
                key, layer_key = jax.random.split(key)
                stride = 2 if max(sides) > MAX_FEATURE_MAP_SIDE else 1
                layer = eqx.nn.Conv2d(channel_count, CHANNEL_COUNT, KERNEL_SIZE, stride, 1, key=layer_key)
                self.layers[name].append(layer)
                sides, channel_count = [-(-side // stride) for side in sides], CHANNEL_COUNT

    def __call__(self, observation: dict[str, Array]) -> Float[Array, " feature"]:
        features = []
        for name, values in observation.items():
            if name in self.layers:
                for layer in self.layers[name]:
                    values = jax.nn.relu(convolve(layer, values))
                values = values.transpose(2, 0, 1)
            features.append(values.ravel())
        return jnp.concatenate(features)


class StructuredEncoder(eqx.Module):
    """Restores the structure of flat observations, and applies a network that all agents share, and a layer.

    Attributes:
        parameters: The arrays of the network.
        structure: The rest of it.
        layout: The structure of an observation. Any values beyond it, such as a role, go to `layer` directly.
        layer: Maps the network's output to features.
    """

    parameters: PyTree[Array]
    structure: Any = eqx.field(static=True)
    layout: ObservationLayout = eqx.field(static=True)
    layer: Linear

    @staticmethod
    def create(
        layout: ObservationLayout,
        build_network: NetworkBuilder | None,
        input_size: int,
        output_size: int,
        initializer: Initializer,
    ) -> "StructuredEncoder":
        """Build an encoder.

        Args:
            layout: The structure of an observation.
            build_network: The user's function. None builds an `ImageNetwork`.
            input_size: The size of a flat observation.
            output_size: The number of features.
            initializer: Samples the parameters.
        """
        key = jax.random.key(initializer.generator.integers(2**31))
        if build_network is None:
            network: Callable = ImageNetwork(
                {part.name: part.shape for part in layout.parts if part.image_shape}, key
            )
        else:
            network = build_network({part.name: part.shape for part in layout.parts}, key)
        output = jax.eval_shape(lambda: network(layout.unflatten(jnp.zeros(layout.size))))
        if getattr(output, "ndim", None) != 1:
            raise UsageError(
                f"The network of encoder must return a vector for one observation, not {output}."
            )
        parameters, structure = eqx.partition(network, eqx.is_inexact_array)
        layer = initializer.make_linear(output.size + input_size - layout.size, output_size, RELU_GAIN)
        return StructuredEncoder(parameters, _Opaque(structure), layout, layer)

    def __call__(self, observation: Float[Array, "... feature"]) -> Float[Array, "... hidden"]:
        network = eqx.combine(self.parameters, self.structure.value)
        rows = observation.reshape(-1, observation.shape[-1])
        features = jax.vmap(lambda row: network(self.layout.unflatten(row)))(rows)
        features = features.reshape(*observation.shape[:-1], -1)
        return self.layer(jnp.concatenate([features, observation[..., self.layout.size :]], -1))

    def share_statistics(self, stats: RunningMeanStd) -> RunningMeanStd:
        """Return `stats` with one mean and variance for each channel of an image."""
        means, variances = self.layout.unflatten(stats.mean), self.layout.unflatten(stats.variance)
        for name in (part.name for part in self.layout.parts if part.image_shape):
            variance = variances[name].mean((0, 1)) + means[name].var((0, 1))
            variances[name] = jnp.broadcast_to(variance, variances[name].shape)
            means[name] = jnp.broadcast_to(means[name].mean((0, 1)), means[name].shape)

        def flatten(parts: dict[str, Array], original: Array) -> Array:
            return jnp.concatenate([*(part.ravel() for part in parts.values()), original[self.layout.size :]])

        return dataclasses.replace(
            stats, mean=flatten(means, stats.mean), variance=flatten(variances, stats.variance)
        )


@dataclasses.dataclass(frozen=True, eq=False)
class _Opaque:
    """Makes any `value` a valid static field: it is hashed and compared by identity."""

    value: Any
