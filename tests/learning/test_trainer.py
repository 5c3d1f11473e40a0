"""The trainer's contract, including features that no registered method uses."""

import dataclasses
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from fixtures.tasks import (
    ConstantRewardTask,
    ContinuousTargetTask,
    OneBitTask,
    assert_trees_close,
    make_method_inputs,
    make_trainer,
    run_training,
)
from numpy.testing import assert_allclose, assert_array_equal
from pytest import approx

from reticent.agents.layers import Linear
from reticent.agents.routers import AbstractRouter, Route
from reticent.agents.stage import Cue
from reticent.config.method_settings import MessageEncodingSettings
from reticent.config.task_settings import NavigationSettings
from reticent.graph import Graph
from reticent.learning.costs import AbstractCostRule
from reticent.learning.critics import Critic
from reticent.learning.recipe import ParamGroup, Recipe
from reticent.learning.rollout import collect_rollout, init_rollout_state
from reticent.learning.trainer import Trainer
from reticent.ops import masked_normalize
from reticent.tasks.base import AbstractTask, Discrete, Outcome, View
from reticent.tasks.navigation import Navigation
from reticent.tasks.particles import ParticleState

SHORT_RUN_SETTINGS = {"envs": 32, "rollout": 4, "steps": 20_000, "learning_rate": 0.01}


class IndexEncodingTask(AbstractTask):
    """Observations and rewards equal 100 * env + 10 * step + agent. Environment 2 terminates after 3 steps.

    The state is `[env, step]`, and a reset sets both to 0.
    """

    graph = Graph.complete(3)
    actions = Discrete(2)
    horizon = 50

    def reset(self, key):
        return jnp.zeros(2, int)

    def encode_indices(self, state):
        return 100.0 * state[0] + 10 * state[1] + jnp.arange(3)

    def observe(self, state):
        features = self.encode_indices(state)[:, None]
        return View(features, hints=features)

    def step(self, state, action, key):
        terminated = (state[0] == 2) & (state[1] == 2)
        return state.at[1].add(1), Outcome(self.encode_indices(state), terminated)


def test_batch_keeps_axis_order_and_resets_only_the_terminated_env():
    trainer = make_trainer(IndexEncodingTask(), "silent", envs=5, rollout=7, minibatches=1, discount=0.0)
    state = trainer.init()
    env_state = jnp.zeros((5, 2), int).at[:, 0].set(jnp.arange(5))
    view = trainer.env.observe(env_state)
    rollout_state = dataclasses.replace(state.rollout_state, env_state=env_state, view=view)
    state = dataclasses.replace(state, rollout_state=rollout_state)
    _, rollout = jax.jit(trainer.collect_rollout)(state, 1.0)
    networks, _, batch, _ = jax.jit(trainer.prepare_batch)(state, rollout, trainer.hyperparameters)

    time, env, agent = np.indices((7, 5, 3))
    after_reset = (env == 2) & (time >= 3)
    expected = np.where(after_reset, 10 * (time - 3), 100 * env + 10 * time) + agent
    assert_array_equal(rollout.view.observation[..., 0], expected)
    assert_array_equal(rollout.reward, expected)
    assert_array_equal(batch.critic_input.privileged_features[..., 0], expected)
    target_stats = networks.critics["reward"].head.target_stats
    returns = target_stats.denormalize(batch.value_targets["reward"].normalized_returns)
    assert_allclose(returns, expected, atol=1e-3)
    assert_array_equal(batch.actor_input.is_first, (env == 2) & (time == 3))
    assert np.argwhere(rollout.done).tolist() == [[2, 2]]


def test_per_agent_parameters_learn_opposite_continuous_actions():
    """The agents' observations are identically distributed, so shared parameters cannot exceed -2/3."""
    trainer = make_trainer(
        ContinuousTargetTask(), "broadcast", **SHORT_RUN_SETTINGS, parameters="per-agent", memory="gru"
    )
    _, metrics = run_training(trainer)
    assert metrics[-1]["reward"] > -0.1


def test_vmap_over_seeds_matches_separate_runs():
    trainers = [make_trainer(OneBitTask(), "random", seed=seed) for seed in (0, 1)]
    states = [jax.device_get(trainer.init()) for trainer in trainers]
    treedef = jax.tree.structure(states[0])
    states = [jax.tree.unflatten(treedef, jax.tree.leaves(state)) for state in states]
    stacked_states = jax.tree.map(lambda *leaves: np.stack(leaves), *states)

    trainer = trainers[0]
    scan_batched = jax.jit(jax.vmap(trainer.scan_updates, (0, None, None)))
    batched_state, _ = scan_batched(stacked_states, trainer.hyperparameters, 2)
    for seed, state in enumerate(states):
        expected, _ = trainer.run_updates(trainer.restore(state), 2)
        assert_trees_close(jax.tree.map(itemgetter(seed), batched_state.networks), expected.networks, 1e-4)


