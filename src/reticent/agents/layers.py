"""Linear layers with shared or per-agent parameters, and their orthogonal initialisation."""

import math
from dataclasses import dataclass

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

RELU_GAIN = 2**0.5
OUTPUT_INIT_GAIN = 0.01
"""The gain of layers whose outputs should start near zero, such as logits."""

MAX_CACHED_ROWS = 32_768
"""A matrix with more rows does not fit the CPU's cache, and is transposed in blocks."""
MAX_BLOCK_ROWS = 1000
MIN_BLOCK_ROWS = MAX_BLOCK_ROWS // 8
MAX_BATCHED_MATMUL_FAN_IN = 128
"""Per-agent weights with a larger fan-in are applied with `einsum`."""


@jax.custom_vjp
def apply_weight(inputs: Float[Array, "... fan_in"], weight: Float[Array, "*agent fan_in fan_out"]) -> Array:
    """Compute `inputs @ weight`, with a backward pass tuned for CPUs.

    If `weight` has an agent axis, it is matched with axis -2 of `inputs`.
    """
    if weight.ndim == 2:
        return inputs @ weight
    if inputs.shape[-1] > MAX_BATCHED_MATMUL_FAN_IN:
        return jnp.einsum("...ai,aio->...ao", inputs, weight)
    # `einsum` puts the weight on the left. That suits a gathered inbox, but is ten times slower on few rows.
    outputs = _group_rows_by_agent(inputs) @ weight
    return outputs.swapaxes(0, 1).reshape(*inputs.shape[:-1], weight.shape[-1])


def compute_weight_gradient(inputs: Array, outputs_grad: Array, weight: Array) -> Array:
    """Compute the gradient of `apply_weight` with respect to its weight, `inputs.T @ outputs_grad`.

    Args:
        inputs: The inputs of the forward pass.
        outputs_grad: The gradient with respect to its outputs.
        weight: Only its rank is used, which tells shared from per-agent parameters.
    """
    if weight.ndim == 3:
        return jnp.einsum("...ai,...ao->aio", inputs, outputs_grad)
    # XLA's fastest CPU matmul takes no transposed operand. The barriers stop it from fusing the transposes.
    if outputs_grad.shape[-1] < inputs.shape[-1] // 2:
        transposed_gradient = compute_weight_gradient(outputs_grad, inputs, weight.T)
        return jax.lax.optimization_barrier(transposed_gradient).T
    inputs = _flatten_to_rows(inputs)
    outputs_grad = _flatten_to_rows(outputs_grad)
    row_count = len(inputs)
    block_rows = next(size for size in range(MAX_BLOCK_ROWS, 0, -1) if row_count % size == 0)
    if row_count <= MAX_CACHED_ROWS or block_rows < MIN_BLOCK_ROWS:
        return jax.lax.optimization_barrier(inputs.T) @ outputs_grad

    # A transpose that exceeds the cache is several times slower than the matmul that it feeds.
    def add_block_gradient(total: Array, block: list[Array]) -> tuple[Array, None]:
        block_inputs, block_outputs_grad = block
        return total + compute_weight_gradient(block_inputs, block_outputs_grad, weight), None

    block_count = row_count // block_rows
    blocks = [rows.reshape(block_count, block_rows, rows.shape[-1]) for rows in (inputs, outputs_grad)]
    gradient, _ = jax.lax.scan(
        add_block_gradient, jnp.zeros((inputs.shape[-1], outputs_grad.shape[-1])), blocks
    )
    return gradient


def _apply_weight_forward(inputs: Array, weight: Array) -> tuple[Array, tuple[Array, Array]]:
    return apply_weight(inputs, weight), (inputs, weight)


def _apply_weight_backward(residuals: tuple[Array, Array], outputs_grad: Array) -> tuple[Array, Array]:
    inputs, weight = residuals
    return apply_weight(outputs_grad, weight.mT), compute_weight_gradient(inputs, outputs_grad, weight)


apply_weight.defvjp(_apply_weight_forward, _apply_weight_backward)


def _flatten_to_rows(values: Float[Array, "... feature"]) -> Float[Array, "row feature"]:
    return values.reshape(math.prod(values.shape[:-1]), values.shape[-1])


def _group_rows_by_agent(values: Float[Array, "... agent feature"]) -> Float[Array, "agent row feature"]:
    return values.reshape(math.prod(values.shape[:-2]), *values.shape[-2:]).swapaxes(0, 1)


class Linear(eqx.Module):
    """An affine layer, `inputs @ weight + bias`.

    Attributes:
        weight: Has a leading agent axis if each agent has its own parameters.
        bias: Likewise.
    """

    weight: Float[Array, "*agent fan_in fan_out"]
    bias: Float[Array, "*agent fan_out"]

    def __call__(self, inputs: Float[Array, "... fan_in"]) -> Float[Array, "... fan_out"]:
        return apply_weight(inputs, self.weight) + self.bias

    def with_bias_offset(self, offset: float) -> "Linear":
        """Return the layer with `offset` added to the bias of output 0."""
        offsets = np.zeros(self.output_size)
        offsets[0] = offset
        return Linear(self.weight, to_float32(np.asarray(self.bias) + offsets))

    @property
    def output_size(self) -> int:
        return self.bias.shape[-1]


@dataclass(frozen=True)
class Initializer:
    """Samples initial parameters in NumPy, which needs no compilation. They depend on the order of calls.

    Attributes:
        generator: The source of random numbers.
        agent_shape: `()` for shared parameters, and `(agent_count,)` for per-agent parameters.
    """

    generator: np.random.Generator
    agent_shape: tuple[int, ...] = ()

    def make_matrix(self, fan_in: int, fan_out: int, gain: float = 1.0) -> Array:
        """Sample an orthogonal `[fan_in, fan_out]` matrix that scales its inputs by about `gain`."""
        normal = self.generator.normal(size=(*self.agent_shape, fan_in, fan_out))
        left_vectors, _, right_vectors = np.linalg.svd(normal, full_matrices=False)
        scale = gain * max(1, fan_out / fan_in) ** 0.5
        return to_float32(scale * left_vectors @ right_vectors)

    def make_vector(self, size: int, value: float = 0.0) -> Array:
        """Return a parameter vector of `size` entries, each equal to `value`."""
        return to_float32(np.full((*self.agent_shape, size), value))

    def make_linear(self, fan_in: int, fan_out: int, gain: float = 1.0) -> Linear:
        """Return a layer with the weight `make_matrix(fan_in, fan_out, gain)` and a zero bias."""
        return Linear(self.make_matrix(fan_in, fan_out, gain), self.make_vector(fan_out))


def to_float32(value: float | np.ndarray) -> Array:
    """Convert `value` to a strongly typed float32 device array, without compiling anything."""
    return jax.device_put(np.asarray(value, np.float32))
