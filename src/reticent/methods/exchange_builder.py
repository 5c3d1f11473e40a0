"""The half of `Kit` that builds exchanges, with their gates' layers, messages and channels."""

import dataclasses
import functools
import math

import numpy as np
from jaxtyping import Array

from reticent.agents.cache import MessageCache
from reticent.agents.exchange import Exchange, Initiator
from reticent.agents.identity import PeerEmbedding
from reticent.agents.layers import OUTPUT_INIT_GAIN, RELU_GAIN, Initializer, Linear, to_float32
from reticent.agents.messages import (
    AbstractMessageEncoder,
    AbstractReader,
    IdentityEncoder,
    LinearEncoder,
    MultiHeadAggregator,
    PerSlotAggregator,
    SumAggregator,
)
from reticent.agents.peer_history import MESSAGE_FEATURE_COUNT, PEER_AGE_COUNT
from reticent.agents.range_policies import RangePolicy
from reticent.agents.routers import AbstractRouter, ExternalMaskRouter
from reticent.agents.stage import Dense
from reticent.channel.channel import Channel
from reticent.channel.link_models import AbstractLinkModel, LinkLoss, make_link_models
from reticent.channel.meter import FLOAT_BITS, make_range_cost_table
from reticent.config.channel import ChannelSettings
from reticent.config.method_settings import (
    MessageEncodingSettings,
    MessageSizeSettings,
    MethodSettings,
)
from reticent.config.training import TrainingSettings
from reticent.environments.base import AbstractVectorEnv
from reticent.errors import UsageError
from reticent.graph import Graph
from reticent.methods.aggregator_builders import (
    KEY_SIZE,
    Reader,
    add_decoder,
    make_aggregator,
    make_attention,
    make_decoder,
)
from reticent.methods.channels import make_radio
from reticent.methods.encoder_builders import make_structured_encoder
from reticent.neighbors import MovingGraph

MULTI_HEAD_OUTPUT_GAIN = 1.5
"""The initial gain on its output. An action that depends on a message and an observation jointly is learned
much sooner if the two start at a similar scale."""
PEER_EMBEDDING_STD = 0.1
DECODER_WIDTH_MULTIPLIER = 3
"""The hidden size of a quantized message's decoder, in multiples of `hidden`."""
CACHED_VALUE_SIZE = 16
"""The values into which a quantized message is decoded before it is cached."""
MESSAGE_INIT_GAIN = 0.1
"""The initial gain on the inbox of a range method or of `cobe`. Their varying links are noise at first."""


