"""Communication by range: an agent requests the observation of every peer within some number of hops."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray, PyTree

from reticent.agents.exchange import (
    Exchange,
    ExchangeNoise,
    ExchangeOutput,
    ExchangeState,
    scan_stage,
)
from reticent.agents.messages import Aggregate
from reticent.agents.range_policies import AbstractRangePolicy
from reticent.agents.routers import AbstractRouter, EdgeValues, Own, Ports, RangeOutput, Route
from reticent.agents.stage import AbstractStage, ActorInput, Cue, Features
from reticent.channel.messages import Messages
from reticent.channel.meter import compute_range_cost, make_range_cost_table
from reticent.channel.noise import NoiseDistribution

Ranges = Int[Array, "... agent"]


def make_range_route(ports: Ports, ranges: Ranges, request_mask: Bool[Array, "..."] | bool = True) -> Route:
    """Return the route that opens each agent's active edges within its range.

    Args:
        ports: The agents' edge inputs.
        ranges: Each agent's range, in hops.
        request_mask: Restricts the edges further.
    """
    edge_mask = (ports.live & (ports.hops <= ranges[..., None]) & request_mask).astype(float)
    range_output = RangeOutput(ranges.astype(float), compute_range_cost(ranges))
    return Route(edge_mask, edge_mask, range_output=range_output)


class AbstractRangeRouter(AbstractRouter):
    """A router whose cost is that of a range."""

    is_range_router = True

    def randomize_edges(self, route: Route, ports: Ports, uniform: EdgeValues) -> Route:
        """Return `route` unchanged: a range that is not learned has no selection to audit."""
        return route


class SampledRangeRouter(AbstractRangeRouter):
    """Opens the ranges that `AdaptiveRangeExchange` has sampled and passes as `draw`."""

    def route(self, features: Own, ports: Ports, cue: Cue, noise: Array, draw: Ranges) -> Route:
        return make_range_route(ports, draw)

    def randomize_edges(self, route: Route, ports: Ports, uniform: EdgeValues) -> Route:
        """Give each agent the range that another agent sampled in another environment."""
        assert route.range_output is not None
        return make_range_route(ports, jnp.roll(route.range_output.hops, shift=(1, 1), axis=(1, 2)))


class ZeroRangeExchange(Exchange):
    """An exchange whose range is always 0. Its inbox is empty, so it skips the products that read it."""

    def aggregate(self, features: Features, inbox: Messages) -> Aggregate:
        return jnp.zeros((*features.shape[:-1], self.message_weight.shape[-2]))

    def combine(self, features: Features, aggregated: Aggregate) -> Features:
        return jax.nn.relu(self.self_layer(features))


class AdaptiveRangeExchange(AbstractStage):
    """An exchange whose range each agent samples at every step.

    Its carry is the exchange's state and the aggregated inbox of the previous step.

    Attributes:
        policy: The distribution over ranges.
        exchange: An exchange with a `SampledRangeRouter`.
        entropy_bonus: Whether the entropy of `policy` is part of PPO's entropy bonus.
        in_ratio: Whether the range is part of PPO's probability ratio. If not, an auxiliary loss trains it.
    """

    policy: AbstractRangePolicy
    exchange: Exchange
    entropy_bonus: bool = eqx.field(static=True, default=True)
    in_ratio: bool = eqx.field(static=True, default=True)

    def init_state(self, env_count: int, agent_count: int) -> tuple[ExchangeState, Aggregate]:
        aggregate_size = self.exchange.message_weight.shape[-2]
        last_aggregated = jnp.zeros((env_count, agent_count, aggregate_size))
        return self.exchange.init_state(env_count, agent_count), last_aggregated

    def sample_noise(self, key: PRNGKeyArray, step_count: int) -> tuple[ExchangeNoise, Array]:
        exchange_key, range_key = jax.random.split(key)
        range_noise = jax.random.uniform(range_key, (step_count, self.exchange.channel.graph.agent_count))
        return self.exchange.sample_noise(exchange_key, step_count), range_noise

    def get_noise_distributions(self) -> PyTree[NoiseDistribution]:
        return self.exchange.get_noise_distributions(), "uniform"

    def __call__(
        self,
        carry: tuple[ExchangeState, Aggregate],
        features: Features,
        actor_input: ActorInput,
        cue: Cue,
        noise: tuple[ExchangeNoise, Array],
        draw: Ranges | None,
    ) -> tuple[tuple[ExchangeState, Aggregate], Features, ExchangeOutput]:
        exchange_state, last_aggregated = carry
        exchange_noise, range_noise = noise
        active_mask = actor_input.active_mask
        continuing_mask = actor_input.continuing_mask
        policy_input = actor_input.observation if self.policy.reads_observation else features
        ranges = draw
        step_count = features.shape[0]
        if ranges is None and step_count > 1:
            return scan_stage(self, carry, features, actor_input, cue, noise)
        if ranges is None:
            distribution = self.policy(policy_input, last_aggregated * continuing_mask, active_mask, cue)
            ranges = distribution.sample_inverse_cdf(range_noise)

        # Given the ranges, no step's inbox depends on another's, so a replay needs no scan.
        exchange_state, next_features, output = self.exchange(
            exchange_state, features, actor_input, cue, exchange_noise, ranges
        )
        previous_aggregated = jnp.concatenate([last_aggregated[None], output.aggregated[:-1]])
        previous_aggregated = previous_aggregated * continuing_mask
        distribution = self.policy(policy_input, previous_aggregated, active_mask, cue)
        costs = make_range_cost_table(distribution.log_probs.shape[-1])
        entropy_weight = 1.0 if self.entropy_bonus else 0.0
        route = dataclasses.replace(
            output.route,
            draw=ranges,
            log_prob=distribution.log_prob(ranges) if self.in_ratio else output.route.log_prob,
            entropy=entropy_weight * distribution.entropy(),
            range_output=RangeOutput(ranges.astype(float), jnp.exp(distribution.log_probs) @ costs),
            range_distribution=distribution,
        )
        output = dataclasses.replace(output, route=route, previous_aggregated=previous_aggregated)
        return (exchange_state, output.aggregated[-1]), next_features, output
