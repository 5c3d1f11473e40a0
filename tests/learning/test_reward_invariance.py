"""Learning on a task of fixed length does not depend on the reward's offset or scale."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fixtures.tasks import make_trainer
from numpy.testing import assert_allclose
from pytest import approx

from reticent.graph import Graph
from reticent.learning.trainer import MAX_UPDATES_PER_CALL
from reticent.tasks.base import AbstractTask, Discrete, Outcome, View


class AffineRewardTask(AbstractTask):
    """An agent must output its bit. The state holds the reward's parameters, so that tests compile once.

    The episode is truncated after 4 steps. `ending` 1 terminates it there instead, with no clock in the
    observation, and `ending` 2 terminates it at the first wrong action.
    """

    graph = Graph.complete(1)
    actions = Discrete(2)
    horizon = 4

    def reset(self, key):
        return {"bit": jax.random.bernoulli(key), "step": jnp.zeros((), int), "parameters": jnp.zeros(3)}

    def observe(self, state):
        return View(jax.nn.one_hot(state["bit"].astype(int), 2)[None])

    def step(self, state, action, key):
        scale, shift, ending = state["parameters"]
        is_correct = action[0] == state["bit"]
        terminated = (ending == 1) & (state["step"] == 3) | (ending == 2) & ~is_correct
        next_state = state | {"bit": jax.random.bernoulli(key), "step": state["step"] + 1}
        return next_state, Outcome((scale * is_correct + shift)[None], terminated, {"accuracy": is_correct})


@pytest.fixture(scope="module")
def train():
    """Return a function that trains with the given reward, and returns the state and the accuracy curve."""
    settings = {"envs": 32, "rollout": 4, "steps": 128 * MAX_UPDATES_PER_CALL, "learning_rate": 0.01}
    trainer = make_trainer(AffineRewardTask(), "silent", **settings, learner_version=2, advantage_floor=0.3)
    reset_where = trainer.env.reset_where
    trainer.env.reset_where = lambda state, *args: (
        reset_where(state, *args) | {"parameters": state["parameters"]}
    )

    def train_with_reward(scale, shift, ending):
        state = trainer.init()
        parameters = np.tile(np.float32([scale, shift, ending]), (32, 1))
        env_state = state.rollout_state.env_state | {"parameters": parameters}
        state = dataclasses.replace(
            state, rollout_state=dataclasses.replace(state.rollout_state, env_state=env_state)
        )
        state, metrics = trainer.run_updates(trainer.restore(state), MAX_UPDATES_PER_CALL)
        return state, np.array([row.to_dict()["accuracy"] for row in metrics])

    return train_with_reward


@pytest.mark.parametrize("ending", [0, 1])
@pytest.mark.parametrize(("scale", "shift"), [(1, 200), (1, 1000), (0.001, 0), (1000, -5000)])
def test_learning_curve_is_unchanged_by_an_affine_reward(train, scale, shift, ending):
    _, expected = train(1, 0, ending)
    _, actual = train(scale, shift, ending)
    assert expected[0] < 0.65 and actual[-5:].mean() > 0.98
    assert_allclose(actual, expected, atol=0.03)


def test_a_constant_reward_still_counts_if_episodes_can_end_early(train):
    # A correct action earns -1 and continues. A wrong one earns -1.1 and ends the episode, which is better.
    state, accuracy = train(0.1, -1.1, 2)
    assert state.reward_centering.offset == 0
    assert accuracy[-5:].mean() == approx(0, abs=0.05)
