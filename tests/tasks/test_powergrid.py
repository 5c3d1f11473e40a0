"""The corrected grids against SciPy's LSODA on the published equations, which use per-generator frames."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import odeint

from reticent.config.task_settings import PowerGridSettings
from reticent.tasks.powergrid import PowerGrid

NOMINAL_FREQUENCY = 120 * np.pi
INITIALIZATION_SCRIPT = """
from reticent.config.run import RunConfig
from reticent.runs.experiment import Experiment

config = RunConfig.resolve({"task": "powergrid", "method": "silent"})
state = Experiment(config).trainer.init()
print(abs(state.rollout_state.view.observation).max() < 10)
"""


def make_published_ode(parameters):
    """Return the right-hand side and the state size. The former is batched, so one call gives a Jacobian."""
    bus_count = len(parameters["mp"])
    mp, nq = np.array(parameters["mp"]), np.array(parameters["nq"])
    line_r, line_x = np.array(parameters["line_R"]), np.array(parameters["line_X"])
    load_r, load_x = np.array(parameters["load_R"]), np.array(parameters["load_X"])
    buses = np.eye(bus_count)
    line_incidence = buses[parameters["line_from"]] - buses[parameters["line_to"]]
    load_incidence = buses[parameters["load_bus"]]
    laplacian = np.zeros((bus_count, bus_count))
    for bus, neighbors in enumerate(parameters["consensus_neighbours"]):
        laplacian[bus, neighbors] = -60
        laplacian[bus, bus] = 60 * len(neighbors)

    def compute_derivative(state, time, set_point, load_scales, frequency_control):
        angle, active_power, reactive_power, frequency_offset = np.split(state[..., : 4 * bus_count], 4, -1)
        current_d, current_q = np.split(state[..., 4 * bus_count :], 2, -1)
        current = current_d + 1j * current_q
        generator_current, line_current, load_current = np.split(
            current, [bus_count, bus_count + len(line_r)], -1
        )
        voltage = set_point - nq * reactive_power
        common_frequency = NOMINAL_FREQUENCY + frequency_offset[..., :1] - mp[0] * active_power[..., :1]
        outgoing_current = line_current @ line_incidence + load_current @ load_incidence
        bus_voltage = 1e4 * (generator_current * np.exp(1j * angle) - outgoing_current)
        load_inductance = load_scales[1] * load_x / NOMINAL_FREQUENCY
        branch_rates = [
            (voltage - bus_voltage * np.exp(-1j * angle) - 0.03 * generator_current) / 0.35e-3,
            (bus_voltage @ line_incidence.T - line_r * line_current) / (line_x / NOMINAL_FREQUENCY),
            (bus_voltage @ load_incidence.T - load_scales[0] * load_r * load_current) / load_inductance,
        ]
        current_rate = np.concatenate(branch_rates, -1) - 1j * common_frequency * current
        consensus_error = frequency_offset @ laplacian.T + buses[0] * (common_frequency - NOMINAL_FREQUENCY)
        slow_rates = [
            NOMINAL_FREQUENCY + frequency_offset - mp * active_power - common_frequency,
            31.41 * (voltage * generator_current.real - active_power),
            31.41 * (-voltage * generator_current.imag - reactive_power),
            -400 * float(frequency_control) * consensus_error,
        ]
        return np.concatenate([*slow_rates, current_rate.real, current_rate.imag], -1)

    branch_count = bus_count + len(line_r) + len(load_r)
    return compute_derivative, 4 * bus_count + 2 * branch_count


@pytest.mark.parametrize("agent_count", [20, 40])
def test_voltages_under_random_actions_match_lsoda(agent_count, rng):
    task = PowerGrid(PowerGridSettings(agent_count))
    compute_derivative, state_size = make_published_ode(task.circuit.parameters)

    def compute_jacobian(ode_state, *args):
        step_sizes = 1e-6 * np.maximum(np.abs(ode_state), 1)
        perturbed_derivatives = compute_derivative(ode_state + np.diag(step_sizes), *args)
        return (perturbed_derivatives - compute_derivative(ode_state, *args)).T / step_sizes

    def solve_ode(ode_state, seconds, set_point, load_scales, frequency_control):
        """Return the ODE state after `seconds`, and its per-unit voltages."""
        args = set_point, load_scales, frequency_control
        solver_options = {"rtol": 1e-5, "atol": 1e-4, "mxstep": 50_000}
        _, ode_state = odeint(
            compute_derivative, ode_state, [0, seconds], args, compute_jacobian, **solver_options
        )
        reactive_power = ode_state[2 * agent_count : 3 * agent_count]
        return ode_state, (set_point - task.circuit.voltage_droop * reactive_power) / 480

    step_with_loads = jax.jit(task.step_with_loads)
    load_scales = rng.uniform(0.8, 1.2, (2, agent_count // 2))
    state = task.make_initial_state(jnp.asarray(load_scales))
    ode_state, expected_voltage = solve_ode(np.zeros(state_size), 0.4, 480, load_scales, False)
    for step in range(task.horizon):
        assert_allclose(task.compute_per_unit_voltage(state), expected_voltage, rtol=0, atol=1e-3)
        action = rng.integers(10, size=agent_count)
        load_scales = load_scales + rng.uniform(-0.05, 0.05, load_scales.shape)
        state, _ = step_with_loads(state, action, load_scales)
        ode_state, expected_voltage = solve_ode(ode_state, 0.05, 490 + 5 * action, load_scales, step >= 8)
    assert_allclose(task.compute_per_unit_voltage(state), expected_voltage, rtol=0, atol=1e-3)


def test_only_reference_wiring_has_one_way_edges():
    corrected = PowerGrid(PowerGridSettings(20, "corrected")).graph
    reference = PowerGrid(PowerGridSettings(20, "reference")).graph
    assert (corrected.hops == corrected.incoming_hops).all()
    assert corrected.expand_to_hops(99).max_hops == 15
    assert PowerGrid(PowerGridSettings(40)).graph.expand_to_hops(99).max_hops == 27
    assert reference.peer[19][reference.incoming_hops[19] > 0].tolist() == [18]
    assert reference.peer[19][reference.hops[19] > 0].tolist() == [14]


def test_default_batch_resets_without_deadlock_with_one_device_per_core():
    """LAPACK's batched inverse deadlocks in this configuration, so run it in a subprocess with a timeout."""
    output = subprocess.check_output([sys.executable, "-c", INITIALIZATION_SCRIPT], timeout=300)
    assert output.strip() == b"True"
