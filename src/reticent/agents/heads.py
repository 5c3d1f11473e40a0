"""Action distributions with action masking. Sampling is a deterministic function of supplied noise."""

import math
from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from reticent.agents.layers import OUTPUT_INIT_GAIN, Initializer, Linear
from reticent.tasks.base import Continuous, Discrete

IMPOSSIBLE = -1e9
"""The logit of a masked action. It is finite, so that 0 log 0 evaluates to 0."""
INITIAL_LOG_STD = -0.5


class Categorical(eqx.Module):
    """A distribution over discrete actions.

    Attributes:
        log_probs: Normalised log-probabilities.
    """

    log_probs: Float[Array, "... action"]

    def sample(self, noise: Float[Array, "... action"]) -> Int[Array, "..."]:
        """Sample by the Gumbel-max trick. `noise` is standard Gumbel; zeros give the mode."""
        return (self.log_probs + noise).argmax(-1)

    def sample_inverse_cdf(self, uniform: Float[Array, "..."]) -> Int[Array, "..."]:
        """Sample by inverting the CDF at `uniform`, which takes only one random number."""
        cdf = jnp.exp(self.log_probs[..., :-1]).cumsum(-1)
        return (cdf <= uniform[..., None]).sum(-1)

    def log_prob(self, action: Int[Array, "..."]) -> Float[Array, "..."]:
        """Return the log-probability of `action`."""
        one_hot = action[..., None] == jnp.arange(self.log_probs.shape[-1])
        return jnp.where(one_hot, self.log_probs, 0).sum(-1)

    def kl_divergence(self, other: "Categorical") -> Float[Array, "..."]:
        """Return KL(self || `other`)."""
        return (jnp.exp(self.log_probs) * (self.log_probs - other.log_probs)).sum(-1)

    def entropy(self) -> Float[Array, "..."]:
        """Return the entropy, in nats."""
        return -(jnp.exp(self.log_probs) * self.log_probs).sum(-1)

    def compute_mean_log_prob(self, action_mask: Bool[Array, "... action"] | None) -> Float[Array, "..."]:
        """Return the mean log-probability of the actions in `action_mask`, or of all if it is None."""
        if action_mask is None:
            return self.log_probs.mean(-1)
        return jnp.where(action_mask, self.log_probs, 0).sum(-1) / jnp.maximum(action_mask.sum(-1), 1)


class DiagonalGaussian(eqx.Module):
    """A distribution over continuous actions, with independent dimensions.

    Attributes:
        mean: The mean of each dimension.
        log_std: The logarithm of its standard deviation.
        action_mask: The dimensions that the agent has. The others are 0, and count in no sum.
    """

    mean: Float[Array, "... action"]
    log_std: Float[Array, "... action"]
    action_mask: Bool[Array, "... action"]

    def sample(self, noise: Float[Array, "... action"]) -> Float[Array, "... action"]:
        """Return mean + std * `noise`, where `noise` is standard normal; zeros give the mode."""
        return (self.mean + jnp.exp(self.log_std) * noise) * self.action_mask

    def log_prob(self, action: Float[Array, "... action"]) -> Float[Array, "..."]:
        """Return the log-density of `action`."""
        z_score = (action - self.mean) * jnp.exp(-self.log_std)
        return -self._sum_dimensions(z_score**2 / 2 + self.log_std + math.log(math.tau) / 2)

    def kl_divergence(self, other: "DiagonalGaussian") -> Float[Array, "..."]:
        """Return KL(self || `other`)."""
        log_std_ratio = self.log_std - other.log_std
        z_score = (self.mean - other.mean) * jnp.exp(-other.log_std)
        return self._sum_dimensions((jnp.exp(2 * log_std_ratio) + z_score**2 - 1) / 2 - log_std_ratio)

    def entropy(self) -> Float[Array, "..."]:
        """Return the differential entropy, in nats."""
        return self._sum_dimensions(self.log_std + math.log(math.tau * math.e) / 2)

    def _sum_dimensions(self, values: Float[Array, "... action"]) -> Float[Array, "..."]:
        return (values * self.action_mask).sum(-1)


ActionDistribution = Categorical | DiagonalGaussian


def compute_kl(target: ActionDistribution, actual: ActionDistribution) -> Float[Array, "..."]:
    """Compute KL(`target` || `actual`). Both come from one action head, so they have the same class."""
    return target.kl_divergence(actual)  # type: ignore[arg-type]


class ActionHead(eqx.Module):
    """Maps features to a categorical distribution, or to a Gaussian if actions are continuous.

    Attributes:
        layer: Outputs the logits or the means.
        log_std: The Gaussian's learned, state-independent log standard deviation. None for discrete actions.
    """

    layer: Linear
    log_std: Float[Array, "*agent action"] | None

    def __init__(
        self, hidden_size: int, action_space: Discrete | Continuous, initializer: Initializer
    ) -> None:
        self.layer = initializer.make_linear(hidden_size, action_space.size, OUTPUT_INIT_GAIN)
        is_continuous = isinstance(action_space, Continuous)
        self.log_std = initializer.make_vector(action_space.size, INITIAL_LOG_STD) if is_continuous else None

    @property
    def noise_distribution(self) -> Literal["gumbel", "normal"]:
        """The distribution of `sample_noise`, which an exported policy's caller must supply."""
        return "gumbel" if self.log_std is None else "normal"

    def with_random_actions(self) -> "ActionHead":
        """Return a head whose actions are uniform, or, if continuous, as at the start of training."""
        head = jax.tree.map(np.zeros_like, self)
        if head.log_std is None:
            return head
        return eqx.tree_at(lambda node: node.log_std, head, head.log_std + INITIAL_LOG_STD)

    def sample_noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "... action"]:
        """Sample from `key` the noise for a batch of actions with leading axes `shape`."""
        sample = jax.random.gumbel if self.noise_distribution == "gumbel" else jax.random.normal
        return sample(key, (*shape, self.layer.output_size))

    def __call__(
        self, features: Float[Array, "... hidden"], action_mask: Bool[Array, "... action"] | None
    ) -> Categorical | DiagonalGaussian:
        """Return the action distribution for `features`, over the legal actions in `action_mask`, if any."""
        outputs = self.layer(features)
        if action_mask is None:
            action_mask = jnp.ones(outputs.shape, bool)
        if self.log_std is None:
            masked_logits = jnp.where(action_mask, outputs, IMPOSSIBLE)
            return Categorical(jax.nn.log_softmax(masked_logits))
        return DiagonalGaussian(outputs, jnp.broadcast_to(self.log_std, outputs.shape), action_mask)
