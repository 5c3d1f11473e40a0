"""The budget-conditioned policies, their calibration and their frontier."""

import dataclasses
import json
import shutil

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fixtures.policies import PolicyFixture
from fixtures.tasks import assert_trees_close, make_line_graph, make_trainer, run_training
from numpy.testing import assert_allclose
from pytest import approx
from safetensors.numpy import load_file, save_file
from scipy.special import expit, logit

import reticent
from reticent.agents.peer_history import ARRIVED_EARLIER
from reticent.analysis.calibration import recalibrate_offsets, solve_biases
from reticent.analysis.evaluation import Evaluator
from reticent.analysis.frontier import measure_frontier
from reticent.analysis.summary import summarize_episodes
from reticent.cli.main import main
from reticent.config.task_settings import AgentCountSettings, RelaySettings
from reticent.config.tasks import TASKS
from reticent.graph import Graph
from reticent.learning.sharding import RngStream
from reticent.methods.dial import SCORE_SCALE
from reticent.tasks.base import AbstractTask, Discrete, Outcome, View
from reticent.tasks.relay import Relay
from reticent.tasks.vote import Vote


class IndependentBitsTask(AbstractTask):
    """Each agent must output the bit that it observes, so messages have no value."""

    graph = Graph.complete(3)
    actions = Discrete(2)
    horizon = 3

    def reset(self, key):
        return jax.random.bernoulli(key, shape=(3,))

    def observe(self, bits):
        return View(bits[:, None].astype(float))

    def step(self, bits, action, key):
        return self.reset(key), Outcome((action == bits).astype(float))


class QueueTask(AbstractTask):
    """Four agents arrive in rotation. The second newest must output the bit that the oldest observes."""

    graph = Graph.complete(4)
    actions = Discrete(2)
    horizon = 24

    def reset(self, key):
        return jnp.zeros((), int), jax.random.bernoulli(key)

    def observe(self, state):
        step_count, bit = state
        age = (step_count - jnp.arange(4)) % 4
        return View((age == 3)[:, None] * jnp.array([1.0, 2.0 * bit - 1]), arrived=age == 0)

    def step(self, state, action, key):
        step_count, bit = state
        age = (step_count - jnp.arange(4)) % 4
        is_correct = (age == 1) & (action == bit)
        return (step_count + 1, jax.random.bernoulli(key)), Outcome(is_correct.astype(float))


