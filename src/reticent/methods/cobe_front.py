"""COBE's empirical Pareto front of value against usage, and its knee (Lin et al. 2026, eqs. 3-7).

A profile is a pair (value, usage), both in [0, 1].
"""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from reticent.chord import compute_height_above_chord
from reticent.ops import masked_mean, safe_divide

MIN_BIN_COUNT = 6
MAX_BIN_COUNT = 20
MIN_PROFILES_PER_BIN = 3

PointValues = Float[Array, " point"]


class ParetoFront(eqx.Module):
    """A fixed number of candidate points, in order of usage.

    Attributes:
        value: The value of each point.
        usage: The usage of each point.
        mask: Whether each point is on the front.
    """

    value: PointValues
    usage: PointValues
    mask: Bool[Array, " point"]


class KneePoint(eqx.Module):
    """The target profile of the alignment loss.

    Attributes:
        value: The value at the target point, the paper's v*.
        usage: The usage at the target point, the paper's zeta*.
        fallback: Whether the front had no interior point, so that the highest value was selected.
    """

    value: Float[Array, ""]
    usage: Float[Array, ""]
    fallback: Bool[Array, ""]


def bin_by_usage(
    value: Float[Array, " profile"], usage: Float[Array, " profile"], valid_mask: Bool[Array, " profile"]
) -> ParetoFront:
    """Compute the mean profile in each of about sqrt(U) usage bins, and mask the sparse bins (eqs. 3-5).

    Args:
        value: The value of each profile.
        usage: The usage of each profile.
        valid_mask: The U profiles that count.
    """
    profile_count = valid_mask.sum()
    bin_count = jnp.clip(jnp.sqrt(profile_count).astype(int), MIN_BIN_COUNT, MAX_BIN_COUNT)
    bin_index = jnp.minimum((usage * bin_count).astype(int), bin_count - 1)
    bin_mask = valid_mask & (bin_index == jnp.arange(MAX_BIN_COUNT)[:, None])
    # A bin also needs 5% of the profiles.
    min_bin_size = jnp.maximum(MIN_PROFILES_PER_BIN, profile_count // 20)
    return ParetoFront(
        masked_mean(value, bin_mask, -1), masked_mean(usage, bin_mask, -1), bin_mask.sum(-1) >= min_bin_size
    )


def filter_dominated(front: ParetoFront) -> ParetoFront:
    """Mask each point of `front` that another dominates: no worse, and better on one axis (Definition 3)."""
    value_gain = front.value[:, None] - front.value
    usage_saving = front.usage - front.usage[:, None]
    is_no_worse = (value_gain >= 0) & (usage_saving >= 0)
    is_better = (value_gain > 0) | (usage_saving > 0)
    dominates = front.mask[:, None] & is_no_worse & is_better
    return ParetoFront(front.value, front.usage, front.mask & ~dominates.any(0))


def compute_curvature(front: ParetoFront) -> PointValues:
    """Compute the signed curvature (eq. 6): negative where `front` flattens, positive where it steepens."""
    previous_index, next_index = _find_adjacent_points(front.mask)
    previous_value, next_value = front.value[previous_index], front.value[next_index]
    previous_usage, next_usage = front.usage[previous_index], front.usage[next_index]
    outgoing_term = (next_value - front.value) * (front.usage - previous_usage)
    incoming_term = (front.value - previous_value) * (next_usage - front.usage)
    squared_distance = (next_value - previous_value) ** 2 + (next_usage - previous_usage) ** 2
    return safe_divide(outgoing_term - incoming_term, squared_distance**1.5)


def compute_absolute_curvature(front: ParetoFront) -> PointValues:
    """Compute the absolute curvature, the paper's knee criterion (eq. 7), at each point of `front`."""
    return jnp.abs(compute_curvature(front))


def compute_flattening(front: ParetoFront) -> PointValues:
    """Compute the negative curvature of `front`, so that only diminishing returns make a knee.

    The values are first scaled to span [0, 1], as usage does.
    """
    return -compute_curvature(ParetoFront(_min_max_scale(front.value, front.mask), front.usage, front.mask))


def compute_chord_height(front: ParetoFront) -> PointValues:
    """Compute each point's height above the chord of `front`, with both axes scaled to span [0, 1]."""
    usage = _min_max_scale(front.usage, front.mask)
    value = _min_max_scale(front.value, front.mask)
    return compute_height_above_chord(usage, value, end_cost=1.0, end_gain=1.0)


KNEE_CRITERIA = {
    "flattening": compute_flattening,
    "curvature": compute_absolute_curvature,
    "chord": compute_chord_height,
}


def find_knee(front: ParetoFront, knee_scores: PointValues, default_usage: Array) -> KneePoint:
    """Find the interior point of highest score (eq. 7), or if there is none, the point of highest value.

    Args:
        front: The Pareto front.
        knee_scores: One of `KNEE_CRITERIA`, applied to `front`.
        default_usage: The target usage for an empty front, which the paper does not specify.
    """
    previous_index, next_index = _find_adjacent_points(front.mask)
    interior_mask = front.mask & (previous_index >= 0) & (next_index < len(front.mask))
    fallback = ~interior_mask.any()
    masked_values = jnp.where(front.mask, front.value, -jnp.inf)
    masked_scores = jnp.where(interior_mask, knee_scores, -jnp.inf)
    index = jnp.where(fallback, masked_values, masked_scores).argmax()
    usage = jnp.where(front.mask.any(), front.usage[index], default_usage)
    return KneePoint(front.value[index], usage, fallback)


def find_quantile_point(front: ParetoFront, quantile: float) -> KneePoint:
    """Find the point of `front` at `quantile`: 0 is the lowest usage, and 1 the highest (Table 2)."""
    rank = jnp.floor(quantile * (front.mask.sum() - 1))
    index = (front.mask.cumsum() > rank).argmax()
    return KneePoint(front.value[index], front.usage[index], jnp.array(False))


def _min_max_scale(values: PointValues, mask: Bool[Array, " point"]) -> PointValues:
    """Scale `values`, which are in [0, 1], so that those in `mask` span that interval."""
    minimum = values.min(where=mask, initial=1)
    maximum = values.max(where=mask, initial=0)
    return safe_divide(values - minimum, maximum - minimum)


def _find_adjacent_points(mask: Bool[Array, " point"]) -> tuple[Int[Array, " point"], Int[Array, " point"]]:
    """Find each point's previous and next index in `mask`: -1 and len(mask) where there is none."""
    point_count = len(mask)
    index = jnp.arange(point_count)
    at_or_before = jax.lax.cummax(jnp.where(mask, index, -1))
    at_or_after = jax.lax.cummin(jnp.where(mask, index, point_count), reverse=True)
    return jnp.append(-1, at_or_before[:-1]), jnp.append(at_or_after[1:], point_count)
