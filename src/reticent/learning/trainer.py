"""The PPO training loop. An update is a pure function of the state, so seeds can be a `vmap` axis."""

import dataclasses
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from reticent.agents.policy import MessageEmbeddings
from reticent.agents.stage import Cue
from reticent.compilation import jit_with_options
from reticent.config.training import TrainingSettings
from reticent.environments.base import AbstractVectorEnv
from reticent.learning.batch import Batch, make_credit_graph
from reticent.learning.costs import USE_POLICY_BUDGET, AbstractCostRule, resolve_env_budgets
from reticent.learning.critics import CriticInput
from reticent.learning.entropy import EntropyController, compute_max_entropy
from reticent.learning.hyperparameters import Hyperparameters, compute_anneal_factor
from reticent.learning.metrics import UpdateMetrics, compute_rollout_metrics
from reticent.learning.orthogonalization import orthogonalize_updates
from reticent.learning.ppo import InitialState, LossMetrics, run_epochs
from reticent.learning.preparation import PreparedBatch, prepare_batch
from reticent.learning.recipe import Networks, Recipe
from reticent.learning.reward_centering import RewardCentering
from reticent.learning.rollout import (
    Rollout,
    RolloutState,
    collect_rollout,
    init_rollout_state,
    stagger_episodes,
)
from reticent.learning.schedule import AdaptiveSchedule
from reticent.learning.sharding import (
    REPLICATED,
    SEQUENCE_SHARDED_OVER_ENVS,
    SHARDED_OVER_ENVS,
    RngStream,
    make_env_keys,
    make_mesh,
    shard_over_envs,
)
from reticent.learning.state import TrainState
from reticent.learning.step_size import StepSizeController
from reticent.tasks.base import Discrete, MaskedView

MAX_UPDATES_PER_CALL = 64
"""The number of rows in the metrics buffer of one compiled call."""
NEUTRAL_BUDGET = 0.5
"""The budget for which a critic's budget input is 0."""


