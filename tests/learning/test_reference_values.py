"""Team credit, an agent that leaves, the dial's gate loss and greedy evaluation, against hand arithmetic."""

import dataclasses
import math
from types import SimpleNamespace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fixtures.tasks import make_trainer
from numpy.testing import assert_allclose

from reticent.agents.heads import Categorical
from reticent.agents.stage import ActorInput
from reticent.analysis.evaluation import Evaluator
from reticent.graph import Graph
from reticent.learning.batch import estimate_advantages
from reticent.methods.dial_losses import CounterfactualGateLoss
from reticent.tasks.base import AbstractTask, Discrete, Outcome, View


class DepartureTask(AbstractTask):
    """Agent 0 earns 1 in each of three steps. Agent 1 earns 10 in the first two, and then leaves."""

    graph = Graph.complete(2)
    actions = Discrete(2)
    horizon = 3

    def reset(self, key):
        return jnp.zeros((), int)

    def observe(self, step_index):
        return View(jnp.zeros((2, 1)), present=jnp.array([True, step_index < 2]))

    def step(self, step_index, action, key):
        return step_index + 1, Outcome(jnp.array([1.0, 10.0]))


class ActionRewardTask(AbstractTask):
    """Each of two agents earns its action's index, for two steps. Agent 1 may not take action 2."""

    graph = Graph.complete(2)
    actions = Discrete(3)
    horizon = 2

    def reset(self, key):
        return jnp.zeros(())

    def observe(self, state):
        return View(jnp.zeros((2, 1)), legal=jnp.array([[True, True, True], [True, True, False]]))

    def step(self, state, action, key):
        return state, Outcome(action.astype(float))


@pytest.fixture(scope="module")
def departure_rollout():
    trainer = make_trainer(DepartureTask(), "silent", envs=1, minibatches=1, rollout=3)
    _, rollout = jax.jit(trainer.collect_rollout)(trainer.init(), 1.0)
    return rollout


def estimate_with_constant_value(rollout, credit):
    """Apply GAE with a value of 4 in every state, a discount of 0.5 and a lambda of 0.5."""
    trainer = make_trainer(DepartureTask(), "silent", credit=credit, discount=0.5, gae_lambda=0.5)
    critic = trainer.recipe.networks.critics["reward"]
    values = critic.head.target_stats.normalize(jnp.full((3, 1, 1 if credit == "team" else 2), 4.0))
    estimate = jax.jit(
        lambda: estimate_advantages(
            critic, values, values, rollout, trainer.env.graph, trainer.hyperparameters
        )
    )
    return estimate()


def test_team_credit_sums_the_rewards_and_continues_when_an_agent_leaves(departure_rollout):
    """Rewards are 11, 11 and 1, so TD errors are 9, 9 and -1. Each advantage adds a quarter of the next."""
    estimate = estimate_with_constant_value(departure_rollout, "team")
    assert_allclose(estimate.advantage[:, 0], [[11.1875], [8.75], [-1]], rtol=1e-5)
    assert_allclose(estimate.returns[:, 0], [[15.1875], [12.75], [3]], rtol=1e-5)
    assert estimate.mask.all()


def test_own_return_terminates_when_the_agent_leaves(departure_rollout):
    """Agent 0's TD errors are all 1 + 2 - 4. Agent 1's are 10 + 2 - 4, and 10 - 4 with no bootstrap."""
    estimate = estimate_with_constant_value(departure_rollout, "own")
    assert_allclose(estimate.advantage[:, 0, 0], [-1.3125, -1.25, -1], rtol=1e-5)
    assert_allclose(estimate.advantage[:2, 0, 1], [9.5, 6], rtol=1e-5)
    assert estimate.mask[:, 0].tolist() == [[True, True], [True, True], [True, False]]


def compute_gate_loss(edge_mask, weight, active_mask=(True, True)):
    """Return two agents' losses, where a message raises its receiver's log-odds by `weight` from 0.

    `edge_mask` is each agent's gate to the other. Both scores are 4 + log 3, so sigmoid(s - 4) = 3 / 4.
    """
    graph = Graph.complete(2)
    peer_mask = np.asarray(graph.hops > 0)
    scores = jnp.full((1, 1, *peer_mask.shape), 4 + math.log(3))

    def with_edge_mask(mask):
        log_odds = weight * (mask * peer_mask).sum(-1)[..., ::-1]
        actions = Categorical(jax.nn.log_softmax(jnp.stack([log_odds, jnp.zeros_like(log_odds)], -1)))
        route = SimpleNamespace(scores=scores, edge_mask=mask)
        return SimpleNamespace(actions=actions, exchange_outputs=[SimpleNamespace(route=route)])

    mask = jnp.array(edge_mask, float)[None, None, :, None] * peer_mask
    actor_input = ActorInput(None, jnp.array([[active_mask]]), None, None, None)
    batch = SimpleNamespace(actor_input=actor_input)
    replay = dataclasses.make_dataclass("Replay", ["policy", "with_edge_mask"])(None, with_edge_mask)
    return jax.jit(lambda: CounterfactualGateLoss(graph)(with_edge_mask(mask), batch, replay))()[
        0, 0
    ].tolist()


def test_gate_loss_trains_a_closed_link_toward_its_attribution():
    """Agent 0's link is closed, so agent 1 acts with (1/2, 1/2) in place of (3/4, 1/4).

    D = 0.75 log 1.5 + 0.25 log 0.5 = 0.130812, and dD/dg = (1/2 - 3/4) log 3. So the attribution is
    a = 0.274653 / 1.130812 = 0.242881, and BCE(3/4, a) = log 4 - a log 3 = 1.119462.
    Agent 1's link is open, so its loss is only 0.01 D.
    """
    assert compute_gate_loss([0, 1], math.log(3)) == pytest.approx([1.119462, 0.00130812], rel=1e-4)


def test_gate_loss_clips_the_attribution_and_ignores_links_to_inactive_agents():
    """A useless link has a = 0.0001. With a weight of 20, a = 10 / (1 + log 2) is clipped to 1."""
    assert compute_gate_loss([0, 0], 0.0) == pytest.approx([math.log(4) - 1e-4 * math.log(3)] * 2, rel=1e-5)
    assert compute_gate_loss([0, 1], 20.0) == pytest.approx([math.log(4 / 3), 0.01 * math.log(2)], rel=1e-4)
    assert compute_gate_loss([0, 0], 0.0, active_mask=(True, False)) == [0, 0]


def test_greedy_evaluation_takes_the_most_probable_legal_action():
    """With probabilities (0.2, 0.3, 0.5), the modes are 2 and 1, and the means 1.3 and 0.3 / 0.5."""
    trainer = make_trainer(ActionRewardTask(), "silent")
    policy = trainer.recipe.networks.policy
    layer = policy.head.layer
    policy = eqx.tree_at(
        lambda node: (node.head.layer.weight, node.head.layer.bias),
        policy,
        (np.zeros_like(layer.weight), np.log(np.array([0.2, 0.3, 0.5], np.float32))),
    )

    greedy_returns = Evaluator(trainer.env, 1000, greedy=True)(policy, 0).episode_stats.reward
    sampled_returns = Evaluator(trainer.env, 1000)(policy, 0).episode_stats.reward

    assert greedy_returns.tolist() == [2 * (2 + 1)] * 1000
    assert sampled_returns.mean() == pytest.approx(2 * (1.3 + 0.6), abs=0.15)
