"""The lights that a signal shows during a step."""

import pytest

from reticent.tasks.signals.lights import get_green_phases, get_light_sequence, get_transition_state
from reticent.tasks.signals.scenario import ControlConfig, Signal


@pytest.mark.parametrize(
    ("previous_phase", "next_phase", "expected"),
    [("GGgrrr", "rrrGGg", "yyyrrr"), ("GgrG", "GGGr", "GGry"), ("Grr", "GGg", "GGg"), ("Gr", "Gr", "Gr")],
)
def test_transition_state_is_yellow_only_for_links_that_lose_green(previous_phase, next_phase, expected):
    assert get_transition_state(previous_phase, next_phase) == expected


def test_light_sequence_has_two_transition_seconds_and_three_phase_seconds_by_default():
    states = get_light_sequence(Signal("a", ["Gr", "rG"]), ControlConfig(), previous_action=0, action=1)
    assert states == ["yr"] * 2 + ["rG"] * 3


def test_light_sequence_runs_program_from_selected_phase_when_yellow_seconds_is_none():
    signal = Signal("a", ["Gr", "yr", "rG", "ry"], phase_durations=[30, 3, 2, 1])
    control = ControlConfig(interval_seconds=8, yellow_seconds=None)
    states = get_light_sequence(signal, control, previous_action=0, action=1)
    assert states == ["yr"] * 3 + ["rG"] * 2 + ["ry"] + ["Gr"] * 2


@pytest.mark.parametrize(
    ("phases", "expected"),
    [(["Gr", "yr", "rr", "rG", "gy", "Gr"], ["Gr", "rG"]), (["Gy", "yG"], ["Gy", "yG"]), (["rr"], ["rr"])],
)
def test_green_phases_exclude_yellow_and_all_red_phases_unless_none_remain(phases, expected):
    assert get_green_phases(phases) == expected
