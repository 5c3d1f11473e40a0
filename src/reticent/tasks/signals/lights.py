"""The lights that a signal shows in each second of a step. Both simulators use the same sequence.

A signal state is SUMO's string of one letter per link: `G` is green with priority, `g` green that must yield,
`y` yellow and `r` red.
"""

import enum
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from reticent.tasks.signals.scenario import ControlConfig, Signal

GREEN_LETTERS = "Gg"
YELLOW_LETTERS = "yYu"
"""`u` is red and yellow together."""


class LightState(enum.IntEnum):
    """The light of one link in the JAX simulator."""

    GREEN = 0
    YIELD = 1
    YELLOW = 2
    RED = 3


LIGHT_STATE_BY_LETTER = {
    "G": LightState.GREEN,
    "O": LightState.GREEN,  # The signal is off, and the link has priority.
    "g": LightState.YIELD,
    "o": LightState.YIELD,  # The signal is off and blinking.
    "s": LightState.YIELD,  # A green right-turn arrow.
    "y": LightState.YELLOW,
    "Y": LightState.YELLOW,
}
"""Every other letter is red."""


class LightTables(NamedTuple):
    """`get_light_sequence` for every signal, previous phase and action, as arrays.

    Attributes:
        state_index: The row of `lights` that is shown in each second. The `previous` axis has size 1 if the
            signals run their own programs, since the previous phase then has no effect.
        lights: The `LightState` of each link in each distinct signal state. Row 0 is all red.
    """

    state_index: Int[np.ndarray, "agent #previous action second"]
    lights: Int[np.ndarray, "state link"]


def get_transition_state(previous_phase: str, next_phase: str) -> str:
    """Return the signal state that is shown between `previous_phase` and `next_phase`.

    Links that lose their green show yellow, and links that gain it stay red. If no link loses its green,
    `next_phase` starts at once.
    """
    letters = []
    has_yellow = False
    for previous_letter, next_letter in zip(previous_phase, next_phase, strict=True):
        was_green = previous_letter in GREEN_LETTERS
        is_green = next_letter in GREEN_LETTERS
        if was_green and not is_green:
            letters.append("y")
            has_yellow = True
        elif is_green and not was_green:
            letters.append("r")
        else:
            letters.append(next_letter)
    return "".join(letters) if has_yellow else next_phase


def get_light_sequence(
    signal: Signal, control: ControlConfig, previous_action: int, action: int
) -> list[str]:
    """Return the signal state in each second of one step.

    Args:
        signal: The signal.
        control: Gives the length of the step and of the yellow transition.
        previous_action: The index of the phase that the previous step selected.
        action: The index of the phase that this step selects.
    """
    if control.yellow_seconds is None:
        return _run_program(signal, action, control.interval_seconds)
    phase = signal.phases[action]
    transition = get_transition_state(signal.phases[previous_action], phase)
    clearance = transition if transition == phase else transition.replace("y", "r")
    states = [transition] * control.yellow_seconds + [clearance] * signal.all_red_seconds
    return states + [phase] * (control.interval_seconds - len(states))


def get_green_phases(phases: Sequence[str]) -> list[str]:
    """Return the distinct `phases` that have a green light and no yellow one.

    If there are none, fall back to those with a green light, and then to all of them.
    """
    with_green = [phase for phase in phases if any(letter in GREEN_LETTERS for letter in phase)]
    without_yellow = [phase for phase in with_green if not any(letter in YELLOW_LETTERS for letter in phase)]
    return list(dict.fromkeys(without_yellow or with_green or phases))


def build_light_tables(signals: Sequence[Signal], control: ControlConfig, link_count: int) -> LightTables:
    """Tabulate `get_light_sequence` for the JAX simulator.

    Args:
        signals: The signals, in agent order.
        control: Gives the length of a step and of the yellow transition.
        link_count: The padded number of links per signal.
    """
    action_count = max(len(signal.phases) for signal in signals)
    previous_count = 1 if control.yellow_seconds is None else action_count
    state_index = np.zeros((len(signals), previous_count, action_count, control.interval_seconds), np.int32)
    row_by_state = {"": 0}
    for agent, signal in enumerate(signals):
        phase_count = len(signal.phases)
        for previous_action, action in np.ndindex(min(previous_count, phase_count), phase_count):
            states = get_light_sequence(signal, control, previous_action, action)
            rows = [row_by_state.setdefault(state, len(row_by_state)) for state in states]
            state_index[agent, previous_action, action] = rows
    lights = [
        [LIGHT_STATE_BY_LETTER.get(letter, LightState.RED) for letter in state.ljust(link_count)]
        for state in row_by_state
    ]
    return LightTables(state_index, np.array(lights, np.int8))


def _run_program(signal: Signal, first_phase: int, second_count: int) -> list[str]:
    """Return the first `second_count` states of the signal's own program, started at `first_phase`."""
    program = itertools.cycle(zip(signal.phases, signal.phase_durations, strict=True))
    states: list[str] = []
    for phase, duration in itertools.islice(program, first_phase, None):
        states += [phase] * max(1, round(duration))
        if len(states) >= second_count:
            break
    return states[:second_count]
