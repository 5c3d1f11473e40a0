"""GAE, credit assignment, the clipped surrogate and value learning, against independently computed values."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fixtures.tasks import ConstantRewardTask, MaskedAgentsTask, make_line_graph, make_trainer, run_training
from numpy.testing import assert_allclose
from pytest import approx

from reticent.agents.layers import Initializer
from reticent.learning.advantages import add_neighbor_advantages, compute_gae
from reticent.learning.critics import CriticInput, PopArt
from reticent.learning.ppo import clipped_surrogate
from reticent.ops import masked_normalize


def compute_gae_from_lists(rewards, values, bootstrap_values, terminated, truncated, discount, gae_lambda):
    return compute_gae(
        jnp.array(rewards, float),
        jnp.array(values, float),
        jnp.array(bootstrap_values, float),
        jnp.array(terminated, bool),
        jnp.array(truncated, bool),
        discount,
        gae_lambda,
    ).tolist()


@pytest.mark.parametrize(
    ("terminated", "expected"),
    [([0, 0, 0], [1, 0, -95]), ([0, 1, 0], [0.25, -3, -95])],
    ids=["truncated", "terminated"],
)
def test_gae_bootstraps_at_truncation_but_not_at_termination(terminated, expected):
    """TD errors: 1 + 2 - 2; then 1 + 3 - 4 if truncated, or 1 - 4; then 1 + 4 - 100 at the last step."""
    advantages = compute_gae_from_lists(
        rewards=[1, 1, 1],
        values=[2, 4, 100],
        bootstrap_values=[0, 6, 8],
        terminated=terminated,
        truncated=[0, 1, 0],
        discount=0.5,
        gae_lambda=0.5,
    )
    assert advantages == expected


def test_gae_is_zero_under_the_exact_value_function():
    values = [1000 * (1 - 0.9**remaining_steps) / 0.1 for remaining_steps in (5, 4, 3, 2, 1)]
    done = [0, 0, 0, 0, 1]
    advantages = compute_gae_from_lists([1000] * 5, values, [7] * 5, done, done, 0.9, 0.8)
    assert advantages == approx([0] * 5, abs=1e-2)


def test_neighbor_advantages_are_discounted_per_hop():
    advantages = add_neighbor_advantages(jnp.array([[1.0, 10, 100, 1000]]), make_line_graph(4, 2), 0.8)
    assert advantages[0, :2].tolist() == approx([1 + 8 + 64, 0.8 + 10 + 80 + 640])


def test_clipped_surrogate_takes_the_minimum_of_clipped_and_unclipped_terms():
    log_ratio = jnp.log(jnp.array([2, 2, 0.5, 0.5]))
    surrogate = clipped_surrogate(log_ratio, jnp.array([1, -1, 1, -1]), 0.2)
    assert surrogate.tolist() == approx([1.2, -2, 0.5, -0.8])


def test_constant_advantages_normalize_to_zero():
    assert not masked_normalize(jnp.full(8, 3.0), jnp.ones(8, bool)).any()


def test_popart_preserves_denormalized_predictions_when_statistics_change(rng):
    head = PopArt(8, Initializer(rng))
    features = jnp.array(100 * rng.normal(size=(20, 8)), float)
    expected = head.target_stats.denormalize(head(features))
    for _ in range(5):
        head = head.update_statistics(jnp.array(rng.normal(900, 50, 30), float), jnp.ones(30, bool))
    assert head.target_stats.mean > 100
    assert_allclose(head.target_stats.denormalize(head(features)), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("task", "critic_type", "expected"),
    [
        (ConstantRewardTask(), "central", 10),
        (ConstantRewardTask(terminates=True), "local", 4.095),
        (ConstantRewardTask(reward=1, terminates=True, horizon=1), "central", 1),
        (ConstantRewardTask(reward=1000, terminates=True, horizon=1), "central", 1000),
    ],
)
def test_critic_learns_the_value_of_the_initial_state(task, critic_type, expected):
    trainer = make_trainer(
        task, "silent", discount=0.9, steps=50_000, learning_rate=0.01, critic=critic_type, standardise=False
    )
    state, _ = run_training(trainer)
    view = trainer.init().rollout_state.view
    critic = state.networks.critics["reward"]
    value = critic(state.networks.policy.perceive(view), CriticInput.from_view(view, jnp.ones(20), None))
    assert np.asarray(critic.head.target_stats.denormalize(value)) == approx(expected, rel=0.01)


def test_critic_sees_exactly_the_active_neighbors_within_critic_hops():
    trainer = make_trainer(MaskedAgentsTask(), "silent", critic="local", critic_hops=1)
    networks, view = trainer.recipe.networks, trainer.init().rollout_state.view
    view = dataclasses.replace(view, present=jnp.ones_like(view.present).at[:, 3].set(False))
    actor_input = networks.policy.perceive(view)
    critic_input = CriticInput.from_view(view, jnp.zeros(len(view.present)), None)

    def compute_values(observation):
        inputs = dataclasses.replace(actor_input, observation=observation)
        return networks.critics["reward"](inputs, critic_input)[0]

    dependencies = jax.jacobian(compute_values)(actor_input.observation)[:3, 0].any(-1)
    assert dependencies.astype(int).tolist() == [[1, 1, 0, 0], [1, 1, 1, 0], [0, 1, 1, 0]]
