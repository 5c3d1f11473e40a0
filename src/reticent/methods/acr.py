"""ACR-PPO: PPO with an adaptive communication range.

At each step, each agent i samples a range k_i, and acts on the observations within k_i hops:

    maximize  J(policy)   subject to  E[exp(0.1 k_i) - 1] <= budget  for each agent i

In `acr-literal`, the range and the action share one PPO ratio (eq. 27). `acr` trains the range with the
estimate of `range_gradient.py`. `docs/methods/acr.md` lists the departures from the paper.
"""

import dataclasses

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from reticent.agents.layers import OUTPUT_INIT_GAIN, RELU_GAIN, to_float32
from reticent.agents.policy import PolicyOutput
from reticent.agents.range_policies import RangePolicy, SeparateRangePolicy, compute_max_entropy_logits
from reticent.agents.ranges import AdaptiveRangeExchange, SampledRangeRouter
from reticent.channel.meter import make_range_cost_table
from reticent.config.method_settings import AcrSettings, LiteralAcrSettings
from reticent.learning.batch import Batch, ValueEstimate
from reticent.learning.costs import AbstractCostRule, compute_price_warmup
from reticent.learning.critics import Critic
from reticent.learning.multiplier import LagrangeMultiplier
from reticent.learning.recipe import Networks, ParamGroup, Recipe, make_adam
from reticent.learning.rollout import Rollout
from reticent.methods.kit import Kit
from reticent.methods.range_gradient import PairedRangeLoss, uses_paired_gradient
from reticent.ops import masked_mean, masked_normalize, masked_std

SHORTER_LOGIT_GAP, LONGER_LOGIT_GAP = 1.0, 3.0
"""The fall in the initial logit for each hop from the peak. An actor learns slowly from random ranges."""
DISTILLATION_PER_PRICE = 15.0
"""The coefficient of the distillation into shorter ranges, as a multiple of `min_price`."""


class PricedRangeConstraint(AbstractCostRule):
    """The range constraint, and a minimum price of range, both with an exact gradient.

    Attributes:
        multiplier: One Lagrange multiplier for each agent.
        min_price: The coefficient of the cost while the budget is slack, once it is phased in.
    """

    multiplier: LagrangeMultiplier
    min_price: float = eqx.field(static=True)

    def review(
        self, rollout: Rollout, estimates: dict[str, ValueEstimate], anneal_factor: Array
    ) -> tuple["PricedRangeConstraint", Array, dict[str, Array]]:
        multiplier = _update_multiplier(self.multiplier, rollout, estimates["reward"].advantage)
        price = multiplier.value + self.min_price * compute_price_warmup(anneal_factor)
        metrics = {"multiplier": price.mean(), "multiplier_of": price}
        return dataclasses.replace(self, multiplier=multiplier), price * rollout.view.present, metrics

    def loss(self, policy_output: PolicyOutput, batch: Batch) -> Float[Array, ""]:
        assert policy_output.range_output is not None
        return (batch.weight * batch.cost_inputs * policy_output.range_output.expected_cost).sum()


class RangeConstraint(AbstractCostRule):
    """The Lagrangian of the range constraint (eq. 27).

    A step's cost is a known function of its range, so `loss` differentiates it exactly. The cost critic's
    advantage adds the effect of a range on later costs.

    Attributes:
        multiplier: One Lagrange multiplier for each agent.
    """

    multiplier: LagrangeMultiplier

    def review(
        self, rollout: Rollout, estimates: dict[str, ValueEstimate], anneal_factor: Array
    ) -> tuple["RangeConstraint", None, dict[str, Array]]:
        multiplier = _update_multiplier(self.multiplier, rollout, _compute_reward_advantage(estimates))
        metrics = {"multiplier": multiplier.value.mean(), "multiplier_of": multiplier.value}
        return dataclasses.replace(self, multiplier=multiplier), None, metrics

    def advantage(
        self, estimates: dict[str, ValueEstimate], active_mask: Array
    ) -> Float[Array, "time env agent"]:
        reward_advantage = masked_normalize(_compute_reward_advantage(estimates), active_mask)
        return reward_advantage - self.multiplier.value * estimates["cost"].advantage

    def loss(self, policy_output: PolicyOutput, batch: Batch) -> Float[Array, ""]:
        assert policy_output.range_output is not None
        return (batch.weight * self.multiplier.value * policy_output.range_output.expected_cost).sum()


def _compute_reward_advantage(estimates: dict[str, ValueEstimate]) -> Float[Array, "time env agent"]:
    """Compute the action's advantage (eq. 15) plus the range's advantage (eq. 12)."""
    return estimates["reward"].advantage + estimates["reward"].value - estimates["range"].value


