"""`lagrangian`: learned links under one budget, the single-budget baseline of `dial`.

    maximize  J(policy)   subject to  E[usage] <= budget

The loss is PPO's loss + multiplier * expected usage, and the multiplier follows dual ascent with a
proportional term (Stooke et al. 2020). The gates learn through a straight-through Gumbel-sigmoid.
"""

import dataclasses

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float
from scipy.special import logit

from reticent.agents.budget import relax_budget
from reticent.agents.gates import GumbelSigmoidGate
from reticent.agents.history_exchange import PeerHistoryExchange
from reticent.agents.policy import PolicyOutput
from reticent.config.method_settings import LagrangianSettings
from reticent.learning.batch import Batch, ValueEstimate
from reticent.learning.costs import AbstractCostRule
from reticent.learning.multiplier import LagrangeMultiplier
from reticent.learning.recipe import Recipe
from reticent.learning.rollout import Rollout
from reticent.methods.kit import GATE_PARAM_GROUP, Kit
from reticent.methods.multi_budget import INITIAL_BUDGET_SLACK
from reticent.ops import masked_std, safe_divide

MAX_INITIAL_USAGE = 0.99


class AbstractUsagePenalty(AbstractCostRule):
    """Adds coefficient * expected usage to the loss, in units of the advantage's standard deviation.

    Attributes:
        minibatch_count: The number of minibatches in a rollout.
    """

    minibatch_count: int = eqx.field(static=True)

    def loss(self, policy_output: PolicyOutput, batch: Batch) -> Float[Array, ""]:
        return (batch.cost_inputs * policy_output.count_expected_messages()).sum()

    def _compute_message_penalty(self, coefficient: Array, rollout: Rollout) -> Float[Array, "time env"]:
        """Divide the `coefficient` of usage by a minibatch's mean number of active edges."""
        edge_count = rollout.step_stats.opportunity_count.sum()
        return jnp.full(rollout.done.shape, safe_divide(self.minibatch_count * coefficient, edge_count))


class UsageConstraint(AbstractUsagePenalty):
    """Constrains the expected usage of all agents with one Lagrange multiplier.

    Attributes:
        multiplier: The multiplier and its budget.
        initial_slack: The budget starts at budget + initial_slack * (1 - budget), and is annealed.
        multiplier_scale: A factor on the multiplier in the loss, since the magnitude of a gate's gradient
            through the channel depends on the task.
    """

    multiplier: LagrangeMultiplier
    initial_slack: float = eqx.field(static=True)
    multiplier_scale: float = eqx.field(static=True)

    def review(
        self, rollout: Rollout, estimates: dict[str, ValueEstimate], anneal_factor: Array
    ) -> tuple["UsageConstraint", Array, dict[str, Array]]:
        edge_count = rollout.step_stats.opportunity_count.sum()
        advantage_std = masked_std(estimates["reward"].advantage, rollout.view.present)
        slack = self.initial_slack * anneal_factor**2 * (1 - self.multiplier.budget)
        usage = safe_divide(rollout.expected_messages.sum(), edge_count)
        # The multiplier's budget is constant, so the slack is subtracted from the usage instead.
        multiplier = self.multiplier.update(usage - slack, edge_count > 0, advantage_std)
        coefficient = self.multiplier_scale * multiplier.value
        objective = dataclasses.replace(self, multiplier=multiplier)
        return objective, self._compute_message_penalty(coefficient, rollout), {"multiplier": coefficient}


def build_lagrangian(kit: Kit, settings: LagrangianSettings) -> Recipe:
    """Build `lagrangian`, with the networks and the initial slack of `dial`."""
    initial_usage = min(float(relax_budget(settings.budget, INITIAL_BUDGET_SLACK)), MAX_INITIAL_USAGE)
    gate = GumbelSigmoidGate(
        kit.link_scores(logit(initial_usage), use_peer_history=True), entropy_bonus=False
    )
    policy = kit.policy(PeerHistoryExchange(kit.exchange(gate, settings, settings.reader)))
    objective = UsageConstraint(
        minibatch_count=kit.training.minibatches,
        multiplier=LagrangeMultiplier.create(settings.budget),
        initial_slack=INITIAL_BUDGET_SLACK,
        multiplier_scale=settings.price_scale,
    )
    return Recipe(kit.networks(policy), objective, (GATE_PARAM_GROUP,))
