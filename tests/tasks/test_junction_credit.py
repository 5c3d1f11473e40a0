"""The training reward of `junction` charges each crash to a car that is in it."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from numpy.testing import assert_allclose

from reticent.config.run import RunConfig
from reticent.config.task_settings import JunctionSettings
from reticent.tasks.junction import BRAKE_ACTION, GAS_ACTION, Junction, SpawnNoise


def play_spawn_crash(settings):
    """Return the outcomes of two steps, in which a car enters slot 0 and then brakes.

    Slot 0 holds a car that leaves in the first step. The car in slot 1 brakes on the entry cell of route 0,
    and is 4 steps old after the first step.
    """
    task = Junction(settings)
    state = task.reset(jax.random.key(0))
    state = dataclasses.replace(
        state,
        alive=state.alive.at[:2].set(True),
        route=state.route.at[:2].set(0),
        progress=state.progress.at[:2].set(jnp.array([task.layout.route_lengths[0] - 1, 0])),
        age=state.age.at[:2].set(3),
    )
    brake = jnp.full(task.car_count, BRAKE_ACTION)
    zeros = jnp.zeros(task.layout.entry_count)
    step = jax.jit(task.step_with_noise)
    spawn_at_first_entry = SpawnNoise((zeros + 1).at[0].set(0), zeros, zeros)
    state, first = step(state, brake.at[0].set(GAS_ACTION), spawn_at_first_entry, 0.5)
    _, second = step(state, brake, SpawnNoise(zeros + 1, zeros, zeros), 0.5)
    return first, second


def test_crash_on_entering_is_charged_to_the_new_car_and_not_to_the_one_that_left_its_slot():
    first, second = play_spawn_crash(RunConfig.for_task("junction", {}).task_settings)
    assert_allclose([first.reward[:2], second.reward[:2]], [[-10, -10.04], [-10.01, -10.05]], rtol=1e-6)
    assert_allclose([first.shaped[:2], second.shaped[:2]], [[0, -10.04], [-20.01, -10.05]], rtol=1e-6)
    assert (first.shaped + second.shaped).sum() == pytest.approx((first.reward + second.reward).sum())


def test_stored_run_trains_on_the_reported_reward():
    first, _ = play_spawn_crash(JunctionSettings())
    assert first.shaped is None
