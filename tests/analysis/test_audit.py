"""Audits of policies with fixed weights, whose results can be derived analytically."""

import dataclasses
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fixtures.tasks import make_trainer
from pytest import approx

from reticent.agents.layers import Linear
from reticent.analysis.audit import run_audit
from reticent.analysis.audit_summary import format_findings
from reticent.analysis.evaluation import Evaluator
from reticent.channel.intervention import Intervention
from reticent.graph import Graph
from reticent.learning.sharding import RngStream
from reticent.plots.audit import plot_audit
from reticent.tasks.base import AbstractTask, Discrete, Outcome, View


class HiddenBitTask(AbstractTask):
    """Agent 0 observes a bit that is constant in an episode. Agent 1 earns 1 per step for outputting it."""

    graph = Graph.complete(3)
    actions = Discrete(2)
    horizon = 12

    def reset(self, key):
        return jax.random.bernoulli(key)

    def observe(self, bit):
        observation = jnp.array([[bit.astype(float), 1], [0, 0], [0, 0]])
        peer_is_agent_1 = jnp.eye(3)[1][None, :, None].repeat(3, 0)
        return View(observation, links=peer_is_agent_1)

    def step(self, bit, action, key):
        return bit, Outcome(jnp.array([0.0, action[1] == bit, 0.0]))


@functools.cache
def make_evaluator_and_policy(delay):
    """Return an evaluator, and a policy whose only open link is from agent 0 to agent 1."""
    trainer = make_trainer(
        HiddenBitTask(), "cobe-literal", hidden=2, message=2, memory="none", standardise=False, delay=delay
    )
    policy = trainer.recipe.networks.policy
    identity_layer = Linear(jnp.eye(2), jnp.zeros(2))
    gate_layer = Linear(jnp.array([[0, 0], [0, 200.0]]), jnp.array([-100.0, 0]))
    exchange = eqx.tree_at(
        lambda stage: (
            stage.router.score_layer,
            stage.message_encoder.layers,
            stage.self_layer.weight,
            stage.message_weight,
        ),
        policy.stages[0],
        (gate_layer, (identity_layer,), jnp.zeros((2, 2)), jnp.eye(2)),
    )
    policy = dataclasses.replace(policy, encoder=identity_layer, stages=(exchange,))
    return Evaluator(trainer.env, 1000, True, RngStream.AUDIT), policy


@dataclasses.dataclass
class AffineRewardEvaluator:
    """Gives the results of `evaluator` as if each step's team reward were `scale * reward + shift`."""

    evaluator: Evaluator
    scale: float
    shift: float

    @property
    def env(self):
        return self.evaluator.env

    def lower(self, policy):
        return self.evaluator.lower(policy)

    def __call__(self, policy, seed):
        result = self.evaluator(policy, seed)
        returns = self.scale * result.episode_stats.reward + self.shift * result.episode_stats.steps
        return eqx.tree_at(lambda node: node.episode_stats.reward, result, returns)


@functools.cache
def audit_policy(message_weight, scale=1, shift=0):
    """Audit a policy that outputs 1 if `message_weight` times the received bit exceeds 1, and 0 otherwise."""
    head_layer = Linear(jnp.array([[0, message_weight], [0, 0]]), jnp.array([1.0, 0]))

    def get_evaluator_and_policy(delay):
        evaluator, policy = make_evaluator_and_policy(delay)
        policy = eqx.tree_at(lambda node: node.head.layer, policy, head_layer)
        return AffineRewardEvaluator(evaluator, scale, shift), policy

    return run_audit(get_evaluator_and_policy, loss=0.0, delay=0, seed=0)


def get_value(condition, metric):
    return condition.summary.metrics[metric].value


def test_audit_of_a_policy_that_uses_messages_matches_the_analytic_rewards():
    audit = audit_policy(message_weight=2.0)

    results = audit.interventions
    assert results.shuffling_lowers_return
    assert results.muting_lowers_return
    assert results.rerouting_lowers_return
    # With random routing, the one useful link is open in 1 step of 6.
    conditions = audit.baseline, results.muted, results.shuffled, results.rerouted
    rewards = [get_value(condition, "reward") for condition in conditions]
    assert rewards == approx([1, 0.5, 0.5, 0.5 + 0.5 / 6], abs=0.04)
    assert get_value(results.rerouted, "usage") == approx(get_value(audit.baseline, "usage"), rel=0.03)
    for loss, condition in results.loss_sweep.conditions.items():
        assert get_value(condition, "reward") == approx(1 - loss / 2, abs=0.04)
    assert results.loss_sweep.tolerated_level.value in (0.05, 0.1)
    # A delay of 1 loses one step in 12, which is under a tenth of the gain. A delay of 2 loses more.
    assert results.delay_sweep.tolerated_level.value == 1
    findings = format_findings(audit)
    assert findings[0].startswith("The agents listen. Muting changes reward by -0.")
    assert findings[-1] == "The team keeps 90% of its gain over being muted up to a delay of 1."
    assert plot_audit(audit, "Title").startswith(b"\x89PNG")
    assert list(audit.to_dict()) == [
        *("measure", "episodes", "intact", "talks", "listens", "needs_messages", "links_matter"),
        *("muted", "shuffled", "rerouted", "has_choice"),
        *("loss", "tolerated_loss", "tolerated_loss_interval"),
        *("delay", "tolerated_delay", "tolerated_delay_interval"),
    ]


def test_audit_of_a_policy_that_ignores_messages_finds_no_effect():
    audit = audit_policy(message_weight=0.0)

    values = audit.to_dict()
    assert values["talks"] is True
    assert (values["listens"], values["needs_messages"], values["links_matter"]) == (False, False, False)
    assert values["muted"]["reward_change_interval"] == [0, 0]
    assert "signal without listening" in format_findings(audit)[0]


@pytest.mark.parametrize(("scale", "shift"), [(1, 1000), (0.001, 0)])
def test_audit_verdicts_are_invariant_to_the_offset_and_scale_of_the_reward(scale, shift):
    def get_verdicts(audit):
        names = "listens", "needs_messages", "links_matter", "has_choice", "tolerated"
        return {name: value for name, value in audit.to_dict().items() if name.startswith(names)}

    expected_verdicts = get_verdicts(audit_policy(message_weight=2.0))
    assert get_verdicts(audit_policy(2.0, scale, shift)) == expected_verdicts


def test_shuffled_payload_comes_from_an_episode_in_which_its_sender_is_active():
    active_mask = np.array([[[False], [True], [False], [True], [True]]])
    payloads = jnp.arange(5.0).reshape(1, 5, 1, 1, 1)

    shuffled_payloads = Intervention(0.0, True, False).shuffle_payloads(payloads, active_mask)

    assert shuffled_payloads.ravel()[active_mask.ravel()].tolist() == [4, 1, 3]
