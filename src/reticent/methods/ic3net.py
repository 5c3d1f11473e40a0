"""IC3Net (Singh et al. 2019): each agent learns whether to communicate at each step.

The objective is the return alone. The gate is a binary action, whose log-probability is part of PPO's ratio.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from reticent.agents.gates import AbstractGate
from reticent.agents.layers import OUTPUT_INIT_GAIN, Linear
from reticent.agents.messages import SumAggregator
from reticent.agents.routers import Own, Ports, Route
from reticent.agents.stage import Cue
from reticent.config.method_settings import MessageSizeSettings
from reticent.learning.recipe import Recipe
from reticent.methods.kit import Kit
from reticent.ops import safe_divide

INITIAL_GATE_LOGIT = 2.0
"""The gates' initial bias. They start mostly open, since a message needs two open gates to be learned."""


class BroadcastGate(AbstractGate):
    """One binary action opens all of an agent's links. With its gate closed, it also ignores its inbox.

    The sum of the inbox is divided by the number of active peers, not by the number of senders.

    Attributes:
        score_layer: Maps the agent's features to the gate's logit.
    """

    noise_distribution = "logistic"

    score_layer: Linear

    def noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
        return super().noise(key, (*shape[:-1], 1))

    def route(self, features: Own, ports: Ports, cue: Cue, noise: Array, draw: Array | None) -> Route:
        logit = self.score_layer(features)
        is_open = logit + noise > 0 if draw is None else draw
        gate = is_open.astype(float)
        return Route(
            edge_mask=gate * ports.live,
            edge_probs=jax.nn.sigmoid(logit) * ports.live,
            log_prob=jax.nn.log_sigmoid(jnp.where(is_open, logit, -logit))[..., 0],
            draw=is_open,
            receive_scale=safe_divide(gate, ports.live.sum(-1, keepdims=True)),
        )


def build_ic3net(kit: Kit, settings: MessageSizeSettings) -> Recipe:
    """Build `ic3net`: one broadcast gate per agent, trained by policy gradient, and a summed inbox."""
    score_layer = kit.initializer.make_linear(kit.hidden_size, 1, OUTPUT_INIT_GAIN)
    gate = BroadcastGate(score_layer.with_bias_offset(INITIAL_GATE_LOGIT))
    policy = kit.policy(kit.plain_exchange(gate, SumAggregator(), settings))
    return Recipe(kit.networks(policy))
