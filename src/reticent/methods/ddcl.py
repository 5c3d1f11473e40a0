"""A PPO port of DDCL (arXiv 2511.01554): messages are integers, whose length in bits is learned.

Both ends draw the same dither e, uniform on [-1/2, 1/2). The sender transmits k = round(z + e) in the signed
exponential Golomb code, and the receiver reads k - e. Its error is uniform and independent of z, so the
gradient of z is unbiased. PPO's loss gains bit_penalty * sum of log2(2 |z| + 1). Every edge is open.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from reticent.agents.exchange import ExchangeNoise, ExchangeOutput, ExchangeState
from reticent.agents.exchange_stage import AbstractExchangeStage
from reticent.agents.routers import AllLinks, Ports
from reticent.agents.stage import ActorInput, Cue, Features
from reticent.channel.messages import count_code_bits
from reticent.channel.meter import compute_comm_cost
from reticent.config.method_settings import DdclSettings, MessageEncodingSettings
from reticent.learning.recipe import Recipe
from reticent.methods.kit import Kit
from reticent.methods.message_penalty import MessagePenaltyLoss, estimate_code_bits
from reticent.ops import apply_straight_through


class DitheredExchange(AbstractExchangeStage):
    """The channel carries k - e, which k and the shared dither determine, and the meter counts k's code.

    A radio's frames have a fixed length, so there each value takes 32 bits.
    """

    export_error = "ddcl needs a dither that the sender and its receivers share."

    def sample_noise(self, key: PRNGKeyArray, step_count: int) -> tuple[ExchangeNoise, Array]:
        exchange_key, dither_key = jax.random.split(key)
        agent_count = self.exchange.channel.graph.agent_count
        shape = step_count, agent_count, 1, self.exchange.message_encoder.payload_size
        return super().sample_noise(exchange_key, step_count), jax.random.uniform(dither_key, shape) - 0.5

    def __call__(
        self,
        carry: ExchangeState,
        features: Features,
        actor_input: ActorInput,
        cue: Cue,
        noise: tuple[ExchangeNoise, Array],
        draw: None,
    ) -> tuple[ExchangeState, Features, ExchangeOutput]:
        exchange_noise, dither = noise
        ports = Ports.from_input(self.exchange.channel.graph, actor_input)
        values = self.exchange.message_encoder(features, actor_input.observation, ports)
        integers = jnp.round(values + dither)
        payload = apply_straight_through(integers - dither, values)
        carry, features, output = self.exchange(
            carry, features, actor_input, cue, exchange_noise, draw, payload=payload
        )
        if self.exchange.channel.radio is None:
            assert output.sent_counts is not None
            comm_cost = compute_comm_cost(output.sent_counts, ports.hops, count_code_bits(integers))
            output = dataclasses.replace(output, comm_cost=comm_cost)
        return carry, features, dataclasses.replace(output, message_penalty=estimate_code_bits(values))


def build_ddcl(kit: Kit, settings: DdclSettings) -> Recipe:
    """Build `ddcl`. As with a fixed `precision`, the receiver decodes each message before it aggregates."""
    encoding = MessageEncodingSettings(message=settings.message)
    policy = kit.policy(DitheredExchange(kit.exchange(AllLinks(), encoding, settings.reader, decode=True)))
    return Recipe(kit.networks(policy, code_length=MessagePenaltyLoss(settings.bit_penalty)))
