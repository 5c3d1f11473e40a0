import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fixtures.policies import PolicyFixture, get_changed_mask
from fixtures.tasks import RANGE_METHODS, OneBitTask, make_line_graph, make_method_inputs
from numpy.testing import assert_allclose, assert_array_equal

from reticent import UsageError
from reticent.channel.channel import Channel
from reticent.channel.link_models import Jitter, LinkLoss
from reticent.channel.messages import Messages
from reticent.channel.radio import Radio
from reticent.config.channel import RADIO_PROFILES, RadioProfile
from reticent.config.methods import METHODS
from reticent.config.run import RunConfig
from reticent.graph import Graph

LINK_METHOD_PARAMS = [
    pytest.param(name, marks=[] if name in ("dial", "send-on-change", "i2c") else [pytest.mark.slow])
    for name in METHODS
    if name not in (*RANGE_METHODS, "silent")
]
ONE_SECOND_FRAMES = RadioProfile(bitrate=64, header_bytes=4, preamble_seconds=0)
"""With a payload of one float."""


def send_messages(channel, edge_mask, distances=None):
    """Send each step's index on `edge_mask`, of shape (time, agent, slot), in one environment."""
    step_count, agent_count, _ = edge_mask.shape
    payload = np.broadcast_to(np.arange(step_count, dtype=np.float32), (1, agent_count, 1, 1, step_count))
    outbox = Messages(jnp.moveaxis(payload, -1, 0), jnp.asarray(edge_mask[:, None], float))
    active_mask = jnp.ones((step_count, 1, agent_count), bool)

    @jax.jit
    def send():
        noise = jax.tree.map(lambda leaf: leaf[:, None], channel.sample_noise(jax.random.key(0), step_count))
        state = channel.init_state(1, 1)
        return channel.send(state, outbox, active_mask, ~active_mask, noise, distances=distances)[1:]

    return jax.device_get(send())


@pytest.mark.parametrize(
    ("profile", "expected_microseconds"),
    [("its-g5", 40 + 84 * 8 / 6), ("wifi", 20 + 68 * 8 / 6), ("low-rate", 192 + 15 * 32)],
)
def test_airtime_of_four_payload_bytes(profile, expected_microseconds):
    radio = Radio(RADIO_PROFILES[profile], 0.1)
    frame_bytes = radio.count_frame_bytes(payload_bits=30, peer_count=9)
    assert 1e6 * radio.compute_airtime(frame_bytes) == pytest.approx(expected_microseconds)
    assert radio.count_time_slots(frame_bytes) == 100_000 // expected_microseconds


