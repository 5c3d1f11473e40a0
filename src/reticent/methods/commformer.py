"""CommFormer (Hu et al. 2024): an autoregressive transformer over one learned, state-independent graph.

The objective is the return, with a fixed number of senders for each receiver. The paper's bi-level
optimization is approximated by alternating gradient steps on the weights and on the graph.
"""

import dataclasses
from collections.abc import Callable
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from reticent.agents.exchange import Exchange, ExchangeNoise, ExchangeOutput, ExchangeState
from reticent.agents.gru import ResidualGRU
from reticent.agents.heads import IMPOSSIBLE
from reticent.agents.layers import OUTPUT_INIT_GAIN
from reticent.agents.routers import EdgeValues, ExternalMaskRouter
from reticent.agents.stage import AbstractStage, ActorInput, Cue, Features
from reticent.config.method_settings import CommformerSettings
from reticent.learning.recipe import Networks, ParamGroup, Recipe, make_adam
from reticent.methods.kit import Kit
from reticent.ops import apply_straight_through
from reticent.tasks.base import Continuous, Discrete

GRAPH_UPDATE_PERIOD = 5
"""The last gradient step of each period updates only the graph, and the others only the weights."""


class CommFormerStage(AbstractStage):
    """Encodes over the learned graph, and then decodes the agents' actions in index order.

    Attributes:
        edge_logits: The learned graph. Each receiver selects the `sender_count` slots with the largest.
        encoder: The exchange of features over the selected edges.
        gru: The optional recurrent layer between the encoder and the decoder.
        action_exchange: Sends each agent's action to the next agent, for which it is the input token.
        decoder: Sends each agent's token to the later agents that selected it, which attend to the tokens.
        sender_count: The number of senders for each receiver.
        action_space: The task's action space.
    """

    export_error = (
        "CommFormer's agents act in turn, each after all earlier ones, over a graph that is chosen centrally."
    )

    edge_logits: Float[Array, "agent slot"]
    encoder: Exchange
    gru: ResidualGRU | None
    action_exchange: Exchange
    decoder: Exchange
    sender_count: int = eqx.field(static=True)
    action_space: Discrete | Continuous = eqx.field(static=True)

    def init_state(self, env_count: int, agent_count: int) -> tuple[PyTree, ...]:
        stages = self.encoder, self.gru, self.action_exchange, self.decoder
        return tuple(None if stage is None else stage.init_state(env_count, agent_count) for stage in stages)

    def sample_noise(self, key: PRNGKeyArray, step_count: int) -> tuple[PyTree, ...]:
        gumbel_key, encoder_key, action_key, decoder_key = jax.random.split(key, 4)
        return (
            jax.random.gumbel(gumbel_key, (step_count, *self.edge_logits.shape)),
            self.encoder.sample_noise(encoder_key, step_count),
            self.action_exchange.sample_noise(action_key, step_count),
            self.decoder.sample_noise(decoder_key, step_count),
        )

    def __call__(
        self,
        carry: tuple[PyTree, ...],
        features: Features,
        actor_input: ActorInput,
        cue: Cue,
        noise: tuple[PyTree, ...],
        draw: tuple[Array, Array, None] | None,
    ) -> tuple[tuple[PyTree, ...], Features, tuple[ExchangeOutput, ...]]:
        """Run the stage. `draw` holds the graph and the actions, so a replay decodes in one pass."""
        encoder_state, gru_state, *decoding_state = carry
        gumbel_noise, encoder_noise, *decoding_noise = noise
        sender_mask, actions, _ = (None, None, None) if draw is None else draw

        sender_mask, edge_mask = self._select_senders(cue.anneal_factor * gumbel_noise, sender_mask)
        encoder_state, features, encoder_output = self.encoder(
            encoder_state, features, actor_input, cue, encoder_noise, edge_mask
        )
        if self.gru is not None:
            gru_state, features, _ = self.gru(gru_state, features, actor_input, cue, None, None)

        decode = partial(self._decode, decoding_state, features, actor_input, cue, decoding_noise, edge_mask)
        sample_actions = cue.sample_actions
        assert sample_actions is not None

        def resample_actions(previous_actions: Array) -> Array:
            _, decoded_features, _ = decode(previous_actions)
            return sample_actions(decoded_features)

        if actions is None:
            actions = _iterate_to_fixed_point(resample_actions, sample_actions(features))
        next_decoding_state, decoded_features, (action_output, decoder_output) = decode(actions)
        outputs = encoder_output.with_sample(sender_mask), action_output.with_sample(actions), decoder_output
        return (encoder_state, gru_state, *next_decoding_state), decoded_features, outputs

    def _select_senders(
        self, gumbel_noise: EdgeValues, sender_mask: Bool[Array, "... slot"] | None
    ) -> tuple[Bool[Array, "... slot"], EdgeValues]:
        """Return each receiver's Gumbel top-k mask, and the senders' straight-through edge mask.

        A replay passes the rollout's `sender_mask`, which replaces the top-k selection.
        """
        graph = self.encoder.channel.graph
        logits = jnp.where(graph.incoming_hops > 0, self.edge_logits + gumbel_noise, IMPOSSIBLE)
        if sender_mask is None:
            _, top_slots = jax.lax.top_k(logits, self.sender_count)
            sender_mask = (top_slots[..., None] == np.arange(graph.slot_count)).any(-2)
        incoming_mask = apply_straight_through(sender_mask, jax.nn.softmax(logits))
        return sender_mask, graph.gather_reverse_edges(incoming_mask)

    def _decode(
        self,
        state: list[ExchangeState],
        features: Features,
        actor_input: ActorInput,
        cue: Cue,
        noise: list[ExchangeNoise],
        edge_mask: EdgeValues,
        actions: Array,
    ) -> tuple[tuple[ExchangeState, ExchangeState], Features, tuple[ExchangeOutput, ExchangeOutput]]:
        """Run `action_exchange` and `decoder`, in which each agent depends only on earlier `actions`."""
        action_state, decoder_state = state
        action_noise, decoder_noise = noise
        graph = self.encoder.channel.graph
        peer_index_offset = graph.peer - np.arange(graph.agent_count)[:, None]
        if isinstance(self.action_space, Discrete):
            actions = jax.nn.one_hot(actions, self.action_space.size)

        # Both exchanges send the `observation` of their input.
        action_input = dataclasses.replace(actor_input, observation=actions)
        next_agent_mask = (peer_index_offset == 1).astype(float)
        action_state, features, action_output = self.action_exchange(
            action_state, features, action_input, cue, action_noise, next_agent_mask
        )
        token_input = dataclasses.replace(actor_input, observation=action_output.aggregated)
        causal_mask = edge_mask * (peer_index_offset > 0)
        decoder_state, features, decoder_output = self.decoder(
            decoder_state, features, token_input, cue, decoder_noise, causal_mask
        )
        return (action_state, decoder_state), features, (action_output, decoder_output)


