"""The objective of the budget-conditioned policies: each environment trains at one budget level.

    maximize  sum over levels b of J(policy at budget b)   subject to  E[cost at budget b] = b

Cost is not a term of the loss. Calibration of the logit offsets enforces the constraint after each update.
"""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from reticent.agents.budget import make_budget_levels
from reticent.agents.layers import to_float32
from reticent.agents.normalization import RunningMeanStd
from reticent.agents.policy import Policy
from reticent.learning.batch import ValueEstimate
from reticent.learning.calibration import calibrate_offsets, compute_gain_multiplier
from reticent.learning.costs import AbstractCostRule
from reticent.learning.rollout import Rollout
from reticent.methods.kit import Kit
from reticent.ops import masked_mean, masked_normalize

MAX_LEVEL_COUNT = 32
INITIAL_BUDGET_SLACK = 0.5
"""Link methods start at budget + slack * (1 - budget): until a protocol is learned, links have no ranking."""
EMA_RATE = 0.1
"""The weight of the latest rollout in a level's mean squared advantage."""
POOLED_WEIGHT = 0.2
"""The weight of all levels in each one's scale, so that the noise of a level with no reward stays small."""
FINAL_GAIN_FRACTION = 0.2
"""The calibration gain is annealed to this fraction, so that the final offsets average many rollouts."""


def get_level_count(kit: Kit) -> int:
    """Return the number of budget levels: one for each of the `kit`'s environments, up to a maximum."""
    return min(kit.training.envs, MAX_LEVEL_COUNT)


def compute_mean_squared_advantage(estimate: ValueEstimate) -> Float[Array, " env"]:
    """Compute each environment's mean of the squared advantages in `estimate`."""
    return masked_mean(estimate.advantage**2, estimate.mask, (0, 2))


def normalize_advantages_by_level(
    advantage: Float[Array, "time env #agent"],
    mean_square: Float[Array, " level"],
    level_mask: Bool[Array, "env level"],
    active_mask: Bool[Array, "time env agent"],
) -> Float[Array, "time env #agent"]:
    """Divide each advantage by the root mean square of its budget level, and then standardize them all.

    Otherwise, the large advantages of failures at budgets near 0 would dominate the gradient.

    Args:
        advantage: The unnormalized advantages.
        mean_square: The mean squared advantage of each level.
        level_mask: The one-hot level of each environment.
        active_mask: The agent steps that count in the standardization.
    """
    scale = (level_mask * jax.lax.rsqrt(mean_square + 1e-12)).sum(-1, keepdims=True)
    return masked_normalize(advantage * scale, active_mask)


class MultiBudgetObjective(AbstractCostRule):
    """Assigns environment e to level e mod `level_count`, and calibrates the policy's offset at each level.

    Attributes:
        squared_advantage_stats: The moving average of the squared advantage at each level.
        anneal_factor: The anneal factor of the current update, from 1 to 0.
        level_exponent: The `exponent` of `make_budget_levels`.
        calibration_gain: The initial step size of the offsets.
        initial_slack: The initial `target_slack` of the calibration, which is annealed to 0.
        adapts_gain: Whether the step size is scaled by `compute_gain_multiplier`.
        full_budget_fraction: The fraction of environments that are moved to the last level, as far as each
            level keeps one.
    """

    squared_advantage_stats: RunningMeanStd
    anneal_factor: Float[Array, ""]
    level_exponent: float = eqx.field(static=True)
    calibration_gain: float = eqx.field(static=True)
    initial_slack: float = eqx.field(static=True)
    adapts_gain: bool = eqx.field(static=True, default=False)
    full_budget_fraction: float = eqx.field(static=True, default=0.0)

    @staticmethod
    def create(
        level_count: int, level_exponent: float, calibration_gain: float, initial_slack: float
    ) -> "MultiBudgetObjective":
        """Return the initial objective for `level_count` levels. The other arguments are its attributes."""
        return MultiBudgetObjective(
            RunningMeanStd.create(level_count),
            to_float32(1.0),
            level_exponent,
            calibration_gain,
            initial_slack,
        )

    @property
    def level_count(self) -> int:
        return len(self.squared_advantage_stats.mean)

    def probes(self, env_count: int) -> Float[np.ndarray, " env"]:
        return self._get_level_mask(env_count) @ make_budget_levels(self.level_count, self.level_exponent)

    def review(
        self, rollout: Rollout, estimates: dict[str, ValueEstimate], anneal_factor: Array
    ) -> tuple["MultiBudgetObjective", None, dict[str, Array]]:
        estimate = estimates["reward"]
        mean_square = compute_mean_squared_advantage(estimate)
        level_mask = estimate.mask.any((0, 2))[:, None] & self._get_level_mask(len(mean_square))
        stats = self.squared_advantage_stats.update(mean_square[:, None], level_mask, EMA_RATE)
        return dataclasses.replace(self, squared_advantage_stats=stats, anneal_factor=anneal_factor), None, {}

    def advantage(
        self, estimates: dict[str, ValueEstimate], active_mask: Array
    ) -> Float[Array, "time env #agent"]:
        advantage, floor = estimates["reward"].advantage, estimates["reward"].advantage_floor
        level_mask = jnp.asarray(self._get_level_mask(advantage.shape[1]))
        mean_square = self.squared_advantage_stats.mean
        if floor is None:
            return normalize_advantages_by_level(advantage, mean_square, level_mask, active_mask)
        # Moving averages, and not this batch's statistics, so that a rare reward keeps its weight.
        squared_scale = (1 - POOLED_WEIGHT) * mean_square + POOLED_WEIGHT * mean_square.mean() + floor**2
        return (advantage - masked_mean(advantage, active_mask)) * jax.lax.rsqrt(level_mask @ squared_scale)[
            :, None
        ]

    def adjust(self, policy: Policy, rollout: Rollout) -> Policy:
        level_mask = jnp.asarray(self._get_level_mask(rollout.done.shape[1]))
        gain_schedule = FINAL_GAIN_FRACTION + (1 - FINAL_GAIN_FRACTION) * jnp.sqrt(self.anneal_factor)
        gain = self.calibration_gain * gain_schedule
        if self.adapts_gain:
            gain *= compute_gain_multiplier(rollout, level_mask)
        target_slack = self.initial_slack * self.anneal_factor**2
        return calibrate_offsets(policy, rollout, level_mask, gain, target_slack)

    def _get_level_mask(self, env_count: int) -> Bool[np.ndarray, "env level"]:
        """Return the one-hot level of each environment."""
        level_index = np.arange(env_count) % self.level_count
        moved_count = min(int(self.full_budget_fraction * env_count), env_count - self.level_count)
        level_index[env_count - moved_count :] = self.level_count - 1
        return level_index[:, None] == np.arange(self.level_count)
