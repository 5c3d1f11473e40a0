"""NDQ, DDCL, ExpoComm and the dial's learned bit widths on four agents, against hand arithmetic."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest
from fixtures.policies import ENV_COUNT, STEP_COUNT, PolicyFixture, get_changed_mask
from numpy.testing import assert_allclose, assert_array_equal

import reticent
from reticent.agents.layers import Linear
from reticent.agents.routers import Ports
from reticent.channel.messages import count_code_bits
from reticent.graph import Graph
from reticent.methods.expocomm import select_exponential_peer
from reticent.methods.message_penalty import estimate_code_bits


def set_constant_layer(fixture, get_layer, values):
    """Make the linear layer that `get_layer` selects from the first stage output `values`."""
    layer = get_layer(fixture.policy.stages[0])
    constant = Linear(np.zeros_like(layer.weight), np.float32(values).ravel())
    fixture.policy = eqx.tree_at(lambda policy: get_layer(policy.stages[0]), fixture.policy, constant)


def get_encoder_layer(stage):
    return stage.exchange.message_encoder.layers[0]


def test_code_lengths_are_those_of_a_complete_prefix_code():
    lengths = count_code_bits(jnp.array([[0.0], [1], [-1], [2], [-3], [4], [-7], [8]]))
    assert_array_equal(lengths, [1, 3, 3, 5, 5, 7, 7, 9])
    # Kraft's sum over |k| < 2^10 lacks only the longer codes' 2^-11.
    all_lengths = count_code_bits(jnp.arange(-1023.0, 1024)[:, None])
    assert np.sum(0.5 ** np.float64(all_lengths)) == 1 - 2**-11


def test_ddcl_meters_the_code_of_each_integer_on_each_edge():
    fixture = PolicyFixture("ddcl", message=4)
    set_constant_layer(fixture, get_encoder_layer, [0, 1, -3, 4])
    cost = fixture.run_policy(fixture.observation).charge()
    assert_array_equal(cost.messages, 12)
    assert_array_equal(cost.bits, 12 * (1 + 3 + 5 + 7))


def test_ddcl_error_is_uniform_whatever_the_value():
    fixture = PolicyFixture("ddcl", message=4)
    values = [0, 0.3, -1.5, 7.9]
    set_constant_layer(fixture, get_encoder_layer, values)
    [output] = fixture.run_policy(fixture.observation).exchange_outputs
    errors = np.reshape(output.payload - np.array(values), (-1, 4))
    assert abs(errors).max() <= 0.5 + 1e-6
    assert_allclose(errors.mean(0), 0, atol=0.05)
    assert_allclose(errors.var(0), 1 / 12, atol=0.015)


def test_dial_with_a_bit_penalty_meters_the_code_of_each_message_that_it_sends():
    fixture = PolicyFixture("dial", message=4, bit_penalty=0.001, copies=2)
    set_constant_layer(fixture, get_encoder_layer, [0.4, 0.6, -3.2, 4.4])
    policy_output = fixture.run_policy(fixture.observation)
    [output], cost = policy_output.exchange_outputs, policy_output.charge()
    assert 0 < cost.messages.mean() < 2 * 12
    assert_array_equal(cost.bits, cost.messages * (1 + 3 + 5 + 7))
    assert_array_equal(np.unique(np.reshape(output.inbox.payload, (-1, 4)), axis=0), [[0, 1, -3, 4]])


def test_code_length_loss_is_the_mean_estimate_over_a_senders_payloads():
    # log2(2 |z| + 1) is 0, 1, 2 and 3 for these values.
    assert_allclose(estimate_code_bits(jnp.array([[0, -0.5], [1.5, 3.5]])), (1 + 5) / 2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"precision": 4}, "precision=4 cannot also be set"), ({"channel": "radio"}, "must be 0 on a radio")],
)
def test_bit_penalty_is_rejected_where_messages_have_a_fixed_length(settings, message, tmp_path):
    with pytest.raises(reticent.UsageError, match=message):
        reticent.train("vote", "dial", bit_penalty=0.001, out=tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_ndq_prunes_the_smallest_means_and_meters_the_rest():
    fixture = PolicyFixture("ndq")
    set_constant_layer(fixture, get_encoder_layer, np.zeros(4))
    set_constant_layer(fixture, lambda stage: stage.peer_layer, np.outer([5, 0.01, 0.01, 0.01], np.ones(4)))
    policy_output = fixture.run_policy(fixture.observation)
    [output] = policy_output.exchange_outputs
    assert_array_equal(output.sent_mask.mean((0, 1)), [[0, 0, 0, 0], *[[1, 0, 0, 0]] * 3])
    assert_array_equal(policy_output.charge().bits, 3 * 4 * 32)
    assert_allclose(output.message_penalty[0, 0], [6e-4, *[50.0004] * 3], rtol=1e-4)


def test_ndq_run_is_calibrated_after_training(tmp_path):
    settings = {"agents": 4, "steps": 2000, "envs": 16, "hidden": 8, "episodes": 64, "budget": 0.5}
    run = reticent.train("vote", "ndq", out=tmp_path / "run", progress=False, **settings)
    assert run.metrics["usage"][-1] == 1
    assert run.summary["usage"] == pytest.approx(0.5, abs=0.05)


def test_expocomm_sends_one_message_per_agent_at_offsets_1_and_2_in_turn():
    fixture = PolicyFixture("expocomm")
    policy_output = fixture.run_policy(fixture.observation)
    for step in range(STEP_COUNT):
        expected = np.roll(np.eye(4), 2 ** (step % 2), axis=1)
        assert_array_equal(policy_output.exchange_outputs[0].sent_mask[step], [expected] * ENV_COUNT)
    assert_array_equal(policy_output.charge().bits, 4 * 4 * 32)


def test_expocomm_reaches_four_agents_in_two_steps():
    changed_mask = get_changed_mask(*PolicyFixture("expocomm").run_with_perturbation(0, 0)).any(1)
    assert_array_equal(changed_mask[:2], [[1, 1, 0, 0], [1, 1, 1, 1]])


def test_expocomm_skips_absent_peers():
    graph, active_mask = Graph.complete(6), jnp.array([1, 0, 1, 1, 0, 1], bool)
    ports = Ports(graph.get_active_edges(active_mask), jnp.asarray(graph.hops), jnp.zeros((6, 6, 0)))
    edges = [np.argwhere(select_exponential_peer(ports, jnp.array([step]))).tolist() for step in (0.0, 1.0)]
    assert edges == [[[0, 2], [2, 3], [3, 5], [5, 0]], [[0, 3], [2, 5], [3, 0], [5, 2]]]