@pytest.mark.parametrize(("agent_count", "time_slots", "rate"), [(10, 10, 1.0), (6, 4, 0.4), (3, 1, 0.3)])
def test_delivery_and_load_match_slotted_aloha(agent_count, time_slots, rate, rng, careful_compiler):
    channel = Channel(Graph.complete(agent_count), radio=Radio(ONE_SECOND_FRAMES, time_slots))
    # Each sender opens only the link to the next agent, and the frame goes to all.
    is_sending = rng.random((25_000 // round(rate * agent_count), agent_count, 1)) < rate
    _, stats = send_messages(channel, is_sending * np.roll(np.eye(agent_count), 1, 1))
    delivery_rate = stats.delivered.sum() / stats.comm_cost.messages.sum()
    assert delivery_rate == pytest.approx((1 - rate / time_slots) ** (agent_count - 1), rel=0.02)
    expected_load = 1 - (1 - rate / time_slots) ** agent_count
    assert stats.radio_stats["load"].mean() / agent_count == pytest.approx(expected_load, rel=0.02)
    frame_counts = is_sending.sum(1)
    assert_array_equal(stats.radio_stats["frames"], frame_counts)
    assert_array_equal(stats.radio_stats["bytes"], 8 * frame_counts)
    assert_array_equal(stats.comm_cost.bits, 32 * frame_counts)
    assert_array_equal(stats.comm_cost.messages, (agent_count - 1) * frame_counts)


@pytest.mark.parametrize(("time_slots", "expected"), [(1, 0), (10**6, 3)])
def test_closed_gate_has_the_gradient_of_the_frame_that_it_would_deliver(time_slots, expected):
    channel = Channel(Graph.complete(4), radio=Radio(ONE_SECOND_FRAMES, time_slots))
    noise = jax.tree.map(lambda leaf: leaf[:, None], channel.sample_noise(jax.random.key(0), 1))
    active_mask = jnp.ones((1, 1, 4), bool)

    def count_delivered(gates):
        outbox = Messages(jnp.ones((1, 1, 4, 1, 1)), jnp.broadcast_to(gates[:, None], (1, 1, 4, 4)))
        return channel.send({}, outbox, active_mask, ~active_mask, noise)[1].mask.sum()

    assert jax.jit(jax.grad(count_delivered))(jnp.array([1.0, 0, 0, 0])).tolist() == [3, *[expected] * 3]


def test_hidden_terminals_collide_and_a_sender_cannot_receive():
    graph = make_line_graph(4)
    senders = np.array([[1, 0, 1, 0], [1, 1, 0, 0], [1, 0, 0, 1]])
    inbox, _ = send_messages(
        Channel(graph, radio=Radio(ONE_SECOND_FRAMES, 1)), senders[..., None] * graph.hops
    )
    assert_array_equal(inbox.mask[:, 0].sum(-1), [[0, 0, 0, 1], [0, 0, 1, 0], [0, 1, 1, 0]])


def test_loss_grows_with_distance_and_the_sender_cannot_tell():
    positions = np.array([0, 1, 1.8, 2.5])
    channel = Channel(Graph.complete(4), radio=Radio(ONE_SECOND_FRAMES, 10, max_distance=2))
    edge_mask = np.broadcast_to(np.eye(4)[0, :, None], (20_000, 4, 4))
    inbox, stats = send_messages(channel, edge_mask, abs(positions - positions[:, None]))
    assert_allclose(inbox.mask[:, 0, 1:, 0].mean(0), [1 - 0.5**4, 1 - 0.9**4, 0], atol=0.01)
    assert (stats.sent_mask[:, 0, 0] == [0, 1, 1, 1]).all()
    assert (stats.comm_cost.messages == 2).all()


def test_jitter_delays_each_message_by_a_uniform_number_of_steps():
    step_index = np.arange(12_000)
    edge_mask = np.broadcast_to((step_index % 4 == 0)[:, None, None], (12_000, 2, 2))
    inbox, stats = send_messages(Channel(Graph.complete(2), (Jitter(2),)), edge_mask)
    latency = (step_index - inbox.payload[:, 0, 1, 0, 0])[inbox.mask[:, 0, 1, 0] > 0]
    assert_allclose(np.bincount(latency.astype(int)) / 3000, [1 / 3] * 3, atol=0.03)
    assert stats.delivered.sum() == stats.comm_cost.messages.sum()


def test_link_loss_affects_only_its_directed_link():
    channel = Channel(Graph.complete(3), (LinkLoss([[0, 1, 0.25], [2, 0, 1]]),))
    inbox, _ = send_messages(channel, np.ones((10_000, 3, 3)))
    assert_allclose(inbox.mask[:, 0].mean(0).T, [[0, 0.75, 1], [1, 0, 1], [0, 1, 0]], atol=0.015)


@pytest.mark.parametrize("method", LINK_METHOD_PARAMS)
def test_agent_learns_of_collisions_only_through_its_inbox(method):
    fixture = PolicyFixture(method, channel="radio", step_seconds=0.0015)
    before = fixture.run_policy(fixture.observation)

    def resample_time_slots(path, leaf):
        return (7 * leaf) % 1 if "time_slot" in jax.tree_util.keystr(path) else leaf

    fixture.noise = jax.tree.map_with_path(resample_time_slots, fixture.noise)
    after = jax.jit(lambda observation: fixture.run_policy_uncompiled(observation))(fixture.observation)
    has_other_inbox = np.zeros(fixture.observation.shape[:-1], bool)
    for first, second in zip(before.exchange_outputs, after.exchange_outputs, strict=True):
        payload_differs = ((first.inbox.payload != second.inbox.payload).any(-1) * first.inbox.mask).any(-1)
        has_other_inbox |= payload_differs | (first.inbox.mask != second.inbox.mask).any(-1)
    is_affected = np.logical_or.accumulate(has_other_inbox)
    assert get_changed_mask(before, after).any() and not is_affected.all()
    assert not get_changed_mask(before, after)[~is_affected].any()


@pytest.mark.parametrize("method", ["dial", "random", "lagrangian", "periodic", "send-on-change"])
def test_gate_makes_one_decision_for_each_sender(method):
    fixture = PolicyFixture(method, channel="radio")
    output = fixture.run_policy(fixture.observation)
    open_counts = (output.exchange_outputs[0].route.edge_mask * (1 - np.eye(4))).sum(-1)
    assert set(np.unique(open_counts)) == {0, 3}
    frame_count = float(output.get_radio_stats()["frames"].sum())
    assert frame_count == open_counts.sum() / 3
    assert float(output.count_expected_messages().sum()) == pytest.approx(frame_count, rel=0.15)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"bitrate": 1000}, "bitrate=1000.0 has no effect without --channel radio"),
        ({"channel": "radio", "cap": 2}, "cap must be 0 on a radio"),
        ({"channel": "radio", "copies": 2}, "copies must be 1 on a radio"),
        ({"channel": "radio", "addressed": True}, "addressed must be False on a radio"),
        ({"channel": "radio", "method": "acr"}, "is for link methods"),
        ({"link_loss": [[0, 1, 2]]}, "link_loss must list"),
        ({"link_model": "model.py"}, "link_model must be FILE.py:CLASS"),
    ],
)
def test_impossible_settings_are_refused_by_name(settings, expected):
    with pytest.raises(UsageError, match=expected):
        RunConfig.resolve({"task": "vote"} | settings)


def test_frame_longer_than_a_step_and_unknown_link_are_refused():
    # 80 + 16 bytes at 6 Mbit/s, and the preamble.
    with pytest.raises(UsageError, match=r"96 bytes takes 0.000168 s .* step_seconds=0.0001\."):
        PolicyFixture("broadcast", channel="radio", step_seconds=1e-4)
    with pytest.raises(UsageError, match="from 0 to 2"):
        make_method_inputs(OneBitTask(), "broadcast", link_loss=[[0, 2, 0.5]])


def test_link_model_from_a_file_is_applied(tmp_path):
    (tmp_path / "models.py").write_text(
        "from reticent.parts import AbstractLinkModel\n"
        "class Deaf(AbstractLinkModel):\n"
        "    def apply(self, state, traffic, context, noise):\n"
        "        return state, traffic.drop_messages(context.graph.peer != 0)\n"
    )
    fixture = PolicyFixture("broadcast", link_model=f"{tmp_path}/models.py:Deaf")
    inbox = fixture.run_policy(fixture.observation).exchange_outputs[0].inbox
    assert (inbox.mask.sum(-1) == np.array([0, 3, 3, 3])).all()
