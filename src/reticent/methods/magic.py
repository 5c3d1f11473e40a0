"""MAGIC (Niu et al. 2021): a scheduler samples a graph, and two rounds of graph attention use it.

The objective is the return alone. The scheduler's gradient passes through a straight-through Gumbel-sigmoid.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from reticent.agents.exchange import Exchange, ExchangeOutput, ExchangeState
from reticent.agents.gates import gumbel_sigmoid, sample_logistic_noise
from reticent.agents.layers import OUTPUT_INIT_GAIN, Linear, apply_weight
from reticent.agents.messages import AbstractReader, Aggregate, apply_masked_attention
from reticent.agents.routers import AbstractRouter, AllLinks, EdgeValues, ExternalMaskRouter, Own
from reticent.agents.stage import AbstractStage, ActorInput, Cue, Features
from reticent.channel.messages import Messages
from reticent.channel.noise import NoiseDistribution
from reticent.config.method_settings import MAGIC_HEAD_COUNT, MagicSettings
from reticent.learning.recipe import Recipe
from reticent.methods.aggregator_builders import KEY_SIZE
from reticent.methods.kit import Kit

LEAKY_RELU_SLOPE = 0.2


class GraphAttentionAggregator(AbstractReader):
    """Multi-head graph attention (Velickovic et al. 2018), with a null message instead of the self-loop.

    Each head reads its own slice u of a payload, with the logit LeakyReLU(a . features + b . u).

    Attributes:
        receiver_layer: The weights a of all heads.
        sender_weight: The weights b of each head.
    """

    receiver_layer: Linear
    sender_weight: Float[Array, "head head_size"]

    def __call__(self, features: Own, inbox: Messages) -> Aggregate:
        receiver_terms = self.receiver_layer(features)
        head_outputs = []
        for head, values in enumerate(jnp.split(inbox.payload, len(self.sender_weight), axis=-1)):
            logits = receiver_terms[..., head, None] + values @ self.sender_weight[head]
            logits = jax.nn.leaky_relu(logits, LEAKY_RELU_SLOPE)
            head_outputs.append(apply_masked_attention(logits, inbox.mask, values))
        return jnp.concatenate(head_outputs, axis=-1)


class MagicScheduler(AbstractStage):
    """Runs a scheduling exchange over all links, samples a graph from it, and runs `rounds` on that graph.

    The scheduling exchange affects the action only through which links open.

    Attributes:
        scheduling_exchange: The exchange over all links.
        peer_weight: Maps a peer's scheduling message to a key.
        score_layer: Maps the sender's features after the scheduling exchange to a bias and a query.
        rounds: The exchanges over the sampled graph.
    """

    scheduling_exchange: Exchange
    peer_weight: Float[Array, "width key"]
    score_layer: Linear
    rounds: tuple[Exchange, ...]

    @property
    def _exchanges(self) -> tuple[Exchange, ...]:
        return self.scheduling_exchange, *self.rounds

    def init_state(self, env_count: int, agent_count: int) -> tuple[ExchangeState, ...]:
        return tuple(exchange.init_state(env_count, agent_count) for exchange in self._exchanges)

    def sample_noise(self, key: PRNGKeyArray, step_count: int) -> tuple[PyTree, ...]:
        gate_key, *exchange_keys = jax.random.split(key, 1 + len(self._exchanges))
        edge_shape = self.scheduling_exchange.channel.graph.peer.shape
        gate_noise = sample_logistic_noise(gate_key, (step_count, *edge_shape))
        exchange_noises = [
            exchange.sample_noise(exchange_key, step_count)
            for exchange, exchange_key in zip(self._exchanges, exchange_keys, strict=True)
        ]
        return gate_noise, *exchange_noises

    def get_noise_distributions(self) -> PyTree[NoiseDistribution]:
        return "logistic", *(exchange.get_noise_distributions() for exchange in self._exchanges)

    def __call__(
        self,
        carry: tuple[ExchangeState, ...],
        features: Features,
        actor_input: ActorInput,
        cue: Cue,
        noise: tuple[PyTree, ...],
        draw: PyTree[Array],
    ) -> tuple[tuple[ExchangeState, ...], Features, tuple[ExchangeOutput, ...]]:
        scheduling_state, *round_states = carry
        gate_noise, scheduling_noise, *round_noises = noise
        scheduling_state, scheduling_features, output = self.scheduling_exchange(
            scheduling_state, features, actor_input, cue, scheduling_noise, None
        )
        edge_logits = self._compute_edge_logits(scheduling_features, output.inbox)
        edge_mask = gumbel_sigmoid(edge_logits, gate_noise, temperature=1.0)

        next_states, outputs = [scheduling_state], [output]
        for exchange, round_state, round_noise in zip(self.rounds, round_states, round_noises, strict=True):
            round_state, features, output = exchange(
                round_state, features, actor_input, cue, round_noise, edge_mask
            )
            next_states.append(round_state)
            outputs.append(output)
        return tuple(next_states), features, tuple(outputs)

    def _compute_edge_logits(self, features: Features, inbox: Messages) -> EdgeValues:
        """Compute bias + query . key for each edge, which is much cheaper than an MLP on each pair."""
        scores = self.score_layer(features)
        bias, query = scores[..., :1], scores[..., 1:]
        keys = jax.nn.relu(apply_weight(inbox.payload, self.peer_weight))
        return bias + inbox.mask * jnp.einsum("...k,...sk->...s", query, keys)


def build_magic(kit: Kit, settings: MagicSettings) -> Recipe:
    """Build `magic`. `usage_declared` counts only the first round on the sampled graph."""

    def make_attention_exchange(router: AbstractRouter, head_count: int, *, declared: bool) -> Exchange:
        sender_weight = kit.shared_initializer.make_matrix(settings.message // head_count, head_count).T
        aggregator = GraphAttentionAggregator(
            kit.initializer.make_linear(kit.hidden_size, head_count), sender_weight
        )
        return kit.plain_exchange(router, aggregator, settings, declared=declared)

    scheduler = MagicScheduler(
        scheduling_exchange=make_attention_exchange(AllLinks(), 1, declared=False),
        peer_weight=kit.shared_initializer.make_matrix(settings.message, KEY_SIZE),
        score_layer=kit.initializer.make_linear(kit.hidden_size, 1 + KEY_SIZE, OUTPUT_INIT_GAIN),
        rounds=(
            make_attention_exchange(ExternalMaskRouter(), MAGIC_HEAD_COUNT, declared=True),
            make_attention_exchange(ExternalMaskRouter(), 1, declared=False),
        ),
    )
    return Recipe(kit.networks(kit.policy(scheduler)))
