"""Budget conditioning: one logit offset per budget level, set by calibration and not by gradient descent."""

import abc
from collections.abc import Callable
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logit
from jaxtyping import Array, Bool, Float, PyTree

EPSILON = 1e-6
"""The minimum distance of a probability from 0 and 1 before its logarithm or logit is taken."""


def make_budget_levels(level_count: int, exponent: float) -> Float[np.ndarray, " level"]:
    """Return `level_count` fractions of the full cost, from 0 to 1. An `exponent` above 1 is denser at 0."""
    return np.linspace(0, 1, level_count) ** exponent


def bounded_logit(probability: Array | np.ndarray) -> Array:
    """Compute logit(`probability`), clipped so that it is finite at 0 and 1."""
    return logit(jnp.clip(probability, EPSILON, 1 - EPSILON))


class AbstractBudgetConditioned(eqx.Module):
    """A module that selects links or ranges so that their mean cost equals a budget given at run time.

    Attributes:
        logit_offsets: The offset at each budget level. A larger offset gives a higher cost.
        level_exponent: The `exponent` of `make_budget_levels`.
    """

    logit_offsets: eqx.AbstractVar[Float[Array, " level"]]
    level_exponent: eqx.AbstractVar[float]

    @property
    def levels(self) -> Float[np.ndarray, " level"]:
        """The budget levels, as fractions of the full cost."""
        return make_budget_levels(len(self.logit_offsets), self.level_exponent)

    def get_interpolation_weights(self, budget: Float[Array, "..."]) -> Float[Array, "... interval"]:
        """Return the fraction of each interval between consecutive levels that lies below `budget`.

        This replaces a sorted search, which ONNX export does not support.
        """
        levels = self.levels.astype(np.float32)
        return jnp.clip((budget[..., None] - levels[:-1]) / np.diff(levels), 0, 1)

    def update_offsets(
        self,
        cost_fraction: Float[Array, " level"],
        measured_mask: Bool[Array, " level"],
        gain: Array | float = 1.0,
        target_slack: Array | float = 0.0,
    ) -> Self:
        """Add gain * clip(logit(target) - logit(cost_fraction), -1, 1) to the offset of each level.

        The levels 0 and 1 have a fixed cost, so their offsets copy those of the adjacent levels.

        Args:
            cost_fraction: The measured cost at each level, as a fraction of the full cost.
            measured_mask: The levels that have a measurement.
            gain: The step size.
            target_slack: Raises each target to level + target_slack * (1 - level).
        """
        target = relax_budget(self.levels, target_slack)
        error = jnp.clip(bounded_logit(target) - bounded_logit(cost_fraction), -1, 1)
        offsets = self.logit_offsets + gain * jnp.where(measured_mask, error, 0)
        return eqx.tree_at(lambda module: module.logit_offsets, self, jnp.pad(offsets[1:-1], 1, mode="edge"))

    @abc.abstractmethod
    def with_uniform_scores(self) -> Self:
        """Return a copy that spends the same budget on random links or ranges."""


def relax_budget[Budget: (Array, np.ndarray, float)](budget: Budget, slack: Array | float) -> Array | Budget:
    """Return `budget`, a fraction of the full cost, moved toward 1 by the fraction `slack` of the gap."""
    return budget + slack * (1 - budget)


def map_budget_modules[TreeT: PyTree](
    transform: Callable[[AbstractBudgetConditioned], AbstractBudgetConditioned], tree: TreeT
) -> TreeT:
    """Apply `transform` to each budget-conditioned module in `tree`."""

    def is_budget_module(node: PyTree) -> bool:
        return isinstance(node, AbstractBudgetConditioned)

    return jax.tree.map(
        lambda node: transform(node) if is_budget_module(node) else node, tree, is_leaf=is_budget_module
    )


@jax.custom_vjp
def project_out_cost_gradient(
    logits: Float[Array, "time env agent choice"], cost_grad: Array, costs: np.ndarray | float
) -> Array:
    """Return `logits`, and remove from their gradient the component that changes an environment's cost.

    The gradient g becomes g' = g - c * cost_grad, with c = sum(g * costs) / sum(cost_grad * costs) in each
    environment, so that sum(g' * costs) = 0.

    Args:
        logits: The logits of the links or ranges.
        cost_grad: d(expected cost) / d(logits).
        costs: The cost of each choice.
    """
    return logits


def _project_forward(logits: Array, cost_grad: Array, costs: Array) -> tuple[Array, tuple[Array, Array]]:
    return logits, (cost_grad, costs)


def _project_backward(residuals: tuple[Array, Array], logits_grad: Array) -> tuple[Array, None, None]:
    cost_grad, costs = residuals
    non_env_axes = (0, 2, 3)
    marginal_loss = (logits_grad * costs).sum(non_env_axes, keepdims=True)
    marginal_cost = (cost_grad * costs).sum(non_env_axes, keepdims=True)
    projection_coef = marginal_loss / (marginal_cost + EPSILON)
    return logits_grad - projection_coef * cost_grad, None, None


project_out_cost_gradient.defvjp(_project_forward, _project_backward)
