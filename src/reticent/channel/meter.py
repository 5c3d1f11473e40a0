"""The meter of communication cost. A message that is lost or ignored still counts as sent."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from reticent.graph import Graph

FLOAT_BITS = 32
REQUEST_BITS = 1
"""The size of a message with an empty payload."""
COST_GROWTH = 0.1
"""The exponent of the range cost, per hop."""


class CommCost(eqx.Module):
    """The cost of communication, summed over agents.

    Attributes:
        messages: The number of messages sent.
        bits: The payload bits sent, counted once for each hop.
    """

    messages: Float[Array, "..."]
    bits: Float[Array, "..."]

    def __add__(self, other: "CommCost") -> "CommCost":
        return CommCost(self.messages + other.messages, self.bits + other.bits)


class SendStats(eqx.Module):
    """The meter's reading for one outbox. Every count includes each copy of a repeated message.

    Attributes:
        sent_mask: 1 on the edges that a message was sent on, whether or not it arrived.
        sent_counts: The number of metered messages on each edge. A radio's peers out of range have none.
        comm_cost: The cost of the sent messages.
        delivered: The number of messages that arrived.
        withheld: The number of messages that exceeded the cap, and so were never sent.
        radio_stats: The radio's readings. Empty on links.
    """

    sent_mask: Float[Array, "... agent slot"]
    sent_counts: Float[Array, "... agent slot"]
    comm_cost: CommCost
    delivered: Float[Array, "..."]
    withheld: Float[Array, "..."]
    radio_stats: dict[str, Float[Array, "..."]] = eqx.field(default_factory=dict)

    @property
    def message_counts(self) -> dict[str, Float[Array, "..."]]:
        """The three counts, by metric name."""
        return {"sent": self.comm_cost.messages, "delivered": self.delivered, "withheld": self.withheld}


def compute_comm_cost(
    sent_counts: Float[Array, "... agent slot"], hops: np.ndarray | Array, message_bits: int | Array
) -> CommCost:
    """Sum messages and bits over all edges.

    Args:
        sent_counts: The number of messages sent on each edge.
        hops: The path length of each edge.
        message_bits: The size of one message, or of each edge's.
    """
    return CommCost(sent_counts.sum((-2, -1)), (sent_counts * (hops * message_bits)).sum((-2, -1)))


def compute_range_cost(ranges: Array) -> Array:
    """Compute exp(0.1 * `ranges`) - 1, the cost per step of a range in hops."""
    return jnp.expm1(COST_GROWTH * ranges)


def make_range_cost_table(range_count: int) -> Float[np.ndarray, " range"]:
    """Tabulate the range cost of 0 to `range_count` - 1 hops, in float64 and outside any trace."""
    return np.expm1(COST_GROWTH * np.arange(range_count))


def count_active_edges(graph: Graph, active_mask: Bool[Array, "... agent"]) -> Float[Array, "..."]:
    """Count the directed edges of `graph` with both agents in `active_mask`: the denominator of usage."""
    return graph.get_active_edges(active_mask).sum((-2, -1), dtype=float)
