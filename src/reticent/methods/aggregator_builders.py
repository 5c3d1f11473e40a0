"""Builds the message aggregators that the setting `reader` names."""

from collections.abc import Callable
from typing import Literal

from reticent.agents.identity import PeerEmbedding
from reticent.agents.layers import RELU_GAIN, Initializer
from reticent.agents.messages import (
    AbstractReader,
    AttentionAggregator,
    DecodingAggregator,
    MeanAggregator,
    MessageDecoder,
    MultiHeadAggregator,
)

Reader = Literal["mean", "attention", "multi-head"]

KEY_SIZE = 16
"""The size of an attention key."""
HEAD_COUNT = 2
"""The attention heads of the multi-head aggregator."""


def make_aggregator(
    reader: Reader,
    value_size: int,
    hidden_size: int,
    initializer: Initializer,
    make_peer_embedding: Callable[[int], PeerEmbedding | None],
) -> tuple[AbstractReader, int]:
    """Return the aggregator `reader`, and the size of its output.

    Args:
        reader: The kind of aggregator.
        value_size: The number of values in a message, without its key.
        hidden_size: The size of the receiver's features.
        initializer: Samples the parameters.
        make_peer_embedding: Builds an embedding of the given size, if peers have identities.
    """
    if reader == "mean":
        return MeanAggregator(), value_size
    if reader == "attention":
        return make_attention(hidden_size, initializer), value_size
    query_layers = tuple(initializer.make_linear(hidden_size, value_size) for _ in range(HEAD_COUNT))
    return MultiHeadAggregator(query_layers, make_peer_embedding(2 * value_size)), HEAD_COUNT * value_size


def make_attention(hidden_size: int, initializer: Initializer) -> AttentionAggregator:
    """Return single-head attention for a receiver with `hidden_size` features."""
    return AttentionAggregator(initializer.make_linear(hidden_size, KEY_SIZE))


def make_decoder(
    aggregator: AbstractReader, sizes: tuple[int, int, int], initializer: Initializer
) -> MessageDecoder:
    """Build an MLP that maps a payload to a value, and to a key if `aggregator` needs one.

    Args:
        aggregator: Aggregates the decoded payloads.
        sizes: The sizes of a payload, of the hidden layer and of a value.
        initializer: Samples the parameters, which all agents share.
    """
    payload_size, hidden_size, value_size = sizes
    key_size = KEY_SIZE if isinstance(aggregator, AttentionAggregator) else 0
    hidden_layer = initializer.make_linear(payload_size, hidden_size, RELU_GAIN)
    return MessageDecoder(hidden_layer, initializer.make_linear(hidden_size, key_size + value_size))


def add_decoder(
    aggregator: AbstractReader, sizes: tuple[int, int, int], initializer: Initializer
) -> DecodingAggregator:
    """Precede `aggregator` by the decoder that `make_decoder` builds from the same arguments."""
    decoder = make_decoder(aggregator, sizes, initializer)
    return DecodingAggregator(decoder.hidden_layer, decoder.layer, aggregator)
