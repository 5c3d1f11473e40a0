"""A PPO port of NDQ (Wang et al. 2020), which was published on Q-learning.

The message on each edge is a sample of N(mu, I). Training opens every edge, and adds to PPO's loss

    0.1 * (KL(pi || q(. | own features, inbox)) + kl_penalty * sum over edges of |mu|^2 / 2).

The first term keeps messages expressive, and the second, their KL from N(0, I), succinct. After training, a
budget prunes the messages with the smallest |mu|, and the receiver reads zeros in their place.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from reticent.agents.exchange import ExchangeNoise, ExchangeOutput, ExchangeState
from reticent.agents.exchange_stage import AbstractExchangeStage
from reticent.agents.gates import AbstractBudgetGate
from reticent.agents.heads import ActionHead, compute_kl
from reticent.agents.layers import OUTPUT_INIT_GAIN, RELU_GAIN, Linear, to_float32
from reticent.agents.messages import AbstractReader, Aggregate, Payload
from reticent.agents.policy import PolicyOutput
from reticent.agents.routers import Own, Ports, Route
from reticent.agents.stage import ActorInput, Cue, Features
from reticent.channel.messages import Messages
from reticent.channel.noise import NoiseDistribution
from reticent.config.method_settings import NdqSettings
from reticent.learning.batch import Batch
from reticent.learning.recipe import AbstractAuxiliary, PolicyReplay, Recipe
from reticent.methods.dial import LEVEL_EXPONENT
from reticent.methods.kit import Kit
from reticent.methods.message_penalty import MessagePenaltyLoss
from reticent.methods.multi_budget import MAX_LEVEL_COUNT

AUXILIARY_COEF = 0.1
SCORE_SCALE = 12.0
MIN_SQUARED_NORM = 1e-12


class PruningGate(AbstractBudgetGate):
    """Opens the edges with the largest |mu|. Its `features` are mu.

    Attributes:
        score_scale: The scale of log |mu|^2 relative to the noise. It has no gradient.
    """

    score_scale: Float[Array, ""]

    def route(self, features: Payload, ports: Ports, cue: Cue, noise: Array, draw: Array | None) -> Route:
        scores = self.score_scale * jnp.log((features**2).sum(-1) + MIN_SQUARED_NORM)
        return self.route_by_scores(scores, ports, cue, ports.share_noise(noise), draw)


class ZeroFillAggregator(AbstractReader):
    """Passes every slot to `aggregator`, with the prior's mean, 0, where no message arrived."""

    aggregator: AbstractReader

    def __call__(self, features: Own, inbox: Messages) -> Aggregate:
        filled = Messages(inbox.payload * inbox.mask[..., None], jnp.ones_like(inbox.mask))
        return self.aggregator(features, filled)


class GaussianExchange(AbstractExchangeStage):
    """Sends samples of N(mu, I).

    Attributes:
        peer_layer: Adds a separate term to mu for each slot. None on a radio, where a frame has one payload.
    """

    peer_layer: Linear | None

    def sample_noise(self, key: PRNGKeyArray, step_count: int) -> tuple[ExchangeNoise, Array]:
        exchange_key, message_key = jax.random.split(key)
        graph, payload_size = self.exchange.channel.graph, self.exchange.message_encoder.payload_size
        slot_count = 1 if self.peer_layer is None else graph.slot_count
        message_noise = jax.random.normal(
            message_key, (step_count, graph.agent_count, slot_count, payload_size)
        )
        return super().sample_noise(exchange_key, step_count), message_noise

    def get_noise_distributions(self) -> PyTree[NoiseDistribution]:
        return super().get_noise_distributions(), "normal"

    def __call__(
        self,
        carry: ExchangeState,
        features: Features,
        actor_input: ActorInput,
        cue: Cue,
        noise: tuple[ExchangeNoise, Array],
        draw: Array | None,
    ) -> tuple[ExchangeState, Features, ExchangeOutput]:
        exchange_noise, message_noise = noise
        ports = Ports.from_input(self.exchange.channel.graph, actor_input)
        mean = self.exchange.message_encoder(features, actor_input.observation, ports)
        if self.peer_layer is not None:
            mean += self.peer_layer(features).reshape(message_noise.shape)
        carry, features, output = self.exchange(
            carry, features, actor_input, cue, exchange_noise, draw, None, mean, mean + message_noise
        )
        prior_kl = ((mean**2).sum(-1) / 2 * ports.live).sum(-1)
        return carry, features, dataclasses.replace(output, message_penalty=prior_kl)


class ExpressivenessLoss(AbstractAuxiliary):
    """Trains the messages, and q, to predict the receiver's action distribution.

    Attributes:
        hidden_layer: The hidden layer of q.
        head: Its output layer.
    """

    hidden_layer: Linear
    head: ActionHead

    def __call__(
        self, policy_output: PolicyOutput, batch: Batch, replay: PolicyReplay
    ) -> Float[Array, "time env agent"]:
        [output] = policy_output.exchange_outputs
        features, actions = jax.lax.stop_gradient((output.features, policy_output.actions))
        assert features is not None
        hidden = jax.nn.relu(self.hidden_layer(jnp.concatenate([features, output.aggregated], -1)))
        return AUXILIARY_COEF * compute_kl(actions, self.head(hidden, batch.actor_input.action_mask))


def build_ndq(kit: Kit, settings: NdqSettings) -> Recipe:
    """Build `ndq`. It trains at the full budget, and its gate is calibrated afterwards."""
    gate = PruningGate(to_float32(np.zeros(MAX_LEVEL_COUNT)), LEVEL_EXPONENT, to_float32(SCORE_SCALE))
    exchange = kit.exchange(gate, settings, settings.reader)
    exchange = dataclasses.replace(exchange, aggregator=ZeroFillAggregator(exchange.aggregator))
    make_linear, hidden_size = kit.initializer.make_linear, kit.hidden_size
    outbox_size = kit.graph.slot_count * exchange.message_encoder.payload_size
    peer_layer = None if kit.channel.is_radio else make_linear(hidden_size, outbox_size, OUTPUT_INIT_GAIN)
    expressiveness = ExpressivenessLoss(
        make_linear(hidden_size + exchange.message_weight.shape[-2], hidden_size, RELU_GAIN),
        ActionHead(hidden_size, kit.action_space, kit.initializer),
    )
    succinctness = MessagePenaltyLoss(AUXILIARY_COEF * settings.kl_penalty)
    policy = kit.policy(GaussianExchange(exchange, peer_layer))
    return Recipe(kit.networks(policy, expressiveness=expressiveness, succinctness=succinctness))
