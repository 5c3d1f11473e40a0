"""`dial-range`: a budget-conditioned policy with learned ranges. One training run covers every budget.

At budget level b, an agent with logits s samples its range k from

    P(k) = softmax(s_k + sinh(offset(b)) * cost_k).

`MultiBudgetObjective` calibrates offset(b) so that the expected range cost equals b. PPO trains s on the
return, with the component of the gradient that would change the cost projected out.
"""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from reticent.agents.budget import AbstractBudgetConditioned, make_budget_levels, project_out_cost_gradient
from reticent.agents.heads import IMPOSSIBLE, Categorical
from reticent.agents.layers import to_float32
from reticent.agents.messages import Aggregate
from reticent.agents.range_policies import (
    MAX_LOGIT_OFFSET,
    AbstractRangePolicy,
    RangePolicy,
    solve_logit_offsets,
)
from reticent.agents.ranges import AdaptiveRangeExchange, SampledRangeRouter
from reticent.agents.routers import Own
from reticent.agents.stage import Cue
from reticent.channel.meter import make_range_cost_table
from reticent.config.method_settings import DialRangeSettings
from reticent.learning.recipe import AbstractAuxiliary, Networks, Recipe
from reticent.methods.kit import Kit
from reticent.methods.multi_budget import MultiBudgetObjective, get_level_count
from reticent.methods.range_gradient import PairedRangeLoss, uses_paired_gradient

LEVEL_EXPONENT = 3.0
CALIBRATION_GAIN = 0.15
FULL_BUDGET_FRACTION = 0.125
"""The range policy avoids replies that the actor handles badly, so only the full budget trains on them."""
MIN_PROBABILITY = np.finfo(np.float32).tiny ** 0.5
"""Keeps the log-probability of a masked range, and its gradient, finite."""

RangeValues = Float[Array, "... range"]


class BudgetRangePolicy(AbstractRangePolicy, AbstractBudgetConditioned):
    """A range policy whose logits determine which agents get long ranges, and whose offset sets the cost.

    Attributes:
        logit_offsets: The offset at each budget level.
        level_exponent: The `exponent` of `make_budget_levels`.
        policy: Computes the logits, which do not depend on the budget.
    """

    logit_offsets: Float[Array, " level"]
    level_exponent: float = eqx.field(static=True)
    policy: RangePolicy

    @staticmethod
    def create(policy: RangePolicy, level_count: int, level_exponent: float) -> "BudgetRangePolicy":
        """Wrap `policy`, with offsets that meet each of `level_count` budgets if its logits are uniform."""
        range_count = policy.output_layer.output_size
        budgets = make_budget_levels(level_count, level_exponent) * make_range_cost_table(range_count)[-1]
        offsets = np.pad(solve_logit_offsets(budgets[1:-1], range_count), 1, "edge")
        return BudgetRangePolicy(to_float32(offsets), level_exponent, policy)

    def with_uniform_scores(self) -> "BudgetRangePolicy":
        zero_layer = jax.tree.map(np.zeros_like, self.policy.output_layer)
        uniform_policy = dataclasses.replace(self.policy, output_layer=zero_layer)
        return BudgetRangePolicy.create(uniform_policy, len(self.logit_offsets), self.level_exponent)

    def __call__(
        self, features: Own, previous_aggregated: Aggregate, active_mask: Bool[Array, "..."], cue: Cue
    ) -> Categorical:
        logits = self.policy.compute_logits(features, previous_aggregated)
        costs = make_range_cost_table(logits.shape[-1])
        interpolation_weights = self.get_interpolation_weights(jax.lax.stop_gradient(cue.budget))
        fractional_level = interpolation_weights.sum(-1)[..., None, None]

        probs = self._compute_mixture_probs(jax.lax.stop_gradient(logits), fractional_level)
        cost_grad = active_mask[..., None] * probs * (costs - (probs @ costs)[..., None])
        probs = self._compute_mixture_probs(
            project_out_cost_gradient(logits, cost_grad, costs), fractional_level
        )
        return Categorical(jnp.log(probs + MIN_PROBABILITY))

    def _compute_mixture_probs(self, logits: RangeValues, fractional_level: Array) -> RangeValues:
        """Mix the distributions of the two adjacent levels, so that cost is exactly linear in the budget."""
        lower_level = jnp.minimum(fractional_level.astype(int), len(self.logit_offsets) - 2)
        upper_weight = fractional_level - lower_level
        lower_probs = self._compute_level_probs(logits, lower_level)
        upper_probs = self._compute_level_probs(logits, lower_level + 1)
        return (1 - upper_weight) * lower_probs + upper_weight * upper_probs

    def _compute_level_probs(self, logits: RangeValues, level: Int[Array, "..."]) -> RangeValues:
        """Compute P(k) at `level`. The first level allows only range 0, and the last only the full range."""
        costs = make_range_cost_table(logits.shape[-1])
        last_level = len(self.logit_offsets) - 1
        offset = jax.lax.stop_gradient(self.logit_offsets)[level]
        cost_coefficient = jnp.sinh(jnp.clip(offset, -MAX_LOGIT_OFFSET, MAX_LOGIT_OFFSET))
        is_masked = ((level == 0) & (costs > 0)) | ((level == last_level) & (costs < costs[-1]))
        return jax.nn.softmax(jnp.where(is_masked, IMPOSSIBLE, logits + cost_coefficient * costs))


def build_dial_range(kit: Kit, settings: DialRangeSettings) -> Recipe:
    """Build `dial-range`: a budget-conditioned range policy, trained by reward at every budget level."""
    level_count = get_level_count(kit)
    range_policy = BudgetRangePolicy.create(kit.make_range_policy(), level_count, LEVEL_EXPONENT)
    exchange = kit.make_range_exchange(SampledRangeRouter(), kit.graph.max_hops, settings)
    is_paired = uses_paired_gradient(kit, settings)
    policy = kit.policy(AdaptiveRangeExchange(range_policy, exchange, settings.range_entropy, not is_paired))
    # The baseline must not depend on the sampled range, or the choice of range would have no advantage.
    critic = kit.make_critic(kit.aggregate_size, message_input="previous_aggregated")
    objective = MultiBudgetObjective.create(level_count, LEVEL_EXPONENT, CALIBRATION_GAIN, initial_slack=0.0)
    objective = dataclasses.replace(objective, full_budget_fraction=FULL_BUDGET_FRACTION)
    auxiliaries: dict[str, AbstractAuxiliary] = {"range": PairedRangeLoss()} if is_paired else {}
    return Recipe(Networks(policy, {"reward": critic}, auxiliaries), objective)
