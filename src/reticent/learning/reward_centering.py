"""Reward centering, which makes learning invariant to a constant in the reward of a fixed-length task."""

import dataclasses

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from reticent.agents.layers import to_float32
from reticent.learning.rollout import Rollout
from reticent.ops import masked_mean

UNKNOWN_LENGTH, VARIABLE_LENGTH = 0.0, -1.0


class RewardCentering(eqx.Module):
    """Subtracts the first rollout's mean reward, for as long as all episodes have had the same length.

    If an episode can end early, or an agent can leave, a constant in the reward is part of the objective.
    From the first sign of either, nothing is subtracted.

    Attributes:
        offset: What is subtracted from each active agent's reward.
        episode_length: The length of every episode so far, `UNKNOWN_LENGTH` or `VARIABLE_LENGTH`.
    """

    offset: Float[Array, ""] = eqx.field(default_factory=lambda: to_float32(0.0))
    episode_length: Float[Array, ""] = eqx.field(default_factory=lambda: to_float32(UNKNOWN_LENGTH))

    def update(self, rollout: Rollout, is_first_update: Array) -> "RewardCentering":
        """Check the episodes of `rollout`, and take the offset from it if `is_first_update`."""
        lengths = rollout.completed_episodes.steps
        length = jnp.where(self.episode_length == UNKNOWN_LENGTH, lengths.max(), self.episode_length)
        has_other_length = ((lengths > 0) & (lengths != length)).any()
        has_departure = (rollout.view.present & rollout.agent_done & ~rollout.done[..., None]).any()
        length = jnp.where(has_other_length | has_departure, VARIABLE_LENGTH, length)
        offset = jnp.where(is_first_update, masked_mean(rollout.reward, rollout.view.present), self.offset)
        return RewardCentering(jnp.where(length == VARIABLE_LENGTH, 0.0, offset), length)

    def center_rewards(self, rollout: Rollout) -> Rollout:
        """Return `rollout` with the offset subtracted from its training reward."""
        return dataclasses.replace(rollout, reward=rollout.reward - self.offset * rollout.view.present)
