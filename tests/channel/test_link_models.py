"""A new link model takes one class."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fixtures.policies import PolicyFixture
from fixtures.tasks import OneBitTask, make_method_inputs, run_training
from numpy.testing import assert_array_equal

from reticent.agents.routers import AllLinks
from reticent.channel import link_models
from reticent.channel.channel import Channel
from reticent.channel.link_models import AbstractBuiltinLinkModel, AbstractLinkModel, Delay
from reticent.config.channel import ChannelSettings
from reticent.config.method_settings import MessageEncodingSettings
from reticent.errors import UsageError
from reticent.graph import Graph
from reticent.learning.trainer import Trainer
from reticent.methods.baselines import build_broadcast


@dataclass(frozen=True)
class LinkFailure(AbstractLinkModel):
    """Each edge fails with `probability` per step, and never recovers."""

    probability: float

    def init_state(self, graph, env_count, payload_size):
        return jnp.ones((env_count, *graph.peer.shape), bool)

    def sample_noise(self, key, shape):
        return jax.random.uniform(key, shape)

    def apply(self, state, traffic, context, noise):
        is_working = state & jnp.logical_and.accumulate(noise >= self.probability, axis=0)
        return is_working[-1], traffic.drop_messages(is_working)


@pytest.mark.parametrize("copies", [1, 2])
def test_custom_link_model_decides_delivery_and_is_metered(copies):
    def build_policy(kit):
        kit.add_link_model(LinkFailure(0.2))
        return kit.policy(kit.exchange(AllLinks(), MessageEncodingSettings(message=4), "mean", copies=copies))

    fixture = PolicyFixture("broadcast", policy=build_policy, inbox="latest")
    (output,) = fixture.run_policy(fixture.observation).exchange_outputs

    noise = np.asarray(fixture.noise.stages[0].message_channel["LinkFailure"])
    is_delivered = np.logical_and.accumulate(noise >= 0.2) & ~np.eye(4, dtype=bool)
    assert 0 < is_delivered[-1].sum() < is_delivered[0].sum()
    assert_array_equal(output.message_counts["delivered"], copies * is_delivered.sum((-2, -1)))
    assert_array_equal(output.message_counts["sent"], copies * 12)
    assert_array_equal(output.comm_cost.bits, copies * 12 * 4 * 32)
    # The built-in HoldLatest runs afterward, and keeps the messages of edges that have since failed.
    assert_array_equal(output.inbox.mask[-1], is_delivered[0].mT)


def test_custom_link_model_keeps_its_state_across_training_updates():
    env, kit, settings = make_method_inputs(OneBitTask(), "broadcast", steps=2 * 20 * 6)
    kit.add_link_model(LinkFailure(0.3))
    state, metrics = run_training(Trainer(env, build_broadcast(kit, settings), kit.training))
    message_state, *_ = state.rollout_state.policy_state[0]
    # An edge survives 12 steps with probability 0.014, and a single step with 0.7.
    assert np.mean(message_state["LinkFailure"]) < 0.1
    assert [row["usage"] for row in metrics] == [1, 1]


def test_registered_link_model_is_built_from_the_channel_settings(monkeypatch):
    monkeypatch.setattr(link_models, "BUILTIN_LINK_MODELS", list(link_models.BUILTIN_LINK_MODELS))

    @link_models.register_link_model
    class BuiltinLinkFailure(LinkFailure, AbstractBuiltinLinkModel):
        @classmethod
        def from_settings(cls, settings):
            return cls(settings.loss)

    assert link_models.make_link_models(ChannelSettings(loss=0.25))[-1] == BuiltinLinkFailure(0.25)


def test_channel_rejects_link_models_with_the_same_state_key():
    with pytest.raises(UsageError, match="distinct state_key"):
        Channel(Graph.complete(2), (Delay(1), Delay(2)))
