"""The particle and junction tasks reproduce traces of their original simulators."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from reticent.config.task_settings import JunctionSettings, NavigationSettings, PursuitSettings
from reticent.tasks.junction import HardJunction, Junction, SpawnNoise
from reticent.tasks.navigation import Navigation
from reticent.tasks.particles import ParticleState
from reticent.tasks.pursuit import Pursuit

PARTICLE_TASKS = {"cn.npz": (Navigation, NavigationSettings), "pp.npz": (Pursuit, PursuitSettings)}


def vmap_episodes_and_steps(function):
    return jax.jit(jax.vmap(jax.vmap(function)))


def get_particle_states(trace):
    """Return the recorded states, `[episode, time]`."""
    arrays = [jnp.asarray(trace[key]) for key in ("pos", "vel", "target_pos", "target_vel")]
    return ParticleState(*arrays)


def replay_actions(task, initial_state, actions):
    """Return the state before each of `actions`."""

    def run_step(state, action):
        next_state, _ = task.step(state, action, None)
        return next_state, state

    _, states = jax.lax.scan(run_step, initial_state, actions)
    return states


@pytest.mark.parametrize("trace_name", PARTICLE_TASKS)
@pytest.mark.parametrize(("reading", "use_float64"), [("A", True), ("A", False), ("B", False), ("C", False)])
def test_particle_steps_match_trace(load_trace, trace_name, reading, use_float64):
    """Contacts are chaotic, so each step starts from the recorded state."""
    trace = load_trace(trace_name)
    task_class, settings_class = PARTICLE_TASKS[trace_name]
    task = task_class(settings_class(reading=reading))
    tolerance = 1e-10 if use_float64 else 1e-4
    with jax.enable_x64(use_float64):
        states = get_particle_states(trace)
        start_states = jax.tree.map(lambda leaf: leaf[:, :-1], states)
        step_results = vmap_episodes_and_steps(task.step)(start_states, trace["action"], None)
        next_states, outcomes = jax.device_get(step_results)
        observations = np.asarray(vmap_episodes_and_steps(task.observe)(states).observation)
    assert_allclose(next_states.position, trace["pos"][:, 1:], atol=tolerance)
    assert_allclose(next_states.velocity, trace["vel"][:, 1:], atol=tolerance)
    assert_allclose(next_states.targets, trace["target_pos"][:, 1:], atol=tolerance)
    assert_allclose(observations, trace["obs"], atol=1e-6)
    assert_array_equal(outcomes.measures[task.headline], trace["covered"])
    assert_array_equal(outcomes.measures["collisions"], trace["collisions"])
    distances = np.linalg.norm(trace["pos"][:, 1:, :, None] - trace["target_pos"][:, 1:, None], axis=-1)
    uncovered_count = distances.shape[-1] - trace["covered"]
    expected_rewards = {
        "A": trace["reward"],
        "B": trace["reward"] - uncovered_count,
        "C": -distances.min(-1).sum(-1) - trace["collisions"] - uncovered_count,
    }
    assert_allclose(outcomes.reward.sum(-1), expected_rewards[reading], atol=tolerance)


def test_navigation_episodes_match_trace_from_recorded_reset_draws(load_trace):
    trace = load_trace("cn.npz")
    task = Navigation(NavigationSettings())

    def replay_episode(reset_draws, actions):
        initial_state = task.make_initial_state(lambda draw_index: reset_draws[draw_index])
        return replay_actions(task, initial_state, actions)

    with jax.enable_x64():
        states = jax.device_get(jax.jit(jax.vmap(replay_episode))(trace["reset_draws"], trace["action"]))
    assert_array_equal(states.targets[:, 0], trace["target_pos"][:, 0])
    assert_allclose(states.position[:, :41], trace["pos"][:, :-1][:, :41], atol=1e-4)


def test_pursuit_episodes_match_trace(load_trace):
    trace = load_trace("pp.npz")
    task = Pursuit(PursuitSettings())
    replay_episodes = jax.jit(jax.vmap(lambda state, actions: replay_actions(task, state, actions)))
    with jax.enable_x64():
        initial_states = jax.tree.map(lambda leaf: leaf[:, 0], get_particle_states(trace))
        states = jax.device_get(replay_episodes(initial_states, trace["action"][:, :40]))
    assert_allclose(states.position, trace["pos"][:, :-1][:, :40], atol=1e-4)
    assert_allclose(states.targets, trace["target_pos"][:, :-1][:, :40], atol=1e-4)


def reconstruct_spawn_noise(trace):
    """Return uniform noise that selects the slots and routes that `trace` recorded."""
    empty_mask = ~trace["alive"][:, :-1].astype(bool) | trace["completed"].astype(bool)
    slot_index = np.arange(empty_mask.shape[-1])
    entry_count = trace["spawn_slot"].shape[-1]
    slot_noise = []
    for entry in range(entry_count):
        spawn_slot = trace["spawn_slot"][..., entry, None]
        empty_rank = (empty_mask & (slot_index < spawn_slot)).sum(-1)
        slot_noise.append((empty_rank + 0.5) / np.maximum(empty_mask.sum(-1), 1))
        empty_mask = empty_mask & (slot_index != spawn_slot)
    return SpawnNoise(
        # The original draws nothing (NaN) when all slots are full. Noise of 0 checks that no car is added.
        arrival=np.nan_to_num(trace["spawn_u"]),
        slot=np.stack(slot_noise, axis=-1),
        route=(trace["spawn_route"] + 0.5) * entry_count / len(trace["routes"]),
    )


def cells_to_coordinates(cells, layout):
    """Convert cell indices to (row, column) in the unpadded grid."""
    return np.stack(np.divmod(cells, layout.padded_size), axis=-1) - 1


@pytest.mark.parametrize("vision", [0, 1])
@pytest.mark.parametrize(
    ("trace_name", "task_class"), [("tj_medium.npz", Junction), ("tj_hard.npz", HardJunction)]
)
def test_junction_episodes_match_trace(load_trace, trace_name, task_class, vision):
    trace = load_trace(trace_name)
    task = task_class(JunctionSettings(vision=vision))

    def replay_episode(actions, spawn_noise, arrival_rate):
        def run_step(state, inputs):
            action, noise = inputs
            state, outcome = task.step_with_noise(state, action, noise, arrival_rate)
            return state, (state, task.get_cells(state), task.observe(state), outcome)

        _, history = jax.lax.scan(run_step, task.reset(None), (actions, spawn_noise))
        return history

    states, cells, views, outcomes = jax.jit(jax.vmap(replay_episode))(
        trace["action"].astype(int), reconstruct_spawn_noise(trace), trace["arrival_rate"]
    )
    for field in ("alive", "route", "progress", "age", "last_action"):
        assert_array_equal(getattr(states, field), trace[field][:, 1:], err_msg=field)
    assert_array_equal(cells_to_coordinates(cells, task.layout), trace["loc"][:, 1:])
    assert_allclose(views.observation, trace[f"obs_v{vision}"][:, 1:], atol=1e-6)
    assert_allclose(outcomes.reward, trace["reward"], atol=1e-5)
    assert_array_equal(outcomes.measures["success"], 1 - trace["failed"])
    assert_array_equal(cells_to_coordinates(task.layout.routes, task.layout), trace["routes"])
