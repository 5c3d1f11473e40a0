"""The Lagrange multiplier of a cost constraint, updated by a PI controller."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from reticent.agents.layers import to_float32

INTEGRAL_GAIN = 0.05
PROPORTIONAL_GAIN = 1.0
INTEGRAL_GROWTH = 4.0
"""The integral's own size, times this, bounds its step from below. The advantage can vanish at an optimum."""
MIN_COST_UNIT = 0.01


class LagrangeMultiplier(eqx.Module):
    """Dual ascent with a proportional term, which damps oscillation around the budget (Stooke et al. 2020).

    Cost is measured in multiples of the budget, and steps in standard deviations of the advantage, so one
    pair of gains serves every task.

    Attributes:
        budget: The upper bound on the cost.
        integral: The integral term, in units of reward. A nearly optimal policy has a tiny advantage
            variance, and the penalty must not vanish with it.
        value: The multiplier, in standard deviations of the advantage per unit of cost. Never negative.
        grows: Whether `INTEGRAL_GROWTH` applies.
    """

    budget: Float[Array, ""]
    integral: Float[Array, "*agent"]
    value: Float[Array, "*agent"]
    grows: bool = eqx.field(static=True, default=False)

    @staticmethod
    def create(budget: float, *shape: int) -> "LagrangeMultiplier":
        """Return multipliers of `shape` for the constraint cost <= `budget`, starting at 0."""
        return LagrangeMultiplier(
            budget=to_float32(budget), integral=to_float32(np.zeros(shape)), value=to_float32(np.zeros(shape))
        )

    def update(
        self, cost: Float[Array, "*agent"], mask: Bool[Array, "*agent"], advantage_std: Array
    ) -> "LagrangeMultiplier":
        """Take one controller step.

        Args:
            cost: The mean cost in the latest rollout.
            mask: Where `cost` was measured. Elsewhere the constraint violation counts as 0.
            advantage_std: The standard deviation of the reward advantage in that rollout.
        """
        cost_unit = jnp.maximum(self.budget, MIN_COST_UNIT)
        violation = mask * jnp.minimum((cost - self.budget) / cost_unit, 1)
        step_unit = (
            jnp.maximum(advantage_std, INTEGRAL_GROWTH * self.integral) if self.grows else advantage_std
        )
        integral = jnp.maximum(self.integral + INTEGRAL_GAIN * violation * step_unit, 0)
        value = jnp.maximum(integral / advantage_std + PROPORTIONAL_GAIN * violation, 0) / cost_unit
        return LagrangeMultiplier(self.budget, integral, value, self.grows)
