"""A controller of the entropy coefficient, so that it needs no tuning for each task."""

import dataclasses

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from reticent.agents.layers import to_float32
from reticent.agents.stage import ActorInput
from reticent.learning.hyperparameters import Hyperparameters
from reticent.ops import masked_mean, safe_divide

INITIAL_COEF = 0.1
MIN_COEF, MAX_COEF = 0.04, 3.0
INITIAL_TARGET = 1.0
"""The target entropy at the start of training, as a fraction of the maximum."""
TARGET_EXPONENT = 2.5
CONTROLLER_GAIN = 0.5
FINAL_NOISE_PENALTY = 0.05


class EntropyController(eqx.Module):
    """Moves the coefficient so that the entropy of discrete actions follows a decreasing target.

    The coefficient is still multiplied by the anneal factor, so it ends at 0.

    Attributes:
        coef: The entropy coefficient before annealing.
    """

    coef: Float[Array, ""] = eqx.field(default_factory=lambda: to_float32(INITIAL_COEF))

    def update(self, entropy: Array, max_entropy: Array, progress: Array) -> "EntropyController":
        """Take one feedback step on the logarithm of the coefficient.

        Args:
            entropy: The policy's mean entropy in this update.
            max_entropy: That of uniformly random actions.
            progress: The fraction of training that is complete.
        """
        target = INITIAL_TARGET * (1 - progress) ** TARGET_EXPONENT
        error = target - safe_divide(entropy, max_entropy)
        return EntropyController(jnp.clip(self.coef * jnp.exp(CONTROLLER_GAIN * error), MIN_COEF, MAX_COEF))


def add_noise_penalty(hyperparameters: Hyperparameters, progress: Array) -> Hyperparameters:
    """Set a negative entropy coefficient for continuous actions, which grows with the cube of `progress`.

    The reward alone shrinks their standard deviation slowly, so the final policy would keep exploring.
    """
    entropy_coef = -FINAL_NOISE_PENALTY * progress**3
    return dataclasses.replace(
        hyperparameters, entropy_coef=entropy_coef, final_entropy_fraction=jnp.ones(())
    )


def compute_max_entropy(actor_input: ActorInput, action_count: int) -> Float[Array, ""]:
    """Return the mean entropy of a uniform choice among the legal ones of `action_count` actions."""
    action_mask = actor_input.action_mask
    legal_count = jnp.asarray(action_count) if action_mask is None else jnp.maximum(action_mask.sum(-1), 1)
    return masked_mean(jnp.log(legal_count), actor_input.active_mask)
