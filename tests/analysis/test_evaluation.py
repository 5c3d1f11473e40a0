"""Evaluation on a task with episodes of unequal length."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fixtures.tasks import make_trainer
from pytest import approx

from reticent import DivergedError
from reticent.analysis.evaluation import Evaluator
from reticent.analysis.summary import summarize_episodes
from reticent.graph import Graph
from reticent.tasks.base import AbstractTask, Discrete, Outcome, View

EPISODE_COUNT = 1001


class VariableLengthTask(AbstractTask):
    """Half of the episodes last 1 step with reward 4 per agent. The others last 9, with reward 1 per step.

    One of the three agents is inactive.
    """

    graph = Graph.complete(3)
    actions = Discrete(2)
    horizon = 9
    verdicts = ("short",)

    def reset(self, key):
        return jax.random.bernoulli(key)

    def observe(self, is_short):
        return View(jnp.zeros((3, 1)), jnp.arange(3) < 2)

    def step(self, is_short, action, key):
        reward = jnp.full(3, jnp.where(is_short, 4.0, 1.0))
        return is_short, Outcome(reward, is_short, {"short": is_short, "two": jnp.array(2)})


@pytest.fixture(scope="module")
def trainer():
    return make_trainer(VariableLengthTask(), "broadcast")


@pytest.fixture(scope="module")
def result(trainer):
    return Evaluator(trainer.env, EPISODE_COUNT)(trainer.recipe.networks.policy, 0)


def test_each_episode_counts_once_regardless_of_its_length(result, trainer):
    summary = summarize_episodes(result, trainer.env)

    values = {name: estimate.value for name, estimate in summary.metrics.items()}
    short_count = round(values["short"] * EPISODE_COUNT)
    long_count = EPISODE_COUNT - short_count
    assert summary.episode_count == EPISODE_COUNT
    assert values["short"] == approx(0.5, abs=0.05)
    assert values["reward"] == approx(2 * (4 * short_count + 9 * long_count) / (short_count + 9 * long_count))
    assert values["usage"] == 1
    assert values["usage_all_slots"] == 2 / 6
    assert values["bits"] == 4 * 32
    assert values["two"] == 2


def test_interval_widths_match_the_normal_approximation(result, trainer):
    metrics = summarize_episodes(result, trainer.env).metrics

    widths = {name: estimate.high - estimate.low for name, estimate in metrics.items()}
    assert widths["short"] == approx(2 * 1.96 * 0.5 / EPISODE_COUNT**0.5, rel=0.02)
    # Delta method: an episode's return is 2.6 x its length, with a residual of 5.4. The mean length is 5.
    assert widths["reward"] == approx(2 * 1.96 * 5.4 / 5 / EPISODE_COUNT**0.5, rel=0.2)


class OffsetRewardTask(AbstractTask):
    """The team earns 1,000 + 1/128 per step. A float32 sum drops the fraction once it is above 2**17."""

    graph = Graph.complete(2)
    actions = Discrete(2)
    horizon = 250

    def reset(self, key):
        return jnp.zeros(())

    def observe(self, state):
        return View(jnp.zeros((2, 1)))

    def step(self, state, action, key):
        return state, Outcome(jnp.array([1000, 1 / 128]))


@pytest.mark.slow
def test_return_of_a_long_episode_keeps_a_small_term_beside_a_large_offset():
    trainer = make_trainer(OffsetRewardTask(), "silent")
    result = Evaluator(trainer.env, 16)(trainer.recipe.networks.policy, 0)
    assert result.episode_stats.reward.tolist() == [250 * (1000 + 1 / 128)] * 16


def test_nan_raises_an_error_that_names_the_metric(result, trainer):
    with pytest.raises(DivergedError, match="reward"):
        summarize_episodes(jax.tree.map(lambda leaf: leaf * np.nan, result), trainer.env)