def _iterate_to_fixed_point(resample_actions: Callable[[Array], Array], initial_actions: Array) -> Array:
    """Apply `resample_actions` until no action changes. Each iteration finalizes at least one more agent."""
    step_count, _, agent_count = initial_actions.shape[:3]

    def should_continue(carry: tuple[Array, Bool[Array, ""], Int[Array, ""]]) -> Bool[Array, ""]:
        _, has_changed, iteration = carry
        return has_changed & (iteration < step_count * agent_count)

    def run_iteration(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        actions, _, iteration = carry
        next_actions = resample_actions(actions)
        return next_actions, (next_actions != actions).any(), iteration + 1

    initial_carry = initial_actions, jnp.array(True), jnp.array(0)
    actions, _, _ = jax.lax.while_loop(should_continue, run_iteration, initial_carry)
    return actions


def _make_alternating_adam(
    learning_rate: Array, progress: Array, *, updates_graph: bool
) -> optax.GradientTransformation:
    """Return Adam, applied only at the graph's steps if `updates_graph`, and else only at the other steps."""

    def should_update(step: Array) -> Array:
        is_graph_step = step % GRAPH_UPDATE_PERIOD == GRAPH_UPDATE_PERIOD - 1
        return is_graph_step == updates_graph

    return optax.conditionally_mask(make_adam(learning_rate, progress), should_update)


def _get_edge_logits(networks: Networks) -> Float[Array, "agent slot"]:
    stage = networks.policy.stages[0]
    assert isinstance(stage, CommFormerStage)
    return stage.edge_logits


def build_commformer(kit: Kit, settings: CommformerSettings) -> Recipe:
    """Build `commformer`. `usage_declared` counts only the encoder's messages."""
    kit.require_fixed_graph("commformer")
    graph = kit.graph
    max_peer_count = int((graph.incoming_hops > 0).sum(-1).max())
    stage = CommFormerStage(
        edge_logits=kit.shared_initializer.make_matrix(graph.agent_count, graph.slot_count, OUTPUT_INIT_GAIN),
        encoder=kit.exchange(ExternalMaskRouter(), settings, "attention"),
        gru=kit.make_gru(),
        action_exchange=kit.make_relay_exchange(kit.action_space.size, settings),
        decoder=kit.make_observation_exchange(
            ExternalMaskRouter(), kit.action_space.size, settings, declared=False
        ),
        sender_count=max(1, min(int(settings.sparsity * (max_peer_count + 1)), max_peer_count)),
        action_space=kit.action_space,
    )
    policy = kit.policy(stage, append_gru=False)
    groups = (
        ParamGroup(lambda networks: networks.policy, partial(_make_alternating_adam, updates_graph=False)),
        ParamGroup(_get_edge_logits, partial(_make_alternating_adam, updates_graph=True)),
    )
    return Recipe(kit.networks(policy), groups=groups)
