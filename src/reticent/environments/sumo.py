"""The vector environment that runs a traffic signal task in SUMO."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PRNGKeyArray

from reticent.environments.host import AbstractHostVectorEnv, keys_to_seeds
from reticent.ops import tree_where
from reticent.process_pool import SimulatorPool
from reticent.tasks.base import MaskedView, Outcome
from reticent.tasks.signals.task import SUMO_TIMEOUT_SECONDS, SensorData, SignalState, TrafficSignalTask

MAX_WORKER_COUNT = 1024


class SumoVectorEnv(AbstractHostVectorEnv):
    """A batch of SUMO simulations, in one process each, because libsumo runs one simulation per process.

    Args:
        task: The task, which computes observations and rewards from SUMO's sensor data.
        routing_hops: The hop limit of the routing graph, as for `AbstractVectorEnv`.
    """

    max_eval_envs = 8
    task: TrafficSignalTask

    def __init__(self, task: TrafficSignalTask, routing_hops: int | None) -> None:
        super().__init__(task, routing_hops)
        self.sensor_template = task.make_sensor_template() | {"mean_delay": np.zeros((), np.float32)}
        self.final_scalar_metrics += ("mean_delay",)
        self.pool = SimulatorPool(
            task.network.scenario.name,
            "reticent.tasks.signals.sumo_simulation:SumoSimulation",
            init_args=(task.network,),
            worker_count=MAX_WORKER_COUNT,
            timeout=SUMO_TIMEOUT_SECONDS,
        )

    def reset(self, keys: PRNGKeyArray) -> SignalState:
        return self._reset_simulations(jnp.ones(len(keys), bool), keys)

    def reset_where(self, states: SignalState, done: Bool[Array, " env"], keys: PRNGKeyArray) -> SignalState:
        return tree_where(done, self._reset_simulations(done, keys), states)

    def observe(self, states: SignalState) -> MaskedView:
        return self.mask_view(jax.vmap(self.task.observe)(states))

    def step(self, states: SignalState, actions: Array, keys: PRNGKeyArray) -> tuple[SignalState, Outcome]:
        phase, green_seconds = self.task.select_phase(states, actions)
        commands = jnp.where(actions < 0, actions, phase)
        sensor_data, mean_delay = self._call_sumo("step", jnp.ones(len(keys), bool), commands)
        outcome = jax.vmap(self.task.compute_outcome)(states.sensor_data, sensor_data)
        outcome = dataclasses.replace(outcome, measures=outcome.measures | {"mean_delay": mean_delay})
        return SignalState(sensor_data, green_seconds=green_seconds), outcome

    def _reset_simulations(self, env_mask: Bool[Array, " env"], keys: PRNGKeyArray) -> SignalState:
        sensor_data, _ = self._call_sumo("reset", env_mask, keys_to_seeds(keys))
        return self.task.make_initial_state(sensor_data)

    def _call_sumo(
        self, method: str, env_mask: Bool[Array, " env"], arguments: Array
    ) -> tuple[SensorData, Array]:
        """Call `method` of each `SumoSimulation` in `env_mask`. Return its sensor data and mean delay."""
        fields = dict(self.call_simulators(method, self.sensor_template, env_mask, arguments))
        mean_delay = fields.pop("mean_delay")
        return SensorData(**fields), mean_delay
