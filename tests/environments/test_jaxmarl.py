"""The adapter from JaxMARL."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import reticent
from reticent.config.run import RunConfig
from reticent.config.task_settings import ADAPTER_VERSION, TaskProfile
from reticent.runs.detection import detect_task_settings
from reticent.runs.experiment import describe_task, make_vector_env

jaxmarl = pytest.importorskip("jaxmarl")


PROFILE = TaskProfile(ADAPTER_VERSION)
LEGACY_PROFILE = TaskProfile()


class CounterEnv(jaxmarl.environments.MultiAgentEnv):
    """Two agents share a reward of 1, with shaped rewards of 2 and 4. Action 1 of the first terminates."""

    def __init__(self, max_steps=None):
        super().__init__(2)
        self.action_spaces = dict.fromkeys(self.agents, jaxmarl.environments.spaces.Discrete(2))
        if max_steps:
            self.max_steps = max_steps

    def get_obs(self, state):
        return dict.fromkeys(self.agents, jnp.zeros(1)) | {"world_state": jnp.array([np.e - 1])}

    def reset(self, key):
        return self.get_obs(0), jnp.array(0)

    def step_env(self, key, state, actions):
        done = (actions["agent_0"] == 1) | (state + 1 >= getattr(self, "max_steps", np.inf))
        dones = dict.fromkeys([*self.agents, "__all__"], done)
        info = {"shaped_reward": {"agent_0": 2.0, "agent_1": 4.0}}
        return self.get_obs(state), state + 1, dict.fromkeys(self.agents, 1.0), dones, info


COUNTER_ENV = f"{__file__}:CounterEnv"


def make_adapter(name, profile=PROFILE, **kwargs):
    from reticent.environments.from_jaxmarl import JaxMarlAdapter

    return JaxMarlAdapter(name, kwargs, profile)


def test_heterogeneous_episode_matches_jaxmarl_and_is_truncated_at_time_limit():
    name = "MPE_simple_speaker_listener_v4"
    key = jax.random.key(0)
    task = make_adapter(name)
    step_task = jax.jit(task.step)
    state = task.reset(key)
    env = jaxmarl.make(name)
    _, env_state = env.reset(key)

    truncations = []
    for step_index in range(task.horizon):
        action = np.array([step_index % 3, step_index % 5])
        state, outcome = step_task(state, action, key)
        env_actions = dict(zip(env.agents, action, strict=True))
        observations, env_state, rewards, dones, _ = env.step_env(key, env_state, env_actions)
        # Each row is the observation, zero padding, and the one-hot role.
        expected_rows = [
            [*observations["speaker_0"], *np.zeros(8), 1, 0],
            [*observations["listener_0"], 0, 1],
        ]
        np.testing.assert_allclose(task.observe(state).observation, expected_rows, atol=1e-5)
        np.testing.assert_allclose(outcome.reward, [rewards[agent] for agent in env.agents], atol=1e-5)
        assert outcome.cut == dones["__all__"]
        assert not outcome.ended
        truncations.append(bool(outcome.cut))
    assert truncations == [False] * 25 + [True]
    assert task.observe(state).legal.sum(-1).tolist() == [3, 5]
    assert task.agent_specs.speaker_names == ("speaker_0",)


def test_smax_accepts_scenario_name_and_provides_action_masks():
    task = make_adapter("HeuristicEnemySMAX", scenario="3m")
    action_mask = jax.jit(lambda key: task.observe(task.reset(key)).legal)(jax.random.key(0))
    # Four moves and stop. No enemy is in attack range at the start.
    assert action_mask.sum(-1).tolist() == [5, 5, 5]


def take_first_step(task, action):
    key = jax.random.key(0)
    return task.step(task.reset(key), jnp.array(action), key)


@pytest.mark.parametrize(
    ("profile", "action", "is_terminated"),
    [(PROFILE, 0, False), (PROFILE, 1, True), (LEGACY_PROFILE, 1, False)],
)
def test_true_ending_on_the_last_step_is_a_termination(profile, action, is_terminated):
    _, outcome = take_first_step(make_adapter(COUNTER_ENV, profile, max_steps=1), [action, 0])
    assert (bool(outcome.ended), bool(outcome.cut)) == (is_terminated, not is_terminated)


def test_shared_reward_counts_once_and_shaped_reward_and_world_state_are_used():
    config = detect_task_settings(
        RunConfig.resolve({"task": f"jaxmarl:{COUNTER_ENV}", "args": {"max_steps": 5}})
    )
    task = make_vector_env(config).task
    state, outcome = take_first_step(task, [0, 0])
    assert outcome.reward.tolist() == [0.5, 0.5]
    assert outcome.shaped.tolist() == [1.5, 2.5]
    np.testing.assert_allclose(task.observe(state).hints, [[1], [1]], rtol=1e-6)

    legacy_task = make_adapter(COUNTER_ENV, LEGACY_PROFILE, max_steps=5)
    state, outcome = take_first_step(legacy_task, [0, 0])
    assert outcome.reward.tolist() == [1, 1]
    assert outcome.shaped is None
    assert legacy_task.observe(state).hints is None


def test_episode_that_exceeds_its_length_bound_is_an_error():
    detected = {"adapter_version": ADAPTER_VERSION, "length_bound": 1}
    env = make_vector_env(RunConfig.resolve({"task": f"jaxmarl:{COUNTER_ENV}", "detected": detected}))
    keys = jax.random.split(jax.random.key(0), 1)
    step_env = jax.jit(lambda action: env.step(env.reset(keys), jnp.full((1, 2), action), keys))
    env.block_until_ready(step_env(1))
    with pytest.raises(reticent.TaskError, match=r"not ended after 1 steps.*--horizon"):
        env.block_until_ready(step_env(0))


@pytest.mark.slow
@pytest.mark.parametrize(("dead_units", "has_won"), [([], False), ([3, 4, 5], True), ([0, 1, 2], False)])
def test_smax_reports_wins_and_terminates_on_the_last_step(dead_units, has_won):
    task = make_adapter("SMAX", scenario="3m", max_steps=1)
    key = jax.random.key(0)
    state = task.reset(key)
    is_alive = ~np.isin(np.arange(6), dead_units)
    env_state = state.env_state.replace(
        unit_alive=is_alive, unit_health=state.env_state.unit_health * is_alive
    )
    _, outcome = task.step(dataclasses.replace(state, env_state=env_state), jnp.full(6, 4), key)
    assert task.verdicts == ("win_rate",)
    assert outcome.measures["win_rate"] == has_won
    assert outcome.ended == bool(dead_units)


@pytest.mark.slow
def test_discrete_jaxnav_allows_all_of_its_actions():
    task = make_adapter("jaxnav", act_type="Discrete")
    assert task.actions.size == 15
    assert jax.eval_shape(lambda key: task.observe(task.reset(key)), jax.random.key(0)).legal is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "args", "horizon"),
    [
        ("storm", {}, 152),
        ("storm_2p", {}, 152),
        ("storm_np", {}, 152),
        ("overcooked", {"layout": "coord_ring"}, 401),
    ],
)
def test_environment_with_its_own_conventions_passes_the_check(name, args, horizon):
    config = RunConfig.for_task(f"jaxmarl:{name}", {"args": args, "timeout": 300})
    assert describe_task(config)["horizon"] == horizon


def test_check_passes_args_to_constructor():
    result = reticent.check("jaxmarl:MPE_simple_spread_v3", args={"num_agents": 2, "num_landmarks": 2})
    assert result["agents"] == 2


def test_unknown_environment_name_suggests_closest_match():
    with pytest.raises(reticent.UsageError, match="Did you mean 'MPE_simple_spread_v3'"):
        reticent.check("jaxmarl:MPE_simple_spread")


@pytest.mark.parametrize(("name", "expected_count"), [("switch_riddle", 3), ("hanabi", 2), ("coin_game", 0)])
def test_agents_with_communication_actions_are_found(name, expected_count):
    from reticent.environments.jaxmarl_families import get_speaker_names

    assert len(get_speaker_names(jaxmarl.make(name))) == expected_count
