"""The baselines of ACR-PPO. They have no range policy, and differ only in whom an agent receives from."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray

from reticent.agents.heads import Categorical
from reticent.agents.messages import PerSlotAggregator
from reticent.agents.range_policies import compute_max_entropy_logits
from reticent.agents.ranges import AbstractRangeRouter, ZeroRangeExchange, make_range_route
from reticent.agents.routers import Own, Ports, Route
from reticent.agents.stage import Cue
from reticent.config.method_settings import FixedRangeSettings, L1Settings, RangeBudgetSettings, RangeSettings
from reticent.learning.recipe import Networks, ParamGroup, Recipe, make_adam
from reticent.methods.kit import Kit

PEER_SAMPLING_PROBABILITY = 0.2
"""The probability that `cppo-sampling` requests from a peer."""


class FixedRangeRouter(AbstractRangeRouter):
    """Requests from every peer within `hops`."""

    hops: int = eqx.field(static=True)

    def route(self, features: Own, ports: Ports, cue: Cue, noise: Array, draw: Array) -> Route:
        # At range 0 the mask is a constant, and the compiler removes the channel.
        return make_range_route(ports, jnp.full(ports.live.shape[:-1], self.hops), self.hops > 0)


class RandomPeerRouter(AbstractRangeRouter):
    """Requests from each peer within `hops` with `probability`. The range is that of the farthest request."""

    noise_distribution = "uniform"

    hops: int = eqx.field(static=True)
    probability: float = eqx.field(static=True)

    def noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
        return jax.random.uniform(key, shape)

    def route(self, features: Own, ports: Ports, cue: Cue, noise: Array, draw: Array) -> Route:
        request_mask = ports.live & (ports.hops <= self.hops) & (noise < self.probability)
        return make_range_route(ports, (request_mask * ports.hops).max(-1), request_mask)


class RandomRangeRouter(AbstractRangeRouter):
    """Samples each agent's range from `logits`, independently of its state."""

    noise_distribution = "uniform"

    logits: tuple[float, ...] = eqx.field(static=True)

    def noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
        return jax.random.uniform(key, shape[:-1])

    def route(self, features: Own, ports: Ports, cue: Cue, noise: Array, draw: Array) -> Route:
        distribution = Categorical(jax.nn.log_softmax(np.float32(self.logits)))
        return make_range_route(ports, distribution.sample_inverse_cdf(noise))


def build_random_range(kit: Kit, settings: RangeBudgetSettings) -> Recipe:
    """Build `random-range`: ranges from the maximum-entropy distribution whose cost is `settings.budget`."""
    logits = compute_max_entropy_logits(settings.budget, kit.graph.max_hops + 1)
    exchange = kit.make_range_exchange(
        RandomRangeRouter(tuple(logits.tolist())), kit.graph.max_hops, settings
    )
    return Recipe(kit.networks(kit.policy(exchange), kit.aggregate_size))


def build_fixed_range(kit: Kit, settings: FixedRangeSettings) -> Recipe:
    """Build `fixed-range`: all peers within `settings.range` hops."""
    return _build_range_baseline(kit, FixedRangeRouter(min(settings.range, kit.graph.max_hops)), settings)


def build_cppo(kit: Kit, settings: RangeSettings) -> Recipe:
    """Build `cppo`: the full range."""
    return _build_range_baseline(kit, FixedRangeRouter(kit.graph.max_hops), settings)


def build_dppo(kit: Kit, settings: RangeSettings) -> Recipe:
    """Build `dppo`: range 0, which is IPPO."""
    return _build_range_baseline(kit, FixedRangeRouter(0), settings)


def build_dppo_medium(kit: Kit, settings: RangeSettings) -> Recipe:
    """Build `dppo-medium`: half of the full range, rounded up."""
    return _build_range_baseline(kit, FixedRangeRouter(math.ceil(kit.graph.max_hops / 2)), settings)


def build_cppo_sampling(kit: Kit, settings: RangeSettings) -> Recipe:
    """Build `cppo-sampling`: a random subset of the peers within the full range."""
    router = RandomPeerRouter(kit.graph.max_hops, PEER_SAMPLING_PROBABILITY)
    return _build_range_baseline(kit, router, settings)


def build_cppo_l1(kit: Kit, settings: L1Settings) -> Recipe:
    """Build `cppo-l1`: the full range, with an L1 penalty on a learned scale of each received value."""

    def get_input_scale(networks: Networks) -> Array | None:
        aggregator = networks.policy.exchanges[0].aggregator
        assert isinstance(aggregator, PerSlotAggregator)
        return aggregator.scale

    def make_l1_adam(learning_rate: Array, progress: Array) -> optax.GradientTransformation:
        add_l1_gradient = optax.stateless(lambda gradient, scale: gradient + settings.l1 * jnp.sign(scale))
        return optax.chain(add_l1_gradient, make_adam(learning_rate, progress))

    router = FixedRangeRouter(kit.graph.max_hops)
    policy = kit.policy(kit.make_range_exchange(router, router.hops, settings, learn_scale=True))
    networks = kit.networks(policy, kit.aggregate_size)
    return Recipe(networks, groups=(ParamGroup(get_input_scale, make_l1_adam),))


def _build_range_baseline(
    kit: Kit, router: FixedRangeRouter | RandomPeerRouter, settings: RangeSettings
) -> Recipe:
    exchange = kit.make_range_exchange(router, router.hops, settings)
    if router.hops:
        return Recipe(kit.networks(kit.policy(exchange), kit.aggregate_size))
    critic_message_size = kit.aggregate_size if kit.training.learner_version == 1 else 0
    return Recipe(kit.networks(kit.policy(ZeroRangeExchange(**vars(exchange))), critic_message_size))
