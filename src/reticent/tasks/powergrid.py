"""Secondary voltage control in a microgrid (Chen et al. 2021), under loads that follow a random walk."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from reticent.config.task_settings import PowerGridSettings
from reticent.graph import Graph
from reticent.tasks.base import AbstractTask, Discrete, Outcome, View
from reticent.tasks.powergrid_circuit import NOMINAL_VOLTAGE, Circuit, CircuitState, make_adjacency_matrix
from reticent.tasks.render_layouts import RenderLayout, make_graph_layout

TIME_STEP = 0.05
WARMUP_STEPS = 8
"""Frequency control is off for this many steps before an episode, and for as many again at its start."""
MIN_SET_POINT, SET_POINT_STEP = 490.0, 5.0
INITIAL_LOAD_NOISE, STEP_LOAD_NOISE = 0.2, 0.05
"""The half-widths of the uniform noise on the load scales."""
VOLTAGE_TOLERANCE = 0.05
MIN_SAFE_VOLTAGE, MAX_SAFE_VOLTAGE = 0.8, 1.25
FAULT_PENALTY = 10.0


class PowerGridState(eqx.Module):
    """The circuit and its inputs.

    Attributes:
        circuit_state: The electrical state.
        set_point: Each generator's voltage set point, in volts.
        load_scales: The factors on each load's resistance (row 0) and inductance (row 1).
        step_count: The number of steps since the reset.
    """

    circuit_state: CircuitState
    set_point: Float[Array, " generator"]
    load_scales: Float[Array, "2 load"]
    step_count: Int[Array, ""]


class PowerGrid(AbstractTask):
    """Each generator selects one of ten voltage set points, to keep its voltage near nominal."""

    graph: Graph
    actions = Discrete(10)
    horizon = 20

    def __init__(self, settings: PowerGridSettings) -> None:
        use_reference_wiring = settings.wiring == "reference"
        self.circuit = Circuit(settings.agents, use_reference_wiring)
        parameters = self.circuit.parameters
        if use_reference_wiring:
            # The original lists the agents that each agent receives from.
            adjacency = make_adjacency_matrix(parameters["reference_agent_neighbours"]).T
        else:
            buses = np.eye(settings.agents)
            lines = buses[parameters["line_from"]].T @ buses[parameters["line_to"]]
            adjacency = lines + lines.T
        self.graph = Graph.from_adjacency(adjacency)
        self.observation_mean = np.array(parameters.get("obs_mean", 0.0))
        self.observation_std = np.array(parameters.get("obs_std", 1.0))

    def reset(self, key: PRNGKeyArray) -> PowerGridState:
        return self.make_initial_state(1 + INITIAL_LOAD_NOISE * self._sample_load_noise(key))

    def make_initial_state(self, load_scales: Float[Array, "2 load"]) -> PowerGridState:
        """Simulate `WARMUP_STEPS` from the zero state, with nominal set points and `load_scales`."""
        set_point = jnp.full(self.graph.agent_count, NOMINAL_VOLTAGE, float)
        circuit_state = self.circuit.integrate(
            self.circuit.make_zero_state(),
            set_point,
            load_scales,
            seconds=WARMUP_STEPS * TIME_STEP,
            frequency_control=jnp.array(False),
        )
        return PowerGridState(circuit_state, set_point, load_scales, step_count=jnp.zeros((), int))

    def compute_per_unit_voltage(self, state: PowerGridState) -> Float[Array, "... generator"]:
        """Compute each generator's voltage in `state`, as a fraction of `NOMINAL_VOLTAGE`."""
        return self.circuit.compute_voltage(state.set_point, state.circuit_state.power) / NOMINAL_VOLTAGE

    def observe(self, state: PowerGridState) -> View:
        angle, power = state.circuit_state.angle, state.circuit_state.power
        current = self.circuit.compute_local_current(state.circuit_state)
        features = jnp.stack([angle, power.real, power.imag, current.real, current.imag], axis=-1)
        # The original has four more features, which are always 0.
        observation = (jnp.pad(features, ((0, 0), (0, 4))) - self.observation_mean) / self.observation_std
        voltage_error = (self.compute_per_unit_voltage(state)[:, None] - 1) / VOLTAGE_TOLERANCE
        agent_ids = jnp.eye(self.graph.agent_count)
        return View(observation, hints=jnp.concatenate([voltage_error, agent_ids], axis=-1))

    def step(
        self, state: PowerGridState, action: Int[Array, " generator"], key: PRNGKeyArray
    ) -> tuple[PowerGridState, Outcome]:
        load_scales = state.load_scales + STEP_LOAD_NOISE * self._sample_load_noise(key)
        return self.step_with_loads(state, action, load_scales)

    def step_with_loads(
        self, state: PowerGridState, action: Int[Array, " generator"], load_scales: Float[Array, "2 load"]
    ) -> tuple[PowerGridState, Outcome]:
        """Step deterministically. The reward is minus the voltage error, plus a bonus within the tolerance.

        Args:
            state: The state before the step.
            action: The index of each generator's set point.
            load_scales: The load scales during the step.
        """
        set_point = MIN_SET_POINT + SET_POINT_STEP * action.astype(float)
        circuit_state = self.circuit.integrate(
            state.circuit_state,
            set_point,
            load_scales,
            seconds=TIME_STEP,
            frequency_control=state.step_count >= WARMUP_STEPS,
        )
        next_state = PowerGridState(circuit_state, set_point, load_scales, state.step_count + 1)
        voltage = self.compute_per_unit_voltage(next_state)
        voltage_error = jnp.abs(voltage - 1)
        bonus = VOLTAGE_TOLERANCE * (voltage_error <= VOLTAGE_TOLERANCE)
        is_fault = (voltage <= MIN_SAFE_VOLTAGE) | (voltage >= MAX_SAFE_VOLTAGE)
        return next_state, Outcome(jnp.where(is_fault, -FAULT_PENALTY, bonus - voltage_error))

    def make_render_layout(self, states: PowerGridState) -> RenderLayout:
        voltage_error = abs(np.asarray(self.compute_per_unit_voltage(states)) - 1)
        return make_graph_layout(
            self.graph, "red: over 5% off its voltage", voltage_error > VOLTAGE_TOLERANCE
        )

    def _sample_load_noise(self, key: PRNGKeyArray) -> Float[Array, "2 load"]:
        return jax.random.uniform(key, (2, self.circuit.load_count), minval=-1)
