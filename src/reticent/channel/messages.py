"""Messages on the edges of the communication graph, and their quantization."""

from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from reticent.channel.meter import FLOAT_BITS
from reticent.ops import apply_straight_through

type Precision = int | Literal["variable"]
"""The bits of each value of a message, or "variable": integers in the signed exponential Golomb code."""


class Messages(eqx.Module):
    """One message per edge: an outbox, indexed by sender, or an inbox, indexed by receiver.

    Attributes:
        payload: The message values. In an outbox, a slot axis of length 1 is one payload for all peers.
            In an inbox, a payload may be read only where `mask` is 1.
        mask: 1 where the edge carries a message, else 0. It is a float so that gates get gradients.
    """

    payload: Float[Array, "... #agent #slot width"]
    mask: Float[Array, "... agent slot"]

    @staticmethod
    def create_empty(mask_shape: tuple[int, ...], payload_size: int) -> "Messages":
        """Return zeros: a mask of `mask_shape`, and `payload_size` values for each of its entries."""
        return Messages(jnp.zeros((*mask_shape, payload_size)), jnp.zeros(mask_shape))

    def broadcast_payload(self) -> "Messages":
        """Return the same messages with a separate payload for every edge."""
        shape = (*self.mask.shape, self.payload.shape[-1])
        return Messages(jnp.broadcast_to(self.payload, shape), self.mask)

    def overwrite(self, newer: "Messages") -> "Messages":
        """Return the messages of `newer` on the edges in its mask, and these messages on the others."""
        is_newer = newer.mask[..., None]
        payload = is_newer * newer.payload + (1 - is_newer) * self.payload
        return Messages(payload, newer.mask + (1 - newer.mask) * self.mask)


def count_code_bits(integers: Float[Array, "... width"]) -> Float[Array, "..."]:
    """Return the length of the code of `integers`. One takes 1 bit for 0, 3 for +-1, 5 for +-2 and +-3."""
    _, bit_lengths = jnp.frexp(jax.lax.stop_gradient(integers))
    return (2.0 * bit_lengths + 1).sum(-1)


def quantize(values: Array, bits: Precision) -> Array:
    """Round tanh(`values`) to the nearest of 2^`bits` evenly spaced levels in [-1, 1].

    With `bits` = 32, `values` are returned unchanged, and with "variable", they are rounded to integers. The
    rounding has a straight-through gradient.
    """
    if bits == "variable":
        return apply_straight_through(jnp.round(values), values)
    if bits == FLOAT_BITS:
        return values
    squashed = jnp.tanh(values)
    levels_per_unit = (2**bits - 1) / 2
    rounded = jnp.round((squashed + 1) * levels_per_unit) / levels_per_unit - 1
    return apply_straight_through(rounded, squashed)
