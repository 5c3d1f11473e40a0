"""The closed forms of the Krauss model, against second-by-second braking."""

import numpy as np
import pytest

from reticent.tasks.signals.car_following import compute_braking_distance, compute_stopping_speed
from reticent.tasks.signals.tables import VehicleType


@pytest.mark.parametrize("reaction_seconds", [1.0, 1.5])
def test_stopping_speed_stops_exactly_at_end_of_gap(rng, reaction_seconds):
    vehicle = VehicleType(5, 2.5, 2.6, 4.5, 0.5, reaction_seconds, 50)
    gap = rng.uniform(0, 200, 50)
    speed = np.asarray(compute_stopping_speed(gap, vehicle))
    speeds_while_braking = np.maximum(speed[:, None] - vehicle.deceleration * np.arange(1, 20), 0)
    braking_distance = speeds_while_braking.sum(-1)
    assert speed * reaction_seconds + braking_distance == pytest.approx(gap, abs=1e-3)
    assert compute_braking_distance(speed, vehicle) == pytest.approx(braking_distance, abs=1e-3)
