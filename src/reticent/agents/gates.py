"""Learned gates: routers that sample each link from a Bernoulli distribution, with or without a budget."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from reticent.agents.budget import EPSILON, AbstractBudgetConditioned, bounded_logit
from reticent.agents.layers import Linear
from reticent.agents.peer_history import PEER_AGE_COUNT
from reticent.agents.routers import AbstractRouter, EdgeValues, Own, Ports, Route
from reticent.agents.stage import Cue
from reticent.ops import apply_straight_through, safe_divide

MIN_TEMPERATURE = 0.5
"""The Gumbel-sigmoid temperature at the end of training."""


def link_scores(layer: Linear, features: Own, ports: Ports) -> EdgeValues:
    """Compute the logit of each of an agent's edges: a(h) + b(h) . f + c(h)[peer_age].

    f is the edge's features, followed by the message features of the peer history. Without a peer history,
    those and the last term are omitted.

    Args:
        layer: Maps h to the concatenation of a(h), b(h) and c(h). `Kit.link_scores` builds one.
        features: The agent's features h.
        ports: The agent's edge inputs.
    """
    coefficients = layer(features)
    edge_features = jnp.unstack(ports.features, axis=-1)
    logits = jnp.broadcast_to(coefficients[..., :1], ports.live.shape)
    if ports.peer_history is not None:
        edge_features += ports.peer_history.message_features
        age_logits = coefficients[..., -PEER_AGE_COUNT:]
        logits += jnp.take_along_axis(age_logits, ports.peer_history.peer_age, -1, mode="promise_in_bounds")
    # On a CPU, adding a few whole arrays is much faster than a reduction over a short axis.
    for index, edge_feature in enumerate(edge_features, start=1):
        logits += coefficients[..., index, None] * edge_feature
    return logits


def sample_logistic_noise(key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
    """Sample standard logistic noise, so that P(logit + noise > 0) = sigmoid(logit)."""
    uniform = jax.random.uniform(key, shape, minval=EPSILON, maxval=1 - EPSILON)
    return jnp.log(uniform / (1 - uniform))


def gumbel_sigmoid(logits: EdgeValues, noise: EdgeValues, temperature: Array | float) -> EdgeValues:
    """Return 1 where `logits` + `noise` > 0, with the gradient of sigmoid((logits + noise) / temperature)."""
    noisy_logits = logits + noise
    return apply_straight_through(noisy_logits > 0, jax.nn.sigmoid(noisy_logits / temperature))


def sample_annealed_edges(logits: EdgeValues, ports: Ports, cue: Cue, noise: EdgeValues) -> Route:
    """Sample edges with `gumbel_sigmoid`, at an annealed temperature (Lin et al. 2026, section 3.2).

    Args:
        logits: The logit of each edge.
        ports: The agent's edge inputs. The returned entropy is the mean over its active edges.
        cue: Its `anneal_factor`, which also scales the entropy coefficient, takes the temperature from 1 to
            `MIN_TEMPERATURE`.
        noise: Logistic noise for each edge.
    """
    temperature = MIN_TEMPERATURE + (1 - MIN_TEMPERATURE) * cue.anneal_factor
    logits = ports.pool_scores(logits, "mean")
    edge_mask = gumbel_sigmoid(logits, ports.share_noise(noise), temperature)
    probs = jax.nn.sigmoid(logits)
    entropy = -(probs * jnp.log(probs + EPSILON) + (1 - probs) * jnp.log(1 - probs + EPSILON))
    mean_entropy = safe_divide((entropy * ports.live).sum(-1), ports.live.sum(-1))
    return Route(edge_mask, probs * ports.live, entropy=mean_entropy)


class AbstractGate(AbstractRouter):
    """A router with logistic noise for each edge."""

    noise_distribution = "logistic"

    def noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
        return sample_logistic_noise(key, shape)


class GumbelSigmoidGate(AbstractGate):
    """A gate with no budget input: its scores determine both which links open and how many.

    Attributes:
        score_layer: Maps an agent's features to the coefficients of its edge scores.
        entropy_bonus: Whether the gate's entropy is part of PPO's entropy bonus.
    """

    score_layer: Linear
    entropy_bonus: bool = eqx.field(static=True, default=True)

    def route(self, features: Own, ports: Ports, cue: Cue, noise: Array, draw: Array) -> Route:
        route = sample_annealed_edges(link_scores(self.score_layer, features, ports), ports, cue, noise)
        return route if self.entropy_bonus else Route(route.edge_mask, route.edge_probs)


class AbstractBudgetGate(AbstractGate, AbstractBudgetConditioned):
    """A budget-conditioned gate: its scores determine which links open, and a logit bias how many."""

    logit_offsets: Float[Array, " level"]
    level_exponent: float = eqx.field(static=True)

    def compute_logit_bias(self, cue: Cue) -> Float[Array, "... 1 1"]:
        """Compute logit(budget) + offset(budget), interpolating the offsets linearly between levels."""
        offsets = jax.lax.stop_gradient(self.logit_offsets)
        offset = offsets[0] + (self.get_interpolation_weights(cue.budget) * jnp.diff(offsets)).sum(-1)
        return (bounded_logit(cue.budget) + offset)[..., None, None]

    def route_by_scores(
        self, scores: EdgeValues, ports: Ports, cue: Cue, noise: EdgeValues, draw: EdgeValues | None
    ) -> Route:
        """Open the edges where `scores` + bias + `noise` > 0, with no gradient, or else replay `draw`."""
        logits = jax.lax.stop_gradient(scores + self.compute_logit_bias(cue))
        if draw is None:
            is_open, _ = jnp.broadcast_arrays(logits + noise > 0, ports.live)
            draw = force_budget_extremes(is_open.astype(float), cue)
        return Route(draw, jax.nn.sigmoid(logits) * ports.live, draw=draw)

    def with_uniform_scores(self) -> Self:
        return jax.tree.map(np.zeros_like, self)


def force_budget_extremes(edge_mask: EdgeValues, cue: Cue) -> EdgeValues:
    """Override `edge_mask` with 0 where `cue.budget` is 0, and with 1 where it is 1."""
    budget = cue.budget[..., None, None]
    is_extreme = (budget <= 0) | (budget >= 1)
    return jnp.where(is_extreme, (budget >= 1).astype(float), edge_mask)