class ExchangeBuilder:
    """Builds the exchanges of a method. All weights come from one generator, so call order determines them.

    Args:
        env: The environment, which gives the graph and the observation and action sizes.
        training: The seed, the layer sizes and the choice of critic.
        channel: The settings of every exchange's channel.

    Attributes:
        hidden_size: The size of an agent's features.
        aggregate_size: The size of an aggregated inbox, where `message` does not set it.
        full_cost: The cost of full communication: a usage of 1, or the cost of the maximum range.
        critic_graph: The neighbors whose observations a critic sees, if any.
        link_models: The link models of the exchanges that are built next.
        initializer: Initializes parameters, with an agent axis under `parameters="per-agent"`.
        shared_initializer: Initializes parameters that all agents share under any setting.
    """

    def __init__(self, env: AbstractVectorEnv, training: TrainingSettings, channel: ChannelSettings) -> None:
        self.training = training
        self.channel = channel
        self._caches_decoded_messages = channel.inbox == "cache" and channel.cache_version > 1
        self.link_models = make_link_models(channel)
        self.graph = env.graph
        LinkLoss(channel.link_loss).validate_links(env.graph)
        if training.credit == "neighbourhood":
            self.require_fixed_graph("credit='neighbourhood'")
        self.critic_graph = None
        if training.critic_hops:
            self.require_fixed_graph(f"critic_hops={training.critic_hops}")
            self.critic_graph = env.task.graph.expand_to_hops(training.critic_hops)
        self.action_space = env.action_space
        self.hidden_size = training.hidden
        self.aggregate_size = math.ceil(training.hidden / 2)

        view_spec = env.get_observation_spec()
        self.observation_size = view_spec.observation.shape[-1]
        self._make_encoder = functools.partial(make_structured_encoder, env, self.observation_size)
        self.edge_feature_size = view_spec.links.shape[-1]
        self.privileged_feature_size = view_spec.hints.shape[-1]
        self.has_dynamic_hops = view_spec.hops is not None
        self.full_cost = 1.0
        if env.routing_hops is not None:
            self.full_cost = float(make_range_cost_table(self.graph.max_hops + 1)[-1])

        generator = np.random.default_rng(training.seed)
        agent_shape = (self.graph.agent_count,) if training.parameters == "per-agent" else ()
        self.shared_initializer = Initializer(generator)
        self.initializer = Initializer(generator, agent_shape)

    def require_fixed_graph(self, feature: str) -> None:
        """Raise `UsageError`, which names `feature`, if the task's neighbor table moves."""
        if isinstance(self.graph, MovingGraph):
            raise UsageError(f"{feature} needs fixed neighbours, and those of this task change.")

    def add_link_model(self, link_model: AbstractLinkModel) -> None:
        """Append `link_model` to the channel of every exchange that is built after this call."""
        self.link_models = (*self.link_models, link_model)

    def make_dense(self) -> Dense:
        """Build a hidden layer without communication."""
        return Dense(self.initializer.make_linear(self.hidden_size, self.hidden_size, RELU_GAIN))

    def link_scores(
        self, bias: float = 0.0, use_peer_history: bool = False, input_size: int | None = None
    ) -> Linear:
        """Build the score layer of a gate, for `reticent.agents.gates.link_scores`.

        Args:
            bias: The initial score of every edge.
            use_peer_history: Whether the scores also depend on the peer history.
            input_size: The size of the layer's input. None is `hidden_size`.
        """
        output_size = 1 + self.edge_feature_size
        if use_peer_history:
            output_size += MESSAGE_FEATURE_COUNT + PEER_AGE_COUNT
        layer = self.initializer.make_linear(input_size or self.hidden_size, output_size, OUTPUT_INIT_GAIN)
        return layer.with_bias_offset(bias)

    def make_peer_embedding(self, size: int) -> PeerEmbedding | None:
        """Build an embedding of `size` values for each peer, or return None unless `identity` is set."""
        if not self.training.identity or isinstance(self.graph, MovingGraph):
            return None
        return PeerEmbedding(self._make_index_table(size, PEER_EMBEDDING_STD), self.graph)

    def get_inbox_size(self, settings: MessageEncodingSettings, reader: Reader) -> int:
        """Return the size of a message in the inbox of `exchange`, for `settings` and `reader`."""
        if settings.precision < FLOAT_BITS and self._caches_decoded_messages:
            return max(settings.message, CACHED_VALUE_SIZE) + KEY_SIZE * (reader == "attention")
        return self.get_payload_size(settings, reader)

    def get_payload_size(self, settings: MessageEncodingSettings, reader: Reader) -> int:
        """Return the number of values that `exchange` sends for `settings` and `reader`."""
        # A quantized message is too small to split into a key and a value, so the receiver decodes both.
        has_key = reader == "attention" and settings.precision == FLOAT_BITS
        return settings.message + KEY_SIZE * has_key

    def exchange(
        self,
        router: AbstractRouter,
        settings: MessageEncodingSettings,
        reader: Reader,
        *,
        initiator: Initiator = "sender",
        declared: bool = True,
        copies: int = 1,
        decode: bool = False,
    ) -> Exchange:
        """Build an exchange of learned linear messages, with a built-in aggregator.

        Args:
            router: Selects the edges.
            settings: The message size and precision, and whether each peer gets a separate payload.
            reader: The aggregator.
            initiator: "receiver" makes the exchange a request and a reply.
            declared: Whether the method's paper counts this exchange.
            copies: How many times each message is sent.
            decode: Whether the receiver decodes messages of 32-bit values, as it does quantized ones.
        """
        payload_size = settings.message if decode else self.get_payload_size(settings, reader)
        layer_count = 1 + self.edge_feature_size if settings.addressed else 1
        encoder = LinearEncoder(
            tuple(self.initializer.make_linear(self.hidden_size, payload_size) for _ in range(layer_count))
        )

        is_quantized = decode or settings.precision < FLOAT_BITS
        caches_decoded = is_quantized and self._caches_decoded_messages
        min_value_size = CACHED_VALUE_SIZE if caches_decoded else self.aggregate_size if is_quantized else 0
        value_size = max(settings.message, min_value_size)
        aggregator, aggregate_size = make_aggregator(
            reader, value_size, self.hidden_size, self.initializer, self.make_peer_embedding
        )
        decoder, decoder_sizes = None, (payload_size, DECODER_WIDTH_MULTIPLIER * self.hidden_size, value_size)
        if caches_decoded:
            decoder = make_decoder(aggregator, decoder_sizes, self.shared_initializer)
        elif is_quantized:
            aggregator = add_decoder(aggregator, decoder_sizes, self.shared_initializer)
        channel = self._make_channel(self.graph, settings, copies)
        exchange = self._assemble_exchange(
            router, encoder, aggregator, aggregate_size, channel, initiator, declared
        )
        if decoder is None:
            return exchange
        return dataclasses.replace(exchange, cache=MessageCache(decoder.layer.output_size), decoder=decoder)

    def plain_exchange(
        self,
        router: AbstractRouter,
        reader: AbstractReader,
        settings: MessageSizeSettings,
        *,
        initiator: Initiator = "sender",
        declared: bool = True,
    ) -> Exchange:
        """Build an exchange with one linear message for all peers, and a custom aggregator.

        Args:
            router: Selects the edges.
            reader: The aggregator. Its output must have the size of one message.
            settings: The message size.
            initiator: "receiver" makes the exchange a request and a reply.
            declared: Whether the method's paper counts this exchange.
        """
        encoder = LinearEncoder((self.initializer.make_linear(self.hidden_size, settings.message),))
        channel = self._make_channel(self.graph, settings)
        return self._assemble_exchange(
            router, encoder, reader, settings.message, channel, initiator, declared
        )

    def make_observation_exchange(
        self,
        router: AbstractRouter,
        payload_size: int,
        settings: MessageSizeSettings,
        *,
        initiator: Initiator = "sender",
        declared: bool = True,
    ) -> Exchange:
        """Build an exchange of raw observations, which the receiver decodes and attends to.

        Args:
            router: Selects the edges.
            payload_size: The size of the `ActorInput.observation` that the exchange is called with.
            settings: The size of a decoded message.
            initiator: "receiver" makes the exchange a request and a reply.
            declared: Whether the method's paper counts this exchange.
        """
        aggregator = add_decoder(
            make_attention(self.hidden_size, self.initializer),
            (payload_size, self.hidden_size, settings.message),
            self.shared_initializer,
        )
        channel = self._make_channel(self.graph, settings)
        return self._assemble_exchange(
            router, IdentityEncoder(payload_size), aggregator, settings.message, channel, initiator, declared
        )

    def make_relay_exchange(self, payload_size: int, settings: MethodSettings) -> Exchange:
        """Build an undeclared exchange of raw observations, for edges that give each agent one sender.

        Args:
            payload_size: The size of the `ActorInput.observation` that the exchange is called with.
            settings: The method's settings, which may set a precision.
        """
        encoder = IdentityEncoder(payload_size)
        channel = self._make_channel(self.graph, settings, is_addressed=True)
        return self._assemble_exchange(
            ExternalMaskRouter(), encoder, SumAggregator(), payload_size, channel, declared=False
        )

    def make_range_policy(self) -> RangePolicy:
        """Build a policy over communication ranges, initially close to uniform."""
        size = self.aggregate_size
        output_layer = self.initializer.make_linear(size, self.graph.max_hops + 1, OUTPUT_INIT_GAIN)
        self_layer = self.initializer.make_linear(self.hidden_size, size)
        return RangePolicy(self_layer, self.initializer.make_matrix(size, size), output_layer)

    def make_range_exchange(
        self, router: AbstractRouter, max_hops: int, settings: MethodSettings, learn_scale: bool = False
    ) -> Exchange:
        """Build an exchange that requests observations, and reduces them to `aggregate_size` values.

        Args:
            router: Selects the peers to request from.
            max_hops: The distance of the farthest peer that can be requested.
            settings: The method's settings, which may set a precision.
            learn_scale: Whether each value of each slot has a learned scale.
        """
        graph = self.graph if self.has_dynamic_hops else self.graph.expand_to_hops(max_hops)
        inbox_size = graph.slot_count * self.observation_size
        aggregator = PerSlotAggregator(
            payload_weight=self.initializer.make_matrix(inbox_size, self.aggregate_size, MESSAGE_INIT_GAIN),
            mask_weight=self.initializer.make_matrix(graph.slot_count, self.aggregate_size, OUTPUT_INIT_GAIN),
            scale=self.initializer.make_vector(inbox_size, 1.0) if learn_scale else None,
        )
        encoder = IdentityEncoder(self.observation_size)
        channel = self._make_channel(graph, settings)
        return self._assemble_exchange(router, encoder, aggregator, self.aggregate_size, channel, "receiver")

    def _make_channel(
        self, graph: Graph, settings: MethodSettings, copies: int = 1, is_addressed: bool = False
    ) -> Channel:
        precision = settings.precision if isinstance(settings, MessageEncodingSettings) else FLOAT_BITS
        return Channel(
            graph,
            self.link_models,
            precision,
            self.channel.cap,
            copies,
            make_radio(self.channel, is_addressed),
        )

    def _assemble_exchange(
        self,
        router: AbstractRouter,
        encoder: AbstractMessageEncoder,
        aggregator: AbstractReader,
        value_size: int,
        channel: Channel,
        initiator: Initiator = "sender",
        declared: bool = True,
    ) -> Exchange:
        """Add the layer that mixes the aggregator's `value_size` outputs into the agent's features."""
        self_layer = self.make_dense().layer
        is_multi_head = isinstance(getattr(aggregator, "aggregator", aggregator), MultiHeadAggregator)
        gain = MULTI_HEAD_OUTPUT_GAIN if is_multi_head else 1.0
        message_weight = self.initializer.make_matrix(value_size, self.hidden_size, gain)
        cache = MessageCache(encoder.payload_size) if self.channel.inbox == "cache" else None
        return Exchange(
            router, encoder, aggregator, self_layer, message_weight, channel, initiator, declared, cache=cache
        )

    def _make_index_table(self, size: int, std: float) -> Array:
        return to_float32(self.shared_initializer.generator.normal(0, std, (self.graph.agent_count, size)))
