"""An islanded microgrid of droop-controlled generators (Chen et al. 2021), and its semi-implicit solver.

Currents are complex numbers (d + jq) in the common reference frame, which rotates with generator 0. Given the
generators' voltages they obey a linear system that contains all of the stiffness, so each substep solves it
for the bus voltages by the implicit midpoint rule. Angles and powers are slow, and use the explicit one.
"""

import functools
import json
import math
from importlib import resources
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Complex, Float
from scipy import linalg

NOMINAL_FREQUENCY = 2 * math.pi * 60
NOMINAL_VOLTAGE = 480.0
COUPLING_RESISTANCE, COUPLING_INDUCTANCE = 0.03, 0.35e-3
BUS_RESISTANCE = 1e4
POWER_FILTER_CUTOFF = 31.41
CONSENSUS_GAIN, CONSENSUS_EDGE_WEIGHT = 400.0, 60.0
SUBSTEP_SECONDS = 0.0025
HALF_SUBSTEP_SECONDS = SUBSTEP_SECONDS / 2

# A GPU's default matmul precision keeps only three decimal digits.
_matmul = functools.partial(jnp.matmul, precision="highest")


class CircuitState(eqx.Module):
    """The electrical state.

    Attributes:
        angle: Each generator's phase angle relative to the common frame.
        power: Each generator's low-pass filtered complex power, P + jQ.
        frequency: Each generator's frequency set point minus `NOMINAL_FREQUENCY`.
        current: The branch currents: the generators' first, then the lines', then the loads'.
    """

    angle: Float[Array, " generator"]
    power: Complex[Array, " generator"]
    frequency: Float[Array, " generator"]
    current: Complex[Array, " branch"]


