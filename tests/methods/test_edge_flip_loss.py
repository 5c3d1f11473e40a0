"""The gate loss of a dial with a cache, against hand arithmetic.

Agent 0's message is log 3 and agent 1's is 0. An agent's log-odds are the message that it holds. Every gate
predicts 3/4, so a label y has the loss BCE(3/4, y) = log 4 - y log 3.
"""

import math
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from reticent.agents.exchange import ExchangeNoise, ExchangeOutput
from reticent.agents.heads import Categorical
from reticent.agents.messages import SumAggregator
from reticent.agents.policy import PolicyNoise
from reticent.agents.routers import Route
from reticent.agents.stage import ActorInput
from reticent.channel.channel import Channel
from reticent.channel.messages import Messages
from reticent.graph import Graph
from reticent.learning.batch import Batch
from reticent.learning.recipe import PolicyReplay
from reticent.learning.step_sample import StepSample
from reticent.methods import dial_losses

GRAPH = Graph.complete(2)
KL_GAP = 0.75 * math.log(1.5) + 0.25 * math.log(0.5)
"""Agent 1 acts with (1/2, 1/2) in place of (3/4, 1/4)."""
GAIN = math.log1p(KL_GAP)
MIN_LABEL = 1e-5


class LogOddsReplay(PolicyReplay):
    def compute_actions(self, features):
        return Categorical(jax.nn.log_softmax(jnp.concatenate([features, 0 * features], -1)))


def compute_losses(monkeypatch, is_open, cached_value=0.0, next_label_slope=0.0, delay=0, step_count=1):
    """Return the losses `[step, receiver]`. A next label is `next_label_slope` times the held message."""
    shape = step_count, 1, 2
    peer_mask = jnp.broadcast_to(1 - jnp.eye(2), (*shape, 2))
    payload = jnp.broadcast_to(jnp.array([math.log(3), 0.0])[:, None, None], (*shape, 1, 1))
    cached = Messages(jnp.zeros((*shape, 2, 1)).at[:, :, 1, 0].set(cached_value), peer_mask)
    inbox = Channel(GRAPH).transmit(Messages(payload, is_open * peer_mask))
    features = jnp.zeros((*shape, 1))
    aggregated = SumAggregator()(features, cached.overwrite(inbox))
    route = Route(peer_mask, peer_mask)
    output = ExchangeOutput(
        route, peer_mask, payload, inbox, aggregated, None, {}, features=features, cached=cached
    )

    router = SimpleNamespace(score_layer=lambda features, ports: (4 + math.log(3)) * ports.live)
    exchange = SimpleNamespace(
        channel=Channel(GRAPH),
        aggregator=SumAggregator(),
        combine=jnp.add,
        router=router,
        reconstruct_payload=jnp.asarray,
    )
    actor_input = ActorInput(None, jnp.ones(shape, bool), None, None, None)
    noise = PolicyNoise((ExchangeNoise(jnp.zeros(peer_mask.shape), {}, {}, None, None),), None)
    batch = Batch(actor_input, None, noise, *[None] * 7)
    replay = LogOddsReplay(SimpleNamespace(exchanges=[exchange], stages=[None]), None, batch, None)
    policy_output = SimpleNamespace(actions=replay.compute_actions(aggregated), exchange_outputs=[output])
    monkeypatch.setattr(dial_losses, "STEP_STRIDE", 1)
    monkeypatch.setattr(
        dial_losses, "predict_next_labels", lambda _, steps, output: next_label_slope * output.aggregated
    )
    return jax.jit(lambda: dial_losses.EdgeFlipGateLoss(GRAPH, delay)(policy_output, batch, replay))()[:, 0]


def compute_cross_entropy(label):
    return math.log(4) - label * math.log(3)


@pytest.mark.parametrize(
    ("is_open", "cached_value", "next_label_slope", "expected_label", "expected_kl_gap"),
    [
        (0, 0.0, 0.0, GAIN, KL_GAP),
        (1, 0.0, 0.0, GAIN, 0),
        pytest.param(0, math.log(3), 0.5, MIN_LABEL, 0, id="repetition"),
        pytest.param(0, 0.0, 0.5, GAIN + 0.8 * 0.5 * math.log(3), KL_GAP, id="relayed, closed"),
        pytest.param(1, 0.0, 0.5, GAIN + 0.8 * 0.5 * math.log(3), 0, id="relayed, open"),
        pytest.param(1, 0.0, -0.5, GAIN, 0, id="lowers the next labels"),
        pytest.param(1, 0.0, 2.0, 1, 0, id="clipped"),
    ],
)
def test_label_is_the_gain_over_the_cached_message_plus_the_rise_of_the_next_labels(
    monkeypatch, is_open, cached_value, next_label_slope, expected_label, expected_kl_gap
):
    losses = compute_losses(monkeypatch, is_open, cached_value, next_label_slope)
    expected = (
        compute_cross_entropy(MIN_LABEL),
        compute_cross_entropy(expected_label) + 0.01 * expected_kl_gap,
    )
    assert_allclose(losses[0], expected, rtol=1e-5)


def test_message_that_was_sent_before_the_rollout_gets_no_label(monkeypatch):
    losses = compute_losses(monkeypatch, 1, delay=2, step_count=3)
    assert_allclose(losses[:, 1], [0, 0, compute_cross_entropy(GAIN)], rtol=1e-5)


@pytest.mark.parametrize(("step_count", "stride"), [(8, 4), (7, 4), (3, 4), (1, 4), (5, 1)])
def test_step_sample_is_unbiased_over_its_starting_steps(step_count, stride):
    values = np.random.default_rng(0).normal(size=(step_count, 1)) * jnp.ones(step_count)
    steps = StepSample.create(jnp.eye(step_count), stride)
    assert len(steps.indices) == math.ceil(step_count / stride)
    assert_allclose(steps.scatter(steps.select(values)).mean(1), values[:, 0], rtol=1e-5)
