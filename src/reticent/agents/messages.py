"""Message encoders, which compute payloads, and aggregators, which reduce an inbox to one vector."""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from reticent.agents.identity import PeerEmbedding
from reticent.agents.layers import Linear, apply_weight
from reticent.agents.routers import EdgeValues, Own, Ports
from reticent.channel.messages import Messages

MAX_LOGIT_GAP = 5.0
"""The most that a closed link's attention logit can exceed the open links'. It bounds a gate's gradient."""
PEER_EMBEDDING_SCALE = 0.3
"""Slows the embedding, so that a receiver first learns what holds for all of its peers."""

Payload = Float[Array, "... #slot width"]
SlotValues = Float[Array, "... slot value"]
Aggregate = Float[Array, "... value"]


class AbstractMessageEncoder(eqx.Module):
    """Computes the payloads that an agent sends."""

    @property
    @abc.abstractmethod
    def payload_size(self) -> int:
        """The number of values in a message."""

    @abc.abstractmethod
    def __call__(self, features: Own, observation: Array, ports: Ports) -> Payload:
        """Return a payload for each slot, or one for all slots.

        Args:
            features: The sender's features.
            observation: The sender's observation.
            ports: The sender's edge inputs.
        """


class IdentityEncoder(AbstractMessageEncoder):
    """Sends the observation, of `size` values, unchanged."""

    size: int = eqx.field(static=True)

    @property
    def payload_size(self) -> int:
        return self.size

    def __call__(self, features: Own, observation: Array, ports: Ports) -> Payload:
        return observation[..., None, :]


class LinearEncoder(AbstractMessageEncoder):
    """Sends layers[0](h) + sum over k of f_k * layers[k](h), for sender features h and edge features f.

    Attributes:
        layers: One layer if all peers get the same message. For addressed messages, one more for each edge
            feature.
    """

    layers: tuple[Linear, ...]

    @property
    def payload_size(self) -> int:
        return self.layers[0].output_size

    def __call__(self, features: Own, observation: Array, ports: Ports) -> Payload:
        payload, *addressed_terms = [layer(features)[..., None, :] for layer in self.layers]
        for index, term in enumerate(addressed_terms):
            payload = payload + term * ports.features[..., index, None]
        return payload


class AbstractReader(eqx.Module):
    """A message aggregator: reduces an agent's inbox to one vector."""

    @abc.abstractmethod
    def __call__(self, features: Own, inbox: Messages) -> Aggregate:
        """Aggregate the messages in `inbox.mask`, given the receiver's `features`. Return 0 if none."""


class MeanAggregator(AbstractReader):
    """The mean of the received payloads."""

    def __call__(self, features: Own, inbox: Messages) -> Aggregate:
        message_count = inbox.mask.sum(-1, keepdims=True)
        return _sum_weighted(inbox.mask / jnp.where(message_count > 1, message_count, 1), inbox.payload)


class SumAggregator(AbstractReader):
    """The sum of the received payloads."""

    def __call__(self, features: Own, inbox: Messages) -> Aggregate:
        return _sum_weighted(inbox.mask, inbox.payload)


class AttentionAggregator(AbstractReader):
    """Scaled dot-product attention (Das et al. 2019). A payload is a key followed by a value.

    Attributes:
        query_layer: Maps the receiver's features to a query of the size of a key.
    """

    query_layer: Linear

    def __call__(self, features: Own, inbox: Messages) -> Aggregate:
        key_size = self.query_layer.output_size
        keys, values = inbox.payload[..., :key_size], inbox.payload[..., key_size:]
        logits = jnp.einsum("...k,...sk->...s", self.query_layer(features), keys) / key_size**0.5
        return apply_masked_attention(logits, inbox.mask, values)


class MultiHeadAggregator(AbstractReader):
    """Concatenates attention heads. A whole payload is both the key and the value.

    Attributes:
        query_layers: For each head, maps the receiver's features to a query of the size of a payload.
        peer_embedding: A scale and an offset for each value of each peer's payload, which identify the peer.
    """

    query_layers: tuple[Linear, ...]
    peer_embedding: PeerEmbedding | None

    def __call__(self, features: Own, inbox: Messages) -> Aggregate:
        entries = inbox.payload
        if self.peer_embedding is not None:
            scale, offset = jnp.split(PEER_EMBEDDING_SCALE * self.peer_embedding(), 2, axis=-1)
            entries = entries * (1 + scale) + offset
        aggregates = []
        for query_layer in self.query_layers:
            logits = jnp.einsum("...k,...sk->...s", query_layer(features), entries) / entries.shape[-1] ** 0.5
            aggregates.append(apply_masked_attention(logits, inbox.mask, entries))
        return jnp.concatenate(aggregates, axis=-1)