class Circuit:
    """The constant matrices of a microgrid with one generator per bus.

    Attributes:
        parameters: The contents of `data/powergrid{generator_count}.json`.
        frequency_droop: Each generator's drop in frequency per unit of active power.
        voltage_droop: Each generator's drop in voltage per unit of reactive power.
        voltage_incidence: `[branch, bus]`. Maps bus voltages to the voltage across each branch.
        current_incidence: `[bus, branch]`. Maps branch currents to the net current into each bus.
        resistance: Each branch's nominal resistance.
        inductance: Each branch's nominal inductance.
        consensus_transition: The transition matrix of the frequency consensus over half a substep.
    """

    def __init__(self, generator_count: int, use_reference_wiring: bool) -> None:
        """Load the grid of `generator_count` generators. `use_reference_wiring` keeps the original's bugs."""
        data_file = resources.files("reticent.tasks").joinpath(f"data/powergrid{generator_count}.json")
        parameters: dict[str, Any] = json.loads(data_file.read_text())
        self.parameters = parameters
        self.generator_count = generator_count
        self.load_count = len(parameters["load_bus"])
        self.frequency_droop = np.array(parameters["mp"])
        self.voltage_droop = np.array(parameters["nq"])

        buses = np.eye(generator_count)
        lines = buses[parameters["line_from"]] - buses[parameters["line_to"]]
        self.voltage_incidence = np.concatenate([-buses, lines, buses[parameters["load_bus"]]])
        self.branch_count = len(self.voltage_incidence)
        self.current_incidence = (
            self._make_reference_incidence() if use_reference_wiring else -self.voltage_incidence.T
        )

        coupling_resistance = np.full(generator_count, COUPLING_RESISTANCE)
        coupling_inductance = np.full(generator_count, COUPLING_INDUCTANCE)
        reactance = np.concatenate([parameters["line_X"], parameters["load_X"]])
        self.resistance = np.concatenate([coupling_resistance, parameters["line_R"], parameters["load_R"]])
        self.inductance = np.concatenate([coupling_inductance, reactance / NOMINAL_FREQUENCY])

        adjacency = make_adjacency_matrix(parameters["consensus_neighbours"])
        laplacian = CONSENSUS_EDGE_WEIGHT * (np.diag(adjacency.sum(1)) - adjacency)
        pinned_laplacian = laplacian + np.diag(buses[0])  # Only generator 0 knows the nominal frequency.
        self.consensus_transition = linalg.expm(-CONSENSUS_GAIN * pinned_laplacian * HALF_SUBSTEP_SECONDS)

    def make_zero_state(self) -> CircuitState:
        """Return the state at nominal frequency with no current and no power."""
        zeros = jnp.zeros(self.generator_count)
        return CircuitState(
            angle=zeros, power=zeros + 0j, frequency=zeros, current=jnp.zeros(self.branch_count, complex)
        )

    def compute_voltage(self, set_point: Array, power: Array) -> Float[Array, " generator"]:
        """Compute each generator's voltage magnitude: `set_point` minus the droop of its reactive `power`."""
        return set_point - self.voltage_droop * power.imag

    def compute_local_current(self, state: CircuitState) -> Complex[Array, " generator"]:
        """Rotate each generator's current in `state` into its own reference frame."""
        return state.current[: self.generator_count] * _make_phasor(-state.angle)

    def integrate(
        self,
        state: CircuitState,
        set_point: Float[Array, " generator"],
        load_scales: Float[Array, "2 load"],
        seconds: float,
        frequency_control: Bool[Array, ""],
    ) -> CircuitState:
        """Integrate the circuit's differential equations under constant inputs.

        Args:
            state: The initial state.
            set_point: Each generator's voltage set point.
            load_scales: The factors on each load's resistance (row 0) and inductance (row 1).
            seconds: The duration, a multiple of `SUBSTEP_SECONDS`.
            frequency_control: Whether the consensus controller restores the nominal frequency.
        """
        load_padding = (self.branch_count - self.load_count, 0)
        generator_padding = (0, self.branch_count - self.generator_count)
        branch_scales = jnp.pad(load_scales, ((0, 0), load_padding), constant_values=1)
        resistance = branch_scales[0] * self.resistance
        inductance = branch_scales[1] * self.inductance
        admittance = 1 / (resistance + inductance * (1 / HALF_SUBSTEP_SECONDS + 1j * NOMINAL_FREQUENCY))
        shunt_admittance = np.eye(self.generator_count) / BUS_RESISTANCE
        bus_admittance = shunt_admittance - _matmul(
            self.current_incidence * admittance, self.voltage_incidence
        )
        bus_impedance = _invert_matrix(jnp.asarray(bus_admittance))
        filter_decay = math.exp(-POWER_FILTER_CUTOFF * HALF_SUBSTEP_SECONDS)

        def run_substep(state: CircuitState, _: None) -> tuple[CircuitState, None]:
            # The slow variables at the midpoint, explicitly.
            start_voltage = self.compute_voltage(set_point, state.power) * _make_phasor(state.angle)
            mid_power = self._filter_power(state.power, start_voltage, state.current, filter_decay)
            mid_frequency = self._apply_consensus(state.frequency, mid_power, frequency_control)
            frame_frequency, angle_rate = self._compute_frame_rates(mid_frequency, mid_power)
            mid_angle = state.angle + HALF_SUBSTEP_SECONDS * angle_rate
            mid_voltage = self.compute_voltage(set_point, mid_power) * _make_phasor(mid_angle)

            # The currents at the midpoint, implicitly. `admittance` covers the nominal frequency only.
            rotation_rate = jnp.pad(angle_rate, generator_padding) - frame_frequency
            inductor_voltage = inductance * (1 / HALF_SUBSTEP_SECONDS + 1j * rotation_rate) * state.current
            source_voltage = jnp.pad(mid_voltage, generator_padding) + inductor_voltage
            injected_current = _apply_real_matrix(self.current_incidence, admittance * source_voltage)
            bus_voltage = (bus_impedance * injected_current).sum(-1)
            mid_current = admittance * (
                source_voltage + _apply_real_matrix(self.voltage_incidence, bus_voltage)
            )

            next_state = CircuitState(
                angle=state.angle + SUBSTEP_SECONDS * angle_rate,
                power=self._filter_power(state.power, mid_voltage, mid_current, filter_decay**2),
                frequency=self._apply_consensus(mid_frequency, mid_power, frequency_control),
                current=2 * mid_current - state.current,
            )
            return next_state, None

        final_state, _ = jax.lax.scan(run_substep, state, length=round(seconds / SUBSTEP_SECONDS))
        return final_state

    def _filter_power(self, power: Array, voltage: Array, current: Array, decay: float) -> Array:
        """Move the filtered `power` toward the instantaneous power, V conj(I), by a fraction 1 - `decay`."""
        instantaneous_power = voltage * current[: self.generator_count].conj()
        return decay * power + (1 - decay) * instantaneous_power

    def _apply_consensus(self, frequency: Array, power: Array, enabled: Array) -> Array:
        """Advance the frequency consensus by half a substep. It is linear, so this is exact."""
        equilibrium = self.frequency_droop[0] * power[0].real
        next_frequency = equilibrium + _matmul(self.consensus_transition, frequency - equilibrium)
        return jnp.where(enabled, next_frequency, frequency)

    def _compute_frame_rates(self, frequency: Array, power: Array) -> tuple[Array, Array]:
        """Return the common frame's frequency relative to nominal, and each generator's relative to that."""
        deviation = frequency - self.frequency_droop * power.real
        # Set entry 0 explicitly: a fused multiply-add leaves a residue, which the observation scales by 1e12.
        return deviation[0], (deviation - deviation[0]).at[0].set(0)

    def _make_reference_incidence(self) -> Float[np.ndarray, "bus branch"]:
        """Build `current_incidence` from the original simulator's bus equations, including their bugs."""
        incidence = np.eye(self.generator_count, self.branch_count)
        first_load_branch = self.branch_count - self.load_count
        for bus, line_terms in enumerate(self.parameters["reference_bus_line_terms"]):
            for line, sign in line_terms:
                incidence[bus, self.generator_count + line] = sign
            for load in self.parameters["reference_bus_load_terms"][bus]:
                incidence[bus, first_load_branch + load] = -1
        return incidence


