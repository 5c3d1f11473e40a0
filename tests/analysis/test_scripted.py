"""The random baseline under an action mask."""

import jax.numpy as jnp
import numpy as np
from pytest import approx

from reticent.analysis.scripted import evaluate_scripted_policies, sample_legal_actions
from reticent.environments.base import JaxVectorEnv
from reticent.graph import Graph
from reticent.tasks.base import AbstractTask, Discrete, Outcome, View


class AlternatingMaskTask(AbstractTask):
    """Actions 1 and 3 are legal on even steps, and action 2 on odd ones. The reward is the action."""

    graph = Graph.complete(2)
    actions = Discrete(4)
    horizon = 4

    def reset(self, key):
        return jnp.array(0)

    def observe(self, step_count):
        action_mask = jnp.array([[False, True, False, True], [False, False, True, False]])[step_count % 2]
        return View(jnp.zeros((2, 1)), legal=jnp.stack([action_mask, action_mask]))

    def step(self, step_count, action, key):
        is_legal = self.observe(step_count).legal[jnp.arange(2), action].all()
        return step_count + 1, Outcome(action.astype(float), measures={"legal": is_legal})


def test_random_baseline_is_uniform_over_the_legal_actions_of_each_step():
    metrics = evaluate_scripted_policies(JaxVectorEnv(AlternatingMaskTask()), {}, 500, 0)["random"]

    assert metrics["legal"].value == 1
    assert metrics["reward"].value == approx(2 * 2, abs=0.1)


def test_prefix_mask_draws_the_same_numbers_as_an_integer_bound():
    action_counts = np.array([2, 5, 3])
    action_mask = np.broadcast_to(np.arange(5) < action_counts[:, None], (7, 3, 5))

    actions = sample_legal_actions(np.random.default_rng(0), action_mask)

    np.testing.assert_array_equal(actions, np.random.default_rng(0).integers(action_counts, size=(7, 3)))
