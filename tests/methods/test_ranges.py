"""Range methods: which peers an agent receives from, the metered cost, and the budget constraint."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fixtures.policies import PolicyFixture, get_changed_mask
from fixtures.tasks import RANGE_METHODS, OneBitTask, make_line_graph, make_trainer, run_training
from numpy.testing import assert_array_equal
from pytest import approx

from reticent.agents.stage import Cue
from reticent.analysis.evaluation import Evaluator
from reticent.analysis.summary import summarize_episodes
from reticent.config.task_settings import NavigationSettings, RelaySettings
from reticent.config.tasks import TASKS
from reticent.graph import Graph
from reticent.learning.multiplier import LagrangeMultiplier
from reticent.tasks.navigation import Navigation
from reticent.tasks.relay import Relay


@pytest.mark.parametrize("method", RANGE_METHODS)
def test_agent_out_of_range_has_no_effect_in_that_step(method):
    before, after = PolicyFixture(method, make_line_graph(6), budget=0.2).run_with_perturbation(2, 0)
    ranges = np.asarray(before.range_output.hops)[2, :, 1:]
    assert_array_equal(after.range_output.hops[2, :, 1:], ranges)
    affected_mask = get_changed_mask(before, after)[2, :, 1:]
    in_range_mask = np.arange(1, 6) <= ranges
    assert not affected_mask[~in_range_mask].any()
    if method == "cppo-sampling":
        assert affected_mask[in_range_mask].mean() < 0.9
    else:
        assert affected_mask[in_range_mask].all()


def test_range_policy_depends_on_peers_only_through_the_previous_inbox():
    before, after = PolicyFixture("acr", make_line_graph(6), budget=0.2, memory="none").run_with_perturbation(
        2, 0
    )
    changed_mask = np.asarray(before.range_output.expected_cost != after.range_output.expected_cost)[:, :, 1:]
    assert not changed_mask[:3].any()
    assert_array_equal(changed_mask[3], np.arange(1, 6) <= before.range_output.hops[2, :, 1:])


@pytest.mark.parametrize(
    ("method", "hops", "reply_count", "total_hops"),
    [("dppo", 0, 0, 0), ("fixed-range", 1, 8, 8), ("dppo-medium", 2, 14, 20), ("cppo", 4, 20, 40)],
)
def test_meter_matches_known_counts_on_a_line_of_five(method, hops, reply_count, total_hops):
    fixture = PolicyFixture(method, make_line_graph(5))
    output = fixture.run_policy(fixture.observation)
    assert (output.range_output.hops == hops).all()
    assert np.asarray(output.range_output.expected_cost) == approx(np.exp(0.1 * hops) - 1)
    assert (output.charge().messages == reply_count).all()
    assert (output.charge().bits == total_hops * (1 + 2 * 32)).all()


def test_cppo_sampling_requests_from_a_fifth_of_the_peers():
    fixture = PolicyFixture("cppo-sampling", make_line_graph(6))
    assert fixture.run_policy(fixture.observation).charge().messages.mean() == approx(0.2 * 30, abs=0.6)


@pytest.mark.parametrize(
    ("adjacency", "expected_affected"),
    [
        (np.eye(3, k=1), [False, True, True]),
        (np.array([[0, 1, 0], [1, 0, 0], [0, 0, 0]]), [True, True, False]),
    ],
    ids=["directed", "disconnected"],
)
def test_observations_propagate_only_along_graph_edges(adjacency, expected_affected):
    before, after = PolicyFixture("cppo", Graph.from_adjacency(adjacency)).run_with_perturbation(0, 1)
    assert get_changed_mask(before, after)[0].any(0).tolist() == expected_affected


class SingleAgentBitTask(OneBitTask):
    """One agent has the observation of `OneBitTask`'s sender and the reward of its receiver."""

    graph = Graph.line(1)

    def observe(self, bit):
        return jax.tree.map(lambda rows: rows[:1], super().observe(bit))

    def step(self, bit, action, key):
        result = super().step(bit, jnp.tile(action, 2), key)
        return jax.tree.map(lambda leaf: leaf[1:] if jnp.ndim(leaf) else leaf, result)