class MessageDecoder(eqx.Module):
    """A two-layer MLP on each payload, which all agents share."""

    hidden_layer: Linear
    layer: Linear

    def __call__(self, payload: Payload) -> Payload:
        return self.layer(jax.nn.relu(self.hidden_layer(payload)))


class DecodingAggregator(AbstractReader):
    """Decodes each payload with a two-layer MLP that all agents share, and then aggregates.

    Attributes:
        hidden_layer: The hidden layer.
        layer: The output layer.
        aggregator: Aggregates the decoded payloads.
    """

    hidden_layer: Linear
    layer: Linear
    aggregator: AbstractReader

    def __call__(self, features: Own, inbox: Messages) -> Aggregate:
        decoded = MessageDecoder(self.hidden_layer, self.layer)(inbox.payload)
        return self.aggregator(features, Messages(decoded, inbox.mask))


class PerSlotAggregator(AbstractReader):
    """A linear map of the flattened inbox. Each slot has its own weights, which identify the sender.

    Attributes:
        payload_weight: The weights of the payloads.
        mask_weight: The weights of the inbox's mask.
        scale: An optional factor for each value of each slot, applied before `payload_weight`.
    """

    payload_weight: Float[Array, "*agent slot*width value"]
    mask_weight: Float[Array, "*agent slot value"]
    scale: Float[Array, "*agent slot*width"] | None = None

    def __call__(self, features: Own, inbox: Messages) -> Aggregate:
        flat_payload = (inbox.payload * inbox.mask[..., None]).reshape(*inbox.mask.shape[:-1], -1)
        weight = self.payload_weight if self.scale is None else self.payload_weight * self.scale[..., None]
        return apply_weight(flat_payload, weight) + apply_weight(inbox.mask, self.mask_weight)


def apply_masked_attention(logits: EdgeValues, mask: EdgeValues, values: SlotValues) -> Aggregate:
    """Compute sum(mask * exp(logits) * values) / (1 + sum(mask * exp(logits))) over the slots.

    The 1 is a null message with logit 0 and value 0, which lets a receiver attend to no sender.

    Args:
        logits: The attention logit of each slot.
        mask: 1 where a message was received, and else 0. A gate's gradient flows through it.
        values: The value of each slot.
    """
    max_logit = jax.lax.stop_gradient(jnp.where(mask > 0, logits, 0).max(-1, keepdims=True, initial=0))
    weights = mask * jnp.exp(jnp.minimum(logits - max_logit, MAX_LOGIT_GAP))
    normalizer = weights.sum(-1, keepdims=True) + jnp.exp(-max_logit)
    return _sum_weighted(weights / normalizer, values)


def _contract_slots(weights: EdgeValues, values: SlotValues) -> Aggregate:
    return jnp.einsum("...s,...sv->...v", weights, values)


def _sum_weighted_forward(weights: EdgeValues, values: SlotValues) -> tuple[Aggregate, tuple[Array, Array]]:
    return _contract_slots(weights, values), (weights, values)


def _sum_weighted_backward(residuals: tuple[Array, Array], output_grad: Array) -> tuple[Array, Array]:
    weights, values = residuals
    if values.shape[:-2] == weights.shape[:-1]:
        values_grad = weights[..., None] * output_grad[..., None, :]
    else:
        # All receivers share one array of values. `compute_weight_gradient` explains the barrier.
        values_grad = (jax.lax.optimization_barrier(weights.mT) @ output_grad)[..., None, :, :]
    weights_grad = jnp.einsum("...v,...sv->...s", output_grad, values)
    return weights_grad, values_grad


_sum_weighted = jax.custom_vjp(_contract_slots)
"""The weighted sum of values over the slots, with a gradient that is written out for speed."""
_sum_weighted.defvjp(_sum_weighted_forward, _sum_weighted_backward)
