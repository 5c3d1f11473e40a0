"""Derives the actions of a signal from its program in a running SUMO."""

import itertools
import math
from collections.abc import Mapping, Sequence

import libsumo

from reticent.errors import TaskError
from reticent.tasks.signals.lights import GREEN_LETTERS, YELLOW_LETTERS, get_green_phases
from reticent.tasks.signals.scenario import Scenario, Signal, TimingSeconds

LETTER_PRECEDENCE = "GgsyYuOor"
"""Where the two rings of a NEMA program give a link different letters, the earlier one is shown."""
NEMA_RING_KEYS = "ring1", "ring2"
NEMA_ABSENT_PHASE = "0"
MAX_CLEARANCE_SECONDS = 6
"""A longer all-red phase is a pause in the program, of which only this much is needed for clearance."""
ACTUATED_MIN_SECONDS, ACTUATED_MAX_SECONDS = 5, 50
"""The limits of an actuated green that has none. They are netconvert's defaults."""


def read_signal(scenario: Scenario, signal_id: str) -> Signal:
    """Build the `Signal` of `signal_id` from its program, with the timing that `scenario` asks for."""
    program, control = get_program(signal_id), scenario.control
    phases = [phase.state for phase in program.phases]
    if control.yellow_seconds is None:
        return Signal(signal_id, phases, phase_durations=[phase.duration for phase in program.phases])
    is_nema = program.type == libsumo.constants.TRAFFICLIGHT_TYPE_NEMA and not scenario.is_legacy
    if is_nema:
        state_by_name = {phase.name: phase.state for phase in program.phases}
        phases = combine_ring_phases(state_by_name, dict(program.subParameter))
    actions = get_green_phases(phases) if scenario.is_legacy else select_action_phases(phases)

    own_limits = [_read_green_limits(program, state, is_nema) for state in actions]
    clearances = [
        phase.duration for phase in program.phases if _is_red(phase.state) and phase.state not in actions
    ]
    own_all_red_seconds = min(math.ceil(max(clearances, default=0)), MAX_CLEARANCE_SECONDS)
    all_red_seconds = _select_seconds(control.all_red_seconds, own_all_red_seconds)
    if control.yellow_seconds + all_red_seconds >= control.interval_seconds:
        raise TaskError(
            f"Signal {signal_id} has yellow={control.yellow_seconds} and all_red={all_red_seconds}. "
            f"No green fits in interval={control.interval_seconds}. Raise --interval, or set --all-red."
        )
    return Signal(
        signal_id,
        actions,
        min_green_seconds=[_select_seconds(control.min_green_seconds, low) for low, _ in own_limits],
        max_green_seconds=[_select_seconds(control.max_green_seconds, high) for _, high in own_limits],
        all_red_seconds=all_red_seconds,
    )


def get_program(signal_id: str) -> libsumo.TraCILogic:
    """Return the signal's active program, or its first program if it is switched off."""
    programs = libsumo.trafficlight.getAllProgramLogics(signal_id)
    active_id = libsumo.trafficlight.getProgram(signal_id)
    return next((program for program in programs if program.programID == active_id != "off"), programs[0])


def start_actuated_program(signal: Signal) -> None:
    """Switch a `signal` with a static program to SUMO's gap-based actuation of the same phases."""
    program = get_program(signal.id)
    if program.type != libsumo.constants.TRAFFICLIGHT_TYPE_STATIC:
        return
    min_seconds = dict(zip(signal.phases, signal.min_green_seconds, strict=False))
    max_seconds = dict(zip(signal.phases, signal.max_green_seconds, strict=False))
    green_states = get_green_phases([phase.state for phase in program.phases])
    phases = []
    for phase in program.phases:
        low = high = phase.duration
        if phase.state in green_states:
            low = min_seconds.get(phase.state) or ACTUATED_MIN_SECONDS
            high = max(max_seconds.get(phase.state) or ACTUATED_MAX_SECONDS, low)
        phases.append(libsumo.trafficlight.Phase(low, phase.state, low, high, phase.next))
    actuated = libsumo.trafficlight.Logic(
        "reticent-actuated", libsumo.constants.TRAFFICLIGHT_TYPE_ACTUATED, 0, phases
    )
    libsumo.trafficlight.setProgramLogic(signal.id, actuated)


