"""The chord criterion for the knee of a gain-versus-cost curve (Kneedle, Satopaa et al. 2011)."""

import numpy as np
from jaxtyping import Array


def compute_height_above_chord[ArrayT: (np.ndarray, Array)](
    cost: ArrayT, gain: ArrayT, *, end_cost: ArrayT | float, end_gain: ArrayT | float
) -> ArrayT:
    """Compute each point's height above the chord from (0, 0) to (`end_cost`, `end_gain`).

    The knee is the point of greatest height. The arrays are NumPy's or JAX's, and leading axes broadcast.

    Args:
        cost: Cost relative to the curve's first point, `[..., point]`.
        gain: Gain relative to the curve's first point, `[..., point]`.
        end_cost: The cost at the curve's last point, a scalar or `[..., 1]`. It must not be 0.
        end_gain: The gain at the curve's last point, a scalar or `[..., 1]`.
    """
    return gain - end_gain * cost / end_cost
