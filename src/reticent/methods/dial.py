"""`dial`: a budget-conditioned policy with learned links. One training run covers every budget.

This is not DIAL, the differentiable inter-agent learning of Foerster et al. (2016). The name refers to the
budget, which can be changed after training.

At budget b, edge e with score s_e opens where

    m_e = 1[6 s_e + logit(b) + offset(b) + logistic noise > 0].

A loss of `dial_losses` trains the scores, which rank the edges. `MultiBudgetObjective` calibrates offset(b)
so that usage equals b. Cost is not a term of any loss, and m has no gradient.

A score is about the logarithm of an edge's value. On a radio, a sender has one gate, whose score is the
logsumexp of its edges': the logarithm of the frame's value to all receivers.
"""

import dataclasses
from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from reticent.agents.gates import AbstractBudgetGate, link_scores
from reticent.agents.history_exchange import PeerHistoryExchange
from reticent.agents.identity import PeerEmbedding
from reticent.agents.layers import OUTPUT_INIT_GAIN, RELU_GAIN, Linear, to_float32
from reticent.agents.routers import EdgeValues, Own, Ports, Route
from reticent.agents.stage import Cue
from reticent.config.method_settings import DialSettings
from reticent.learning.recipe import ParamGroup, Recipe, make_adam
from reticent.methods.dial_losses import CounterfactualGateLoss, EdgeFlipGateLoss
from reticent.methods.kit import CACHE_LEVEL_EXPONENT, GATE_PARAM_GROUP, Kit
from reticent.methods.message_penalty import CodeLengthLoss
from reticent.methods.multi_budget import INITIAL_BUDGET_SLACK, MultiBudgetObjective, get_level_count

LEVEL_EXPONENT = 1.5
CACHE_BUDGET_SLACK = 0.9
"""With a cache, training starts near the full budget, so that the actor first learns to use its peers."""
CALIBRATION_GAIN = 1.5
SCORE_SCALE = 6.0
"""The scale of the gate's scores relative to its noise, which is only there to break ties."""
SCORE_HIDDEN_SIZE = 32
CACHE_FEATURE_COUNT = 3
SCORE_NETWORK_LR_MULTIPLIER = 1.5
SCORE_NETWORK_PARAM_GROUP = ParamGroup(
    GATE_PARAM_GROUP.where,
    lambda learning_rate, progress: make_adam(SCORE_NETWORK_LR_MULTIPLIER * learning_rate, progress),
)


class CacheScoreNetwork(eqx.Module):
    """Scores each edge from the sender's features, its peer history and its `CacheFeatures`.

    The scores are bilinear in the sender's and the edge's inputs, so no edge needs a matrix product.

    Attributes:
        hidden_layer: Transforms the sender's features.
        history_layer: Outputs the coefficients of `link_scores`.
        cache_layer: Outputs the coefficients of the cache's scalar features.
        query_layer: Outputs the coefficients of the peer's last message.
        peer_embedding: Added to that message, to identify the peer.
    """

    hidden_layer: Linear
    history_layer: Linear
    cache_layer: Linear
    query_layer: Linear
    peer_embedding: PeerEmbedding | None

    def __init__(self, kit: Kit, payload_size: int) -> None:
        self.hidden_layer = kit.initializer.make_linear(kit.hidden_size, SCORE_HIDDEN_SIZE, RELU_GAIN)
        self.history_layer = kit.link_scores(use_peer_history=True, input_size=SCORE_HIDDEN_SIZE)
        self.cache_layer = kit.initializer.make_linear(
            SCORE_HIDDEN_SIZE, CACHE_FEATURE_COUNT, OUTPUT_INIT_GAIN
        )
        self.query_layer = kit.initializer.make_linear(SCORE_HIDDEN_SIZE, payload_size, OUTPUT_INIT_GAIN)
        self.peer_embedding = kit.make_peer_embedding(payload_size)

    def __call__(self, features: Own, ports: Ports) -> EdgeValues:
        assert ports.peer_history is not None and ports.peer_history.cache_features is not None
        cache = ports.peer_history.cache_features
        hidden = jax.nn.relu(self.hidden_layer(features))
        scores = link_scores(self.history_layer, hidden, ports)
        coefficients = self.cache_layer(hidden)
        for index, feature in enumerate((cache.sent_mask, cache.innovation, cache.received.mask)):
            scores += coefficients[..., index, None] * feature
        peer_features = cache.received.payload
        if self.peer_embedding is not None:
            peer_features += self.peer_embedding()
        query = self.query_layer(hidden) / self.query_layer.output_size**0.5
        return scores + jnp.einsum("...k,...sk->...s", query, peer_features)