def test_reset_is_skipped_under_vmap_unless_an_env_of_some_seed_is_done():
    """Bootstrap values are computed in the same branch as the reset, so they show on which steps it ran."""
    trainer = make_trainer(IndexEncodingTask(), "silent")
    policy = trainer.recipe.networks.policy
    keys = jax.random.split(jax.random.key(0), 1)

    def compute_values(view, message_embeddings):
        return {"reward": jnp.ones(1)}

    def collect(env_index):
        state = init_rollout_state(trainer.env, policy, keys)
        state = dataclasses.replace(state, env_state=state.env_state.at[:, 0].set(env_index))
        _, rollout = collect_rollout(trainer.env, policy, state, Cue(jnp.ones(1)), keys, 5, compute_values)
        return rollout.bootstrap_values["reward"][:, 0]

    # Only the second seed terminates, at step 2. Step 4 is the last of the rollout. A batched predicate
    # would turn the conditional into a select, and give the first seed 0 at step 2.
    assert jax.jit(jax.vmap(collect))(jnp.array([0, 2])).tolist() == 2 * [[0, 0, 1, 0, 1]]


def test_update_is_the_same_on_one_device_and_on_two(monkeypatch):
    sharded_trainer = make_trainer(OneBitTask(), "cobe")
    monkeypatch.setattr(jax, "local_device_count", lambda: 1)
    single_trainer = make_trainer(OneBitTask(), "cobe")
    assert single_trainer.mesh.size == 1
    single_state, [single_metrics] = single_trainer.run_updates(single_trainer.init(), 1)
    sharded_state, [sharded_metrics] = sharded_trainer.run_updates(sharded_trainer.init(), 1)
    assert_trees_close(single_state.rollout_state.env_state, sharded_state.rollout_state.env_state)
    assert_trees_close(single_state.opt_state, sharded_state.opt_state, 1e-4)
    assert_trees_close(single_metrics.values, sharded_metrics.values, 1e-4)


class BinaryRequestRouter(AbstractRouter):
    """Requests from all peers or from none. The choice is trained by the policy gradient, like an action."""

    layer: Linear

    def noise(self, key, shape):
        return jax.random.gumbel(key, (*shape[:-1], 2))

    def route(self, features, ports, cue, noise, draw):
        logits = self.layer(features)
        sample = (logits + noise).argmax(-1) if draw is None else draw
        log_prob = (jax.nn.log_softmax(logits) * jax.nn.one_hot(sample, 2)).sum(-1)
        edge_mask = sample[..., None].astype(float) * ports.live
        return Route(edge_mask, edge_mask, log_prob, draw=sample)


class CostAdvantagePenalty(AbstractCostRule):
    def advantage(self, estimates, active_mask):
        advantage = estimates["reward"].advantage - 0.05 * estimates["cost"].advantage
        return masked_normalize(advantage, active_mask)


