"""Each published baseline's mechanism, and its exact message count with four agents."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from fixtures.policies import ENV_COUNT, STEP_COUNT, PolicyFixture, get_changed_mask
from fixtures.tasks import OneBitTask, make_line_graph, make_method_inputs, make_trainer, run_training
from numpy.testing import assert_allclose, assert_array_equal
from pytest import approx
from scipy import special, stats

from reticent.agents.layers import Linear
from reticent.channel.messages import Messages
from reticent.graph import Graph
from reticent.learning.batch import ValueEstimate
from reticent.methods.commformer import build_commformer
from reticent.methods.i2c import compute_influence
from reticent.methods.magic import GraphAttentionAggregator
from reticent.tasks.base import AbstractTask, Discrete, Outcome, View


def get_message_counts(policy_output):
    """Return the messages, bits and declared messages per step, which must be constant."""
    comm_cost = policy_output.charge()
    counts = comm_cost.messages, comm_cost.bits, policy_output.count_paper_messages()
    return tuple(None if count is None else np.unique(count).item() for count in counts)


def force_gates(fixture, edge_mask):
    """Replace the gate noise with values so large that the gates equal `edge_mask`."""
    stage_noise, gru_noise = fixture.noise.stages
    gate_noise = jnp.broadcast_to(jnp.where(edge_mask, 1e4, -1e4), stage_noise[0].shape)
    stage_noise = eqx.tree_at(lambda noise: noise[0], stage_noise, gate_noise)
    fixture.noise = dataclasses.replace(fixture.noise, stages=(stage_noise, gru_noise))


def get_affected_agents(before, after):
    """Return whether each agent's action distribution differs at step 0, in any environment."""
    return get_changed_mask(before, after)[0].any(0).tolist()


def test_tarmac_second_round_is_metered():
    fixture = PolicyFixture("tarmac", rounds=2)
    assert get_message_counts(fixture.run_policy(fixture.observation)) == (24, 24 * 20 * 32, 12)


def test_tarmac_second_round_propagates_one_more_hop():
    before, after = PolicyFixture("tarmac", make_line_graph(5), rounds=2).run_with_perturbation(0, 0)
    assert get_affected_agents(before, after) == [True, True, True, False, False]


def test_ic3net_two_open_gates_send_6_messages_and_only_they_receive():
    fixture = PolicyFixture("ic3net")
    force_gates(fixture, np.arange(4)[:, None] < 2)
    before, after = fixture.run_with_perturbation(0, 0)
    assert get_message_counts(before) == (6, 6 * 4 * 32, None)
    assert get_affected_agents(before, after) == [True, True, False, False]
    output = before.exchange_outputs[0]
    assert_allclose(output.aggregated[:, :, 1], output.payload[:, :, 0, 0] / 3, 1e-6)
    assert_allclose(np.exp(output.route.log_prob[..., 3]), 1 - output.route.edge_probs[..., 3, 0], 1e-4)


def test_i2c_request_and_reply_count_as_2_messages():
    fixture = PolicyFixture("i2c")
    request_mask = (
        jnp.zeros((STEP_COUNT, ENV_COUNT, 4, 4)).at[:, :, 1, 0].set(1)
    )  # Agent 1 requests from agent 0.
    perturbed_observation = fixture.observation + (np.arange(4) == 0)[:, None]
    before = fixture.run_policy(fixture.observation, False, (request_mask, None))
    after = fixture.run_policy(perturbed_observation, False, (request_mask, None))
    assert get_message_counts(before) == (2, 1 + 2 * 32, None)
    assert get_affected_agents(before, after) == [True, True, False, False]


def test_influence_matches_scipy_and_is_zero_for_additive_values(rng):
    q_values = rng.normal(size=(3, 4))
    marginal = special.softmax(q_values).sum(1)
    conditional = special.softmax(q_values, 0)
    assert_allclose(compute_influence(q_values), stats.entropy(marginal[:, None], conditional), 1e-3)
    assert_allclose(compute_influence(q_values[:, :1] + q_values[:1]), 0, atol=1e-10)


class PartnerMatchingTask(AbstractTask):
    """Each agent is rewarded for matching the action of one peer, which an edge feature identifies."""

    graph = Graph.complete(4)
    actions = Discrete(2)
    horizon = 1
    partner = np.array([1, 0, 3, 2])

    def reset(self, key):
        return jnp.zeros(())

    def observe(self, state):
        return View(jnp.eye(4), links=jnp.eye(4)[self.partner, :, None])

    def step(self, state, action, key):
        return state, Outcome((action == action[self.partner]).astype(float), True)


