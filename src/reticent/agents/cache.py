"""A per-link cache of messages, so that a sender need not repeat itself."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from reticent.agents.layers import to_float32
from reticent.channel.messages import Messages

CONSTANT_FRACTION = 0.25
"""The fraction of a message's values that initially do not rotate."""
MAX_INITIAL_ANGLE = 2.4
INITIAL_RETENTION_LOGIT = 3.0


class MessageCache(eqx.Module):
    """Holds the last message on each link until the next one, or until either agent leaves.

    A held message ages: in each step, each pair of its values is rotated and damped by learned amounts. The
    receiver can therefore extrapolate a moving sender, keep a constant, or forget a value that expires.

    Attributes:
        angles: The rotation of each pair per step, in radians.
        retention_logits: The logit of the factor on each pair per step.
        payload_size: The number of values in a message.
    """

    angles: Float[Array, " pair"]
    retention_logits: Float[Array, " pair"]
    payload_size: int = eqx.field(static=True)

    def __init__(self, payload_size: int) -> None:
        pair_count = (payload_size + 1) // 2
        angles = np.linspace(-CONSTANT_FRACTION, 1 - CONSTANT_FRACTION, pair_count + 1)[:-1]
        self.angles = to_float32(MAX_INITIAL_ANGLE * np.maximum(angles, 0) / (1 - CONSTANT_FRACTION))
        self.retention_logits = to_float32(np.full(pair_count, INITIAL_RETENTION_LOGIT))
        self.payload_size = payload_size

    def age_messages(self, held: Messages, keep_mask: Bool[Array, "... agent slot"]) -> Messages:
        """Advance `held` by one step, and drop the messages outside `keep_mask`."""
        return _age_messages(held, keep_mask, self._make_transition_matrix())

    def __call__(
        self, held: Messages, incoming: Messages, keep_mask: Bool[Array, "time env agent slot"]
    ) -> tuple[Messages, Messages]:
        """Return the contents of the cache in each step, before and after that step's arrivals.

        Args:
            held: The cache before the first step.
            incoming: The messages that arrive in each step.
            keep_mask: Whether both agents of a link are the same as in the previous step.
        """
        transition_matrix = self._make_transition_matrix()

        def step_cache(
            held: Messages, step: tuple[Messages, Array]
        ) -> tuple[Messages, tuple[Messages, Messages]]:
            step_incoming, step_keep_mask = step
            aged = _age_messages(held, step_keep_mask, transition_matrix)
            updated = aged.overwrite(step_incoming)
            return updated, (aged, updated)

        return jax.lax.scan(step_cache, held, (incoming, keep_mask))[1]

    def _make_transition_matrix(self) -> Float[Array, "width width"]:
        retention = jax.nn.sigmoid(self.retention_logits)
        identity = np.eye(len(retention), dtype=np.float32)
        cosine = identity * (retention * jnp.cos(self.angles))[None]
        sine = identity * (retention * jnp.sin(self.angles))[None]
        return jnp.block([[cosine, sine], [-sine, cosine]])[: self.payload_size, : self.payload_size]


def _age_messages(held: Messages, keep_mask: Array, transition_matrix: Array) -> Messages:
    return Messages(held.payload @ transition_matrix, held.mask * keep_mask)
