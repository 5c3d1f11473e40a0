"""A PPO port of ExpoComm's one-peer form (Li et al. 2025), which was published on Q-learning.

In its step t, agent i sends one message, to the 2^k-th active peer after it, where k = t mod the number of
such peers. The message comes from i's features and memory, into which a GRU has folded all earlier messages,
so information reaches N agents in log2(N) steps. A contrastive loss makes the agents' memories agree.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from reticent.agents.exchange import ExchangeNoise, ExchangeOutput, ExchangeState, scan_stage
from reticent.agents.exchange_stage import AbstractExchangeStage
from reticent.agents.gru import HiddenState, ResidualGRU
from reticent.agents.layers import Linear
from reticent.agents.policy import PolicyOutput
from reticent.agents.routers import MIN_SCORE, EdgeValues, ExternalMaskRouter, Ports
from reticent.agents.stage import ActorInput, Cue, Features
from reticent.config.method_settings import ReaderChoice
from reticent.learning.batch import Batch
from reticent.learning.recipe import AbstractAuxiliary, PolicyReplay, Recipe
from reticent.methods.kit import Kit

CONTRASTIVE_COEF = 0.1
TEMPERATURE = 0.07
EMBEDDING_SIZE = 16
MIN_NEGATIVE_DISTANCE = 3
"""Steps that are closer than this are too similar to be negatives."""

type OnePeerState = tuple[ExchangeState, HiddenState, Float[Array, "env agent 1"]]
"""The exchange's state, the memory, and the number of steps since the agent arrived."""


def select_exponential_peer(ports: Ports, step_count: Float[Array, "... 1"]) -> EdgeValues:
    """Return the mask of the 2^k-th active edge, counted cyclically from the agent's own slot, if any."""
    live = ports.live.astype(float)
    peer_count = jnp.maximum(live.sum(-1, keepdims=True), 1)
    precedes_own_slot = jnp.cumsum((ports.hops == 0).astype(float), -1) == 0
    rank = (jnp.cumsum(live, -1) - 1 - (live * precedes_own_slot).sum(-1, keepdims=True)) % peer_count + 1
    exponents = np.arange(live.shape[-1].bit_length(), dtype=np.float32)
    exponent = step_count % (2**exponents <= peer_count).sum(-1, keepdims=True, dtype=float)
    return live * (rank == (2**exponents * (exponents == exponent)).sum(-1, keepdims=True))


class OnePeerExchange(AbstractExchangeStage):
    """Runs `exchange` on the features plus the memory, and then updates the memory with `gru`."""

    gru: ResidualGRU

    def init_state(self, env_count: int, agent_count: int) -> OnePeerState:
        memory = self.gru.init_state(env_count, agent_count)
        return super().init_state(env_count, agent_count), memory, jnp.zeros((env_count, agent_count, 1))

    def __call__(
        self,
        carry: OnePeerState,
        features: Features,
        actor_input: ActorInput,
        cue: Cue,
        noise: ExchangeNoise,
        draw: None,
    ) -> tuple[OnePeerState, Features, ExchangeOutput]:
        if len(features) > 1:
            return scan_stage(self, carry, features, actor_input, cue, noise)
        exchange_state, memory, step_count = carry
        step_count = step_count * actor_input.continuing_mask
        ports = Ports.from_input(self.exchange.channel.graph, actor_input)
        edge_mask = select_exponential_peer(ports, step_count)
        exchange_state, features, output = self.exchange(
            exchange_state,
            features + memory * actor_input.continuing_mask,
            actor_input,
            cue,
            noise,
            edge_mask,
        )
        memory, features, _ = self.gru(memory, features, actor_input, cue, None, None)
        output = dataclasses.replace(output, cell_state=memory[None])
        return (exchange_state, memory, step_count[0] + 1), features, output


class ContrastiveLoss(AbstractAuxiliary):
    """InfoNCE on the memories. The positive is the other agents' now, and the negatives are at distant steps.

    Attributes:
        projection: Maps a memory to its embedding.
    """

    projection: Linear

    def __call__(
        self, policy_output: PolicyOutput, batch: Batch, replay: PolicyReplay
    ) -> Float[Array, "time env agent"]:
        memory = policy_output.exchange_outputs[0].cell_state
        assert memory is not None
        own = _normalize(self.projection(memory)) * batch.actor_input.active_mask[..., None]
        others = _normalize(own.sum(-2, keepdims=True) - own)
        logits = jnp.einsum("tead,sead->teas", own, others) / TEMPERATURE
        distances = abs(np.subtract.outer(*[np.arange(len(memory))] * 2))[:, None, None]
        logits = jnp.where((distances == 0) | (distances >= MIN_NEGATIVE_DISTANCE), logits, MIN_SCORE)
        return CONTRASTIVE_COEF * (jax.nn.logsumexp(logits, -1) - (own * others).sum(-1) / TEMPERATURE)


def build_expocomm(kit: Kit, settings: ReaderChoice) -> Recipe:
    """Build `expocomm`. It has a GRU under any `memory`."""
    exchange = kit.exchange(ExternalMaskRouter(), settings, settings.reader)
    stage = OnePeerExchange(exchange, ResidualGRU(kit.hidden_size, kit.initializer))
    loss = ContrastiveLoss(kit.shared_initializer.make_linear(kit.hidden_size, EMBEDDING_SIZE))
    return Recipe(kit.networks(kit.policy(stage, append_gru=False), contrastive=loss))


def _normalize(vectors: Array) -> Array:
    return vectors * jax.lax.rsqrt((vectors**2).sum(-1, keepdims=True) + 1e-4)
