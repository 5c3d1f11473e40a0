"""A low-variance policy gradient for the range, from the action's likelihood under a second range.

A range affects the return only through the action. Let k be the sampled range, k' an independent sample,
and a the action that was taken. Averaging the score function over which of the two produced a gives

    gradient = A * tanh((log pi(a | k) - log pi(a | k')) / 2) * (grad log phi(k) - grad log phi(k')).

It has the expectation of A * grad log phi(k), and is exactly 0 where the replies do not change the action.
The advantage A must come from a critic that does not see this step's replies.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from reticent.agents.heads import compute_kl
from reticent.agents.policy import PolicyOutput
from reticent.agents.ranges import AdaptiveRangeExchange
from reticent.channel.meter import make_range_cost_table
from reticent.config.method_settings import LearnedRangeSettings
from reticent.learning.batch import Batch
from reticent.learning.costs import compute_price_warmup
from reticent.learning.recipe import AbstractAuxiliary, PolicyReplay
from reticent.methods.kit import Kit

BARRIER_COEF = 0.002
PRIOR_COST_COEF = 4.0
"""The barrier weights each range by exp(-PRIOR_COST_COEF * cost), so that it is cheap on any graph."""
NOISE_RESCALE = 1024
"""The low digits of the range's uniform noise, shifted up by this factor, are the second sample's noise."""


def uses_paired_gradient(kit: Kit, settings: LearnedRangeSettings) -> bool:
    """Return whether `settings` select this estimate. Under delay it is 0, as no reply arrives in time."""
    return settings.paired and not kit.channel.delay


def compute_paired_surrogate(
    advantage: Array, action_log_ratio: Array, range_log_ratio: Array
) -> Float[Array, "..."]:
    """Return the objective whose gradient is the module's estimate.

    Args:
        advantage: A.
        action_log_ratio: log pi(a | k) - log pi(a | k').
        range_log_ratio: log phi(k) - log phi(k'). Only this has a gradient.
    """
    return jax.lax.stop_gradient(advantage * jnp.tanh(action_log_ratio / 2)) * range_log_ratio


class PairedRangeLoss(AbstractAuxiliary):
    """Trains the range policy of the policy's `AdaptiveRangeExchange`, with one more pass through the actor.

    Two terms keep a range from becoming necessary only because it was chosen early. A log barrier keeps
    every range in use, and the actor is distilled from the longer of the two ranges into the shorter.

    Attributes:
        distillation_coef: The coefficient of that KL divergence.
        has_warmup: Whether the range's terms are phased in, so that the actor first learns to use replies.
    """

    distillation_coef: float = eqx.field(static=True, default=0.0)
    has_warmup: bool = eqx.field(static=True, default=False)

    def __call__(
        self, policy_output: PolicyOutput, batch: Batch, replay: PolicyReplay
    ) -> Float[Array, "time env agent"]:
        is_range_stage = [isinstance(stage, AdaptiveRangeExchange) for stage in replay.policy.stages]
        stage_index = is_range_stage.index(True)
        distribution = policy_output.exchange_outputs[0].route.range_distribution
        assert distribution is not None
        ranges, (_, noise) = batch.samples[stage_index], batch.noise.stages[stage_index]
        other_ranges = distribution.sample_inverse_cdf(NOISE_RESCALE * noise % 1)
        other_samples = eqx.tree_at(lambda samples: samples[stage_index], batch.samples, other_ranges)
        actions, other_actions = policy_output.actions, replay(other_samples).actions
        surrogate = compute_paired_surrogate(
            batch.advantage,
            actions.log_prob(batch.action) - other_actions.log_prob(batch.action),
            distribution.log_prob(ranges) - distribution.log_prob(other_ranges),
        )
        costs = make_range_cost_table(distribution.log_probs.shape[-1])
        barrier = replay.cue.anneal_factor * distribution.log_probs @ jax.nn.softmax(-PRIOR_COST_COEF * costs)
        loss = -surrogate - BARRIER_COEF * barrier
        if self.has_warmup:
            loss *= compute_price_warmup(replay.cue.anneal_factor)
        if self.distillation_coef:
            kl = compute_kl(jax.lax.stop_gradient(actions), other_actions)
            loss += self.distillation_coef * (other_ranges < ranges) * kl
        return loss