class RankingGate(AbstractBudgetGate):
    """Opens the edges with the highest scores. Only the gate loss trains the scores.

    Attributes:
        score_layer: Computes the scores, or, if it is a `Linear`, their coefficients for `link_scores`.
    """

    score_layer: Linear | CacheScoreNetwork

    def route(self, features: Own, ports: Ports, cue: Cue, noise: Array, draw: Array | None) -> Route:
        layer = self.score_layer
        scores = link_scores(layer, features, ports) if isinstance(layer, Linear) else layer(features, ports)
        pooled_scores = SCORE_SCALE * ports.pool_scores(scores, "logsumexp")
        route = self.route_by_scores(pooled_scores, ports, cue, ports.share_noise(noise), draw)
        return dataclasses.replace(route, scores=scores)


def make_link_objective(
    kit: Kit, adapts_gain: bool = True, initial_slack: float | Literal["auto"] = "auto"
) -> MultiBudgetObjective:
    """Return the objective of a link method that trains every budget. The rest are its attributes."""
    has_cache = kit.channel.inbox == "cache"
    if initial_slack == "auto":
        initial_slack = CACHE_BUDGET_SLACK if has_cache else INITIAL_BUDGET_SLACK
    objective = MultiBudgetObjective.create(
        get_level_count(kit),
        CACHE_LEVEL_EXPONENT if has_cache else LEVEL_EXPONENT,
        CALIBRATION_GAIN,
        initial_slack,
    )
    return dataclasses.replace(objective, adapts_gain=adapts_gain)


def build_dial(kit: Kit, settings: DialSettings) -> Recipe:
    """Build `dial`. Every copy of a message is metered, so the maximum usage is `settings.copies`."""
    has_cache = kit.channel.inbox == "cache"
    objective = make_link_objective(kit, has_cache, settings.initial_slack)
    payload_size = kit.get_inbox_size(settings, settings.reader)
    gate = RankingGate(
        logit_offsets=to_float32(np.zeros(objective.level_count)),
        level_exponent=objective.level_exponent,
        score_layer=CacheScoreNetwork(kit, payload_size)
        if has_cache
        else kit.link_scores(use_peer_history=True),
    )
    exchange = kit.exchange(gate, settings, settings.reader, copies=settings.copies)
    losses = {}
    if settings.bit_penalty:
        channel = dataclasses.replace(exchange.channel, precision="variable")
        exchange = dataclasses.replace(exchange, channel=channel)
        losses["code_length"] = CodeLengthLoss(settings.bit_penalty)
    policy = kit.policy(PeerHistoryExchange(exchange), sees_budget=settings.sees_budget)
    policy = dataclasses.replace(policy, full_cost=float(settings.copies))
    gate_loss = (
        EdgeFlipGateLoss(kit.graph, kit.channel.delay) if has_cache else CounterfactualGateLoss(kit.graph)
    )
    # The keyword is stored: `metrics.csv` logs the gate loss as `hindsight_loss`. It is unrelated to HER.
    networks = kit.networks(policy, message_size=0, hindsight=gate_loss, **losses)
    return Recipe(networks, objective, (SCORE_NETWORK_PARAM_GROUP if has_cache else GATE_PARAM_GROUP,))
