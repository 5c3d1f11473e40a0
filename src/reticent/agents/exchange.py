"""One exchange of messages. Rounds, request and reply, and ranges are all built from exchanges."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from reticent.agents.cache import MessageCache
from reticent.agents.layers import Linear, apply_weight
from reticent.agents.messages import AbstractMessageEncoder, AbstractReader, MessageDecoder, Payload
from reticent.agents.peer_history import PeerHistory
from reticent.agents.routers import AbstractRouter, Ports, Route
from reticent.agents.stage import AbstractStage, ActorInput, Cue, Features
from reticent.channel.channel import Channel, ChannelNoise, ChannelState
from reticent.channel.intervention import Intervention
from reticent.channel.messages import Messages, quantize
from reticent.channel.meter import CommCost, SendStats
from reticent.channel.noise import NoiseDistribution
from reticent.channel.radio import RadioStats
from reticent.neighbors import NeighborTable

TIE_BREAK_SCALE = 1e-3
"""Under a cap, the most probable edges are sent first. Noise orders those within this difference."""

type Initiator = Literal["sender", "receiver"]
type ExchangeState = tuple[ChannelState, ChannelState, Messages | None]
"""The states of the message channel, of the request channel (empty if the sender initiates) and the cache."""


class ExchangeNoise(NamedTuple):
    """The noise of one exchange. Its leaf order numbers the `noise_K` inputs of an exported agent.

    Attributes:
        router: The router's noise, if it has any.
        message_channel: The link models' noise for messages.
        request_channel: Their noise for requests, if the receiver initiates.
        tie_break: Uniform noise on the priorities, under a cap.
        reroute: Uniform noise for the random edges of an intervention.
    """

    router: PyTree[Array]
    message_channel: ChannelNoise
    request_channel: ChannelNoise
    tie_break: Array | None
    reroute: Array | None


class ExchangeOutput(eqx.Module):
    """The record of one exchange over a sequence of steps.

    Attributes:
        route: The router's output.
        sent_mask: 1 on the edges that a message was sent on, indexed by sender.
        payload: The encoder's output, before quantization.
        inbox: The messages that the channel delivered to each receiver, after any `Exchange.decoder`.
        aggregated: The aggregator's summary of `inbox`, and of `cached` on the other edges.
        comm_cost: The cost of messages and requests.
        message_counts: The numbers of messages sent, delivered and withheld.
        radio_stats: The radio's readings for messages and requests. Empty on links.
        previous_aggregated: `aggregated` of the previous step, if the route depends on it.
        declared: Whether the method's paper counts this exchange.
        features: The agents' features before the exchange.
        cached: The contents of each receiver's cache, if it has one, before `inbox` arrived.
        peer_history: The router's input of that name, if it has one.
        sent_cache: Each sender's copy of its cached messages after the step, if it keeps one.
        sent_counts: The metered messages on each edge, with copies and any requests that count.
        cell_state: The state after the step of a recurrent cell next to the exchange.
        message_penalty: A measure of each sender's messages, if an auxiliary loss penalizes it.
    """

    route: Route
    sent_mask: Float[Array, "time env agent slot"]
    payload: Float[Array, "time env agent #slot width"]
    inbox: Messages
    aggregated: Float[Array, "time env agent value"]
    comm_cost: CommCost
    message_counts: dict[str, Float[Array, "time env"]]
    radio_stats: RadioStats = eqx.field(default_factory=dict)
    previous_aggregated: Float[Array, "time env agent value"] | None = None
    declared: bool = eqx.field(static=True, default=True)
    features: Features | None = None
    cached: Messages | None = None
    peer_history: PeerHistory | None = None
    sent_cache: Messages | None = None
    sent_counts: Float[Array, "time env agent slot"] | None = None
    cell_state: Features | None = None
    message_penalty: Float[Array, "time env agent"] | None = None

    @property
    def send_probs(self) -> Float[Array, "time env agent #slot"]:
        """The probability of each metered transmission: of each edge, or on a radio of each sender."""
        return self.route.edge_probs.max(-1, keepdims=True) if self.radio_stats else self.route.edge_probs

    def with_sample(self, draw: PyTree[Array]) -> "ExchangeOutput":
        """Store `draw` in the route, so that the enclosing stage receives it in a replay."""
        return dataclasses.replace(self, route=dataclasses.replace(self.route, draw=draw))


class Exchange(AbstractStage):
    """Routes, encodes, sends and aggregates messages: h' = ReLU(self_layer(h) + aggregated W).

    Attributes:
        router: Selects the edges.
        message_encoder: Computes the payloads.
        aggregator: Reduces an inbox to one vector.
        self_layer: The layer on the agent's features.
        message_weight: W, the weight on the aggregated inbox.
        channel: Delivers and meters the messages.
        initiator: If "receiver", the router selects peers to request from, and each request that arrives
            gets a reply.
        declared: Whether the method's paper counts this exchange. It is metered in either case.
        intervention: Set only during an audit.
        cache: Holds each peer's last message for the aggregator. None reads only the channel's inbox.
        decoder: Decodes quantized messages as they arrive, so that `cache` has more values to age.
    """

    router: AbstractRouter
    message_encoder: AbstractMessageEncoder
    aggregator: AbstractReader
    self_layer: Linear
    message_weight: Float[Array, "*agent value hidden"]
    channel: Channel = eqx.field(static=True)
    initiator: Initiator = eqx.field(static=True, default="sender")
    declared: bool = eqx.field(static=True, default=True)
    intervention: Intervention | None = None
    cache: MessageCache | None = None
    decoder: MessageDecoder | None = None

    @property
    def counts_requests(self) -> bool:
        """Whether requests count toward usage and the cap. For a range router, only the replies do."""
        return self.initiator == "receiver" and not self.router.is_range_router

    def init_state(self, env_count: int, agent_count: int) -> ExchangeState:
        channel, request_channel = self._get_channels()
        request_state = {} if request_channel is None else request_channel.init_state(env_count, 0)
        payload_size = self.message_encoder.payload_size
        edge_shape = (env_count, *channel.graph.peer.shape)
        cache_state = (
            None if self.cache is None else Messages.create_empty(edge_shape, self.cache.payload_size)
        )
        return channel.init_state(env_count, payload_size), request_state, cache_state

    def sample_noise(self, key: PRNGKeyArray, step_count: int) -> ExchangeNoise:
        channel, request_channel = self._get_channels()
        shape = (step_count, *channel.graph.peer.shape)
        # This derivation of the keys determines the result of every seed.
        router_key, message_key, request_key = jax.random.split(key, 3)
        tie_break_key, reroute_key = jax.random.split(jax.random.fold_in(key, 3))
        request_noise = (
            {} if request_channel is None else request_channel.sample_noise(request_key, step_count)
        )
        return ExchangeNoise(
            router=self.router.noise(router_key, shape),
            message_channel=channel.sample_noise(message_key, step_count),
            request_channel=request_noise,
            tie_break=jax.random.uniform(tie_break_key, shape) if channel.cap else None,
            reroute=None if self.intervention is None else jax.random.uniform(reroute_key, shape),
        )

    def get_noise_distributions(self) -> PyTree[NoiseDistribution]:
        channel, request_channel = self._get_channels()
        return (
            self.router.get_noise_distribution(channel.graph.peer.shape),
            channel.get_noise_distributions(),
            None if request_channel is None else request_channel.get_noise_distributions(),
            "uniform" if channel.cap else None,
            None if self.intervention is None else "uniform",
        )

    def __call__(
        self,
        carry: ExchangeState,
        features: Features,
        actor_input: ActorInput,
        cue: Cue,
        noise: ExchangeNoise,
        draw: PyTree[Array],
        peer_history: PeerHistory | None = None,
        router_features: Array | None = None,
        payload: Array | None = None,
    ) -> tuple[ExchangeState, Features, ExchangeOutput]:
        """Run the exchange as `AbstractStage` describes.

        The router finds `peer_history` in its ports, and reads `router_features` if they are given. A
        `payload` replaces the encoder's output.
        """
        message_state, request_state, cache_state = carry
        router_noise, message_noise, request_noise, tie_break_noise, reroute_noise = noise
        active_mask, is_first, dynamic_hops = actor_input.active_mask, actor_input.is_first, actor_input.hops
        distances = actor_input.distances
        channel, request_channel = self._get_channels(actor_input.neighbors)

        routing_channel = request_channel or channel
        ports = Ports.from_input(routing_channel.graph, actor_input, peer_history)
        ports = dataclasses.replace(ports, is_broadcast=routing_channel.is_broadcast)
        router_features = features if router_features is None else router_features
        route = self.router.route(router_features, ports, cue, router_noise, draw)
        if self.intervention is not None:
            assert reroute_noise is not None
            randomized_route = self.router.randomize_edges(route, ports, reroute_noise)
            route = self.intervention.select_route(route, randomized_route)

        edge_mask = route.edge_mask
        priority = None if tie_break_noise is None else route.edge_probs + TIE_BREAK_SCALE * tie_break_noise
        request_stats = None
        if request_channel is not None:
            empty_payload = jnp.zeros((*features.shape[:-1], 1, 0))
            requests = Messages(payload=empty_payload, mask=edge_mask)
            request_state, received_requests, request_stats = request_channel.send(
                request_state,
                requests,
                active_mask,
                is_first,
                request_noise,
                dynamic_hops,
                priority,
                distances,
            )
            edge_mask = received_requests.mask
            priority = tie_break_noise

        if payload is None:
            payload = self.message_encoder(features, actor_input.observation, ports)
        outbox = Messages(payload, edge_mask)
        if self.intervention is not None:
            outbox = Messages(self.intervention.shuffle_payloads(payload, active_mask), edge_mask)
        message_state, inbox, stats = channel.send(
            message_state, outbox, active_mask, is_first, message_noise, dynamic_hops, priority, distances
        )

        if self.decoder is not None:
            inbox = Messages(self.decoder(inbox.payload), inbox.mask)
        cached, readable = None, inbox
        if self.cache is not None:
            assert cache_state is not None
            keep_mask = channel.graph.get_continuing_edges(actor_input.continuing_mask)
            cached, readable = self.cache(cache_state, inbox, keep_mask)
            cache_state = jax.tree.map(lambda leaf: leaf[-1], readable)
        aggregated = self.aggregate(features, readable)
        if route.receive_scale is not None:
            aggregated = route.receive_scale * aggregated

        comm_cost, message_counts, radio_stats = self._combine_stats(stats, request_stats)
        sent_counts = stats.sent_counts
        if request_stats is not None and self.counts_requests:
            sent_counts += request_stats.sent_counts
        output = ExchangeOutput(
            route,
            stats.sent_mask,
            payload,
            inbox,
            aggregated,
            comm_cost,
            message_counts,
            radio_stats,
            declared=self.declared,
            features=features,
            cached=cached,
            peer_history=peer_history,
            sent_counts=sent_counts,
        )
        return (message_state, request_state, cache_state), self.combine(features, aggregated), output

    def reconstruct_payload(self, payload: Payload) -> Payload:
        """Return the encoder's output `payload` as it appears in an inbox: quantized, and decoded."""
        quantized = quantize(payload, self.channel.precision)
        return quantized if self.decoder is None else self.decoder(quantized)

    def aggregate(self, features: Features, inbox: Messages) -> Float[Array, "time env agent value"]:
        """Reduce `inbox` to one vector, given the receivers' `features`."""
        return self.aggregator(features, inbox)

    def combine(self, features: Features, aggregated: Float[Array, "time env agent value"]) -> Features:
        """Compute the features after the exchange from those before it and the `aggregated` inbox."""
        return jax.nn.relu(self.self_layer(features) + apply_weight(aggregated, self.message_weight))

    def _get_channels(self, neighbors: NeighborTable | None = None) -> tuple[Channel, Channel | None]:
        """Return the message channel under any intervention, and the request channel if there is one."""
        channel = (
            self.channel if self.intervention is None else self.intervention.override_channel(self.channel)
        )
        if neighbors is not None:
            channel = dataclasses.replace(channel, graph=channel.graph.with_neighbors(neighbors))
        if self.initiator == "sender":
            return channel, None
        request_cap = channel.cap if self.counts_requests else 0
        return channel, dataclasses.replace(channel.make_request_channel(), cap=request_cap)

    def _combine_stats(
        self, stats: SendStats, request_stats: SendStats | None
    ) -> tuple[CommCost, dict[str, Float[Array, "time env"]], RadioStats]:
        """Return the total cost, message counts and radio readings. The bits of requests always count."""
        if request_stats is None:
            return stats.comm_cost, stats.message_counts, stats.radio_stats
        message_counts = stats.message_counts
        if self.counts_requests:
            message_counts = jax.tree.map(operator.add, message_counts, request_stats.message_counts)
        bits = stats.comm_cost.bits + request_stats.comm_cost.bits
        radio_stats = jax.tree.map(operator.add, stats.radio_stats, request_stats.radio_stats)
        return CommCost(message_counts["sent"], bits), message_counts, radio_stats


