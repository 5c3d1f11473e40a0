"""COBE's cost objectives (Lin et al. 2026): alignment with the knee of the front, and a fixed penalty."""

import dataclasses
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from reticent.agents.budget import relax_budget
from reticent.agents.normalization import RunningMeanStd
from reticent.agents.policy import Policy, PolicyOutput
from reticent.learning.batch import Batch, ValueEstimate
from reticent.learning.calibration import calibrate_offsets
from reticent.learning.costs import USE_POLICY_BUDGET, AbstractCostRule, compute_price_warmup
from reticent.learning.rollout import Rollout
from reticent.methods.cobe_front import (
    KNEE_CRITERIA,
    KneePoint,
    ParetoFront,
    bin_by_usage,
    compute_absolute_curvature,
    filter_dominated,
    find_knee,
    find_quantile_point,
)
from reticent.methods.lagrangian import AbstractUsagePenalty
from reticent.methods.multi_budget import compute_mean_squared_advantage, normalize_advantages_by_level
from reticent.ops import compute_minibatch_weights, masked_mean, masked_std, safe_divide

LEVEL_COUNT = 9
"""The number of evenly spaced usage levels that are probed."""
PROBED_LEVELS = np.linspace(0, 1, LEVEL_COUNT)
PROBE_FRACTION = 0.25
"""The fraction of the environments that are probes: each is held at one of `PROBED_LEVELS`."""
EMA_RATE = 0.03
"""The weight of the latest rollout in a level's profile, which is its pair (value, usage)."""

TargetSelector = Callable[[RunningMeanStd, RunningMeanStd], tuple[ParetoFront, KneePoint]]
"""Maps the statistics of value and of usage at each level to their front and its target point."""


class AlignmentTarget(eqx.Module):
    """The inputs of the alignment loss. With a time axis of length 1, a whole rollout is one profile.

    Attributes:
        usage: The target usage.
        edge_count: The number of active edges in each profile.
        weight: The weight of each profile in its minibatch's mean.
    """

    usage: Float[Array, "1 env"]
    edge_count: Float[Array, "#time env"]
    weight: Float[Array, "#time env"]


class AbstractKneeObjective(AbstractCostRule):
    """Adds the alignment loss, the mean of (expected usage - target usage)^2, to PPO's loss.

    Attributes:
        minibatch_count: The number of minibatches in a rollout.
    """

    minibatch_count: int = eqx.field(static=True)

    def loss(self, policy_output: PolicyOutput, batch: Batch) -> Float[Array, ""]:
        """Compute the alignment loss (eq. 8), without its value term, which has no gradient."""
        target: AlignmentTarget = batch.cost_inputs
        message_count = policy_output.count_expected_messages()
        is_one_profile_per_rollout = target.edge_count.shape[0] == 1
        if is_one_profile_per_rollout:
            message_count = message_count.sum(0, keepdims=True)
        usage = safe_divide(message_count, target.edge_count)
        return (target.weight * (usage - target.usage) ** 2).sum()

    def _make_alignment_target(self, usage: Array, edge_count: Array, valid_mask: Array) -> AlignmentTarget:
        weight = compute_minibatch_weights(valid_mask, self.minibatch_count)
        return AlignmentTarget(usage[None], edge_count, weight)


