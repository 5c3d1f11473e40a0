"""The message cache, the index embeddings, the multi-head aggregator and the minGRU, by hand arithmetic."""

import math

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest
from fixtures.policies import PolicyFixture
from numpy.testing import assert_allclose, assert_array_equal

from reticent.agents.cache import MessageCache
from reticent.agents.identity import AgentEmbedding, PeerEmbedding, select_agent_embeddings
from reticent.agents.layers import Initializer, Linear
from reticent.agents.messages import MultiHeadAggregator
from reticent.agents.min_gru import ResidualMinGRU
from reticent.agents.peer_history import CacheFeatures
from reticent.agents.stage import ActorInput
from reticent.channel.messages import Messages
from reticent.graph import Graph


def test_cache_rotates_and_damps_a_message_until_it_is_replaced_or_an_agent_leaves():
    # A quarter turn and a factor of sigmoid(0) = 1/2 in each step.
    cache = eqx.tree_at(
        lambda cache: (cache.angles, cache.retention_logits),
        MessageCache(2),
        (jnp.array([math.pi / 2]), jnp.zeros(1)),
    )
    payload = jnp.array([[8.0, 0], [9, 9], [9, 9], [0, 4], [9, 9]])[:, None, None, None]
    mask = jnp.array([1.0, 0, 0, 1, 0])[:, None, None, None]
    keep_mask = jnp.array([True, True, True, True, False])[:, None, None, None]
    before, after = cache(Messages.create_empty((1, 1, 1), 2), Messages(payload, mask), keep_mask)
    assert_array_equal(before.mask.ravel(), [0, 1, 1, 1, 0])
    assert_array_equal(after.mask.ravel(), [1, 1, 1, 1, 0])
    assert_allclose(after.payload.reshape(5, 2)[:4], [[8, 0], [0, 4], [-2, 0], [0, 4]], atol=1e-6)
    assert_allclose(before.payload.reshape(5, 2)[3], [0, -1], atol=1e-6)


def test_cache_features_hide_messages_that_are_not_held():
    held = Messages(jnp.array([[[1.0, 1.0], [7.0, 7.0]]]), jnp.array([[1.0, 0.0]]))
    features = CacheFeatures.compute(jnp.array([[[4.0, 0.0]]]), held, held)
    assert_allclose(features.innovation, [[math.log((9 + 1) / 2 + 0.01) / 2, 0]], rtol=1e-6)
    assert_array_equal(features.received.payload, [[[1, 1], [0, 0]]])


def test_embeddings_use_relative_peer_indices_and_restrict_to_one_agent():
    table = jnp.arange(3.0)[:, None]
    embeddings = AgentEmbedding(table), PeerEmbedding(table, Graph.complete(3))
    assert_array_equal(embeddings[1]()[..., 0], [[0, 1, 2], [2, 0, 1], [1, 2, 0]])
    own, peers = select_agent_embeddings(embeddings, 1)
    assert_array_equal(own(), [[1]])
    assert_array_equal(peers()[..., 0], [[2, 0, 1]])


def test_multi_head_aggregator_concatenates_its_attention_heads():
    query_layers = tuple(Linear(jnp.zeros((1, 1)), jnp.array([bias])) for bias in (0.0, math.log(2)))
    inbox = Messages(jnp.array([[[1.0], [2.0], [50.0], [50.0]]]), jnp.array([[1.0, 1, 0, 0]]))
    aggregated = MultiHeadAggregator(query_layers, None)(jnp.zeros((1, 1)), inbox)
    # The heads' weights are (1, 1) and (2, 4), and 1 for the null message.
    assert_allclose(aggregated, [[(1 + 2) / 3, (2 * 1 + 4 * 2) / 7]], rtol=1e-6)


def test_min_gru_averages_its_inputs_and_restarts_for_a_new_agent():
    layers = Linear(jnp.zeros((1, 1)), jnp.zeros(1)), Linear(jnp.ones((1, 1)), jnp.zeros(1))
    cell = ResidualMinGRU(1, Initializer(np.random.default_rng(0)))
    cell = eqx.tree_at(lambda cell: (cell.forget_layer, cell.candidate_layer), cell, layers)
    is_first = jnp.array([False, False, True]).reshape(3, 1, 1)
    actor_input = ActorInput(None, jnp.ones((3, 1, 1), bool), is_first, None, None)
    features = jnp.array([2.0, 4, 6]).reshape(3, 1, 1, 1)
    state, outputs, _ = cell(jnp.full((1, 1, 1), 10.0), features, actor_input, None, None, None)
    assert_allclose(outputs.ravel(), [2 + 5.3, 4 + 3.25, 6 + 1.8])
    assert state.item() == pytest.approx(1.8)


@pytest.mark.parametrize(("cache_version", "cached_size"), [(1, 4), (2, 16)])
def test_quantized_message_is_metered_as_sent_and_cached_as_decoded(cache_version, cached_size):
    fixture = PolicyFixture("dial", inbox="cache", precision=2, cache_version=cache_version)
    [output] = fixture.run_policy(fixture.observation).exchange_outputs
    assert_array_equal(output.comm_cost.bits, 4 * 2 * output.comm_cost.messages)
    assert output.cached.payload.shape[-1] == cached_size
    # On a perfect channel, a sender's copy equals what its receiver holds.
    held, copies = output.cached.overwrite(output.inbox), output.sent_cache
    assert_allclose(
        held.payload * held.mask[..., None],
        (copies.payload * copies.mask[..., None]).swapaxes(-2, -3),
        atol=1e-5,
    )
