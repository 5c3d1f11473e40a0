"""PPO's scalar hyperparameters as traced arrays, and their schedules."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from reticent.agents.layers import to_float32
from reticent.config.training import TrainingSettings


class Hyperparameters(eqx.Module):
    """The settings that affect no array shape. They are traced, so changing one needs no recompilation.

    Attributes:
        total_updates: Number of updates in the run.
        learning_rate: The initial learning rate.
        entropy_coef: The initial coefficient of the entropy bonus.
        final_entropy_fraction: The floor of that coefficient, as a fraction of `entropy_coef`.
        discount: The discount factor, gamma.
        gae_lambda: GAE's lambda.
        clip_epsilon: PPO's clip range for the probability ratio.
        target_kl: The approximate KL divergence at which a policy update stops early. 0 disables it.
        spatial_discount: The weight per hop of a neighbour's advantage, under neighbourhood credit.
    """

    total_updates: Float[Array, ""]
    learning_rate: Float[Array, ""]
    entropy_coef: Float[Array, ""]
    final_entropy_fraction: Float[Array, ""]
    discount: Float[Array, ""]
    gae_lambda: Float[Array, ""]
    clip_epsilon: Float[Array, ""]
    target_kl: Float[Array, ""]
    spatial_discount: Float[Array, ""]

    @staticmethod
    def from_settings(settings: TrainingSettings) -> "Hyperparameters":
        """Convert the user's `settings` to arrays."""
        return Hyperparameters(
            total_updates=to_float32(settings.update_count),
            learning_rate=to_float32(settings.learning_rate),
            entropy_coef=to_float32(0.0 if settings.entropy == "auto" else settings.entropy),
            final_entropy_fraction=to_float32(settings.entropy_kept),
            discount=to_float32(settings.discount),
            gae_lambda=to_float32(settings.gae_lambda),
            clip_epsilon=to_float32(settings.clip),
            target_kl=to_float32(settings.kl_stop),
            spatial_discount=to_float32(settings.neighbour_weight),
        )

    def get_progress(self, update_index: Array) -> Float[Array, ""]:
        """Return the fraction of training that is complete at `update_index`."""
        return update_index / self.total_updates

    def get_entropy_coef(self, anneal_factor: Array) -> Float[Array, ""]:
        """Return the entropy coefficient, scaled by `anneal_factor` down to its floor."""
        return self.entropy_coef * jnp.maximum(anneal_factor, self.final_entropy_fraction)


def compute_anneal_factor(progress: Array) -> Float[Array, ""]:
    """Return (1 - `progress`)^2. It decays sooner than the linear learning rate."""
    return (1 - progress) ** 2
