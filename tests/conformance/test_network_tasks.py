"""The platoon, ring road and power grid tasks reproduce traces of their original simulators."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from reticent.config.fields import Settings
from reticent.config.task_settings import PlatoonSettings, PowerGridSettings, RingSettings
from reticent.tasks.platoon import Catchup, Slowdown
from reticent.tasks.powergrid import PowerGrid
from reticent.tasks.ring_road import CROSSING_ENTRIES, FigureEight, Ring

PLATOON_TRACES = (
    "catchup8",
    "catchup16",
    "catchup16_collision",
    "slowdown8",
    "slowdown16",
    "slowdown8_collision",
)


def replay_episode(task, initial_state, inputs, step_function=None):
    """Return the states and observations, starting with the initial ones, and each step's outcome.

    Args:
        task: The task to replay.
        initial_state: The state before the first step.
        inputs: Each step's argument to `step_function`, along the leading axis.
        step_function: Maps a state and an input to the next state and the outcome. By default `task.step`.
    """
    step_function = step_function or functools.partial(task.step, key=None)

    def run_step(state, step_input):
        next_state, outcome = step_function(state, step_input)
        return next_state, (next_state, outcome)

    def prepend_leaf(initial_leaf, leaves):
        return jnp.concatenate([initial_leaf[None], leaves])

    @jax.jit
    def run_episode(initial_state, inputs):
        _, (next_states, outcomes) = jax.lax.scan(run_step, initial_state, inputs)
        states = jax.tree.map(prepend_leaf, initial_state, next_states)
        return states, jax.vmap(task.observe)(states).observation, outcomes

    return jax.device_get(run_episode(initial_state, inputs))


@pytest.mark.parametrize("trace_name", PLATOON_TRACES)
@pytest.mark.parametrize("use_float64", [False, True])
def test_platoon_episode_matches_trace(load_trace, trace_name, use_float64):
    trace = load_trace(f"cacc_{trace_name}.npz")
    task_class = Catchup if "catchup" in trace_name else Slowdown
    task = task_class(PlatoonSettings(trace["h"].shape[1]))
    atol = 1e-9 if use_float64 else 2e-3
    reward_rtol = max(atol, 1e-6)
    with jax.enable_x64(use_float64):
        initial_state = task.make_initial_state(jnp.asarray(trace["reset_draw"]))
        states, observations, outcomes = replay_episode(task, initial_state, trace["actions"].astype(int))
    assert_allclose(states.headway, trace["h"], rtol=0, atol=atol)
    assert_allclose(states.speed, trace["v"], rtol=0, atol=atol)
    assert_allclose(states.acceleration, trace["u"], rtol=1e-6, atol=atol)
    assert_allclose(observations, trace["obs"], rtol=1e-6, atol=atol)
    assert_allclose(outcomes.reward, trace["reward_eval"], rtol=reward_rtol, atol=atol)
    assert_array_equal(outcomes.measures["collision_rate"], trace["collided"])
    safe_mask = ~trace["collided"].astype(bool)
    assert_allclose(outcomes.shaped[safe_mask], trace["reward_train"][safe_mask], rtol=reward_rtol, atol=atol)


def test_ring_episode_matches_trace(load_trace):
    trace = load_trace("flow_ring22.npz")
    task = Ring(RingSettings())
    initial_state = task.make_initial_state(
        jnp.asarray(task.initial_positions), jnp.zeros(22), jnp.asarray(trace["speed_factor"])
    )
    states, observations, outcomes = replay_episode(task, initial_state, trace["actions"][..., None])
    assert_allclose(states.speed, trace["speed"], rtol=0, atol=1e-4)
    assert_allclose(outcomes.reward, trace["reward"], rtol=0, atol=1e-4)
    assert_allclose(outcomes.measures["score"] / task.horizon, trace["score"], rtol=0, atol=1e-4)
    # Observed positions are periodic, so compare them modulo 1.
    assert_allclose((observations - trace["obs"] + 0.5) % 1, 0.5, rtol=0, atol=1e-4)


def test_figure_eight_steps_match_trace_away_from_crossing(load_trace):
    trace = load_trace("flow_eight14.npz")
    task = FigureEight(Settings())
    make_states = jax.vmap(task.make_initial_state, in_axes=(0, 0, None))
    states = make_states(trace["position"], trace["speed"], trace["speed_factor"])
    start_states = jax.tree.map(lambda leaf: leaf[:-1], states)
    next_states, outcomes = jax.jit(jax.vmap(task.step))(start_states, trace["actions"][..., None], None)
    expected_speed = trace["speed"][1:]
    entry_distances = [(start_states.position - entry) % task.road_length for entry in CROSSING_ENTRIES]
    distance_past_entry = np.min(entry_distances, axis=0)
    exit_mask = (distance_past_entry > 10) & (distance_past_entry < 39)
    exit_and_loop_mask = (distance_past_entry > 10) & (distance_past_entry < 175)
    # The model is exact on the exits. On the loops, SUMO occasionally brakes for the distant junction.
    for mask, atol in ((exit_mask, 1e-4), (exit_and_loop_mask, 0.02)):
        assert mask.sum() > 100
        assert_allclose(next_states.speed[mask], expected_speed[mask], rtol=0, atol=atol)
        assert_allclose(outcomes.reward[mask], trace["reward"][mask], rtol=0, atol=atol)
    assert (np.abs(next_states.speed - expected_speed)[exit_and_loop_mask] < 1e-4).mean() > 0.98
    assert_allclose(jax.vmap(task.observe)(states).observation, trace["obs"], rtol=0, atol=1e-4)
    assert_allclose(task.initial_positions, trace["position"][0], rtol=0, atol=1e-4)


@pytest.mark.parametrize("trace_name", ["random", "narrow"])
def test_powergrid_episode_with_reference_wiring_matches_trace(load_trace, trace_name):
    trace = load_trace(f"powergrid20_{trace_name}.npz")
    task = PowerGrid(PowerGridSettings(wiring="reference"))
    load_scales = np.stack([trace["load_R_scale"], trace["load_L_scale"]], axis=1)
    states, observations, outcomes = replay_episode(
        task,
        task.make_initial_state(load_scales[0]),
        inputs=(trace["actions"].astype(int), load_scales[1:]),
        step_function=lambda state, step_input: task.step_with_loads(state, *step_input),
    )
    assert_allclose(jax.vmap(task.compute_per_unit_voltage)(states), trace["voltage"], rtol=0, atol=1e-3)
    # Observations are in standard deviations. The currents oscillate briefly after each set point change.
    assert_allclose(observations, trace["obs"], rtol=0, atol=0.5)
    assert np.abs(observations - trace["obs"]).mean() < 0.02
    # The reward is discontinuous at a voltage error of 0.05, so skip the steps that are close to it.
    voltage_error = np.abs(trace["voltage"][1:] - 1)
    continuous_mask = np.abs(voltage_error - 0.05) > 1e-3
    assert_allclose(outcomes.reward[continuous_mask], trace["reward"][continuous_mask], rtol=0, atol=1e-3)
