"""A shared radio under framed slotted ALOHA.

A step is divided into as many time slots as frames fit. Each sender transmits in a uniformly random one. A
frame reaches a peer in range unless that peer, or another sender in the peer's range, uses the same time
slot. With n agents in range of each other that each send with probability p, and M time slots,

    P(delivery) = (1 - p / M)^(n - 1).
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from reticent.config.channel import RadioProfile
from reticent.errors import UsageError
from reticent.graph import Graph
from reticent.ops import apply_straight_through

BITS_PER_BYTE = 8
PATH_LOSS_EXPONENT = 4
"""A frame survives the distance d with probability 1 - (d / range)^PATH_LOSS_EXPONENT."""
MAX_TIME_SLOTS = 2**22
"""The resolution of uniform noise in 32 bits."""

type RadioStats = dict[str, Float[Array, "..."]]
"""Sums over agents: `frames` and `bytes` sent, the `load` that each senses, and `senders` with a peer."""
RADIO_STAT_NAMES = "frames", "bytes", "load", "senders"


class RadioNoise(NamedTuple):
    """Uniform noise: each sender's `time_slot`, and the `fading` of each incoming edge."""

    time_slot: Float[Array, "... agent 1"]
    fading: Float[Array, "... agent slot"] | None


class Reception(NamedTuple):
    """What the medium does to one outbox.

    Attributes:
        in_range: The edges whose receiver is in range of the sender. It is the same in both directions.
        keep_mask: The edges whose frame is neither faded nor in a collision, or would not be, by receiver.
        stats: The meter's reading.
    """

    in_range: Bool[Array, "... agent slot"]
    keep_mask: Bool[Array, "... agent slot"]
    stats: RadioStats


@dataclass(frozen=True)
class Radio:
    """The medium of one exchange.

    Attributes:
        profile: The bitrate, the header and the preamble.
        step_seconds: The duration of a step.
        max_distance: The range, in hops. 0 is no limit.
        round_count: The number of transmissions in a step of the method. Each gets an equal part of it.
        is_addressed: Whether a frame has a bit for each peer, and only the selected peers accept it.
        is_simulated: Whether frames fade and collide. An exported agent leaves that to the real network.
    """

    profile: RadioProfile
    step_seconds: float
    max_distance: float = 0.0
    round_count: int = 1
    is_addressed: bool = False
    is_simulated: bool = True

    def count_frame_bytes(self, payload_bits: int, peer_count: int) -> int:
        """Return the size of a frame with `payload_bits`, from a sender with `peer_count` slots."""
        address_bytes = math.ceil(peer_count / BITS_PER_BYTE) if self.is_addressed else 0
        return self.profile.header_bytes + address_bytes + math.ceil(payload_bits / BITS_PER_BYTE)

    def compute_airtime(self, frame_bytes: int) -> float:
        """Return the seconds for which a frame of `frame_bytes` occupies the medium."""
        return self.profile.preamble_seconds + BITS_PER_BYTE * frame_bytes / self.profile.bitrate

    def count_time_slots(self, frame_bytes: int) -> int:
        """Return how many frames of `frame_bytes` fit in a round. Raise `UsageError` if none does."""
        airtime, round_seconds = self.compute_airtime(frame_bytes), self.step_seconds / self.round_count
        time_slot_count = math.floor(round(round_seconds / airtime, 9))
        if not time_slot_count:
            rounds = f", shared by {self.round_count} transmissions" if self.round_count > 1 else ""
            raise UsageError(
                f"A frame of {frame_bytes:,} bytes takes {airtime:.3g} s at "
                f"bitrate={self.profile.bitrate:g}, and does not fit in step_seconds={self.step_seconds:g}"
                f"{rounds}. Raise one of them, or lower message, precision or header_bytes."
            )
        return min(time_slot_count, MAX_TIME_SLOTS)

    def sample_noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> RadioNoise | None:
        """Sample one environment's noise from `key`, for edges of `shape` (time, agent, slot)."""
        if not self.is_simulated:
            return None
        time_slot_key, fading_key = jax.random.split(key)
        fading = jax.random.uniform(fading_key, shape) if self.max_distance else None
        return RadioNoise(jax.random.uniform(time_slot_key, (*shape[:-1], 1)), fading)

    def broadcast(self, edge_mask: Array, active_edges: Array) -> Float[Array, "... agent slot"]:
        """Open all `active_edges` of a sender that has one in `edge_mask`. Each keeps its own gradient."""
        if self.is_addressed:
            return edge_mask
        return active_edges * apply_straight_through(edge_mask.max(-1, keepdims=True), edge_mask)

    def receive(
        self,
        sent_mask: Float[Array, "time env agent slot"],
        active_mask: Bool[Array, "time env agent"],
        graph: Graph,
        distances: Float[Array, "time env agent slot"] | None,
        payload_bits: int,
        noise: RadioNoise | None,
    ) -> Reception:
        """Decide which frames arrive, and meter them.

        Args:
            sent_mask: The result of `broadcast`.
            active_mask: Which agents are present.
            graph: The neighbor table. An agent hears no other sender than those in it.
            distances: The length of each edge, if the agents have positions. Otherwise its hops count.
            payload_bits: The size of a message.
            noise: The result of `sample_noise`, with leading axes (time, env).
        """
        frame_bytes = self.count_frame_bytes(payload_bits, graph.slot_count)
        is_sending = sent_mask.max(-1, keepdims=True) > 0.5
        in_range = keep_mask = jnp.ones(sent_mask.shape, bool)
        busy_time_slots = is_sending[..., 0]
        if noise is not None:
            if noise.fading is not None:
                hops = np.maximum(graph.hops, graph.incoming_hops)
                in_range &= (hops if distances is None else distances) <= self.max_distance
                if distances is not None:
                    keep_mask = noise.fading >= (distances / self.max_distance) ** PATH_LOSS_EXPONENT
            time_slots = 1 + jnp.floor(noise.time_slot * self.count_time_slots(frame_bytes))
            time_slots = jnp.where(is_sending, time_slots, -time_slots)
            is_audible = in_range & graph.reverse_edges().get_active_edges(active_mask)
            heard_time_slots = jnp.where(is_audible, graph.gather_reverse_edges(time_slots), 0)
            is_alone, busy_time_slots = _resolve_collisions(heard_time_slots, time_slots)
            keep_mask &= in_range & is_alone
        frame_count = is_sending.sum((-2, -1), dtype=float)
        stats = {
            "frames": frame_count,
            "bytes": frame_bytes * frame_count,
            "load": busy_time_slots.sum(-1) * self.compute_airtime(frame_bytes) / self.step_seconds,
            "senders": graph.get_active_edges(active_mask).any(-1).sum(-1, dtype=float) / self.round_count,
        }
        return Reception(in_range, keep_mask, stats)


def _resolve_collisions(
    heard: Float[Array, "... slot"], own: Float[Array, "... 1"]
) -> tuple[Bool[Array, "... slot"], Float[Array, "..."]]:
    """Return which `heard` time slots no other frame uses, and how many are busy.

    Time slots count from 1. That of an agent which does not send is negated: whether its frame would have
    arrived decides whether its closed gate gets a gradient. 0 marks a peer that cannot be heard.
    """
    time_slots = jnp.concatenate([heard, own], -1)
    frame_counts = sum(
        (abs(time_slots) == column[..., None]).astype(float) for column in jnp.unstack(time_slots, axis=-1)
    )
    is_frame = time_slots > 0
    return jnp.equal(frame_counts, is_frame)[..., :-1], (is_frame / jnp.maximum(frame_counts, 1)).sum(-1)