def map_exchanges[Tree](transform: Callable[[Exchange], Exchange], tree: Tree) -> Tree:
    """Apply `transform` to every exchange in the pytree `tree`, in the order in which they run."""
    return jax.tree.map(
        lambda node: transform(node) if isinstance(node, Exchange) else node,
        tree,
        is_leaf=lambda node: isinstance(node, Exchange),
    )


def scan_stage(
    stage: AbstractStage,
    carry: PyTree[Array],
    features: Features,
    actor_input: ActorInput,
    cue: Cue,
    noise: PyTree[Array],
    draw: PyTree[Array] = None,
) -> tuple[PyTree[Array], Features, ExchangeOutput]:
    """Call `stage` on one step at a time, for a stage whose step depends on the previous step's messages.

    The other arguments, and the result, are those of `AbstractStage.__call__`.
    """

    def run_step(carry: PyTree[Array], inputs: PyTree[Array]) -> tuple[PyTree[Array], PyTree[Array]]:
        step_features, step_input, step_noise, step_draw = jax.tree.map(lambda leaf: leaf[None], inputs)
        carry, step_features, output = stage(carry, step_features, step_input, cue, step_noise, step_draw)
        return carry, (step_features, output)

    carry, outputs = jax.lax.scan(run_step, carry, (features, actor_input, noise, draw))
    # A step's arrays have a time axis of length 1, and its scalars are constants.
    features, output = jax.tree.map(lambda leaf: leaf[:, 0] if leaf.ndim > 1 else leaf[0], outputs)
    return carry, features, output
