"""For every registered method, information crosses agents only through metered messages."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fixtures.policies import ENV_COUNT, STEP_COUNT, PolicyFixture, get_changed_mask
from fixtures.tasks import MULTI_EXCHANGE_METHODS, REQUEST_METHODS, SILENT_METHODS, make_line_graph
from numpy.testing import assert_allclose, assert_array_equal

from reticent.agents.exchange import Exchange
from reticent.agents.history_exchange import PeerHistoryExchange
from reticent.agents.peer_history import PeerHistory
from reticent.agents.ranges import AdaptiveRangeExchange
from reticent.agents.routers import Ports
from reticent.agents.stage import Cue
from reticent.channel.channel import Channel
from reticent.channel.messages import Messages
from reticent.config.methods import METHODS

PORTS = "ndq", "ddcl", "expocomm"


@pytest.mark.parametrize("method", METHODS)
def test_peer_observation_changes_no_action_or_gate_when_all_messages_are_lost(method):
    before, after = PolicyFixture(method, loss=1.0).run_with_perturbation(slice(None), 0)
    assert get_changed_mask(before, after)[:, :, 0].any()
    assert not get_changed_mask(before, after)[:, :, 1:].any()
    for expected, actual in zip(before.exchange_outputs, after.exchange_outputs, strict=True):
        assert_array_equal(actual.route.edge_probs[:, :, 1:], expected.route.edge_probs[:, :, 1:])
        assert_array_equal(actual.route.edge_mask[:, :, 1:], expected.route.edge_mask[:, :, 1:])
        assert (expected.comm_cost.bits.sum() > 0) == (method not in SILENT_METHODS)


@pytest.mark.parametrize("method", [name for name in METHODS if name not in SILENT_METHODS])
def test_perturbation_affects_only_agents_reachable_through_open_edges(method):
    before, after = PolicyFixture(method).run_with_perturbation(0, 0)
    reachable_mask = np.broadcast_to(np.arange(4) == 0, (ENV_COUNT, 4))
    for output, perturbed_output in zip(before.exchange_outputs, after.exchange_outputs, strict=True):
        edge_mask = np.maximum(output.route.edge_mask, perturbed_output.route.edge_mask)[0] > 0
        if method in REQUEST_METHODS:
            edge_mask = edge_mask.mT
        receiver_mask = (reachable_mask[..., None] & edge_mask).any(-2)
        if output.route.receive_scale is not None:
            receiver_mask = receiver_mask & (output.route.receive_scale[0, ..., 0] > 0)
        reachable_mask = reachable_mask | receiver_mask
    affected_mask = get_changed_mask(before, after)[0]
    assert affected_mask[:, 1:].any()
    expected = affected_mask & reachable_mask if method in MULTI_EXCHANGE_METHODS else reachable_mask
    assert_array_equal(affected_mask, expected)


@pytest.mark.parametrize("method", METHODS)
def test_perturbation_propagates_one_hop_per_exchange_on_a_line(method):
    before, after = PolicyFixture(method, make_line_graph(5), range=1, sparsity=1).run_with_perturbation(2, 4)
    # CommFormer's actions reach only later agents, of which the perturbed agent has none.
    min_hops = max_hops = 0 if method in SILENT_METHODS else 1
    if method == "expocomm":
        min_hops = 0  # An agent sends to one of its two neighbors.
    if method == "magic":
        min_hops, max_hops = 2, 3  # The scheduling exchange may or may not change a gate.
    affected_by_distance = get_changed_mask(before, after)[2].any(0)[::-1]
    assert affected_by_distance[: min_hops + 1].all()
    assert not affected_by_distance[max_hops + 1 :].any()


@pytest.mark.parametrize("method", METHODS)
def test_episode_reset_clears_policy_and_channel_state(method):
    is_first = (np.arange(STEP_COUNT) == 3)[:, None, None]
    fixture = PolicyFixture(method, delay=1, inbox="cache" if method == "send-on-change" else "latest")
    with_reset = fixture.run_with_perturbation(slice(3), slice(None), is_first)
    without_reset = fixture.run_with_perturbation(slice(3), slice(None), np.zeros_like(is_first))
    assert not get_changed_mask(*with_reset)[3:].any()
    assert get_changed_mask(*without_reset)[3:].any()


@pytest.mark.parametrize("method", MULTI_EXCHANGE_METHODS)
def test_agent_output_depends_on_peers_only_through_its_inboxes(method, monkeypatch):
    fixture = PolicyFixture(method)
    expected = fixture.run_policy(fixture.observation)
    channels = [exchange.channel for exchange in fixture.policy.exchanges]
    inboxes = dict(zip(channels, [output.inbox for output in expected.exchange_outputs], strict=True))
    original_send = Channel.send

    def send_recorded_inbox(channel, state, *args, **kwargs):
        _, _, send_stats = original_send(channel, state, *args, **kwargs)
        return state, inboxes[channel], send_stats

    monkeypatch.setattr(Channel, "send", send_recorded_inbox)
    perturbed_observation = np.where(np.arange(4)[:, None] == 2, fixture.observation, -fixture.observation)
    actual = jax.jit(lambda: fixture.run_policy_uncompiled(perturbed_observation))()
    assert_allclose(actual.actions.log_probs[:, :, 2], expected.actions.log_probs[:, :, 2], atol=1e-5)
    for output, expected_output in zip(actual.exchange_outputs, expected.exchange_outputs, strict=True):
        assert_array_equal(output.route.edge_mask[:, :, 2], expected_output.route.edge_mask[:, :, 2])


@pytest.mark.parametrize(
    "method", [name for name in METHODS if name not in (*MULTI_EXCHANGE_METHODS, *PORTS, "send-on-change")]
)
def test_per_agent_reference_matches_batched_policy(method):
    fixture = PolicyFixture(method)
    policy = fixture.policy
    batched_output = fixture.run_policy(fixture.observation)
    stage, gru = policy.stages
    stage_noise = fixture.noise.stages[0]
    range_policy = peer_history = None
    if isinstance(stage, PeerHistoryExchange):
        peer_history = PeerHistory.create(4)
        stage = stage.exchange
    if isinstance(stage, AdaptiveRangeExchange):
        range_policy = stage.policy
        stage_noise, range_noise = stage_noise
        stage = stage.exchange

    def encode_observation(agent):
        # At the fixture's budget of 0.5, the budget embedding's coefficient 2 * budget - 1 is 0.
        return jax.nn.relu(policy.encoder(fixture.observation[0, 0, agent]))

    def compute_outbox(agent):
        ports = Ports(jnp.arange(4) != agent, jnp.ones(4), jnp.zeros((4, 0)), peer_history)
        features = encode_observation(agent)
        cue = Cue(jnp.array(0.5))
        draw = None
        if range_policy is not None:
            previous_aggregated = jnp.zeros((1, len(stage.message_weight)))
            distribution = range_policy(
                (fixture.observation[0, 0, agent] if range_policy.reads_observation else features)[None],
                previous_aggregated,
                jnp.ones(1, bool),
                cue,
            )
            draw = distribution.sample_inverse_cdf(range_noise[0, 0, agent])[0]
        router_noise = jax.tree.map(lambda noise: noise[0, 0, agent], stage_noise.router)
        route = stage.router.route(features, ports, cue, router_noise, draw)
        payload = stage.message_encoder(features, fixture.observation[0, 0, agent], ports)[0]
        receive_scale = 1 if route.receive_scale is None else route.receive_scale[0]
        return payload, route.edge_mask.ravel() * ports.live, receive_scale

    def apply_stage(agent):
        features = encode_observation(agent)
        if not isinstance(stage, Exchange):
            return jax.nn.relu(stage.layer(features))
        if method == "dppo":
            return jax.nn.relu(stage.self_layer(features))
        outboxes = [compute_outbox(sender) for sender in range(4)]
        payloads, edge_mask, receive_scales = [jnp.array(field) for field in zip(*outboxes, strict=True)]
        inbox_mask = edge_mask[agent] if method in REQUEST_METHODS else edge_mask[:, agent]
        inbox = Messages(payloads * inbox_mask[:, None], inbox_mask)
        aggregated = receive_scales[agent] * stage.aggregator(features, inbox)
        return jax.nn.relu(stage.self_layer(features) + aggregated @ stage.message_weight)

    for agent in range(4):
        features = apply_stage(agent)
        # The GRU's initial state is 0, so its reset gate and recurrent weights have no effect.
        _, update, candidate = [layer(features) for layer in gru.input_layers]
        features += (1 - jax.nn.sigmoid(update)) * jnp.tanh(candidate)
        expected = policy.head(features, None).log_probs
        assert_allclose(batched_output.actions.log_probs[0, 0, agent], expected, atol=1e-5)


@pytest.mark.parametrize("method", METHODS)
def test_meter_counts_sent_messages_and_not_probabilities(method):
    fixture = PolicyFixture(method)
    policy_output = fixture.run_policy(fixture.observation)
    open_edge_count = np.zeros((STEP_COUNT, ENV_COUNT))
    if method not in SILENT_METHODS:
        for output in policy_output.exchange_outputs:
            open_edge_count += (np.asarray(output.route.edge_mask) * (1 - np.eye(4))).sum((-2, -1))
    messages_per_edge = 2 if method == "i2c" else 1
    assert_array_equal(policy_output.charge().messages, messages_per_edge * open_edge_count)
    if method not in ("commformer", "ddcl"):
        payload_size = 16 + 4 if method == "tarmac" else 4
        bits_per_edge = 1 + 32 * 2 if method in REQUEST_METHODS else 32 * payload_size
        assert_array_equal(policy_output.charge().bits, bits_per_edge * open_edge_count)
