"""Delivery and metering under each built-in link model, against values computed by hand."""

import jax.numpy as jnp
import numpy as np
import pytest
from fixtures.tasks import make_line_graph
from numpy.testing import assert_array_equal
from pytest import approx

from reticent.channel.channel import Channel
from reticent.channel.link_models import Delay, HoldLatest, PacketLoss
from reticent.channel.messages import Messages
from reticent.channel.meter import count_active_edges
from reticent.graph import Graph


def send_outbox(channel, outbox, loss_noise=None, hops=None, priority=None):
    """Send `outbox` from the initial state, with all agents active. Return the inbox and the statistics."""
    active_mask = np.ones(outbox.mask.shape[:-1], bool)
    noise = None if loss_noise is None else {PacketLoss.state_key: loss_noise}
    return channel.send(channel.init_state(1, 1), outbox, active_mask, ~active_mask, noise, hops, priority)[
        1:
    ]


def send_tagged_messages(channel, edge_mask, active_mask=None, is_first=None, loss_noise=None):
    """Send the payload 10 t + i + 1 from agent i at step t, in one environment.

    Returns:
        The received payloads by (time, agent, slot), with 0 where there is none, and the cost.
    """
    step_count, agent_count, _ = edge_mask.shape
    tags = 10.0 * np.arange(step_count)[:, None] + np.arange(agent_count) + 1
    outbox = Messages(jnp.array(tags[:, None, :, None, None]), jnp.array(edge_mask[:, None], float))
    active_mask = np.ones(tags.shape, bool) if active_mask is None else active_mask
    is_first = np.zeros(tags.shape, bool) if is_first is None else is_first
    noise = None if loss_noise is None else {PacketLoss.state_key: loss_noise}
    _, inbox, stats = channel.send(
        channel.init_state(1, 1), outbox, active_mask[:, None], is_first[:, None], noise
    )
    return np.asarray(inbox.payload[..., 0] * inbox.mask)[:, 0], stats.comm_cost


def test_one_broadcast_uses_3_of_12_edges_and_skips_its_sender():
    graph = Graph.complete(4)
    edge_mask = np.zeros((1, 4, 4))
    edge_mask[0, 2] = 1
    received, cost = send_tagged_messages(Channel(graph), edge_mask)
    assert cost.messages.item() == 3
    assert count_active_edges(graph, jnp.ones(4, bool)) == 12
    assert cost.bits.item() == 3 * 32
    assert_array_equal(received[0].sum(-1), [3, 3, 0, 3])


def test_inactive_agent_neither_sends_nor_receives_nor_counts_in_the_usage_denominator():
    graph = Graph.complete(4)
    active_mask = np.array([[True, False, True, True]])
    received, cost = send_tagged_messages(Channel(graph), np.ones((1, 4, 4)), active_mask)
    assert cost.messages.item() == count_active_edges(graph, jnp.array(active_mask[0])) == 6
    assert not received[0, 1].any()
    assert not received[0, :, 1].any()


def test_lost_messages_are_metered():
    channel = Channel(Graph.complete(4), (PacketLoss(1.0),))
    received, cost = send_tagged_messages(channel, np.ones((1, 4, 4)), loss_noise=jnp.zeros((1, 1, 4, 4)))
    assert not received.any()
    assert cost.messages.item() == 12


def test_bits_and_loss_apply_per_hop(rng):
    channel = Channel(make_line_graph(3, 2), (PacketLoss(0.3),))
    step_count = 4000
    loss_noise = rng.random((step_count, 1, 3, 4))
    received, cost = send_tagged_messages(channel, np.ones((step_count, 3, 4)), loss_noise=loss_noise)
    assert cost.bits[0].item() == 32 * (4 * 1 + 2 * 2)
    assert (received[:, 0, ::3] > 0).mean(0) == approx([0.7, 0.49], abs=0.03)


def test_delay_applies_per_hop():
    received, _ = send_tagged_messages(Channel(make_line_graph(3, 2), (Delay(1),)), np.ones((4, 3, 4)))
    assert_array_equal(received[:, 0, ::3], [[0, 0], [2, 0], [12, 3], [22, 13]])


def test_send_drops_delayed_messages_when_receiver_slot_is_reused():
    is_first = np.zeros((5, 2), bool)
    is_first[2, 0] = True
    channel = Channel(Graph.complete(2), (Delay(2),))
    received, _ = send_tagged_messages(channel, np.ones((5, 2, 2)), is_first=is_first)
    assert_array_equal(received[:, 0, 1], [0, 0, 0, 0, 22])


