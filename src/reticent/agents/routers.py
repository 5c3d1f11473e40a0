"""Routers choose the edges that carry a message, from one agent's features and edge features only."""

import abc
import dataclasses
from typing import ClassVar, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from reticent.agents.heads import Categorical
from reticent.agents.peer_history import PeerHistory
from reticent.agents.stage import ActorInput, Cue
from reticent.channel.noise import NoiseDistribution, identify_distributions
from reticent.graph import Graph
from reticent.ops import masked_mean

MIN_SCORE = -1e4

Own = Float[Array, "... hidden"]
"""One agent's features, with any leading axes."""
EdgeValues = Float[Array, "... slot"]
"""One value for each of an agent's edges."""


class Ports(eqx.Module):
    """The edge inputs of a router: what an agent knows about each of its edges.

    Attributes:
        live: The active mask: whether the edge exists and both of its agents are present.
        hops: The path length.
        features: The task's edge features.
        peer_history: What the agent remembers of each peer, inside a `PeerHistoryExchange`.
        is_broadcast: Whether opening one edge sends a frame on all, so that one decision should open them.
    """

    live: Bool[Array, "... slot"]
    hops: Array
    features: Float[Array, "... slot edge_feature"]
    peer_history: PeerHistory | None = None
    is_broadcast: bool = eqx.field(static=True, default=False)

    @staticmethod
    def from_input(graph: Graph, actor_input: ActorInput, peer_history: PeerHistory | None = None) -> "Ports":
        """Collect the inputs of the edges of `graph` from `actor_input` and `peer_history`."""
        hops = jnp.asarray(graph.hops) if actor_input.hops is None else actor_input.hops
        live = graph.with_neighbors(actor_input.neighbors).get_active_edges(actor_input.active_mask)
        return Ports(live, hops, actor_input.edge_features, peer_history)

    def share_noise(self, noise: EdgeValues) -> EdgeValues:
        """Return `noise`, or if `is_broadcast` its first entry for every edge."""
        return jnp.broadcast_to(noise[..., :1], noise.shape) if self.is_broadcast else noise

    def pool_scores(self, scores: EdgeValues, reduction: Literal["mean", "max", "logsumexp"]) -> EdgeValues:
        """Return `scores`, or if `is_broadcast` their `reduction` over the active edges, for every edge."""
        if not self.is_broadcast:
            return scores
        if reduction == "mean":
            return jnp.broadcast_to(masked_mean(scores, self.live, -1)[..., None], scores.shape)
        scores = jnp.where(self.live, scores, MIN_SCORE)
        pooled = scores.max(-1, keepdims=True)
        if reduction == "logsumexp":
            pooled += jnp.log(jnp.exp(scores - pooled).sum(-1, keepdims=True))
        return jnp.broadcast_to(pooled, scores.shape)


class RangeOutput(eqx.Module):
    """Each agent's communication range.

    Attributes:
        hops: The range.
        expected_cost: The mean range cost under the distribution that `hops` was sampled from.
    """

    hops: Float[Array, "... agent"]
    expected_cost: Float[Array, "... agent"]


class Route(eqx.Module):
    """The output of a router.

    Attributes:
        edge_mask: 1 on the selected edges, else 0.
        edge_probs: The probability that each edge is selected.
        log_prob: Added to the action's log-probability, for a choice that is trained by policy gradient.
            It is 0 for a choice that is trained through the gradient of `edge_mask`.
        entropy: Added to the action's entropy.
        range_output: The range, for a range router.
        draw: The replay data: a sample, or any other input, that the loss must reuse from the rollout.
        scores: A gate's raw scores, if an auxiliary loss trains them.
        receive_scale: A factor on the agent's aggregated inbox.
        range_distribution: The distribution of a learned range.
    """

    edge_mask: EdgeValues
    edge_probs: EdgeValues
    log_prob: Float[Array, "..."] = eqx.field(default_factory=lambda: jnp.zeros(()))
    entropy: Float[Array, "..."] = eqx.field(default_factory=lambda: jnp.zeros(()))
    range_output: RangeOutput | None = None
    draw: PyTree[Array] = None
    scores: EdgeValues | None = None
    receive_scale: Float[Array, "... 1"] | None = None
    range_distribution: Categorical | None = None


class AbstractRouter(eqx.Module):
    """Selects edges. A rollout stores the noise and the draw, and the loss replays them."""

    is_range_router: ClassVar[bool] = False
    noise_distribution: ClassVar[NoiseDistribution | None] = None
    """The distribution of `noise`, for export. Declare it in the class that defines `noise`."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # A base class's declaration does not describe a subclass's own sampler.
        if "noise" in vars(cls) and "noise_distribution" not in vars(cls):
            cls.noise_distribution = None

    def noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array | None:
        """Sample the router's noise from `key`, for edges of `shape` (time, agent, slot)."""
        return None

    def get_noise_distribution(self, edge_shape: tuple[int, ...]) -> NoiseDistribution | None:
        """Return `noise_distribution`, or else identify it from noise for `edge_shape` (agent, slot)."""
        if self.noise_distribution is not None:
            return self.noise_distribution
        return identify_distributions(
            lambda key, step_count: self.noise(key, (step_count, *edge_shape)),
            f"Set {type(self).__name__}.noise_distribution.",
        )

    @abc.abstractmethod
    def route(self, features: Own, ports: Ports, cue: Cue, noise: Array, draw: Array) -> Route:
        """Select each agent's edges.

        Args:
            features: The agent's features.
            ports: Its edge inputs.
            cue: The policy context.
            noise: The result of `noise`.
            draw: The rollout's `Route.draw` in a replay, or what an enclosing stage passes. Otherwise None.
        """

    def randomize_edges(self, route: Route, ports: Ports, uniform: EdgeValues) -> Route:
        """Select random edges for an audit, on average as many as `route` does over all agents in the step.

        Args:
            route: The router's output.
            ports: The edge inputs that it was computed from.
            uniform: Noise in [0, 1) for each edge.
        """
        selected_count = (route.edge_mask * ports.live).sum((-2, -1), keepdims=True)
        active_count = ports.live.sum((-2, -1), keepdims=True)
        edge_mask = ports.share_noise(uniform) * active_count < selected_count
        return dataclasses.replace(route, edge_mask=edge_mask.astype(float))


class AllLinks(AbstractRouter):
    """Selects every active edge."""

    def route(self, features: Own, ports: Ports, cue: Cue, noise: Array, draw: Array) -> Route:
        edge_mask = ports.live.astype(float)
        return Route(edge_mask, edge_mask)


class ExternalMaskRouter(AbstractRouter):
    """Selects the edges that the enclosing stage passes as `draw`."""

    def route(self, features: Own, ports: Ports, cue: Cue, noise: Array, draw: EdgeValues) -> Route:
        edge_mask = draw * ports.live
        return Route(edge_mask, jax.lax.stop_gradient(edge_mask))


class RandomLinks(AbstractRouter):
    """Selects each edge independently, with the budget as its probability."""

    noise_distribution = "uniform"

    def noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
        return jax.random.uniform(key, shape)

    def route(self, features: Own, ports: Ports, cue: Cue, noise: Array, draw: Array) -> Route:
        edge_probs = cue.budget[..., None, None] * ports.live
        return Route(jnp.where(ports.share_noise(noise) < edge_probs, 1.0, 0.0), edge_probs)