def test_i2c_requests_from_the_peer_whose_action_affects_reward():
    settings = {"steps": 30_000, "learning_rate": 0.01, "entropy": 10, "percentile": 67, "standardise": False}
    trainer = make_trainer(PartnerMatchingTask(), "i2c", **settings)
    state, _ = run_training(trainer)
    _, rollout = jax.jit(trainer.collect_rollout)(state, 0.0)
    assert_array_equal(rollout.samples[0][0, 0], np.eye(4)[PartnerMatchingTask.partner])


def test_magic_meters_all_exchanges_and_scheduling_messages_change_no_action():
    fixture = PolicyFixture("magic")
    force_gates(fixture, (np.arange(4)[:, None] == 0) & (np.arange(4) == 1))
    before, after = fixture.run_with_perturbation(0, 0)
    assert get_message_counts(before) == (12 + 1 + 1, 14 * 4 * 32, 1)
    assert get_affected_agents(before, after) == [True, True, False, False]


def test_graph_attention_matches_known_values():
    """The two open messages have logits 1 + 1 and 0.2 * (1 - 3) in head 0, and 0 in head 1."""
    receiver_layer = Linear(jnp.zeros((1, 2)), jnp.array([1.0, 0]))
    aggregator = GraphAttentionAggregator(receiver_layer, jnp.array([[1.0], [0]]))
    inbox = Messages(jnp.array([[1.0, 3], [-3, 6], [9, 9]]), jnp.array([1.0, 1, 0]))
    expected = [(np.exp(2) - 3 * np.exp(-0.4)) / (1 + np.exp(2) + np.exp(-0.4)), 9 / 3]
    assert_allclose(aggregator(jnp.zeros(1), inbox), expected, 1e-5)


def test_commformer_on_a_ring_sends_8_observations_3_actions_and_4_tokens():
    fixture = PolicyFixture("commformer", sparsity=0.5)
    ring = jnp.roll(jnp.eye(4), 1, 1) + jnp.roll(jnp.eye(4), -1, 1)
    fixture.policy = eqx.tree_at(lambda policy: policy.stages[0].edge_logits, fixture.policy, ring)
    expected = (8 + 3 + 4, 32 * (8 * 20 + 3 * 2 + 4 * 2), 8)
    assert get_message_counts(fixture.run_policy(fixture.observation)) == expected


def test_commformer_conditions_on_the_sampled_actions_of_earlier_agents():
    fixture = PolicyFixture("commformer", sparsity=1)
    output = fixture.run_policy(fixture.observation)
    ((sender_mask, actions, _),) = output.samples
    assert_array_equal(output.actions.sample(fixture.noise.action), actions)
    flipped_actions = actions.at[:, :, 1].set(1 - actions[:, :, 1])
    before = fixture.run_policy(fixture.observation, False, output.samples)
    after = fixture.run_policy(fixture.observation, False, ((sender_mask, flipped_actions, None),))
    assert get_affected_agents(before, after) == [False, False, True, True]


def test_commformer_updates_only_the_graph_at_every_fifth_step():
    _, kit, settings = make_method_inputs(OneBitTask(), "commformer")
    recipe = build_commformer(kit, settings)
    optimizer = recipe.make_optimizer(0.01, 0.0)

    def run_step(opt_state, _):
        gradients = jax.tree.map(jnp.ones_like, recipe.networks)
        updates, opt_state = optimizer.update(gradients, opt_state, recipe.networks)
        return opt_state, (updates.policy.stages[0].edge_logits.any(), updates.policy.encoder.weight.any())

    _, (graph_updated, weights_updated) = jax.lax.scan(run_step, optimizer.init(recipe.networks), length=10)
    assert graph_updated.tolist() == (~weights_updated).tolist() == 2 * [False, False, False, False, True]


def test_fixed_penalty_is_in_units_of_team_reward():
    trainer = make_trainer(OneBitTask(), "penalty", penalty=0.6, minibatches=1)
    state = trainer.init()
    _, rollout = jax.jit(trainer.collect_rollout)(state, 1.0)
    # Advantages of +-3 have a std of 3. PPO's loss is divided by it, and is a mean over the two agents.
    advantage = 3.0 * (-1) ** np.arange(6 * 20 * 2).reshape(6, 20, 2)
    estimate = ValueEstimate(rollout.view.present, advantage, advantage, advantage, advantage)
    _, message_penalty, _ = state.cost_objective.review(rollout, {"reward": estimate}, 0.0)
    assert (2 * message_penalty).sum() == approx(0.6 / 3 / 2)
