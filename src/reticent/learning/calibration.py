"""Online calibration of a budget-conditioned policy, so that its expected cost matches each budget."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from reticent.agents.budget import map_budget_modules
from reticent.agents.policy import Policy
from reticent.learning.rollout import Rollout
from reticent.ops import safe_divide

RANGE_BUDGET_FRACTION = 0.98
"""A range budget is an upper bound, so calibration targets this fraction of it."""
NEWTON_DAMPING = 0.4
MAX_GAIN_MULTIPLIER = 6.0


def calibrate_offsets(
    policy: Policy,
    rollout: Rollout,
    level_mask: Bool[Array, "env level"],
    gain: Array | float,
    target_slack: Array | float = 0.0,
) -> Policy:
    """Take one feedback step on the logit offsets, from the expected cost at each budget level.

    Args:
        policy: The policy whose budget-conditioned modules are updated.
        rollout: A rollout of that policy.
        level_mask: Which budget level each environment ran at.
        gain: The step size, applied to the error in logits.
        target_slack: Moves each level's target this fraction of the way to the maximum cost.
    """
    expected_cost, max_cost = _compute_step_costs(policy, rollout)
    level_cost = expected_cost.sum(0) @ level_mask
    level_max_cost = max_cost.sum(0) @ level_mask
    cost_fraction = safe_divide(level_cost, level_max_cost)
    return map_budget_modules(
        lambda module: module.update_offsets(cost_fraction, level_max_cost > 0, gain, target_slack), policy
    )


def compute_gain_multiplier(rollout: Rollout, level_mask: Bool[Array, "env level"]) -> Float[Array, " level"]:
    """Return the factor that makes each level's feedback step a damped Newton step, from 1 to a maximum.

    Where few links have a score near the threshold, usage hardly responds to the offset.

    Args:
        rollout: A rollout of a policy that selects links.
        level_mask: Which budget level each environment ran at.
    """
    step_sums = rollout.expected_messages, rollout.message_variance, rollout.step_stats.opportunity_count
    message_count, variance, edge_count = (values.sum(0) @ level_mask for values in step_sums)
    # The derivative of logit(usage) by the offset, which is 1 if all scores are equal.
    slope = safe_divide(variance, message_count * (1 - safe_divide(message_count, edge_count)))
    return NEWTON_DAMPING / jnp.clip(slope, NEWTON_DAMPING / MAX_GAIN_MULTIPLIER, NEWTON_DAMPING)


def _compute_step_costs(
    policy: Policy, rollout: Rollout
) -> tuple[Float[Array, "time env"], Float[Array, "time env"]]:
    """Return each step's expected cost, and the cost that a budget fraction of 1 stands for."""
    if rollout.range_output is None:
        return rollout.expected_messages, rollout.step_stats.opportunity_count
    expected_cost = (rollout.range_output.expected_cost * rollout.view.present).sum(-1)
    return expected_cost, RANGE_BUDGET_FRACTION * policy.full_cost * rollout.step_stats.agent_steps
