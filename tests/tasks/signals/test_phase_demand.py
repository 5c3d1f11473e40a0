"""The vehicle counts that each phase would serve, against hand arithmetic in both simulators."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
from fixtures.sumo_networks import make_env, needs_sumo, run_episode, write_street_scenario

from reticent.tasks.signals.phase_demand import compute_service_weights
from reticent.tasks.signals.scenario import Signal


def test_a_lane_counts_by_the_fraction_of_its_links_that_are_green():
    signals = [Signal("a", ["Ggr", "rGG"])]
    network = SimpleNamespace(signals=signals, link_count=3, incoming_lanes=np.array([[0, 0, 1]]))
    assert compute_service_weights(network).tolist() == [[[0.5, 0.5, 0], [0, 0.5, 1]]]


@needs_sumo
@pytest.mark.parametrize("simulator", ["fast", "sumo"])
def test_a_queue_at_a_red_light_fills_the_zones_of_its_own_phase(tmp_path, simulator):
    """Cars stop 7.5 m apart, from 1 m before the line: 6 are within 40 m, and 15 within 110 m."""
    env = make_env("signals", net=write_street_scenario(tmp_path), simulator=simulator)
    states, _ = run_episode(env, lambda states: 0, steps=28)
    state = jax.tree.map(lambda leaf: leaf[-1, 0], states)
    green_demand, red_demand = env.task.compute_phase_demand(state.sensor_data)[0]
    assert red_demand[1:].tolist() == [6, 15]
    assert red_demand[0] > 15
    assert green_demand[0] == 0
    np.testing.assert_allclose(env.task.observe(state).observation[0, -2:], np.log([7, 16]), rtol=1e-6)