class PerStepKneeObjective(AbstractKneeObjective):
    """The published objective: a profile for each step of each environment, and a front per minibatch."""

    def review(
        self, rollout: Rollout, estimates: dict[str, ValueEstimate], anneal_factor: Array
    ) -> tuple["PerStepKneeObjective", AlignmentTarget, dict[str, Array]]:
        edge_count = rollout.step_stats.opportunity_count
        value = _compute_profile_value(estimates["reward"])
        usage = safe_divide(rollout.expected_messages, edge_count)
        valid_mask = edge_count > 0

        # Environment e is in minibatch e mod minibatch_count.
        profiles = [array.reshape(-1, self.minibatch_count) for array in (value, usage, valid_mask)]
        fronts, knees = jax.vmap(_select_binned_knee, in_axes=1)(*profiles)
        target_usage = jnp.tile(knees.usage, edge_count.shape[1] // self.minibatch_count)
        target = self._make_alignment_target(target_usage, edge_count, valid_mask)
        first_front = jax.tree.map(lambda leaf: leaf[0], fronts)
        return self, target, _make_front_metrics(first_front, knees)


def _select_binned_knee(value: Array, usage: Array, valid_mask: Array) -> tuple[ParetoFront, KneePoint]:
    """Return the front of one minibatch's profiles, and its knee (eqs. 3-7)."""
    front = filter_dominated(bin_by_usage(value, usage, valid_mask))
    return front, find_knee(front, compute_absolute_curvature(front), masked_mean(usage, valid_mask))


class ProbedKneeObjective(AbstractKneeObjective):
    """Estimates the front from probes: environments that each run at a fixed usage level.

    The other environments run at the policy's own budget, which the alignment loss trains.

    Attributes:
        select_target: Computes the front and its target point from `value` and `usage`.
        normalizes_by_level: Whether advantages are scaled within each level.
        anneals_target: Whether the target usage is annealed from 1.
        value: The running statistics of the profile value at each level.
        usage: The running statistics of the expected usage at each level.
    """

    select_target: TargetSelector = eqx.field(static=True)
    normalizes_by_level: bool = eqx.field(static=True)
    anneals_target: bool = eqx.field(static=True)
    value: RunningMeanStd = eqx.field(default_factory=lambda: RunningMeanStd.create(LEVEL_COUNT))
    usage: RunningMeanStd = eqx.field(default_factory=lambda: RunningMeanStd.create(LEVEL_COUNT))

    def probes(self, env_count: int) -> Float[np.ndarray, " env"]:
        env_index = np.arange(env_count)
        is_probe = env_index < max(LEVEL_COUNT, env_count * PROBE_FRACTION)
        return np.where(is_probe, PROBED_LEVELS[env_index % LEVEL_COUNT], USE_POLICY_BUDGET)

    def review(
        self, rollout: Rollout, estimates: dict[str, ValueEstimate], anneal_factor: Array
    ) -> tuple["ProbedKneeObjective", AlignmentTarget, dict[str, Array]]:
        level_mask = self._get_level_mask(rollout)
        step_edge_count = rollout.step_stats.opportunity_count
        edge_count = step_edge_count.sum(0)
        value = masked_mean(_compute_profile_value(estimates["reward"]), step_edge_count > 0, 0)
        usage = safe_divide(rollout.expected_messages.sum(0), edge_count)
        objective = dataclasses.replace(
            self,
            value=self.value.update(value[:, None], level_mask, EMA_RATE),
            usage=self.usage.update(usage[:, None], level_mask, EMA_RATE),
        )
        front, knee = self.select_target(objective.value, objective.usage)

        target_usage = knee.usage
        if self.anneals_target:
            # Before a protocol is learned, value does not depend on usage, so knee.usage is 0 and the gates
            # would close. Anneal the target from 1 to knee.usage as anneal_factor falls to 0.
            target_usage = relax_budget(knee.usage, anneal_factor**2)
        non_probe_mask = (edge_count > 0) & ~level_mask.any(-1)
        target = self._make_alignment_target(
            jnp.full(len(edge_count), target_usage), edge_count[None], non_probe_mask[None]
        )
        return objective, target, _make_front_metrics(front, knee)

    def advantage(
        self, estimates: dict[str, ValueEstimate], active_mask: Array
    ) -> Float[Array, "time env #agent"]:
        if not self.normalizes_by_level:
            return super().advantage(estimates, active_mask)
        estimate = estimates["reward"]
        # The environments at the policy's own budget form one more level.
        env_budgets = self.probes(estimate.advantage.shape[1])
        level_mask = jnp.asarray(env_budgets[:, None] == np.unique(env_budgets))
        mean_square = masked_mean(compute_mean_squared_advantage(estimate)[:, None], level_mask, 0)
        return normalize_advantages_by_level(estimate.advantage, mean_square, level_mask, active_mask)

    def adjust(self, policy: Policy, rollout: Rollout) -> Policy:
        """Calibrate the gate's logit offsets with the usage of the probes."""
        return calibrate_offsets(policy, rollout, self._get_level_mask(rollout), 1.0)

    def _get_level_mask(self, rollout: Rollout) -> Bool[Array, "env level"]:
        """Return the one-hot level of each probe that had an active edge, and zeros for the others."""
        has_edges = rollout.step_stats.opportunity_count.sum(0) > 0
        env_budgets = self.probes(len(has_edges))
        return has_edges[:, None] & (env_budgets[:, None] == PROBED_LEVELS)


def select_knee(
    value: RunningMeanStd, usage: RunningMeanStd, criterion: str, margin: float
) -> tuple[ParetoFront, KneePoint]:
    """Return the Pareto front of the probed levels, and its knee.

    The knee is at or below the first level whose value is within `margin` of the best.
    Gains within the margin are noise, in which curvature would find a spurious knee.

    Args:
        value: The statistics of the profile value at each level.
        usage: The statistics of the expected usage at each level.
        criterion: A key of `KNEE_CRITERIA`.
        margin: The minimum gain in value, in standard deviations across environments.
    """
    plateau_level = (value.mean >= value.mean.max() - margin * value.std.mean()).argmax()
    # If level 0 is already on the plateau, it is the whole front.
    mask = (value.count > 0) & ((plateau_level > 0) | (jnp.arange(LEVEL_COUNT) == 0))
    # A dominated level takes its dominator's value, so that the front's last point can be its knee.
    monotone_value = jnp.minimum(jax.lax.cummax(value.mean), value.mean[plateau_level])
    envelope = ParetoFront(monotone_value, usage.mean, mask)
    knee = find_knee(envelope, KNEE_CRITERIA[criterion](envelope), jnp.zeros(()))
    return filter_dominated(ParetoFront(value.mean, usage.mean, mask)), knee


def select_by_rank(
    value: RunningMeanStd, usage: RunningMeanStd, quantile: float
) -> tuple[ParetoFront, KneePoint]:
    """Return the front of the levels' `value` and `usage`, and its point at `quantile` (Table 2)."""
    front = filter_dominated(ParetoFront(value.mean, usage.mean, value.count > 0))
    return front, find_quantile_point(front, quantile)


def _compute_profile_value(estimate: ValueEstimate) -> Float[Array, "time env"]:
    """Compute v of Definition 2: the sigmoid of the critic's normalized value, averaged over agents."""
    return jax.nn.sigmoid(masked_mean(estimate.normalized_value, estimate.mask, -1))


def _make_front_metrics(front: ParetoFront, knee: KneePoint) -> dict[str, Array]:
    """Return the metrics to log. A point that is not on the front is NaN."""
    metrics = {
        "target_usage": knee.usage.mean(),
        "target_value": knee.value.mean(),
        "fallback": knee.fallback.mean(),
    }
    for name, values in (("usage", front.usage), ("value", front.value)):
        points = jnp.where(front.mask, values, jnp.nan)
        metrics |= {f"front_{name}_{index}": point for index, point in enumerate(points)}
    return metrics


class FixedUsagePenalty(AbstractUsagePenalty):
    """Maximizes team reward - `penalty` * usage, both per step (section 3.2)."""

    penalty: float = eqx.field(static=True)

    def review(
        self, rollout: Rollout, estimates: dict[str, ValueEstimate], anneal_factor: Array
    ) -> tuple["FixedUsagePenalty", Array, dict[str, Array]]:
        advantage_std = masked_std(estimates["reward"].advantage, rollout.view.present)
        # PPO's loss is a mean over agents, and the team reward is a sum.
        agent_count = jnp.maximum(rollout.step_stats.agent_steps.mean(), 1)
        coefficient = compute_price_warmup(anneal_factor) * self.penalty / (advantage_std * agent_count)
        return self, self._compute_message_penalty(coefficient, rollout), {}
