"""The adaptive schedule and the entropy controller, on synthetic learning curves."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pytest import approx

from reticent.agents.stage import ActorInput
from reticent.config.run import RunConfig
from reticent.config.training import TrainingSettings
from reticent.errors import UsageError
from reticent.learning import entropy
from reticent.learning.hyperparameters import Hyperparameters
from reticent.learning.schedule import AdaptiveSchedule
from reticent.learning.step_size import StepSizeController

SETTINGS = TrainingSettings(steps=120, max_steps=600, envs=1, rollout=1, minibatches=1)
UPDATES = np.arange(600)
NOISE = np.random.default_rng(0).normal(0, 0.01, 600)


@jax.jit
def run_schedule(returns):
    """Return the final length of the run, and the progress at each update."""

    def step(schedule, inputs):
        index, mean_return = inputs
        return schedule.update(mean_return, index + 1), schedule.get_progress(index)

    schedule, progress = jax.lax.scan(step, AdaptiveSchedule.create(SETTINGS), (UPDATES, returns))
    return schedule.total_updates, progress


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (0.001, 0), (1, 1000)])
@pytest.mark.parametrize(
    ("returns", "expected_updates"),
    [
        # The windows end at updates 45, 60, 80, 107, 143, 191, 255 and 300, and a run is twice its pause.
        (np.minimum(UPDATES / 20, 1), 120),
        (np.minimum(UPDATES / 80, 1), 286),
        (UPDATES / 600, 600),
        (np.clip((UPDATES - 110) / 10, 0, 1), 510),
        (np.where(UPDATES < 100, np.nan, np.minimum((UPDATES - 100) / 7, 1)), 382),
    ],
)
def test_run_ends_after_two_windows_on_a_plateau(returns, expected_updates, scale, shift):
    total_updates, _ = run_schedule(scale * (returns + NOISE) + shift)
    assert total_updates == expected_updates


def test_run_without_any_reward_trains_to_the_limit():
    total_updates, _ = run_schedule(np.zeros(600))
    assert total_updates == 600


def test_progress_pauses_at_one_quarter_and_ends_at_one():
    _, progress = run_schedule(np.minimum(UPDATES / 80, 1) + NOISE)
    assert np.asarray(progress)[[0, 15, 30, 143, 286]] == approx([0, 0.125, 0.25, 0.25, 1])
    assert (np.diff(progress) >= 0).all()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, (600_000, 5_000_000)), ({"steps": 9}, (9, 0)), ({"max_steps": "2k"}, (2000, 2000))],
)
def test_only_a_run_without_steps_has_an_adaptive_length(settings, expected):
    training = RunConfig.resolve({"task": "tasks:Task", **settings}).training
    assert (training.steps, training.max_steps) == expected


def test_max_steps_below_steps_is_refused():
    with pytest.raises(UsageError, match=r"max_steps \(5\) must be 0, or at least steps \(10\)"):
        TrainingSettings(steps=10, max_steps=5)


def test_entropy_coefficient_moves_toward_the_target_within_its_bounds():
    controller = entropy.EntropyController(jnp.array(0.2))
    # Halfway, the target is 0.5^2.5 = 0.1767767 of the maximum.
    assert controller.update(0.1, 2.0, 0.5).coef == approx(0.2 * math.exp(0.5 * (0.1767767 - 0.05)))
    assert controller.update(1.0, 2.0, 0.5).coef == approx(0.2 * math.exp(0.5 * (0.1767767 - 0.5)))
    assert entropy.EntropyController(jnp.array(2.99)).update(0.0, 2.0, 0.0).coef == entropy.MAX_COEF
    assert entropy.EntropyController(jnp.array(0.041)).update(2.0, 2.0, 1.0).coef == approx(entropy.MIN_COEF)


def test_max_entropy_counts_the_legal_actions_of_active_agents():
    action_mask = np.arange(4) < np.array([[1], [4], [2]])
    actor_input = ActorInput(None, np.array([True, True, False]), None, action_mask, None)
    assert entropy.compute_max_entropy(actor_input, 4) == approx(math.log(4) / 2)


@pytest.mark.parametrize(("progress", "expected"), [(0.0, 0), (0.5, -0.05 / 8), (1.0, -0.05)])
def test_noise_penalty_of_continuous_actions_is_not_annealed(progress, expected):
    hyperparameters = entropy.add_noise_penalty(Hyperparameters.from_settings(SETTINGS), progress)
    assert hyperparameters.get_entropy_coef((1 - progress) ** 2) == approx(expected)


@pytest.mark.parametrize(
    ("scale", "kl_divergence", "expected"),
    [(0.5, 0.02 / 0.64, 0.4), (0.5, 9.0, 0.25), (0.5, 0.0, 0.505), (1.0, 0.0, 1.0), (0.06, 9.0, 0.05)],
)
def test_step_size_falls_with_the_root_of_the_excess_kl_and_recovers_slowly(scale, kl_divergence, expected):
    controller = StepSizeController(jnp.array(scale))
    assert controller.update(jnp.array(kl_divergence), max_kl=0.02).scale == approx(expected)