def select_action_phases(phases: Sequence[str]) -> list[str]:
    """Return the phases that an agent selects among, given the `phases` of its program.

    These are the green phases, and two additions. If a link is green only while another is yellow, that phase
    is added with its yellow lights red. If there is a single green phase, as at a ramp meter, the program's
    red phase is added.
    """
    actions = get_green_phases(phases)
    for phase in phases:
        if not _find_green_links([phase]) <= _find_green_links(actions):
            actions.append("".join("r" if letter in YELLOW_LETTERS else letter for letter in phase))
    red_phases = [phase for phase in phases if _is_red(phase)]
    if len(actions) == 1 and _find_green_links(actions):
        actions += red_phases[:1]
    return actions


def combine_ring_phases(state_by_name: Mapping[str, str], parameters: Mapping[str, str]) -> list[str]:
    """Return the signal state of each pair of phases that a NEMA dual-ring program may show together.

    Two phases are compatible if they are in different rings, and on the same side of the barriers.

    Args:
        state_by_name: NEMA phase number -> its signal state.
        parameters: The program's parameters, which list the rings and the last phases before each barrier.
    """
    first_barrier = parameters.get("barrier2Phases") or parameters["coordinatePhases"]
    barriers = [_split_names(first_barrier), _split_names(parameters["barrierPhases"])]
    sides_by_ring = [_split_at_barriers(_split_names(parameters[key]), barriers) for key in NEMA_RING_KEYS]
    states = []
    for side in zip(*sides_by_ring, strict=True):
        ring_states = [[state_by_name[name] for name in names] for names in side if names]
        states += [_merge_states(pair) for pair in itertools.product(*ring_states) if pair]
    return states


def _read_green_limits(program: libsumo.TraCILogic, state: str, is_nema: bool) -> tuple[int, int]:
    """Return the strictest minDur and maxDur of the phases that `state` shows, or 0 for none.

    SUMO reports a phase without them as having both equal to its duration.
    """
    phases = [
        phase
        for phase in program.phases
        if phase.minDur < phase.maxDur
        and (
            _find_green_links([phase.state]) <= _find_green_links([state])
            if is_nema
            else phase.state == state
        )
    ]
    low = max((math.ceil(phase.minDur) for phase in phases), default=0)
    return low, min((math.floor(phase.maxDur) for phase in phases), default=0)


def _select_seconds(setting: TimingSeconds, network_seconds: int) -> int:
    return network_seconds if setting == "network" else setting


def _is_red(state: str) -> bool:
    return set(state).isdisjoint(GREEN_LETTERS + YELLOW_LETTERS)


def _split_at_barriers(ring: list[str], barriers: list[list[str]]) -> list[list[str]]:
    """Return, for each barrier, the phases of the cyclic `ring` that reach it before the other barrier."""
    sides: list[list[str]] = [[] for _ in barriers]
    for index, name in enumerate(ring):
        upcoming_names = ring[index:] + ring[:index]
        reached_sides = (
            side
            for upcoming_name in upcoming_names
            for side, barrier in zip(sides, barriers, strict=True)
            if upcoming_name in barrier
        )
        next(reached_sides, sides[0]).append(name)
    return sides


def _split_names(text: str) -> list[str]:
    """Return the phase numbers in a comma-separated parameter, without the placeholders."""
    names = [name.strip() for name in text.split(",")]
    return [name for name in names if name != NEMA_ABSENT_PHASE]


def _merge_states(states: Sequence[str]) -> str:
    return "".join(min(letters, key=LETTER_PRECEDENCE.index) for letters in zip(*states, strict=True))


def _find_green_links(phases: Sequence[str]) -> set[int]:
    return {link for phase in phases for link, letter in enumerate(phase) if letter in GREEN_LETTERS}
