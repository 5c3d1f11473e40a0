"""The actions that are derived from a signal's program."""

import pytest

pytest.importorskip("libsumo")

from reticent.tasks.signals.programs import combine_ring_phases, select_action_phases


@pytest.mark.parametrize(
    ("phases", "expected_actions"),
    [
        (["G", "y", "r"], ["G", "r"]),
        (["r", "u", "G", "y"], ["G", "r"]),
        (["GG"], ["GG"]),
        (["rr"], ["rr"]),
        (["Gr", "yr", "rr", "rG", "ry", "rr"], ["Gr", "rG"]),
        (["Grr", "yGr", "ryr", "rrG"], ["Grr", "rrG", "rGr"]),
    ],
)
def test_actions_serve_every_link_and_can_close_a_ramp(phases, expected_actions):
    assert select_action_phases(phases) == expected_actions


@pytest.mark.parametrize(
    ("ring1", "ring2", "barrier", "expected_pairs"),
    [
        ("1,2,3,4", "5,6,7,8", "4,8", ["15", "16", "25", "26", "37", "38", "47", "48"]),
        ("2,1,0,4", "0,6,0,8", "4,8", ["26", "16", "48"]),
        ("1,2,0,4", "0,6,0,4", "4,4", ["16", "26", "4"]),
        ("0,2,0,4", "0,6,0,0", "4,0", ["26", "4"]),
    ],
)
def test_nema_actions_pair_phases_of_both_rings_between_barriers(ring1, ring2, barrier, expected_pairs):
    """Phase k is green for link k only. The last phase before the first barrier is 1 if it lags."""
    names = "12345678"

    def make_state(green_names):
        return "".join("G" if name in green_names else "r" for name in names)

    first_barrier = "1,6" if ring1.startswith("2,1") else "2,6"
    parameters = {"ring1": ring1, "ring2": ring2, "barrierPhases": barrier, "coordinatePhases": first_barrier}
    states = combine_ring_phases({name: make_state(name) for name in names}, parameters)
    assert states == [make_state(pair) for pair in expected_pairs]