class Trainer:
    """Multi-agent PPO: MAPPO if the recipe's critics are centralised, and IPPO if they are local.

    Attributes:
        env: The vector environment.
        recipe: The method.
        settings: The training settings.
        mesh: The devices over which environments are sharded.
        env_budgets: Each environment's budget fraction, or `USE_POLICY_BUDGET`.
        credit_graph: The table that neighbourhood credit sums over.
        state_sharding: The sharding of each field of `TrainState`.
        hyperparameters: The settings that are passed to compiled code as arrays.
    """

    def __init__(self, env: AbstractVectorEnv, recipe: Recipe, settings: TrainingSettings) -> None:
        self.env = env
        self.recipe = recipe
        self.settings = settings
        self.mesh = make_mesh(1 if env.on_host else settings.envs // settings.minibatches)
        self.env_budgets = recipe.rule.probes(settings.envs)
        self.credit_graph = make_credit_graph(env, recipe.networks.critics.values(), settings.learner_version)

        # A prefix tree of the state: each sharding stands for a whole subtree.
        replicated: PyTree = NamedSharding(self.mesh, REPLICATED)
        by_env: PyTree = NamedSharding(self.mesh, SHARDED_OVER_ENVS)
        self.state_sharding: PyTree = TrainState(
            networks=replicated,
            opt_state=replicated,
            cost_objective=replicated,
            rollout_state=by_env,
            seed=replicated,
            update_count=replicated,
            reward_centering=replicated,
            entropy_controller=replicated,
            schedule=replicated,
            step_size_controller=replicated,
        )
        self.hyperparameters = jax.device_put(Hyperparameters.from_settings(settings), replicated)
        self._jit_make_initial_state = jit_with_options(
            self.make_initial_state, optimize=False, out_shardings=self.state_sharding
        )
        self._jit_scan_updates = jit_with_options(
            self.scan_updates, out_shardings=(self.state_sharding, replicated)
        )
        self._jit_scan_updates_batched = jit_with_options(self._scan_updates_batched)

    # Host-side entry points, which call compiled code.

    def init(self, recipe: Recipe | None = None, seed: int | None = None) -> TrainState:
        """Return the state before the first update.

        Args:
            recipe: The same method, initialised for another seed. Only its arrays are used, so nothing is
                recompiled. Defaults to the trainer's recipe.
            seed: Defaults to `settings.seed`.
        """
        recipe = self.recipe if recipe is None else recipe
        seed = self.settings.seed if seed is None else seed
        treedef = jax.tree.structure((self.recipe.networks, self.recipe.rule))
        networks, cost_objective = jax.tree.unflatten(
            treedef, jax.tree.leaves((recipe.networks, recipe.rule))
        )
        return self.env.block_until_ready(
            self._jit_make_initial_state(networks, cost_objective, np.int32(seed))
        )

    def restore(self, state: TrainState) -> TrainState:
        """Shard a checkpoint's `state` over this machine's devices. Host simulators start new episodes."""
        if self.env.on_host:
            state = dataclasses.replace(state, rollout_state=self.init().rollout_state)
        return jax.device_put(state, self.state_sharding)

    def get_total_updates(self, state: TrainState) -> int:
        """Return the number of updates of the whole run. Under `max_steps`, it can grow after `state`."""
        return self.settings.update_count if state.schedule is None else int(state.schedule.total_updates)

    def lower(self) -> jax.stages.Lowered:
        """Trace the training program. It allocates nothing. Once compiled, `run_updates` reuses it."""
        state_spec = jax.eval_shape(
            self._jit_make_initial_state, self.recipe.networks, self.recipe.rule, np.int32(0)
        )
        return self._jit_scan_updates.lower(state_spec, self.hyperparameters, np.int32(0))

    def estimate_memory_bytes(self, compiled: jax.stages.Compiled) -> int:
        """Return the compiler's estimate of the memory of the `compiled` program, summed over devices."""
        memory = compiled.memory_analysis()
        if memory is None:  # Not every backend reports it.
            return 0
        device_bytes = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
        return self.mesh.size * device_bytes

    def run_updates(self, state: TrainState, update_count: int) -> tuple[TrainState, list[UpdateMetrics]]:
        """Run updates in one compiled call. How they are split into calls does not affect results.

        Args:
            state: The state before the first of them.
            update_count: At most `MAX_UPDATES_PER_CALL`.

        Returns:
            The new state, and the metrics of each update.
        """
        result = self._jit_scan_updates(state, self.hyperparameters, np.int32(update_count))
        state, metrics = self.env.block_until_ready(result, update_count * self.settings.batch_size)
        return state, _unstack_metrics(metrics, update_count)

    def run_updates_batched(
        self, states: list[TrainState], update_counts: list[int]
    ) -> list[tuple[TrainState, list[UpdateMetrics]]]:
        """Apply `run_updates` to the `states` and `update_counts` of several seeds, in one `vmap`."""
        if len(states) == 1:
            return [self.run_updates(states[0], update_counts[0])]
        results = self._jit_scan_updates_batched(
            states, self.hyperparameters, np.array(update_counts, np.int32)
        )
        results = self.env.block_until_ready(results, sum(update_counts) * self.settings.batch_size)
        return [
            (state, _unstack_metrics(metrics, update_count))
            for (state, metrics), update_count in zip(results, update_counts, strict=True)
        ]

    # Pure functions, which are traced.

    def make_initial_state(
        self, networks: Networks, cost_objective: AbstractCostRule, seed: Int[Array, ""]
    ) -> TrainState:
        """Initialise the optimiser for `networks`, and reset the environments from `seed`."""
        opt_state = self._make_optimizer(jnp.zeros(()), jnp.zeros(())).init(networks)
        keys = make_env_keys(seed, RngStream.INITIAL_RESET, 0, self.settings.envs)
        rollout_state = init_rollout_state(self.env, networks.policy, keys)
        rollout_state = stagger_episodes(rollout_state, self.env.horizon, self.settings.rollout)
        controls_entropy = self.settings.entropy == "auto" and isinstance(self.env.action_space, Discrete)
        state = TrainState(
            networks,
            opt_state,
            cost_objective,
            rollout_state,
            seed,
            update_count=jnp.zeros_like(seed),
            reward_centering=RewardCentering() if self.settings.learner_version > 1 else None,
            entropy_controller=EntropyController() if controls_entropy else None,
            schedule=AdaptiveSchedule.create(self.settings) if self.settings.max_steps else None,
            step_size_controller=StepSizeController() if self.settings.max_kl else None,
        )
        return _strip_weak_types(state)

    def scan_updates(
        self, state: TrainState, hyperparameters: Hyperparameters, update_count: Int[Array, ""]
    ) -> tuple[TrainState, UpdateMetrics]:
        """Repeat `update_step` `update_count` times. The metrics are padded to `MAX_UPDATES_PER_CALL`."""
        update_step = jax.jit(self.update_step)

        def run_update(
            index: Array, carry: tuple[TrainState, UpdateMetrics]
        ) -> tuple[TrainState, UpdateMetrics]:
            state, metrics_buffer = carry
            state, metrics = update_step(state, hyperparameters)
            return state, jax.tree.map(lambda rows, row: rows.at[index].set(row), metrics_buffer, metrics)

        _, metrics_spec = update_step.eval_shape(state, hyperparameters)
        metrics_buffer = jax.tree.map(
            lambda row: jnp.zeros((MAX_UPDATES_PER_CALL, *row.shape), row.dtype), metrics_spec
        )
        return _strip_weak_types(jax.lax.fori_loop(0, update_count, run_update, (state, metrics_buffer)))

    def update_step(
        self, state: TrainState, hyperparameters: Hyperparameters
    ) -> tuple[TrainState, UpdateMetrics]:
        """Run one PPO update from `state`: collect a rollout, estimate advantages, and optimise."""
        progress = state.get_progress(hyperparameters)
        hyperparameters = state.apply_controllers(hyperparameters, self.settings)
        rollout_state, rollout = self.collect_rollout(state, compute_anneal_factor(progress))
        networks, cost_objective, batch, cost_metrics = self.prepare_batch(state, rollout, hyperparameters)

        initial_state = InitialState(state.rollout_state.policy_state, jnp.asarray(self.env_budgets, float))
        optimize = shard_over_envs(
            self._optimize_shard,
            self.mesh,
            (REPLICATED, SHARDED_OVER_ENVS, SEQUENCE_SHARDED_OVER_ENVS),
            REPLICATED,
        )
        shuffle_key = None
        if self.settings.learner_version > 1:
            [shuffle_key] = make_env_keys(state.seed, RngStream.MINIBATCH_ORDER, state.update_count, 1)
        replicated_inputs = networks, state.opt_state, cost_objective, hyperparameters, progress, shuffle_key
        networks, opt_state, loss_metrics = optimize(replicated_inputs, initial_state, batch)

        # Buffers change last: the loss must replay the rollout under the statistics and offsets that made it.
        policy = cost_objective.adjust(networks.policy.update_observation_stats(rollout.view), rollout)
        networks = dataclasses.replace(networks, policy=policy)

        rollout_metrics = compute_rollout_metrics(rollout, self._get_logged_env_mask(), self.env)
        finite_checks = {
            "observation": rollout.view.observation.sum(),
            "reward": rollout.reward,
            "action probability": rollout.log_prob,
            "advantage": batch.advantage,
            **loss_metrics,
            "weights": networks,
        }
        metrics = UpdateMetrics.pack(rollout_metrics | loss_metrics | cost_metrics, finite_checks)

        next_state = dataclasses.replace(
            self._update_controllers(state, batch, rollout_metrics | loss_metrics, progress),
            networks=networks,
            opt_state=opt_state,
            cost_objective=cost_objective,
            rollout_state=rollout_state,
            update_count=state.update_count + 1,
            reward_centering=state.update_reward_centering(rollout),
        )
        return next_state, metrics

    def collect_rollout(self, state: TrainState, anneal_factor: Array) -> tuple[RolloutState, Rollout]:
        """Collect `settings.rollout` steps in every environment from `state`, at `anneal_factor`."""
        keys = make_env_keys(state.seed, RngStream.TRAINING, state.update_count, self.settings.envs)
        inputs = state.networks, anneal_factor, state.rollout_state, self._resolve_budgets(state), keys
        if self.env.on_host:
            return self._collect_shard(*inputs)
        in_specs = REPLICATED, REPLICATED, SHARDED_OVER_ENVS, SHARDED_OVER_ENVS, SHARDED_OVER_ENVS
        return shard_over_envs(
            self._collect_shard, self.mesh, in_specs, (SHARDED_OVER_ENVS, SEQUENCE_SHARDED_OVER_ENVS)
        )(*inputs)

    def prepare_batch(
        self, state: TrainState, rollout: Rollout, hyperparameters: Hyperparameters
    ) -> PreparedBatch:
        """Turn the `rollout` that was collected from `state` into a batch, under `hyperparameters`."""
        critic_budgets = self._get_critic_budgets(self._resolve_budgets(state))
        return prepare_batch(
            state, rollout, critic_budgets, self.credit_graph, hyperparameters, self.settings
        )

    def _update_controllers(
        self, state: TrainState, batch: Batch, metrics: dict[str, Array], progress: Array
    ) -> TrainState:
        """Return `state` with its optional controllers stepped on the `metrics` of the current update."""
        entropy, schedule, step_size = state.entropy_controller, state.schedule, state.step_size_controller
        if entropy is not None:
            max_entropy = compute_max_entropy(batch.actor_input, self.env.action_space.size)
            entropy = entropy.update(metrics["entropy"], max_entropy, progress)
        if schedule is not None:
            schedule = schedule.update(metrics.get("return", metrics["reward"]), state.update_count + 1)
        if step_size is not None:
            step_size = step_size.update(metrics["kl"], self.settings.max_kl)
        return dataclasses.replace(
            state, entropy_controller=entropy, schedule=schedule, step_size_controller=step_size
        )

    def _scan_updates_batched(
        self, states: list[TrainState], hyperparameters: Hyperparameters, update_counts: Int[Array, " seed"]
    ) -> list[tuple[TrainState, UpdateMetrics]]:
        stacked_states = jax.tree.map(lambda *leaves: jnp.stack(leaves), *states)
        stacked_results = jax.vmap(self.scan_updates, (0, None, 0))(
            stacked_states, hyperparameters, update_counts
        )
        return [
            (jax.lax.with_sharding_constraint(state, self.state_sharding), metrics)
            for state, metrics in _unstack_tree(stacked_results, len(states))
        ]

    def _collect_shard(
        self,
        networks: Networks,
        anneal_factor: Array,
        rollout_state: RolloutState,
        budgets: Float[Array, " env"],
        keys: PRNGKeyArray,
    ) -> tuple[RolloutState, Rollout]:
        """Collect the rollout of one device's environments."""

        def compute_values(view: MaskedView, message_embeddings: MessageEmbeddings) -> dict[str, Array]:
            actor_input = networks.policy.perceive(view)
            critic_input = CriticInput.from_view(
                networks.policy.normalize_hints(view), self._get_critic_budgets(budgets), message_embeddings
            )
            return {name: critic(actor_input, critic_input) for name, critic in networks.critics.items()}

        cue = Cue(budgets, anneal_factor)
        return collect_rollout(
            self.env, networks.policy, rollout_state, cue, keys, self.settings.rollout, compute_values
        )

    def _optimize_shard(
        self,
        replicated_inputs: tuple[
            Networks, optax.OptState, AbstractCostRule, Hyperparameters, Array, PRNGKeyArray | None
        ],
        initial_state: InitialState,
        batch: Batch,
    ) -> tuple[Networks, optax.OptState, LossMetrics]:
        """Run PPO's epochs on one device's shard of the batch."""
        networks, opt_state, cost_objective, hyperparameters, progress, shuffle_key = replicated_inputs
        return run_epochs(
            networks,
            self._make_optimizer(hyperparameters.learning_rate, progress),
            opt_state,
            cost_objective,
            initial_state,
            batch,
            hyperparameters,
            compute_anneal_factor(progress),
            self.settings,
            shuffle_key,
        )

    def _make_optimizer(self, learning_rate: Array, progress: Array) -> optax.GradientTransformation:
        optimizer = self.recipe.make_optimizer(learning_rate, progress)
        return optax.chain(optimizer, orthogonalize_updates()) if self.settings.orthogonalize else optimizer

    def _resolve_budgets(self, state: TrainState) -> Float[Array, " env"]:
        return resolve_env_budgets(state.networks.policy, jnp.asarray(self.env_budgets, float))

    def _get_critic_budgets(self, budgets: Float[Array, " env"]) -> Float[Array, " env"]:
        """Hide `budgets` if all are the policy's. A constant input would only change the initialisation."""
        is_constant = (self.env_budgets == USE_POLICY_BUDGET).all()
        return (
            jnp.full_like(budgets, NEUTRAL_BUDGET)
            if is_constant and self.settings.learner_version > 1
            else budgets
        )

    def _get_logged_env_mask(self) -> Bool[np.ndarray, " env"]:
        """Select the environments that run at the policy's own budget, or all of them if none does."""
        uses_policy_budget = self.env_budgets == USE_POLICY_BUDGET
        return uses_policy_budget if uses_policy_budget.any() else np.ones_like(uses_policy_budget)


def _strip_weak_types(tree: PyTree) -> PyTree:
    """Make weakly typed leaves, which come from Python scalars, strong. A change of type would recompile."""
    return jax.tree.map(lambda leaf: leaf.astype(leaf.dtype) if jax.typeof(leaf).weak_type else leaf, tree)


def _unstack_tree(tree: PyTree, count: int) -> list[PyTree]:
    """Return the first `count` slices of `tree` along the leading axis of its leaves."""
    return [jax.tree.map(itemgetter(index), tree) for index in range(count)]


def _unstack_metrics(metrics: UpdateMetrics, update_count: int) -> list[UpdateMetrics]:
    """Copy the metrics buffer to the host, and split off its first `update_count` rows."""
    return _unstack_tree(jax.device_get(metrics), update_count)
