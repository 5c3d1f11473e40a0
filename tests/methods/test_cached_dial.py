"""The architecture of a custom task's runs: a message cache, identities, and memory that feeds messages."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fixtures.policies import ENV_COUNT, STEP_COUNT, PolicyFixture, get_changed_mask
from fixtures.tasks import make_line_graph
from numpy.testing import assert_allclose, assert_array_equal

from reticent.learning.recipe import PolicyReplay
from reticent.learning.step_sample import StepSample
from reticent.methods.dial_losses import predict_next_labels

ARCHITECTURE = {"memory": "mingru", "identity": True, "inbox": "cache", "reader": "multi-head"}


@pytest.fixture(scope="module")
def line_fixture():
    return PolicyFixture("dial", make_line_graph(4), **ARCHITECTURE)


@pytest.fixture(scope="module")
def delayed_fixture():
    return PolicyFixture("dial", **ARCHITECTURE, loss=0.3, delay=1)


def test_peer_changes_no_action_or_gate_and_sender_cannot_tell_when_all_messages_are_lost():
    before, after = PolicyFixture("dial", **ARCHITECTURE, loss=1.0).run_with_perturbation(slice(None), 0)
    [expected], [actual] = before.exchange_outputs, after.exchange_outputs
    assert get_changed_mask(before, after)[:, :, 0].any()
    assert not get_changed_mask(before, after)[:, :, 1:].any()
    assert_array_equal(actual.route.edge_probs[:, :, 1:], expected.route.edge_probs[:, :, 1:])
    _, (history, _) = before.samples[0]
    has_sent = np.maximum.accumulate(np.asarray(expected.sent_mask))
    assert has_sent.any() and not expected.cached.mask.any()
    assert_array_equal(history.cache_features.sent_mask[1:], has_sent[:-1])


def test_information_is_relayed_by_one_hop_per_step_and_only_over_open_links(line_fixture):
    before, after = line_fixture.run_with_perturbation(0, 0)
    graph = line_fixture.graph
    sent_masks = np.maximum(before.exchange_outputs[0].sent_mask, after.exchange_outputs[0].sent_mask) > 0
    affected_masks = get_changed_mask(before, after)
    reachable_mask = np.broadcast_to(np.arange(4) == 0, affected_masks.shape[1:])
    for sent_mask, affected_mask in zip(sent_masks, affected_masks, strict=True):
        from_reachable = (sent_mask & reachable_mask[..., None])[:, graph.peer, graph.reverse_slot]
        reachable_mask = reachable_mask | from_reachable.any(-1)
        assert not (affected_mask & ~reachable_mask).any()
    assert affected_masks[2:, :, 3].any() and not affected_masks[:2, :, 3].any()


def test_episode_reset_clears_the_caches_and_the_memory(delayed_fixture):
    is_first = (np.arange(STEP_COUNT) == 3)[:, None, None]
    with_reset = delayed_fixture.run_with_perturbation(slice(3), slice(None), is_first)
    without_reset = delayed_fixture.run_with_perturbation(slice(3), slice(None), np.zeros_like(is_first))
    assert not get_changed_mask(*with_reset)[3:].any()
    assert get_changed_mask(*without_reset)[3:].any()


@pytest.mark.parametrize("fixture_name", ["line_fixture", "delayed_fixture"])
def test_replay_of_the_samples_reproduces_the_rollout(fixture_name, request):
    fixture = request.getfixturevalue(fixture_name)
    expected = fixture.run_policy(fixture.observation, False)
    actual = fixture.run_policy(fixture.observation, False, expected.samples)
    assert_allclose(actual.actions.log_probs, expected.actions.log_probs, atol=1e-5)
    assert_allclose(
        actual.exchange_outputs[0].route.scores, expected.exchange_outputs[0].route.scores, atol=1e-4
    )


def test_gradient_reaches_the_origin_of_a_message_relayed_over_three_hops(line_fixture):
    samples = line_fixture.run_policy(line_fixture.observation, False).samples

    def sum_last_agent_logits(observation):
        return (
            line_fixture.run_policy_uncompiled(observation, False, samples)
            .actions.log_probs[:, :, 3, 0]
            .sum()
        )

    assert np.abs(jax.jit(jax.grad(sum_last_agent_logits))(line_fixture.observation)[:, :, 0]).max() > 0


@pytest.mark.parametrize("memory", ["mingru", "none"])
def test_rebuilt_state_reproduces_the_next_step_of_the_rollout(memory):
    fixture = PolicyFixture("dial", **ARCHITECTURE | {"memory": memory}, loss=0.3)
    actor_input = fixture.make_actor_input(jnp.asarray(fixture.observation))
    [outputs] = fixture.run_policy(fixture.observation).exchange_outputs
    initial_state = fixture.policy.start(ENV_COUNT, 4)
    batch = SimpleNamespace(actor_input=actor_input, noise=fixture.noise)
    replay = PolicyReplay(fixture.policy, initial_state, batch, fixture.cue)
    steps = StepSample.create(jnp.zeros((STEP_COUNT, ENV_COUNT)), stride=1)

    labels = jax.jit(lambda: predict_next_labels(replay, steps, steps.select(outputs)))()

    expected = jax.nn.sigmoid(outputs.route.scores[1:] - 4) * (1 - np.eye(4))
    assert_allclose(labels[:-1], expected, rtol=1e-3)
    assert not labels[-1].any()