def get_expected_range_cost(rollout: Rollout) -> Float[Array, "time env agent"]:
    """Return the cost critic's reward: the expected range cost of each active agent in `rollout`."""
    assert rollout.range_output is not None
    return rollout.range_output.expected_cost * rollout.view.present


def _update_multiplier(
    multiplier: LagrangeMultiplier, rollout: Rollout, advantage: Array
) -> LagrangeMultiplier:
    active_mask = rollout.view.present
    agent_costs = masked_mean(get_expected_range_cost(rollout), active_mask, (0, 1))
    return multiplier.update(agent_costs, active_mask.any((0, 1)), masked_std(advantage, active_mask))


def _make_initial_range_policy(kit: Kit, budget: float, is_peaked: bool) -> RangePolicy:
    """Return a range policy within `budget`: of maximum entropy, or peaked at the longest such range."""
    range_policy = kit.make_range_policy()
    range_count = kit.graph.max_hops + 1
    logits = np.minimum(compute_max_entropy_logits(budget, range_count), 0)
    max_range = (make_range_cost_table(range_count) <= budget).sum() - 1
    if is_peaked and max_range:  # A peak at range 0 would leave the actor too few replies to learn from.
        offsets = np.arange(range_count) - max_range
        logits = np.minimum(SHORTER_LOGIT_GAP * offsets, -LONGER_LOGIT_GAP * offsets)
    bias = range_policy.output_layer.bias + to_float32(logits)
    return eqx.tree_at(lambda policy: policy.output_layer.bias, range_policy, bias)


def _make_published_critics(kit: Kit) -> dict[str, Critic]:
    """Return the critics of the return after and before the range is sampled, and of the cost."""
    size = kit.aggregate_size
    return {
        "reward": kit.make_critic(size),
        "range": kit.make_critic(size, message_input="previous_aggregated"),
        "cost": kit.make_critic(
            size, message_input="previous_aggregated", credit="own", reward_fn=get_expected_range_cost
        ),
    }


def build_acr(kit: Kit, settings: AcrSettings) -> Recipe:
    """Build `acr`. Without the paired gradient, it has the paper's three critics and joint ratio."""
    is_paired = uses_paired_gradient(kit, settings)
    range_policy = _make_initial_range_policy(kit, settings.budget, is_peaked=is_paired)
    if is_paired:
        critics = {"reward": kit.make_critic(kit.aggregate_size, message_input="previous_aggregated")}
    else:
        critics = _make_published_critics(kit)
    exchange = kit.make_range_exchange(SampledRangeRouter(), kit.graph.max_hops, settings)
    policy = kit.policy(AdaptiveRangeExchange(range_policy, exchange, settings.range_entropy, not is_paired))
    multiplier = LagrangeMultiplier.create(settings.budget, kit.graph.agent_count)
    if not is_paired:
        return Recipe(Networks(policy, critics), RangeConstraint(multiplier))
    networks = Networks(
        policy,
        critics,
        {"range": PairedRangeLoss(DISTILLATION_PER_PRICE * settings.min_price, has_warmup=True)},
    )
    return Recipe(
        networks, PricedRangeConstraint(dataclasses.replace(multiplier, grows=True), settings.min_price)
    )


def build_acr_literal(kit: Kit, settings: LiteralAcrSettings) -> Recipe:
    """Build `acr-literal`: a separate range network that starts uniform, and no entropy bonus on it."""
    size, initializer = kit.hidden_size, kit.initializer
    range_policy = SeparateRangePolicy(
        initializer.make_linear(kit.observation_size, size, RELU_GAIN),
        RangePolicy(
            initializer.make_linear(size, size, RELU_GAIN),
            initializer.make_matrix(kit.aggregate_size, size),
            initializer.make_linear(size, kit.graph.max_hops + 1, OUTPUT_INIT_GAIN),
        ),
    )
    exchange = kit.make_range_exchange(SampledRangeRouter(), kit.graph.max_hops, settings)
    policy = kit.policy(AdaptiveRangeExchange(range_policy, exchange, entropy_bonus=False))
    critic_group = ParamGroup(
        lambda networks: networks.critics,
        lambda _, progress: make_adam(jnp.asarray(settings.critic_learning_rate), progress),
    )
    objective = RangeConstraint(LagrangeMultiplier.create(settings.budget, kit.graph.agent_count))
    return Recipe(Networks(policy, _make_published_critics(kit)), objective, (critic_group,))