def make_adjacency_matrix(neighbor_lists: list[list[int]]) -> Float[np.ndarray, "node node"]:
    """Build the matrix whose entry `[i, j]` counts the occurrences of `j` in `neighbor_lists[i]`."""
    identity = np.eye(len(neighbor_lists))
    return np.array([identity[neighbors].sum(0) for neighbors in neighbor_lists])


def _invert_matrix(matrix: Array) -> Array:
    """Invert `matrix` by Gauss-Jordan elimination, which needs no pivoting for a passive circuit.

    `jnp.linalg.inv` is avoided: batched LAPACK calls wait for XLA's thread pool, and so deadlock when each
    core has a device.
    """
    index = jnp.arange(len(matrix))

    def eliminate_column(pivot: Array, tableau: Array) -> Array:
        is_pivot = index == pivot
        pivot_row = jnp.where(is_pivot, 1, tableau[pivot]) / tableau[pivot, pivot]
        other_rows = jnp.where(is_pivot, 0, tableau) - tableau[:, pivot, None] * pivot_row
        return jnp.where(is_pivot[:, None], pivot_row, other_rows)

    return jax.lax.fori_loop(0, len(matrix), eliminate_column, matrix)


def _make_phasor(angle: Array) -> Array:
    """Compute exp(j `angle`)."""
    return jax.lax.complex(jnp.cos(angle), jnp.sin(angle))


def _apply_real_matrix(matrix: np.ndarray, vector: Array) -> Array:
    """Multiply the real `matrix` by the complex `vector`, as two real products."""
    return jax.lax.complex(_matmul(matrix, vector.real), _matmul(matrix, vector.imag))