@pytest.fixture(scope="module")
def vote_run(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("dial") / "run"
    return reticent.train("vote", "dial", out=output_directory, steps=150_000, episodes=256, progress=False)


def test_training_saves_a_frontier_with_its_default_budget(vote_run):
    frontier = json.loads((vote_run.path / "frontier.json").read_text())
    assert (vote_run.path / "frontier.png").read_bytes().startswith(b"\x89PNG")
    assert frontier["helps"] and frontier["knee"] in frontier["points"]
    assert vote_run.summary["budget"] == frontier["default_budget"] == approx(vote_run.policy.budget)
    assert vote_run.summary["reward"] > 0.93 * frontier["points"][-1]["reward"]
    assert 0.1 <= vote_run.evaluate(budget="knee")["budget"] == frontier["knee"]["budget"] <= 0.35
    assert vote_run.evaluate()["reward"] == vote_run.summary["reward"]
    for point, control in zip(frontier["points"], frontier["random"], strict=True):
        assert point["usage"] == approx(point["budget"], abs=0.02)
        assert control["usage"] == approx(point["budget"], abs=0.02)
        if 0 < point["budget"] < 0.4:
            assert point["reward"] > 1.3 * control["reward"]


@pytest.mark.parametrize(("budget", "tolerance"), [(0, 0), (0.083, 0.02), (0.777, 0.02), (1, 0)])
def test_usage_matches_budgets_between_levels_and_at_the_extremes(vote_run, budget, tolerance):
    assert vote_run.evaluate(budget=budget)["usage"] == approx(budget, abs=tolerance)


def test_resume_recalibrates_and_saves_offsets_that_exceed_the_budget(vote_run, tmp_path):
    path = shutil.copytree(vote_run.path, tmp_path / "run")
    arrays = load_file(path / "checkpoint.safetensors")
    [offsets_key] = [key for key in arrays if key.startswith("networks") and key.endswith("corrections")]
    arrays[offsets_key][10:12] += 3  # The levels on either side of 0.2.
    save_file(arrays, path / "checkpoint.safetensors")
    assert not reticent.evaluate(path, budget=0.2)["budget_kept"]
    (path / "summary.json").unlink()
    points = reticent.resume(path, progress=False).saved_frontier["points"]
    budgets = [point["budget"] for point in points]
    assert [point["usage"] for point in points] == approx(budgets, rel=0.05, abs=0.01)
    assert reticent.evaluate(path, budget=0.2)["usage"] == approx(0.2, abs=0.015)


def test_solve_biases_pools_violators_and_marks_unreached_levels():
    # The usages at biases 0 and 2 are in the wrong order. Pooled, they are 0.5 from bias 0.5 to 1.5.
    biases, message_counts = np.array([-80, -5, 0, 2, 7]), np.array([0, 20, 60, 40, 80])
    levels = np.array([0.2, 1 / 3, 2 / 3, 0.9])
    solved_biases, is_reached = solve_biases(levels, biases, message_counts, np.full(5, 100))
    assert solved_biases == approx([-5, -2.25, 4.25, 7], abs=1e-4)  # logit(1/3) is half of logit(0.2).
    assert is_reached.tolist() == [True, True, True, False]


def test_frontier_with_overrides_does_not_overwrite_the_saved_frontier(vote_run, capsys):
    saved_frontier = (vote_run.path / "frontier.json").read_bytes()
    assert main(["frontier", str(vote_run.path), "--loss", "1"]) == 0
    stdout = capsys.readouterr().out
    assert "no better than random play" in stdout and "Stay silent" not in stdout
    assert "frontier-loss-1.0.png" in stdout
    assert (vote_run.path / "frontier.json").read_bytes() == saved_frontier


@pytest.mark.parametrize(
    ("sampled_gain", "greedy_gain", "expected_conclusion"),
    [(0.005, 0, "no_gain"), (0.005, 0.005, "communication_helps"), (0.02, 0, "communication_helps")],
)
def test_gain_below_one_percent_must_hold_with_greedy_actions(sampled_gain, greedy_gain, expected_conclusion):
    class FixedReturnEvaluator(Evaluator):
        """Returns 0 for random play, 1 at budget 0, and 1 plus a gain at other budgets."""

        def __call__(self, policy, seed):
            gain = greedy_gain if self.greedy else sampled_gain
            score = np.any(policy.head.layer.weight) * (1 + gain * float(policy.budget > 0))
            result = super().__call__(policy, seed)
            return eqx.tree_at(lambda node: node.episode_stats.reward, result, np.full(8, score))

    trainer = make_trainer(IndependentBitsTask(), "dial")
    frontier = measure_frontier(FixedReturnEvaluator(trainer.env, 8), trainer.recipe.networks.policy, 0)
    assert frontier.conclusion == expected_conclusion


@pytest.mark.parametrize("score", [-30.0, 0.0, 12.0])
def test_recalibration_cancels_a_constant_score(score):
    trainer = make_trainer(QueueTask(), "dial", envs=32)
    policy = eqx.tree_at(
        lambda node: node.exchanges[0].router.score_layer,
        trainer.recipe.networks.policy,
        replace_fn=lambda layer: jax.tree.map(np.zeros_like, layer).with_bias_offset(score),
    )
    gate = recalibrate_offsets(Evaluator(trainer.env, 256), policy, 0).exchanges[0].router
    usages = expit(logit(gate.levels) + gate.logit_offsets + SCORE_SCALE * score)
    assert usages == approx(gate.levels, rel=0.05, abs=0.005)


def test_frontier_recommends_silence_when_messages_have_no_value():
    trainer = make_trainer(IndependentBitsTask(), "dial", steps=20_000, learning_rate=0.01, discount=0)
    state, _ = run_training(trainer)
    evaluator = Evaluator(trainer.env, 256, stream=RngStream.FRONTIER)
    frontier = measure_frontier(evaluator, state.networks.policy, 0).to_dict()
    assert not frontier["helps"]
    assert (frontier["conclusion"], frontier["default_budget"]) == ("no_gain", 0)
    unfinished = measure_frontier(evaluator, state.networks.policy, 0, is_improving=True)
    assert (unfinished.conclusion, unfinished.default_budget) == ("inconclusive", 1)
    untrained = measure_frontier(evaluator, trainer.recipe.networks.policy, 0)
    assert untrained.reasons == ["no_better_than_random_play"]
    assert (frontier["knee"]["usage"], frontier["knee"]["reward"]) == approx((0, 3), abs=0.05)


def test_dial_range_is_near_optimal_on_relay_at_every_budget(careful_compiler):
    trainer = make_trainer(Relay(RelaySettings()), "dial-range", **TASKS["relay"].preset)
    state, _ = run_training(trainer)
    evaluator = Evaluator(trainer.env, 512)
    for budget, optimal_reward in ((0, 0), (0.026, 0.25), (0.082, 0.5), (0.169, 0.75), (0.292, 1), (2, 1)):
        result = evaluator(state.networks.policy.with_budget(budget), 0)
        metrics = summarize_episodes(result, trainer.env).metrics
        assert metrics["reward"].value / 16 == approx(optimal_reward, abs=0.05)
        assert metrics["range_cost"].value <= 1.05 * budget


@pytest.mark.slow
def test_lagrangian_meets_its_budget_and_outperforms_random_links():
    settings = TASKS["vote"].preset | {"envs": 128, "minibatches": 8, "budget": 0.145}
    _, metric_rows = run_training(make_trainer(Vote(AgentCountSettings()), "lagrangian", **settings))
    assert metric_rows[-1]["usage"] == approx(0.145, abs=0.02)
    # The reward per agent is 0.155 with random links, and 0.487 with the links of highest weight.
    assert metric_rows[-1]["reward"] / 7 > 0.4


def test_peer_history_matches_known_values():
    fixture = PolicyFixture("dial", make_line_graph(2))
    fixture.cue = dataclasses.replace(fixture.cue, budget=jnp.ones_like(fixture.cue.budget))
    is_first = (np.arange(6) == 3)[:, None, None] & (np.arange(2) == 1)
    output = fixture.run_policy(fixture.observation, is_first).exchange_outputs[0]
    history, _ = output.route.draw
    assert history.peer_age[:, 0, 0, 0].tolist() == [1, 2, 3, 1, 2, 3]
    assert history.peer_age[:, 0, 1, 0].tolist() == [1, 2, 3] + [ARRIVED_EARLIER] * 3
    message_features = np.stack(history.message_features, -1)[:, 0, 0, 0]
    first_values = np.tanh(output.payload[:, 0, :, 0, 0])
    assert not message_features[[0, 3]].any()
    assert_allclose(message_features[2], [1, first_values[1, 1], 1, first_values[1, 0]], 1e-5)


def test_gates_learn_to_select_the_receiver_from_peer_age():
    trainer = make_trainer(QueueTask(), "dial", envs=32, steps=60_000, learning_rate=0.01, discount=0)
    state, _ = run_training(trainer)
    evaluator = Evaluator(trainer.env, 64)
    policy = recalibrate_offsets(evaluator, state.networks.policy, 0)
    assert_trees_close(policy, recalibrate_offsets(evaluator, policy, 0))
    metrics = summarize_episodes(evaluator(policy.with_budget(0.1), 0), trainer.env).metrics
    # One link in 12 is needed. Selecting only the sender would give 0.5 + 0.5 * 0.1 / 0.25 = 0.7.
    assert metrics["usage"].value == approx(0.1, abs=0.01)
    assert metrics["reward"].value > 0.77


@pytest.mark.parametrize(("message_size", "precision"), [(16, 1), (2, 4)])
def test_quantized_payload_takes_only_the_values_that_its_bits_encode(message_size, precision):
    fixture = PolicyFixture("tarmac", message=message_size, precision=precision)
    output = fixture.run_policy(3 * fixture.observation).exchange_outputs[0]
    assert (output.comm_cost.bits == 12 * message_size * precision).all()
    assert output.inbox.payload.shape[-1] == message_size
    assert_allclose(np.unique(output.inbox.payload), np.linspace(-1, 1, 2**precision), atol=1e-6)


def test_fixed_budget_method_rejects_budget_and_frontier(request):
    run_directory = request.config.rootpath / "tests" / "fixtures" / "format-1" / "finished" / "cobe"
    for command, settings in ((reticent.evaluate, {"budget": 0.2}), (reticent.frontier, {})):
        with pytest.raises(
            reticent.UsageError, match=r"cobe is not budget-conditioned.*dial, dial-range, random"
        ):
            command(run_directory, **settings)


@pytest.mark.parametrize(("env_count", "expected_count"), [(128, 19), (34, 3), (32, 1), (8, 1)])
def test_dial_range_moves_only_surplus_environments_to_the_full_budget(env_count, expected_count):
    """Of 128, the last 16 are moved, and 3 of the first 112 are at level 31 already."""
    trainer = make_trainer(Relay(RelaySettings()), "dial-range", envs=env_count, minibatches=1)
    assert (trainer.env_budgets == 1).sum() == expected_count
    assert len(set(trainer.env_budgets)) == min(env_count, 32)
