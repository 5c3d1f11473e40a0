"""COBE's Pareto front and the selection of its target point."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import moocore
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pytest import approx

from reticent.agents.normalization import RunningMeanStd
from reticent.chord import compute_height_above_chord
from reticent.methods.cobe_front import (
    KNEE_CRITERIA,
    ParetoFront,
    bin_by_usage,
    compute_curvature,
    filter_dominated,
    find_knee,
)
from reticent.methods.cobe_objectives import PerStepKneeObjective, select_by_rank, select_knee

DEFAULT_USAGE = 0.42


def make_front(usage, value, mask=None):
    mask = np.ones(len(usage)) if mask is None else mask
    return ParetoFront(jnp.array(value, float), jnp.array(usage, float), jnp.array(mask, bool))


def make_level_stats(mean, std=1.0):
    return RunningMeanStd(jnp.ones(9), jnp.array(mean), jnp.full(9, std**2))


def get_knee_usage_and_fallback(front, criterion):
    knee = find_knee(front, KNEE_CRITERIA[criterion](front), DEFAULT_USAGE)
    return round(float(knee.usage), 5), bool(knee.fallback)


def test_bin_by_usage_matches_known_values():
    """U = 64 gives 8 bins of at least 3 profiles. A usage of exactly 1 is in the last bin."""
    repeats = np.array([30, 10, 2, 22, 9])
    usage = jnp.repeat(jnp.array([0.0, 0.1, 0.3, 1.0, 0.6]), repeats)
    value = jnp.repeat(jnp.array([0.2, 0.6, 0.9, 0.7, np.nan]), repeats)
    bins = bin_by_usage(value, usage, jnp.arange(73) < 64)
    assert np.flatnonzero(bins.mask).tolist() == [0, 7]
    assert_allclose([bins.usage[bins.mask], bins.value[bins.mask]], [[0.025, 1], [0.3, 0.7]], 1e-5)


@pytest.mark.parametrize(("profile_count", "last_bin_index"), [(9, 5), (100, 9), (5000, 19)])
def test_bin_count_is_clipped(profile_count, last_bin_index):
    ones = jnp.ones(profile_count)
    assert np.flatnonzero(bin_by_usage(ones, ones, ones > 0).mask).tolist() == [last_bin_index]


def test_filter_dominated_matches_moocore(rng):
    usage = np.arange(12) / 12
    for _ in range(50):
        value = rng.integers(0, 6, 12) / 6
        mask = rng.random(12) < 0.8
        expected = mask.copy()
        points = np.column_stack([usage, value])
        expected[mask] = moocore.is_nondominated(points[mask], maximise=[False, True])
        assert_array_equal(jax.jit(filter_dominated)(make_front(usage, value, mask)).mask, expected)


def test_curvature_skips_masked_points():
    front = make_front([0, 0.1, 0.2, 0.3, 0.8], [0, 9, 0.5, 9, 0.6], [1, 0, 1, 0, 1])
    assert compute_curvature(front)[2] == approx((0.1 * 0.2 - 0.5 * 0.6) / 1.0)


@pytest.mark.parametrize("array_module", [np, jnp], ids=["numpy", "jax"])
def test_height_above_chord_broadcasts_over_leading_axes(array_module):
    cost = array_module.array([0.0, 1, 4])
    gain = array_module.array([[0.0, 6, 8], [0, 0, 4]])
    height = compute_height_above_chord(cost, gain, end_cost=cost[-1], end_gain=gain[:, -1:])
    assert_allclose(height, [[0, 4, 0], [0, -1, 0]])


@pytest.mark.parametrize("criterion", KNEE_CRITERIA)
@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        ([0, 0, 0, 0, 0], (DEFAULT_USAGE, True)),
        ([0, 0, 0, 1, 0], (0.75, True)),
        ([1, 0, 0, 0, 1], (1.0, True)),
        ([1, 1, 1, 1, 1], (0.25, False)),
    ],
)
def test_find_knee_uses_fallback_only_without_interior_points(criterion, mask, expected):
    front = make_front([0, 0.25, 0.5, 0.75, 1], [0.1, 0.8, 0.85, 0.88, 0.9], mask)
    assert get_knee_usage_and_fallback(front, criterion) == expected


@pytest.mark.parametrize("criterion", KNEE_CRITERIA)
def test_knee_of_a_straight_line_is_an_interior_point(criterion):
    front = make_front([0, 0.25, 0.5, 0.75], [0, 0.25, 0.5, 0.75])
    assert get_knee_usage_and_fallback(front, criterion) in [(0.25, False), (0.5, False)]


@pytest.mark.parametrize(
    ("criterion", "expected_usage"), [("curvature", 0.1), ("flattening", 0.4), ("chord", 0.4)]
)
def test_only_absolute_curvature_selects_the_convex_part_of_a_sigmoid(criterion, expected_usage):
    front = make_front([0, 0.1, 0.2, 0.4, 0.7, 1], [0.1, 0.11, 0.4, 0.8, 0.88, 0.9])
    assert get_knee_usage_and_fallback(front, criterion)[0] == expected_usage


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ([0.2, 0.3, 0.45, 0.54, 0.53, 0.52, 0.51, 0.5, 0.49], (0.375, False)),
        ([0.5, 0.501, 0.505, 0.5, 0.51, 0.5, 0.51, 0.5, 0.512], (0, True)),
        ([0.476, 0.497, 0.515, 0.51, 0.51, 0.526, 0.52, 0.52, 0.52], (0.25, False)),
    ],
)
def test_select_knee_allows_the_last_point_and_ignores_gains_within_margin(value, expected):
    usage_stats = make_level_stats(np.linspace(0, 1, 9), std=0.1)
    _, knee = select_knee(make_level_stats(value, std=0.1), usage_stats, "flattening", 0.2)
    assert (knee.usage, knee.fallback) == expected


@pytest.mark.parametrize(("quantile", "expected_usage"), [(0, 0), (0.5, 0.375), (1, 0.75)])
def test_select_by_rank_ranks_only_nondominated_points(quantile, expected_usage):
    value_stats = make_level_stats([0.2, 0.3, 0.25, 0.4, 0.5, 0.45, 0.6, 0.55, 0.6])
    _, point = select_by_rank(value_stats, make_level_stats(np.linspace(0, 1, 9)), quantile)
    assert point.usage == expected_usage


def test_fallback_metric_is_the_fraction_of_minibatches_without_a_knee():
    """The first of four minibatches has a concave front. The others have one usage, and so one point."""
    usage = jnp.full((50, 4), 0.5).at[:, 0].set(jnp.linspace(0, 1, 50))
    step_stats = SimpleNamespace(opportunity_count=jnp.ones((50, 4)))
    rollout = SimpleNamespace(step_stats=step_stats, expected_messages=usage)
    estimate = SimpleNamespace(normalized_value=jnp.sqrt(usage)[..., None], mask=jnp.ones((50, 4, 1), bool))
    _, _, metrics = PerStepKneeObjective(4).review(rollout, {"reward": estimate}, 0.0)
    assert metrics["fallback"] == 3 / 4
