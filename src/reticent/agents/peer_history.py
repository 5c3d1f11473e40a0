"""What an agent remembers of each peer: its age, and the last messages in both directions."""

import math

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from reticent.channel.messages import Messages

RECENCY_DECAY = 0.6
"""The factor on a message's recency in each step without a new message."""
ARRIVED_EARLIER = 0
"""The `peer_age` of a peer that was present before the agent. It never increases."""
INITIAL_PEER_AGE = 1
PEER_AGE_COUNT = 32
"""The number of values of `peer_age`. The age saturates at the last one."""
MESSAGE_FEATURE_COUNT = 4
MAX_SENT_AGE = 100
MIN_SQUARED_DISTANCE = 0.01


class CacheFeatures(eqx.Module):
    """What a sender knows about the message caches at both ends of each link, before it sends.

    Attributes:
        sent_mask: 1 where the sender has sent to the peer. It does not know whether that message arrived.
        innovation: The log of the distance from that message, as it has aged, to the new one. Else 0.
        received: The peer's last message, as it has aged. Its payload is 0 where there is none.
    """

    sent_mask: Float[Array, "... agent slot"]
    innovation: Float[Array, "... agent slot"]
    received: Messages

    @staticmethod
    def compute(payload: Array, sent: Messages, received: Messages) -> "CacheFeatures":
        """Compute the features of the new `payload`, from the aged caches of `sent` and `received` ones."""
        difference = payload - sent.payload
        # On a CPU, a matrix product is much faster than a reduction over a short axis.
        mean_squared_distance = difference**2 @ jnp.full(payload.shape[-1], 1 / payload.shape[-1])
        innovation = jnp.log(mean_squared_distance + MIN_SQUARED_DISTANCE) / 2
        masked_payload = received.payload * received.mask[..., None]
        return CacheFeatures(sent.mask, innovation * sent.mask, Messages(masked_payload, received.mask))


class PeerHistory(eqx.Module):
    """Each agent's record of the peer in each slot.

    Attributes:
        peer_age: `ARRIVED_EARLIER`, or the steps since the peer arrived, counted from `INITIAL_PEER_AGE`.
        message_features: The recency of the last received message and tanh of its first value, followed by
            the same two for the last sent message.
        cache_features: Set within a step, if the exchange has a cache. They are not part of the state.
    """

    peer_age: Int[Array, "... agent slot"]
    message_features: tuple[Float[Array, "... agent slot"], ...]
    cache_features: CacheFeatures | None = None

    @staticmethod
    def create(*shape: int) -> "PeerHistory":
        """Return an empty history for edges of `shape`."""
        return PeerHistory(jnp.full(shape, INITIAL_PEER_AGE), (jnp.zeros(shape),) * MESSAGE_FEATURE_COUNT)

    def reset_new_pairs(
        self, continuing_mask: Bool[Array, "... agent 1"], peer_continuing_mask: Bool[Array, "... slot"]
    ) -> "PeerHistory":
        """Clear the edges whose agent is not in `continuing_mask`, or peer not in `peer_continuing_mask`."""
        keep_mask = continuing_mask & peer_continuing_mask
        reset_age = jnp.where(peer_continuing_mask, ARRIVED_EARLIER, INITIAL_PEER_AGE)
        return PeerHistory(
            jnp.where(keep_mask, self.peer_age, reset_age),
            tuple(jnp.where(keep_mask, feature, 0) for feature in self.message_features),
        )

    def compute_sent_age(self) -> Float[Array, "... agent slot"]:
        """Return the steps since the last message to each peer. `MAX_SENT_AGE` also stands for never."""
        sent_recency = jnp.maximum(self.message_features[2], RECENCY_DECAY ** (MAX_SENT_AGE - 1))
        return 1 + jnp.round(jnp.log(sent_recency) / math.log(RECENCY_DECAY))

    def update(self, outbox: Messages, inbox: Messages) -> "PeerHistory":
        """Advance by one step, in which the agents sent `outbox` and received `inbox`."""
        is_aging = self.peer_age != ARRIVED_EARLIER
        peer_age = jnp.minimum(self.peer_age + is_aging, PEER_AGE_COUNT - 1)
        received_features = _update_message_features(inbox, *self.message_features[:2])
        sent_features = _update_message_features(outbox, *self.message_features[2:])
        return PeerHistory(peer_age, received_features + sent_features)


def _update_message_features(messages: Messages, recency: Array, first_value: Array) -> tuple[Array, Array]:
    """Overwrite `recency` and `first_value` on edges with a message, and decay `recency` on the others."""
    has_message = messages.mask > 0.5
    return (
        jnp.where(has_message, 1, RECENCY_DECAY * recency),
        jnp.where(has_message, jnp.tanh(messages.payload[..., 0]), first_value),
    )
