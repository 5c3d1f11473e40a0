"""Vector environments whose simulators step on the host, through a callback in the compiled rollout."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jaxtyping import Array, Bool, PRNGKeyArray, UInt

from reticent.environments.agent_specs import AgentSpecs
from reticent.environments.base import AbstractVectorEnv, HostTask, RandomStep, make_action_space
from reticent.errors import TaskError
from reticent.graph import parse_graph
from reticent.ops import tree_where
from reticent.process_pool import SimulatorPool, StepData
from reticent.tasks.base import MaskedView, Outcome, View

StepBatch = dict[str, Array]
"""The `StepData` of all environments, stacked along a leading `env` axis."""

MAX_CHECK_STEPS = 20
RANDOM_PLAY_ENV_COUNT = 2


class AbstractHostVectorEnv(AbstractVectorEnv):
    """A vector environment that runs one `Simulator` per environment in `pool`."""

    on_host = True
    pool: SimulatorPool
    _pending_error: BaseException | None = None

    def block_until_ready[T](self, result: T, steps: int = 0) -> T:
        jax.block_until_ready(result)
        error, self._pending_error = self._pending_error, None
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        self.pool.close()

    def call_simulators(
        self, method: str, template: Mapping[str, np.ndarray], env_mask: Bool[Array, " env"], arguments: Array
    ) -> StepBatch:
        """Call the simulators from compiled code.

        An error is stored for `block_until_ready` to raise, because XLA would wrap an exception from the
        callback in its own. Until then, all calls return `template`.

        Args:
            method: "reset" or "step".
            template: The result for an environment outside `env_mask`. It defines the shapes and dtypes.
            env_mask: The environments whose simulators are called.
            arguments: Each environment's seed or joint action.
        """

        def call_on_host(env_mask: Array, arguments: Array) -> dict[str, np.ndarray]:
            values = np.asarray(arguments)
            requests = {
                index: values[index] if method == "step" else int(values[index])
                for index in np.flatnonzero(env_mask).tolist()
            }
            results = self._try_call(method, requests)
            rows = [results.get(index, template) for index in range(len(values))]
            return {
                name: np.array([row[name] for row in rows], default.dtype)
                for name, default in template.items()
            }

        result_shapes = {
            name: jax.ShapeDtypeStruct((len(env_mask), *default.shape), default.dtype)
            for name, default in template.items()
        }
        return io_callback(call_on_host, result_shapes, env_mask, arguments, ordered=True)

    def _try_call(self, method: str, arguments: Mapping[int, object]) -> dict[int, StepData]:
        """Call the pool, or return no results if this call or an earlier one has failed."""
        if self._pending_error is None:
            try:
                return self.pool.call(method, arguments)
            except (Exception, KeyboardInterrupt) as error:
                self._pending_error = error
        return {}


class SubprocessVectorEnv(AbstractHostVectorEnv):
    """Another library's environments in worker processes. The state is each one's latest observation.

    Args:
        pool: Simulators that also have `get_specs()`, which returns their `AgentSpecs` and their horizon.
            Their `StepData` holds fields of `View` and, after a step, of `Outcome`, and the mask
            `agent_truncated`, whose agents have their last observations.
        graph: The communication graph, in any form that `parse_graph` accepts.
        horizon: The maximum episode length, or 0 for the simulator's.
        routing_hops: For range methods, the hop radius of the neighbor table.
    """

    episodic = True
    agent_specs: AgentSpecs

    def __init__(
        self,
        pool: SimulatorPool,
        graph: list | dict | None = None,
        horizon: int = 0,
        routing_hops: int | None = None,
    ) -> None:
        self.pool = pool
        self.agent_specs, simulator_horizon = pool.call("get_specs", {0: None})[0]
        task = HostTask(
            graph=parse_graph(graph, self.agent_specs.names),
            actions=make_action_space(self.agent_specs),
            horizon=horizon or simulator_horizon,
        )
        super().__init__(task, routing_hops)
        self.observation_layout = self.agent_specs.layout
        self._view_template: dict[str, np.ndarray] = {
            "observation": self.agent_specs.observation_template,
            "legal": self.agent_specs.action_mask,
            "present": np.zeros(task.graph.agent_count, bool),
        }
        self._outcome_template: dict[str, np.ndarray] = {
            "reward": np.zeros(task.graph.agent_count, np.float32),
            "ended": np.zeros((), bool),
            "cut": np.zeros((), bool),
            "agent_truncated": np.zeros(task.graph.agent_count, bool),
        }

    def reset(self, keys: PRNGKeyArray) -> StepBatch:
        all_envs = jnp.ones(len(keys), bool)
        return self.call_simulators("reset", self._view_template, all_envs, keys_to_seeds(keys))

    def reset_where(self, states: StepBatch, done: Bool[Array, " env"], keys: PRNGKeyArray) -> StepBatch:
        initial_states = self.call_simulators("reset", self._view_template, done, keys_to_seeds(keys))
        return tree_where(done, initial_states, states)

    def observe(self, states: StepBatch) -> MaskedView:
        observation_mask = jnp.broadcast_to(self.agent_specs.observation_mask, states["observation"].shape)
        fields: dict[str, Any] = {**states, "sensed": observation_mask}
        return self.mask_view(View(**fields))

    def step(self, states: StepBatch, actions: Array, keys: PRNGKeyArray) -> tuple[StepBatch, Outcome]:
        all_envs = jnp.ones(len(keys), bool)
        batch = self.call_simulators("step", self._view_template | self._outcome_template, all_envs, actions)
        next_states = {name: batch[name] for name in self._view_template}
        final_view = self.observe(next_states | {"present": batch["present"] | batch["agent_truncated"]})
        outcome = Outcome(batch["reward"], ended=batch["ended"], cut=batch["cut"], final_view=final_view)
        return next_states, outcome

    def check(self) -> None:
        """Raise `TaskError` if two simulators with the same seed and actions return different results.

        Shapes and values need no check here, because the workers validate every step.
        """
        rng = np.random.default_rng(0)
        step_data = self._check_deterministic("reset", 0)
        for _ in range(min(self.horizon, MAX_CHECK_STEPS)):
            step_data = self._check_deterministic("step", self._sample_action(step_data, rng))
            if step_data["ended"] or step_data["cut"]:
                return

    def iterate_random_steps(self) -> Iterator[RandomStep]:
        rng = np.random.default_rng(0)
        step_data: dict[int, StepData] = {}
        done_indices = list(range(RANDOM_PLAY_ENV_COUNT))
        while True:
            step_data |= self.pool.call("reset", {index: int(rng.integers(2**31)) for index in done_indices})
            actions = {index: self._sample_action(data, rng) for index, data in step_data.items()}
            active_mask, observation = (
                np.array([data[name] for data in step_data.values()]) for name in ("present", "observation")
            )
            step_data = dict(sorted(self.pool.call("step", actions).items()))
            reward, terminated, truncated = (
                np.array([data[name] for data in step_data.values()]) for name in ("reward", "ended", "cut")
            )
            yield RandomStep(reward, terminated, truncated, active_mask, observation)
            done_indices = np.flatnonzero(terminated | truncated).tolist()

    def _sample_action(self, step_data: StepData, rng: np.random.Generator) -> np.ndarray:
        """Sample a joint action that is uniform over the legal discrete actions, or standard normal."""
        action_mask = np.asarray(step_data["legal"])
        noise = rng.normal(size=action_mask.shape).astype(np.float32)
        return np.where(action_mask, noise, -np.inf).argmax(-1) if self.agent_specs.discrete else noise

    def _check_deterministic(self, method: str, argument: int | np.ndarray) -> StepData:
        """Call `method` of two simulators with the same `argument`, and return their common result."""
        results = self.pool.call(method, {0: argument, 1: argument})
        for field, value in results[0].items():
            mismatches = np.argwhere(value != results[1][field])
            if len(mismatches):
                agent_suffix = f" for {self.agent_specs.names[mismatches[0, 0]]}" if np.ndim(value) else ""
                raise TaskError(
                    f"{self.pool.name}: with the same seed and actions, {method} returned a different "
                    f"{field}{agent_suffix}. Derive all randomness from the seed that is passed to reset."
                )
        return results[0]


def keys_to_seeds(keys: PRNGKeyArray) -> UInt[Array, " env"]:
    """Derive one 31-bit seed from each of `keys`, so that it fits a simulator's signed 32-bit integer."""
    return jax.vmap(lambda key: jax.random.bits(key, dtype=jnp.uint32))(keys) >> 1
