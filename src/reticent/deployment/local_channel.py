"""The graph and the channel of an agent that runs alone.

Data that would go to another agent becomes a named output, and data that would come back a named input.
"""

import dataclasses
from dataclasses import dataclass, field

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from reticent.channel.channel import Channel, ChannelNoise, ChannelState
from reticent.channel.messages import Messages
from reticent.channel.meter import SendStats
from reticent.graph import Graph


@dataclass(frozen=True, eq=False)
class LocalGraph(Graph):
    """One agent's row of a neighbor table.

    Attributes:
        local_incoming_hops: The row of `Graph.incoming_hops`, which other rows would otherwise provide.
        inputs: The step's inputs. `peers_present` and `peers_arrived` are all that is known of the peers.
    """

    local_incoming_hops: np.ndarray
    inputs: dict[str, Array]

    @staticmethod
    def from_row(graph: Graph, agent_index: int, inputs: dict[str, Array]) -> "LocalGraph":
        """Take row `agent_index` of `graph`, with the step's `inputs`."""
        row = slice(agent_index, agent_index + 1)
        return LocalGraph(
            graph.peer[row], graph.reverse_slot[row], graph.hops[row], graph.incoming_hops[row], inputs
        )

    @property
    def incoming_hops(self) -> np.ndarray:
        return self.local_incoming_hops

    def reverse_edges(self) -> "LocalGraph":
        return dataclasses.replace(self, hops=self.local_incoming_hops, local_incoming_hops=self.hops)

    def get_active_edges(self, active_mask: Array) -> Array:
        return active_mask[..., None] & self.inputs["peers_present"] & (self.hops > 0)

    def get_continuing_peers(self, continuing_mask: Array) -> Array:
        peer_continuing_mask = self.inputs["peers_present"] & ~self.inputs["peers_arrived"]
        return jnp.broadcast_to(peer_continuing_mask, (*continuing_mask.shape[:-1], self.slot_count))


@dataclass(frozen=True, eq=False)
class ExternalChannel(Channel):
    """A channel whose network is outside the program. It handles one step of one environment.

    Attributes:
        inputs: The step's inputs. Send K of the step reads `open_K`, `received_K` and `inbox_K`. They are
            absent in the first trace, which finds their shapes.
        outboxes: The outboxes sent so far. All channels of a policy append to the same list.
    """

    inputs: dict[str, Array] = field(default_factory=dict)
    outboxes: list[Messages] = field(default_factory=list)

    def send(
        self,
        state: ChannelState,
        outbox: Messages,
        active_mask: Array,
        is_first: Array,
        noise: ChannelNoise | None = None,
        hops: Array | None = None,
        priority: Array | None = None,
        distances: Array | None = None,
    ) -> tuple[ChannelState, Messages, SendStats]:
        """Send, but take the sent mask from `open_K`, so that later calls do not recompute the router."""
        send_index = len(self.outboxes)
        state, inbox, stats = super().send(state, outbox, active_mask, is_first, noise, hops, priority)
        sent_mask = self.inputs.get(f"open_{send_index}", stats.sent_mask).reshape(stats.sent_mask.shape)
        return state, inbox, dataclasses.replace(stats, sent_mask=sent_mask)

    def transmit(self, outbox: Messages) -> Messages:
        """Record `outbox`, and return the inbox from the step's inputs."""
        send_index = len(self.outboxes)
        self.outboxes.append(outbox)
        mask = self.inputs.get(f"received_{send_index}", outbox.mask).reshape(outbox.mask.shape)
        empty_payload = jnp.zeros((self.graph.slot_count, outbox.payload.shape[-1]))
        payload = self.inputs.get(f"inbox_{send_index}", empty_payload)
        return Messages(payload[None, None, None], mask)
