"""The channel: it caps, quantizes and meters an outbox, and passes it through the link models."""

import dataclasses
from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from reticent.channel.link_models import AbstractLinkModel, LinkContext, LinkPhase, Traffic
from reticent.channel.messages import Messages, Precision, count_code_bits, quantize
from reticent.channel.meter import FLOAT_BITS, REQUEST_BITS, CommCost, SendStats, compute_comm_cost
from reticent.channel.noise import NoiseDistribution
from reticent.channel.radio import Radio
from reticent.errors import UsageError
from reticent.graph import Graph

type ChannelState = dict[str, PyTree[Array]]
"""Each link model's state, by its `state_key`."""
type ChannelNoise = dict[str, PyTree[Array]]
"""Each link model's noise, by its `state_key`."""

RADIO_KEY = "radio"
RADIO_KEY_INDEX = 1000
"""Folded into the key of the radio's noise. It is above the index of every link model."""


@dataclass(frozen=True, eq=False)
class Channel:
    """Carries messages over a graph, and meters them.

    Attributes:
        graph: The neighbor table that messages travel on.
        link_models: They run by phase, and in this order within a phase. With none, the channel is perfect.
        precision: Bits per payload value. On a radio, it must be fixed.
        cap: The maximum number of messages that an agent sends in one outbox. 0 is no limit.
        copies: How many times each message is sent. Every copy is metered.
        radio: The shared medium, or None if each edge is a link of its own.
    """

    graph: Graph
    link_models: tuple[AbstractLinkModel, ...] = ()
    precision: Precision = FLOAT_BITS
    cap: int = 0
    copies: int = 1
    radio: Radio | None = None

    def __post_init__(self) -> None:
        state_keys = [model.state_key for model in self.link_models]
        if len(set(state_keys)) < len(state_keys):
            raise UsageError(f"Invalid link_models: expected distinct state_key values, got {state_keys}.")

    @property
    def is_broadcast(self) -> bool:
        """Whether a message on one edge reaches all of the sender's peers."""
        return self.radio is not None and not self.radio.is_addressed

    def count_fixed_bits(self, payload_size: int) -> int:
        """Return the length of a message of `payload_size` values. The precision must not be variable."""
        assert self.precision != "variable"
        return self.precision * payload_size

    def make_request_channel(self) -> Self:
        """Return the channel for requests, which travel against the edges and are never buffered."""
        return dataclasses.replace(
            self,
            graph=self.graph.reverse_edges(),
            link_models=self.get_link_models("outgoing", "incoming"),
            precision=FLOAT_BITS,
            radio=self.radio and dataclasses.replace(self.radio, is_addressed=True),
        )

    def get_link_models(self, *phases: LinkPhase) -> tuple[AbstractLinkModel, ...]:
        """Return the link models that act in one of `phases`."""
        return tuple(model for model in self.link_models if model.phase in phases)

    def init_state(self, env_count: int, payload_size: int) -> ChannelState:
        """Return the initial state of `env_count` environments, for messages of `payload_size` values."""
        return {
            model.state_key: model.init_state(self.graph, env_count, payload_size)
            for model in self.link_models
        }

    def sample_noise(self, key: PRNGKeyArray, step_count: int) -> ChannelNoise:
        """Sample one environment's link noise for `step_count` steps.

        The first model uses `key` itself, and each later one folds in its index. Adding a model therefore
        leaves the noise of the earlier ones unchanged.
        """
        shape = (step_count, *self.graph.peer.shape)
        noise = {
            model.state_key: model.sample_noise(jax.random.fold_in(key, index) if index else key, shape)
            for index, model in enumerate(self.link_models)
        }
        if self.radio is not None:
            noise[RADIO_KEY] = self.radio.sample_noise(jax.random.fold_in(key, RADIO_KEY_INDEX), shape)
        return noise

    def get_noise_distributions(self) -> dict[str, PyTree[NoiseDistribution]]:
        """Name the distribution of each array of `sample_noise`."""
        edge_shape = self.graph.peer.shape
        return {model.state_key: model.get_noise_distributions(edge_shape) for model in self.link_models}

    def send(
        self,
        state: ChannelState,
        outbox: Messages,
        active_mask: Bool[Array, "time env agent"],
        is_first: Bool[Array, "time env agent"],
        noise: ChannelNoise | None = None,
        hops: Int[Array, "time env agent slot"] | None = None,
        priority: Float[Array, "time env agent slot"] | None = None,
        distances: Float[Array, "time env agent slot"] | None = None,
    ) -> tuple[ChannelState, Messages, SendStats]:
        """Meter and deliver a sequence of steps. Return the next state, the inbox and the meter's reading.

        Args:
            state: The state before the first step.
            outbox: What each agent offers to send. Edges with an inactive agent are ignored.
            active_mask: Which agents are present.
            is_first: Which agents are in the first step of their episode.
            noise: The result of `sample_noise`, with leading axes (time, env). Optional if it has no arrays.
            hops: Path lengths that replace the graph's if the agents move, equal in both directions.
            priority: Required under a cap, where each agent sends its messages of highest priority.
            distances: The length of each edge, for a radio's range, if the agents have positions.
        """
        context = LinkContext(self.graph, (active_mask & ~is_first)[..., None], hops)
        next_state = dict(state)

        def apply_phase(phase: LinkPhase, traffic: Traffic) -> Traffic:
            for model in self.get_link_models(phase):
                name = model.state_key
                model_noise = None if noise is None else noise[name]
                next_state[name], traffic = model.apply(state[name], traffic, context, model_noise)
            return traffic

        active_edges = self.graph.get_active_edges(active_mask)
        offered_mask = outbox.mask * active_edges
        sent_mask = self._apply_cap(offered_mask, priority)
        withheld = self.copies * (offered_mask - sent_mask).sum((-2, -1))
        payload = quantize(outbox.payload, self.precision)
        sent_counts = self.copies * sent_mask
        comm_cost = compute_comm_cost(sent_counts, context.hops, self._count_message_bits(payload))
        reception = None
        if self.radio is not None:
            payload_bits = self.count_fixed_bits(payload.shape[-1])
            sent_mask = self.radio.broadcast(sent_mask, active_edges)
            radio_noise = None if noise is None else noise[RADIO_KEY]
            reception = self.radio.receive(
                sent_mask, active_mask, self.graph, distances, payload_bits, radio_noise
            )
            sent_counts = sent_mask * reception.in_range
            comm_cost = CommCost(
                sent_counts.sum((-2, -1)), (payload_bits or REQUEST_BITS) * reception.stats["frames"]
            )

        outgoing = apply_phase("outgoing", Traffic(Messages(payload, sent_mask), self.copies))
        incoming = Traffic(self.transmit(outgoing.messages))
        if reception is not None:
            incoming = incoming.drop_messages(reception.keep_mask)
        delivered = apply_phase("incoming", incoming)
        inbox = apply_phase("buffer", delivered).messages

        duplicate_counts = outgoing.messages.mask * jnp.maximum(outgoing.copies - 1, 0)
        stats = SendStats(
            sent_mask=sent_mask,
            sent_counts=sent_counts,
            comm_cost=comm_cost,
            delivered=delivered.messages.mask.sum((-2, -1)) + duplicate_counts.sum((-2, -1)),
            withheld=withheld,
            radio_stats={} if reception is None else reception.stats,
        )
        return next_state, inbox, stats

    def transmit(self, outbox: Messages) -> Messages:
        """Index `outbox` by receiver. This is the only place where one agent's data reaches another."""
        return Messages(
            self.graph.gather_reverse_edges(outbox.payload, axis=-3),
            self.graph.gather_reverse_edges(outbox.mask),
        )

    def _count_message_bits(self, payload: Array) -> int | Float[Array, "... agent #slot"]:
        if self.precision == "variable":
            return count_code_bits(payload)
        return self.count_fixed_bits(payload.shape[-1]) or REQUEST_BITS

    def _apply_cap(self, offered_mask: Array, priority: Array | None) -> Float[Array, "... agent slot"]:
        """Keep each agent's `cap` offered messages of highest `priority`. A tie goes to the lower slot."""
        if not self.cap:
            return offered_mask
        assert priority is not None, "A channel with a cap needs the priority of each message."
        slots = np.arange(offered_mask.shape[-1])
        slot_priority = priority[..., None]
        other_priority = priority[..., None, :]
        other_wins_tie = (other_priority == slot_priority) & (slots < slots[:, None])
        other_precedes = (other_priority > slot_priority) | other_wins_tie
        rank = (other_precedes & (offered_mask[..., None, :] > 0.5)).sum(-1, dtype=float)
        return offered_mask * (rank < self.cap)
