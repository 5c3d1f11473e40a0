"""What a frontier allows one to conclude, and the budget that follows from it."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
from jaxtyping import Float

from reticent.analysis.statistics import TIE_TOLERANCE, has_significant_gain

type Conclusion = Literal["communication_helps", "no_gain", "inconclusive"]
type Reason = Literal["no_better_than_random_play", "still_improving", "gates_lose_to_random"]
"""Why a frontier is inconclusive."""
EpisodeValues = Float[np.ndarray, "point episode"]
"""One value for each budget, from 0 upward, and each episode. Episodes are paired across budgets."""

RETAINED_GAIN_FRACTION = 0.99
MAX_NOISE_ALLOWANCE = 0.02
"""A shortfall of one standard error is ignored, up to this fraction of the gain."""
MIN_COST_RATIO = 0.9
"""Learnt routing is compared with random routing only where it spends this fraction of the latter's cost."""
MIN_ROUTING_LOSS = 0.02
"""Learnt routing loses only by more than this fraction of the range of the frontier."""
MIN_CURVE_LENGTH = 40
MIN_LATE_GAIN = 0.02
"""A curve has converged if its last fifth adds less than this fraction of its whole gain."""


def draw_conclusion(has_gain: bool, reasons: Sequence[Reason]) -> Conclusion:
    """Return "inconclusive" if there are `reasons`, and otherwise whether the policy `has_gain`."""
    if reasons:
        return "inconclusive"
    return "communication_helps" if has_gain else "no_gain"


def is_curve_rising(curve: Sequence[float] | np.ndarray) -> bool:
    """Test whether a run's learning `curve` is too short to judge, or still rises in its last fifth.

    Annealing raises every curve to its end, so the rise must be a part of the whole gain, and exceed two
    standard errors. NaN marks an update with no value.
    """
    values = np.asarray(curve, float)
    values = values[~np.isnan(values)]
    if len(values) < MIN_CURVE_LENGTH:
        return True
    *_, previous, last = np.array_split(values, 5)
    standard_error = math.sqrt(last.var(ddof=1) * (1 / len(last) + 1 / len(previous)))
    whole_gain = abs(last.mean() - values[:2].mean())
    return bool(last.mean() - previous.mean() > max(2 * standard_error, MIN_LATE_GAIN * whole_gain))


def loses_to_random_routing(
    returns: EpisodeValues, random_returns: EpisodeValues, costs: np.ndarray, random_costs: np.ndarray
) -> bool:
    """Test whether random routing has a significantly higher return at any budget where its cost is equal.

    Args:
        returns: The returns under learnt routing.
        random_returns: Those under random routing.
        costs: The measured cost of learnt routing at each budget.
        random_costs: That of random routing.
    """
    is_comparable = (costs >= MIN_COST_RATIO * random_costs) & (random_costs > 0)
    if not is_comparable.any():
        return False
    losses = (random_returns - returns)[is_comparable] - MIN_ROUTING_LOSS * np.ptp(returns.mean(-1))
    return has_significant_gain(returns[0] + losses, returns[0])


def is_silence_the_default(returns: EpisodeValues, reasons: Sequence[Reason]) -> bool:
    """Test whether a policy with no gain defaults to budget 0, rather than to the full budget.

    An inconclusive frontier keeps the full budget, unless the return at budget 0 is significantly higher.
    """
    return not reasons or has_significant_gain(returns[:1], returns[-1])


def find_sufficient_index(returns: EpisodeValues, measures: EpisodeValues | None) -> int:
    """Return the index of the least budget that keeps 99% of the gain in `returns`, and in `measures` too.

    A measure counts if it differs significantly between budget 0 and the budget of the highest return. The
    sign of that difference tells which direction is better.
    """
    best_index = int(returns.mean(-1).argmax())
    is_sufficient = _keeps_gain(returns, best_index)
    if measures is not None:
        scores = measures * np.sign((measures[best_index] - measures[0]).mean())
        if has_significant_gain(scores[best_index, None], scores[0]):
            is_sufficient &= _keeps_gain(scores, best_index)
    return int(is_sufficient.argmax())


def _keeps_gain(values: EpisodeValues, best_index: int) -> np.ndarray:
    """Return whether each budget keeps `RETAINED_GAIN_FRACTION` of the gain at `best_index`, within noise."""
    shortfalls = values[best_index] - values
    gain = shortfalls[0].mean()
    standard_errors = shortfalls.std(-1, ddof=1) / math.sqrt(values.shape[-1])
    allowance = np.minimum(standard_errors, MAX_NOISE_ALLOWANCE * gain) + TIE_TOLERANCE * gain
    return shortfalls.mean(-1) <= (1 - RETAINED_GAIN_FRACTION) * gain + allowance
