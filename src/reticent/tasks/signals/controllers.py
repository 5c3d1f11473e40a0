"""Classical signal controllers. Their only input is `SensorData`."""

import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from reticent.tasks.base import ScriptedPolicy
from reticent.tasks.signals.lights import GREEN_LETTERS, get_green_phases
from reticent.tasks.signals.network import pad_rows
from reticent.tasks.signals.phase_demand import tabulate_phase_letters
from reticent.tasks.signals.scenario import ACTUATED_ACTION, OWN_PLAN_ACTION
from reticent.tasks.signals.task import SignalState, TrafficSignalTask

FIXED_TIME_PHASE_SECONDS = 20
CURRENT_PHASE_BONUS = 0.5
"""Pressures are integers, so this only breaks ties, in favor of the current phase."""

Actions = Int[np.ndarray, "env agent"]


def make_scripted_policies(task: TrafficSignalTask) -> dict[str, ScriptedPolicy]:
    """Return the controllers of `task` by name.

    - `fixed-time` cycles through the green phases.
    - `greedy` selects the phase whose priority-green lanes have the highest total density.
    - `max-pressure` selects the phase whose green links have the highest total pressure.
    - `blockade` holds phases that block the network's entries. Only some scenarios define it.
    - `own-plan` and `actuated` leave the signals to SUMO, so the JAX simulator lacks them.
    """
    signals = task.network.signals
    blockade_actions = task.network.scenario.blockade_actions
    # New York's actions include yellow phases, which no controller selects.
    green_actions = [
        [signal.phases.index(phase) for phase in get_green_phases(signal.phases)] for signal in signals
    ]
    cycles = pad_rows(green_actions, 0)
    cycle_lengths = np.array([len(actions) for actions in green_actions])
    all_actions = np.arange(task.actions.size)
    phase_mask = np.array([np.isin(all_actions, actions) for actions in green_actions])
    letters = tabulate_phase_letters(task.network)
    density_weights = _compute_density_weights(task, letters)
    pressure_weights = np.isin(letters, list(GREEN_LETTERS))

    def score_phases(
        link_values: Float[Array, "env agent link"], weights: Shaped[np.ndarray, "agent phase link"]
    ) -> Float[np.ndarray, "env agent phase"]:
        # Rounding keeps floating-point error from breaking ties.
        scores = np.einsum("eal,apl->eap", link_values, weights).round(4)
        return np.where(phase_mask, scores, -np.inf)

    def select_fixed_time(states: SignalState) -> Actions:
        elapsed_seconds = states.sensor_data.step_count[:, None] * task.control.interval_seconds
        cycle_index = (elapsed_seconds // FIXED_TIME_PHASE_SECONDS) % cycle_lengths
        return cycles[np.arange(len(signals)), cycle_index]

    def select_greedy(states: SignalState) -> Actions:
        return score_phases(task.compute_densities(states.sensor_data), density_weights).argmax(-1)

    def select_max_pressure(states: SignalState) -> Actions:
        scores = score_phases(task.compute_pressures(states.sensor_data), pressure_weights)
        is_current = np.asarray(states.sensor_data.phase)[..., None] == all_actions
        return np.where(is_current, scores + CURRENT_PHASE_BONUS, scores).argmax(-1)

    def select_blockade(states: SignalState) -> Actions:
        return np.broadcast_to(blockade_actions, states.sensor_data.phase.shape)

    policies: dict[str, ScriptedPolicy] = {
        "fixed-time": select_fixed_time,
        "greedy": select_greedy,
        "max-pressure": select_max_pressure,
    }
    if task.runs_in_sumo:
        policies["own-plan"] = lambda states: np.full_like(states.sensor_data.phase, OWN_PLAN_ACTION)
        policies["actuated"] = lambda states: np.full_like(states.sensor_data.phase, ACTUATED_ACTION)
    if blockade_actions:
        policies["blockade"] = select_blockade
    return policies


def _compute_density_weights(
    task: TrafficSignalTask, letters: Shaped[np.ndarray, "agent phase link"]
) -> Float[np.ndarray, "agent phase link"]:
    """Weight the priority-green links of each phase so that a lane counts once, however many links it has."""
    is_served = letters == "G"
    if task.control.detector_length:
        # On the grid, every third link is a right turn that shares its lane with the through traffic.
        # Counting that lane for the right turn causes a deadlock.
        is_served[..., ::3] = False
    lanes = task.network.incoming_lanes
    is_same_lane = lanes[:, :, None] == lanes[:, None, :]
    served_links_on_lane = np.einsum("apl,alm->apm", is_served.astype(float), is_same_lane)
    return is_served / np.maximum(served_links_on_lane, 1)
