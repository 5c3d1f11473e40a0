"""An exchange with a peer history, so that its gate can learn whom to send to as well as when."""

import dataclasses

import jax
from jaxtyping import Array, PyTree

from reticent.agents.exchange import (
    ExchangeNoise,
    ExchangeOutput,
    ExchangeState,
    scan_stage,
)
from reticent.agents.exchange_stage import AbstractExchangeStage
from reticent.agents.peer_history import CacheFeatures, PeerHistory
from reticent.agents.routers import Ports
from reticent.agents.stage import ActorInput, Cue, Features
from reticent.channel.messages import Messages

type HistoryState = tuple[ExchangeState, PeerHistory, Messages | None]
"""The exchange's state, the history, and each sender's copy of what it has sent, if receivers cache it."""


class PeerHistoryExchange(AbstractExchangeStage):
    """Carries a `PeerHistory`, and passes it to the router of `exchange`.

    The history is stored in the draw. A replay reads the rollout's history, and so needs no scan.
    """

    def init_state(self, env_count: int, agent_count: int) -> HistoryState:
        history = PeerHistory.create(env_count, agent_count, self.exchange.channel.graph.slot_count)
        exchange_state = self.exchange.init_state(env_count, agent_count)
        *_, empty_cache = exchange_state
        return exchange_state, history, empty_cache

    def __call__(
        self,
        carry: HistoryState,
        features: Features,
        actor_input: ActorInput,
        cue: Cue,
        noise: ExchangeNoise,
        draw: tuple[PeerHistory, PyTree[Array]] | None,
    ) -> tuple[HistoryState, Features, ExchangeOutput]:
        exchange_state, history, sent_cache = carry
        graph = self.exchange.channel.graph.with_neighbors(actor_input.neighbors)
        router_draw = None
        step_count = features.shape[0]
        if draw is not None:
            history, router_draw = draw
        elif step_count > 1:
            return scan_stage(self, carry, features, actor_input, cue, noise)
        else:
            continuing_mask = actor_input.continuing_mask
            peer_continuing_mask = graph.get_continuing_peers(continuing_mask)
            history = history.reset_new_pairs(continuing_mask, peer_continuing_mask)
            if sent_cache is not None:
                cache_features = self._compute_cache_features(carry, features, actor_input)
                history = dataclasses.replace(history, cache_features=cache_features)

        exchange_state, features, output = self.exchange(
            exchange_state, features, actor_input, cue, noise, router_draw, peer_history=history
        )
        updated_history = history.update(Messages(output.payload, output.sent_mask), output.inbox)
        final_history = jax.tree.map(lambda leaf: leaf[-1], updated_history)
        if self.exchange.cache is not None:
            assert sent_cache is not None
            sent = Messages(self.exchange.reconstruct_payload(output.payload), output.sent_mask)
            keep_mask = graph.get_continuing_edges(actor_input.continuing_mask)
            _, sent_caches = self.exchange.cache(sent_cache, sent, keep_mask)
            sent_cache = jax.tree.map(lambda leaf: leaf[-1], sent_caches)
            output = dataclasses.replace(output, sent_cache=sent_caches)
        next_carry = exchange_state, final_history, sent_cache
        return next_carry, features, output.with_sample((history, output.route.draw))

    def rebuild_state(self, output: ExchangeOutput) -> HistoryState:
        """Return the state after the step of `output`, which has no time axis. The channel's is initial."""
        assert output.cached is not None and output.peer_history is not None
        message_state, request_state, _ = self.exchange.init_state(*output.sent_mask.shape[:2])
        history = output.peer_history.update(Messages(output.payload, output.sent_mask), output.inbox)
        return (
            (message_state, request_state, output.cached.overwrite(output.inbox)),
            history,
            output.sent_cache,
        )

    def _compute_cache_features(
        self, carry: HistoryState, features: Features, actor_input: ActorInput
    ) -> CacheFeatures:
        """Compare one step's new payloads with the caches in `carry`."""
        (*_, received_cache), _, sent_cache = carry
        cache, graph = self.exchange.cache, self.exchange.channel.graph.with_neighbors(actor_input.neighbors)
        assert cache is not None and received_cache is not None and sent_cache is not None
        [keep_mask] = graph.get_continuing_edges(actor_input.continuing_mask)
        aged = cache.age_messages(sent_cache, keep_mask), cache.age_messages(received_cache, keep_mask)
        sent, received = jax.tree.map(lambda leaf: leaf[None], aged)
        ports = Ports.from_input(graph, actor_input)
        payload = self.exchange.message_encoder(features, actor_input.observation, ports)
        return CacheFeatures.compute(self.exchange.reconstruct_payload(payload), sent, received)