@pytest.mark.parametrize("replaced_agent", [0, 1])
def test_latest_message_is_held_until_either_agent_is_replaced(replaced_agent):
    edge_mask = np.zeros((6, 2, 2))
    edge_mask[[0, 2], 1, 0] = 1
    is_first = np.zeros((6, 2), bool)
    is_first[4, replaced_agent] = True
    received, cost = send_tagged_messages(
        Channel(Graph.complete(2), (HoldLatest(),)), edge_mask, is_first=is_first
    )
    assert_array_equal(received[:, 0, 1], [2, 2, 22, 22, 0, 0])
    assert cost.messages.sum() == 2


def test_delay_uses_the_hop_count_at_send_time_when_agents_move():
    channel = Channel(Graph.complete(2, 3), (Delay(1),))
    payload = jnp.arange(1.0, 7).reshape(6, 1, 1, 1, 1) * jnp.ones((2, 1, 1))
    hops = np.array([3, 1, 3, 1, 1, 1]).reshape(6, 1, 1, 1) * np.ones((2, 2), int)
    inbox, stats = send_outbox(channel, Messages(payload, jnp.ones((6, 1, 2, 2))), hops=hops)
    # Messages 3 and 5 are due in the same step, and the newer one is delivered.
    assert (inbox.payload[..., 0] * inbox.mask)[:, 0, 1, 0].tolist() == [0, 0, 2, 1, 4, 5]
    assert stats.comm_cost.bits[:, 0].tolist() == [192, 64, 192, 64, 64, 64]
    assert stats.delivered[:, 0].tolist() == [0, 0, 2, 2, 2, 2]


@pytest.mark.parametrize("burst_length", [1, 5])
def test_burst_loss_keeps_the_loss_rate_and_lengthens_outages(rng, burst_length):
    channel = Channel(Graph.complete(2), (PacketLoss(0.2, burst_length),))
    step_count = 40_000
    loss_noise = rng.random((step_count, 1, 2, 2), np.float32)
    received, _ = send_tagged_messages(channel, np.ones((step_count, 2, 2)), loss_noise=loss_noise)
    is_lost = received[:, 0, 1] == 0
    outage_count = (np.diff(is_lost.astype(int)) == 1).sum()
    assert is_lost.mean() == approx(0.2, rel=0.06)
    # An outage ends when the edge resamples and the new sample is a success.
    assert is_lost.sum() / outage_count == approx(burst_length / 0.8, rel=0.06)


@pytest.mark.parametrize(("burst_length", "expected_miss_rate"), [(1, 0.5**3), (2, 0.5)])
def test_every_copy_is_metered_and_copies_are_independent_except_in_a_burst(
    rng, burst_length, expected_miss_rate
):
    channel = Channel(Graph.complete(2), (PacketLoss(0.5, burst_length),), copies=3)
    outbox = Messages(jnp.ones((9000, 1, 2, 1, 1)), jnp.ones((9000, 1, 2, 2)))
    inbox, stats = send_outbox(channel, outbox, rng.random((9000, 1, 2, 2), np.float32))
    assert (stats.comm_cost.messages == 6).all()
    assert (stats.comm_cost.bits == 6 * 32).all()
    assert stats.delivered.mean() / 6 == approx(0.5, abs=0.015)
    assert 1 - inbox.mask.sum() / 18_000 == approx(expected_miss_rate, abs=0.015)


def test_cap_sends_and_meters_only_the_messages_of_highest_priority():
    edge_mask = jnp.array([[1.0, 1, 1, 1], [0, 0, 0, 1], [1, 1, 1, 1], [0, 0, 0, 0]])[None, None]
    priority = jnp.array([[9.0, 1, 3, 2], [9, 9, 9, 0], [5, 5, 5, 5], [1, 1, 1, 1]])[None, None]
    outbox = Messages(jnp.ones((1, 1, 4, 1, 1)), edge_mask)
    _, stats = send_outbox(Channel(Graph.complete(4), cap=2), outbox, priority=priority)
    assert_array_equal(stats.sent_mask[0, 0], [[0, 0, 1, 1], [0, 0, 0, 1], [1, 1, 0, 0], [0, 0, 0, 0]])
    counts = {name: count.item() for name, count in stats.message_counts.items()}
    assert counts == {"sent": 5, "delivered": 5, "withheld": 2}
