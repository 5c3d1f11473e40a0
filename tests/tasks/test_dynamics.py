"""Single steps with analytically derived results, and returns measured on the original simulators."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fixtures.sumo_networks import SELF_CONTAINED_TASKS
from pytest import approx

from reticent.config.task_settings import (
    AgentCountSettings,
    JunctionSettings,
    NavigationSettings,
    PlatoonSettings,
    PursuitSettings,
    RelaySettings,
)
from reticent.config.tasks import TASKS
from reticent.tasks.base import Discrete
from reticent.tasks.junction import BRAKE_ACTION, GAS_ACTION, Junction, JunctionState, SpawnNoise
from reticent.tasks.navigation import Navigation
from reticent.tasks.particles import ParticleState
from reticent.tasks.platoon import Catchup, Slowdown
from reticent.tasks.pursuit import Pursuit
from reticent.tasks.relay import Relay, RelayState
from reticent.tasks.vote import Vote, VoteState


def make_default_task(task_name):
    spec = TASKS[task_name]
    return spec.import_builder()(spec.settings())


def run_constant_policy(task, action, episode_count):
    """Return the outcomes, `[episode, time]`, of episodes in which every agent always takes `action`."""
    joint_action = jnp.array([action] * task.graph.agent_count)

    def run_episode(episode_key):
        keys = jax.random.split(episode_key, task.horizon + 1)
        initial_state = task.reset(keys[0])
        _, outcomes = jax.lax.scan(
            lambda state, key: task.step(state, joint_action, key), initial_state, keys[1:]
        )
        return outcomes

    return jax.jit(jax.vmap(run_episode))(jax.random.split(jax.random.key(0), episode_count))


def step_two_cars(progress, age, action, reward="original"):
    """Return the outcome of a junction step with two cars on route 0 and no spawns. Arguments are pairs."""
    task = Junction(JunctionSettings(reward=reward))
    zeros = jnp.zeros(task.car_count, int)

    def pad_to_slots(pair):
        return zeros.at[:2].set(jnp.array(pair))

    state = JunctionState(
        alive=jnp.arange(task.car_count) < 2,
        route=zeros,
        progress=pad_to_slots(progress),
        age=pad_to_slots(age),
        last_action=zeros,
        failed=False,
    )
    noise = SpawnNoise(*jnp.full((3, task.layout.entry_count), 0.9))
    _, outcome = task.step_with_noise(state, pad_to_slots(action), noise, arrival_rate=0.2)
    return outcome


def get_shapes_and_dtypes(tree):
    return jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype), tree)


@pytest.mark.parametrize("task_name", SELF_CONTAINED_TASKS)
def test_step_preserves_state_shapes_and_dtypes(task_name):
    task = make_default_task(task_name)
    key = jax.random.key(0)
    is_discrete = isinstance(task.actions, Discrete)
    agent_count = task.graph.agent_count
    action = jnp.zeros(agent_count, int) if is_discrete else jnp.zeros((agent_count, 1))
    state = jax.eval_shape(task.reset, key)
    next_state, outcome = jax.eval_shape(task.step, state, action, key)
    assert get_shapes_and_dtypes(next_state) == get_shapes_and_dtypes(state)
    assert outcome.reward.shape == (agent_count,)
    assert TASKS[task_name].continuous != is_discrete


@pytest.mark.parametrize(("reading", "expected"), [("A", -0.55 - 1), ("B", -0.55 - 2), ("C", -0.1 - 2)])
def test_navigation_reward_with_coincident_agents(reading, expected):
    """Coincident agents give one collision, no force and no NaN. The landmarks are 0.05 and 0.5 away."""
    task = Navigation(NavigationSettings(agents=2, reading=reading))
    state = ParticleState(jnp.zeros((2, 2)), jnp.zeros((2, 2)), jnp.array([[0.05, 0.0], [0.0, 0.5]]))
    _, outcome = task.step(state, jnp.zeros(2, int), None)
    assert outcome.reward.sum() == approx(expected)


def test_prey_force_when_free_beyond_boundary_caught_and_on_diagonal():
    prey = jnp.array([[0.3, -0.4], [0.9, 0.1], [0.05, 0.0], [0.5, 0.5]])
    state = ParticleState(jnp.array([[0.0, 0.0], [-1, -1]]), jnp.zeros((2, 2)), prey, jnp.zeros_like(prey))
    force = Pursuit(PursuitSettings(agents=2)).compute_prey_force(state)
    np.testing.assert_allclose(force, [[0, -7], [7 - 14, 0], [0, 0], [0, 7 / 2**0.5]], rtol=1e-6)


@pytest.mark.parametrize(("agent_count", "feature_count"), [(2, 10), (4, 16), (40, 16)])
def test_navigation_observes_at_most_three_agents_and_landmarks(agent_count, feature_count):
    task = Navigation(NavigationSettings(agents=agent_count))
    view = jax.jit(lambda key: task.observe(task.reset(key)))(jax.random.key(0))
    assert view.observation.shape == (agent_count, feature_count)
    assert (view.links[..., 0].sum(-1) == min(3, agent_count - 1)).all()


@pytest.mark.parametrize(
    ("progress", "entry_crashes", "crossing_crashes"), [(0, 2, 0), (5, 0, 0), (6, 0, 2), (8, 0, 0)]
)
def test_junction_classifies_crashes_by_location(progress, entry_crashes, crossing_crashes):
    metrics = step_two_cars((progress, progress), age=(0, 0), action=(BRAKE_ACTION, BRAKE_ACTION)).measures
    assert metrics["crashes"] == 2
    assert metrics["crashes_at_entries"] == entry_crashes
    assert metrics["crashes_at_crossings"] == crossing_crashes


@pytest.mark.parametrize(("reward", "expected"), [("original", [-10.04, -10.08, 0]), ("cobe", [-13, -13, 0])])
def test_junction_reward_after_rear_end_crash(reward, expected):
    """Car 0 drives into car 1, which brakes. Their ages become 4 and 8."""
    outcome = step_two_cars(progress=(2, 3), age=(3, 7), action=(GAS_ACTION, BRAKE_ACTION), reward=reward)
    assert outcome.reward[:3].tolist() == approx(expected)
    assert not outcome.measures["success"]


def test_vote_reward_is_action_value_times_weighted_sum():
    state = VoteState(jnp.array([1.0, -1, 1]), jnp.array([[0, 0.5, 0.1], [0.2, 0, 0.4], [0.3, 0.25, 0]]))
    _, outcome = Vote(AgentCountSettings(agents=3)).step(state, jnp.array([0, 2, 1]), jax.random.key(0))
    assert outcome.reward.tolist() == approx([0.1, 0, 0.3])


@pytest.mark.parametrize(("usage", "expected"), [(0.084, 0.355), (0.227, 0.578), (1.0, 0.640)])
def test_vote_reward_when_only_largest_weights_are_sent(usage, expected):
    states = jax.vmap(Vote(AgentCountSettings()).reset)(jax.random.split(jax.random.key(0), 20_000))
    votes = np.asarray(states.sign[..., None] * states.weight)
    weight_threshold = (1 - usage) ** 4
    received_sums = np.where(np.abs(votes) > weight_threshold, votes, 0).sum(1)
    assert (np.sign(received_sums) * votes.sum(1)).mean() == approx(expected, abs=0.006)


def test_platoon_collision_is_penalized_until_horizon_without_terminating():
    outcomes = run_constant_policy(Catchup(PlatoonSettings(16)), action=1, episode_count=20)
    collided = np.asarray(outcomes.measures["collision_rate"])
    assert not collided[:, :60].any()
    assert collided[:, 130:].all()
    assert (outcomes.reward[collided] == -1000).all()
    assert not np.any(outcomes.ended)


@pytest.mark.parametrize(("task_class", "expected"), [(Catchup, -78.24), (Slowdown, -478.12)])
def test_platoon_reward_with_both_gains_matches_original_on_its_evaluation_seeds(task_class, expected):
    task = task_class(PlatoonSettings(8))
    both_gains_action = jnp.full(8, 3)

    def run_episode(noise):
        initial_state = task.make_initial_state(noise)
        _, outcomes = jax.lax.scan(
            lambda state, _: task.step(state, both_gains_action, None), initial_state, length=600
        )
        return outcomes.reward

    reset_noise = np.array([np.random.RandomState(seed).rand() for seed in range(2000, 2500, 10)])
    rewards = jax.jit(jax.vmap(run_episode))(reset_noise)
    assert rewards.sum(-1).mean() == approx(expected, abs=0.01)


@pytest.mark.parametrize(
    ("task_name", "acceleration", "expected", "tolerance"),
    [
        ("ring", 0.3, 618.5, 0.001),
        ("ring", 3, 643.7, 0.001),
        ("eight", 1, 234.4, 0.03),
        ("eight", 3, 340.2, 0.03),
    ],
)
def test_ring_road_score_under_constant_acceleration_matches_sumo(
    task_name, acceleration, expected, tolerance
):
    outcomes = run_constant_policy(make_default_task(task_name), action=[acceleration], episode_count=8)
    assert outcomes.measures["score"].mean() == approx(expected, rel=tolerance)


def test_relay_rewards_predicting_sign_at_offset():
    task = Relay(RelaySettings(9))
    # Offsets -4, -3, -2, -1, 1, 2, 3, 4, 4 point at agents 5, 7, 0, 2, 5, 7, 0, 2, 3.
    state = RelayState(positive=jnp.arange(9) % 5 == 0, offset_index=jnp.minimum(jnp.arange(9), 7))
    _, outcome = task.step(state, jnp.ones(9, int), jax.random.key(0))
    assert outcome.reward.tolist() == [1, -1, 1, -1, 1, -1, 1, -1, -1]
    assert task.observe(state).observation[1].tolist() == [-1, 0, 1, 0, 0, 0, 0, 0, 0]