def test_single_agent_trains_at_range_0():
    _, metric_rows = run_training(make_trainer(SingleAgentBitTask(), "acr", steps=5000, learning_rate=0.01))
    metrics = metric_rows[-1]
    assert (metrics["range"], metrics["bits"], metrics["success"]) == approx((0, 0, 1), abs=0.05)


def test_hops_follow_distance_when_agents_move():
    trainer = make_trainer(Navigation(NavigationSettings(3)), "fixed-range", range=2)
    policy = trainer.recipe.networks.policy
    env_state = trainer.env.reset(jax.random.split(jax.random.key(0), 1))
    env_state = dataclasses.replace(env_state, position=jnp.array([[[0, 0], [0.4, 0], [1.3, 0]]]))
    view = trainer.env.observe(env_state)
    actor_input = policy.perceive(jax.tree.map(lambda leaf: leaf[None], view))
    noise = jax.tree.map(lambda leaf: leaf[:, None], policy.noise(jax.random.key(0), 1, 3))
    _, output = policy(policy.start(1, 3), actor_input, Cue(jnp.ones(1)), noise)
    # At a distance of 0.5 per hop, the pairs are 1, 2 and 3 hops apart.
    assert output.charge().messages.item() == 4
    assert output.charge().bits.item() == 2 * (1 + 2) * (1 + 32 * view.observation.shape[-1])


def test_lagrange_multiplier_update_matches_known_values():
    initial = LagrangeMultiplier(jnp.array(0.5), jnp.array([1.0, 0.001, 1]), jnp.zeros(3))
    updated = initial.update(jnp.array([0.75, 0.25, 9]), jnp.array([True, True, False]), 4)
    assert updated.integral.tolist() == approx([1.1, 0, 1])
    assert updated.value.tolist() == approx([(1.1 / 4 + 0.5) / 0.5, 0, 1 / 4 / 0.5])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("budget", "expected_reward", "expected_cost"), [(0.082, 0.5, 0.082), (0, 0, 0), (5, 1, None)]
)
def test_acr_learns_the_optimal_ranges_on_relay(budget, expected_reward, expected_cost, careful_compiler):
    trainer = make_trainer(Relay(RelaySettings()), "acr", budget=budget, **TASKS["relay"].preset)
    state, metric_rows = run_training(trainer)
    summary = summarize_episodes(Evaluator(trainer.env, 500)(state.networks.policy, 0), trainer.env).to_dict()
    assert summary["reward"] / 16 == approx(expected_reward, abs=0.05)
    assert min(row[f"multiplier_of_{agent}"] for row in metric_rows for agent in range(16)) >= 0
    if expected_cost is None:
        assert metric_rows[-1]["multiplier"] == 0
    else:
        assert summary["range_cost"] == approx(expected_cost, rel=0.05, abs=1e-4)
    assert np.mean(summary["range_by_agent"]) == approx(summary["range"], abs=1e-3)
    assert np.mean(summary["range_cost_by_step"]) == approx(summary["range_cost"], abs=1e-3)
    assert (len(summary["range_by_agent"]), len(summary["range_by_step"])) == (16, 10)


def test_l1_penalty_shrinks_the_scale_of_uninformative_inputs():
    trainer = make_trainer(
        OneBitTask(), "cppo-l1", steps=30_000, learning_rate=0.02, l1=0.01, standardise=False
    )
    state, _ = run_training(trainer)
    # Agent 0's observation is a constant and then the bit. Agent 1's is all zeros.
    scale = np.abs(state.networks.policy.exchanges[0].aggregator.scale)
    assert scale[1] > 0.1
    assert scale[2:].max() < 0.02
