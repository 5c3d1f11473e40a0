"""A task's dynamics may change only together with its version, because saved runs depend on them."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from fixtures.sumo_networks import make_env, needs_sumo, run_episode, write_street_scenario

from reticent.config.tasks import TASKS
from reticent.tasks.base import Discrete

STORED_CHECKSUMS = json.loads(Path(__file__).with_name("trajectories.json").read_text())
MAX_STEPS = 30


def get_expected_checksums(task_name):
    version = str(TASKS[task_name].version)
    return pytest.approx(STORED_CHECKSUMS[task_name][version], rel=2e-3)


def compute_checksums(task_name, **settings):
    """Return the team reward and the observations' L1 norm at every tenth step of a seeded random policy."""
    env = make_env(task_name, **settings)
    rng = np.random.default_rng(0)

    def sample_actions(states):
        if isinstance(env.action_space, Discrete):
            return rng.integers(env.action_space.size, size=env.graph.agent_count)
        return rng.random((env.graph.agent_count, 1))

    states, outcomes = run_episode(env, sample_actions, steps=min(MAX_STEPS, env.horizon))
    views = jax.jit(jax.vmap(env.observe))(states)
    team_rewards = outcomes.reward.sum((1, 2))
    observation_norms = np.abs(views.observation).sum((1, 2, 3))
    return np.stack([team_rewards, observation_norms], axis=-1)[9::10].ravel().tolist()


@pytest.mark.parametrize("task_name", [name for name in TASKS if "signals" not in name])
def test_trajectory_matches_stored_version(task_name):
    assert compute_checksums(task_name) == get_expected_checksums(task_name)


@needs_sumo
def test_signal_trajectory_matches_stored_version(tmp_path):
    """This network has one route per trip. On the grid, rounding breaks ties between equally fast routes."""
    stored_defaults = {"scenario_version": 1, "observe_demand": False}
    checksums = compute_checksums("signals", net=write_street_scenario(tmp_path), **stored_defaults)
    assert checksums == get_expected_checksums("signals")
