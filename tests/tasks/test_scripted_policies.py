"""The scripted policies match the results of independent implementations on the original simulators."""

import pytest
from pytest import approx

import reticent
from reticent.cli.main import main

EXPECTED_REWARDS = {
    "navigation": {"random": -10.18, "still": -9.57, "nearest": -6.35, "local": -2.64, "assign": -1.34},
    "pursuit": {"random": -9.77, "still": -8.20, "nearest": -5.94, "local": -4.82, "assign": -3.17},
}
EXPECTED_SUCCESS_AND_CAR_COUNT = {
    "junction": {"brake": (0, 8.46), "gas": (0.03, 7.47), "give-way": (0.608, 7.62), "planner": (1, 7.54)},
    "junction-hard": {
        "brake": (0, 13.55),
        "gas": (0.074, 6.71),
        "give-way": (0.845, 6.79),
        "planner": (1, 6.74),
    },
}


@pytest.mark.parametrize("task_name", EXPECTED_REWARDS)
def test_particle_policies_match_reference_rewards(task_name):
    results = reticent.scripts(task_name, episodes=400)["scripts"]
    rewards = {policy_name: metrics["reward"] for policy_name, metrics in results.items()}
    assert rewards == approx(EXPECTED_REWARDS[task_name], abs=0.25)


@pytest.mark.parametrize("task_name", EXPECTED_SUCCESS_AND_CAR_COUNT)
def test_junction_policies_match_reference_success_rates_and_car_counts(task_name):
    results = reticent.scripts(task_name, episodes=400)["scripts"]
    for policy_name, (success_rate, car_count) in EXPECTED_SUCCESS_AND_CAR_COUNT[task_name].items():
        tolerance = 0.06 if 0 < success_rate < 1 else 0.005
        assert results[policy_name]["success"] == approx(success_rate, abs=tolerance), policy_name
        assert results[policy_name]["cars"] == approx(car_count, rel=0.03), policy_name


def test_scripts_command_accepts_task_settings(capsys):
    assert main(["scripts", "pursuit", "--agents", "2", "--reading", "A", "--episodes", "8"]) == 0
    assert {"caught", "assign"} <= set(capsys.readouterr().out.split())