def test_recipe_with_requests_a_cost_critic_and_a_frozen_param_group_learns():
    env, kit, _ = make_method_inputs(OneBitTask(), "silent", **SHORT_RUN_SETTINGS)
    router = BinaryRequestRouter(kit.initializer.make_linear(16, 2, 0.01))
    exchange = kit.exchange(router, MessageEncodingSettings(message=4), "mean", initiator="receiver")
    networks = kit.networks(kit.policy(exchange))

    def get_request_cost(rollout):
        return rollout.samples[0].astype(float)

    cost_critic = Critic(
        2, 0, 0, 16, kit.initializer, central=False, credit="own", reward_fn=get_request_cost
    )
    networks = dataclasses.replace(networks, critics=networks.critics | {"cost": cost_critic})
    frozen_group = ParamGroup(
        lambda networks: networks.policy.encoder, lambda learning_rate, progress: optax.set_to_zero()
    )
    recipe = Recipe(networks, CostAdvantagePenalty(), (frozen_group,))
    state, metrics = run_training(Trainer(env, recipe, kit.training))
    assert metrics[-1]["success"] > 0.97
    # Only agent 1 requests: one request and one reply, over two edges.
    assert metrics[-1]["usage"] == approx(1, abs=0.05)
    assert_trees_close(state.networks.policy.encoder, networks.policy.encoder)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adamw(0.1, weight_decay=0.5),
        # PopArt's count of 1e30 would overflow this norm, and so cancel the whole update.
        optax.chain(optax.add_decayed_weights(0.5), optax.clip_by_global_norm(1e6), optax.sgd(0.1)),
    ],
    ids=["adamw", "clipped-l2"],
)
def test_weight_decay_shrinks_parameters_but_not_statistics_or_budget_offsets(optimizer):
    def get_buffers(networks):
        return (
            networks.policy.observation_stats,
            networks.policy.exchanges[0].router.logit_offsets,
            networks.critics["reward"].head.target_stats,
        )

    # Adding 1 makes every value non-zero, so that decay would change it.
    networks = jax.tree.map(lambda leaf: leaf + 1, make_trainer(OneBitTask(), "dial").recipe.networks)
    group = ParamGroup(lambda networks: networks, lambda learning_rate, progress: optimizer)
    transformation = Recipe(networks, groups=(group,)).make_optimizer(0.1, 0.0)
    zero_gradients = jax.tree.map(jnp.zeros_like, networks)
    updates, _ = jax.jit(transformation.update)(zero_gradients, transformation.init(networks), networks)
    new_networks = optax.apply_updates(networks, updates)

    assert_trees_close(get_buffers(new_networks), get_buffers(networks))
    assert_allclose(new_networks.policy.encoder.weight, 0.95 * networks.policy.encoder.weight, atol=1e-5)


@pytest.mark.parametrize("weakly_typed_step", [False, True])
def test_python_scalars_in_task_state_do_not_cause_recompilation(weakly_typed_step):
    def step(state, action, key):
        next_state = jnp.where(action[0], 1, 0) if weakly_typed_step else state + action[0]
        return next_state, Outcome(jnp.zeros(1))

    task = ConstantRewardTask()
    task.reset = lambda key: 0
    task.step = step
    trainer = make_trainer(task, "silent")
    state, _ = trainer.run_updates(trainer.init(), 1)
    trainer.run_updates(state, 1)
    assert trainer._jit_scan_updates._cache_size() == 1


def test_final_metric_is_none_in_updates_without_a_completed_episode():
    task = OneBitTask()
    task.horizon = 3
    task.step = lambda bit, action, key: (bit, Outcome(jnp.zeros(2), False, {"success": jnp.array(True)}))
    _, metrics = run_training(make_trainer(task, "silent", rollout=2, steps=4 * 40))
    assert [row["success"] for row in metrics] == [None, 1, 1, None]


@pytest.mark.parametrize("method", ["cobe", "acr"])
def test_gradients_are_finite_when_all_agents_and_landmarks_coincide(method):
    task = Navigation(NavigationSettings(agents=3))
    task.reset = lambda key: ParticleState(*jnp.zeros((3, 3, 2)))
    trainer = make_trainer(task, method, addressed=True)
    _, [metrics] = trainer.run_updates(trainer.init(), 1)
    assert metrics.find_non_finite() is None


def test_target_kl_stops_the_policy_update_but_not_the_critic_update():
    trainer = make_trainer(OneBitTask(), "silent", epochs=20, learning_rate=0.001)
    initial_state = trainer.init()
    full_state, [full_metrics] = trainer.run_updates(initial_state, 1)
    target_kl = trainer.hyperparameters.target_kl + 1e-6
    trainer.hyperparameters = dataclasses.replace(trainer.hyperparameters, target_kl=target_kl)
    stopped_state, [stopped_metrics] = trainer.run_updates(initial_state, 1)
    assert 0 < stopped_metrics.to_dict()["kl"] < full_metrics.to_dict()["kl"] / 4
    assert_trees_close(stopped_state.networks.critics, full_state.networks.critics)


def test_long_episodes_are_staggered_and_only_complete_ones_are_logged():
    def step(step_index, action, key):
        return step_index + 1, Outcome(jnp.zeros(1), False, {"step_index": step_index})

    task = ConstantRewardTask(horizon=120)
    task.step = step
    state, metrics = run_training(make_trainer(task, "silent", envs=4, rollout=30, steps=4 * 30 * 5))
    assert state.rollout_state.episode_stats.steps.tolist() == [0, 90, 60, 30]
    assert [row["step_index"] for row in metrics] == [None, None, None, 59.5, 59.5]
