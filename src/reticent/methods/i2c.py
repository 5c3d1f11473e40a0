"""I2C (Ding et al. 2020): each agent requests the observations of the peers with high causal influence.

The influence of peer j on agent i is KL(P(a_i) || P(a_i | a_j)), where P is a softmax of a joint action
value. PPO trains the actor on the return. The gate, the paper's prior network, is a classifier of whether
the influence exceeds a percentile, and is trained by `CausalInfluenceLoss`.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from reticent.agents.gates import link_scores
from reticent.agents.layers import RELU_GAIN, Linear, to_float32
from reticent.agents.policy import PolicyOutput
from reticent.agents.routers import AbstractRouter, EdgeValues, Own, Ports, Route
from reticent.agents.stage import Cue
from reticent.config.method_settings import I2cSettings
from reticent.graph import Graph
from reticent.learning.batch import Batch
from reticent.learning.recipe import AbstractAuxiliary, ParamGroup, PolicyReplay, Recipe
from reticent.methods.kit import Kit
from reticent.ops import safe_divide, softplus

EPSILON = 1e-12
INITIAL_GATE_SCORE = 1.0
FACTOR_RANK = 16
FACTOR_INIT_GAIN = 0.2
INITIAL_THRESHOLD = -14.0
THRESHOLD_SCALE = 30.0
"""The scale of the threshold parameter. Log influence changes far more in training than a weight does."""


class PriorGate(AbstractRouter):
    """Requests from the peers whose score is positive. The scores learn from labels, not from reward.

    Attributes:
        score_layer: Maps an agent's features to the coefficients of its edge scores.
    """

    score_layer: Linear

    def route(self, features: Own, ports: Ports, cue: Cue, noise: Array, draw: Array | None) -> Route:
        scores = link_scores(self.score_layer, features, ports)
        edge_mask = (scores > 0).astype(float) * ports.live if draw is None else draw
        return Route(edge_mask, edge_mask, draw=edge_mask, scores=scores)


def compute_influence(q_values: Float[Array, "action peer_action ..."]) -> Float[Array, "peer_action ..."]:
    """Compute KL(P(a_i) || P(a_i | a_j)) for each peer action a_j, where P = softmax(`q_values`)."""
    joint = jnp.exp(q_values - q_values.max((0, 1)))
    marginal = joint.sum(1, keepdims=True) / joint.sum((0, 1))
    conditional = (joint + EPSILON) / (joint.sum(0) + EPSILON)
    # With r = conditional / marginal, the KL also equals sum(p * (r - 1 - log r)), which is precise near 1.
    log_ratio = jnp.log(conditional / (marginal + EPSILON))
    return (marginal * (jnp.expm1(log_ratio) - log_ratio)).sum(0)


class CausalInfluenceLoss(AbstractAuxiliary):
    """The sum of a joint action critic's loss, the influence threshold's loss and the gate loss.

    The critic fits agent i's advantage as b(o_i, a_i) + the sum over peers j of u(o_i, a_i) . v(o_j, a_j).
    This factorization gives every pair of actions of every pair of agents in one product.

    Attributes:
        encoder: The critic's hidden layer.
        factor_layer: The critic's output layer: b, u and v for each action.
        threshold: The learned percentile of log influence, before `THRESHOLD_SCALE` and `INITIAL_THRESHOLD`.
        graph: The task's graph.
        action_count: The number of discrete actions.
        percentile: The percentile of influence, from 0 to 100, above which the label is to request.
    """

    encoder: Linear
    factor_layer: Linear
    threshold: Float[Array, ""]
    graph: Graph = eqx.field(static=True)
    action_count: int = eqx.field(static=True)
    percentile: float = eqx.field(static=True)

    def __call__(
        self, policy_output: PolicyOutput, batch: Batch, replay: PolicyReplay
    ) -> Float[Array, "time env agent"]:
        graph, action_count = self.graph, self.action_count
        peer_mask = graph.gather_reverse_edges(graph.get_active_edges(batch.actor_input.active_mask))

        # The leading axis of the factors and of the one-hot actions is the action.
        factors = self.factor_layer(jax.nn.relu(self.encoder(batch.actor_input.observation)))
        factors = jnp.stack(jnp.split(factors, action_count, axis=-1))
        action_one_hot = jax.nn.one_hot(batch.action, action_count, axis=0)[..., None]
        base_values = factors[..., 0]
        agent_factors, peer_factors = jnp.split(factors[..., 1:], 2, axis=-1)
        peer_factors = graph.gather_reverse_edges(peer_factors[..., None, :], axis=-3)
        peer_one_hot = graph.gather_reverse_edges(action_one_hot)

        # The value of each of the agent's actions, given the actions that its peers took.
        taken_peer_factors = (peer_one_hot[..., None] * peer_factors).sum(0)
        summed_peer_factors = jnp.einsum("...s,...sr->...r", peer_mask.astype(float), taken_peer_factors)
        q_values = base_values + (agent_factors * summed_peer_factors).sum(-1)
        critic_error = (action_one_hot[..., 0] * q_values).sum(0) - batch.advantage

        # The same for each action of one peer, with the other peers' actions fixed.
        pair_terms = jax.lax.stop_gradient(jnp.einsum("a...r,b...sr->ab...s", agent_factors, peer_factors))
        other_terms = jax.lax.stop_gradient(q_values)[..., None] - (peer_one_hot * pair_terms).sum(1)
        # Flatten all edges into one axis, since a CPU is slow on a short last axis.
        joint_q_values = (other_terms[:, None] + pair_terms).reshape(action_count, action_count, -1)
        influence = compute_influence(jax.lax.optimization_barrier(joint_q_values)).reshape(other_terms.shape)
        log_influence = jnp.log((peer_one_hot * influence).sum(0) + EPSILON)

        scores = policy_output.exchange_outputs[0].route.scores
        assert scores is not None
        edge_loss = self._compute_edge_loss(log_influence, scores)
        return critic_error**2 + safe_divide((peer_mask * edge_loss).sum(-1), peer_mask.sum(-1))

    def _compute_edge_loss(self, log_influence: EdgeValues, scores: EdgeValues) -> EdgeValues:
        """Compute the threshold's quantile regression loss plus the gate's binary cross-entropy."""
        quantile = self.percentile / 100
        excess = log_influence - (INITIAL_THRESHOLD + THRESHOLD_SCALE * self.threshold)
        quantile_loss = jnp.maximum(quantile * excess, (quantile - 1) * excess) / THRESHOLD_SCALE
        # The classes are balanced only if requests are the minority, so that an uncertain gate requests.
        negative_weight = min(1, (1 - quantile) / quantile)
        gate_loss = jnp.where(excess > 0, softplus(-scores), negative_weight * softplus(scores))
        return quantile_loss + gate_loss


def build_i2c(kit: Kit, settings: I2cSettings) -> Recipe:
    """Build `i2c`. The joint action critic has its own optimizer."""
    kit.require_fixed_graph("i2c")
    gate = PriorGate(kit.link_scores(INITIAL_GATE_SCORE))
    exchange = kit.make_observation_exchange(gate, kit.observation_size, settings, initiator="receiver")
    hidden_size = kit.training.critic_hidden
    factor_count = kit.action_space.size * (1 + 2 * FACTOR_RANK)
    influence_loss = CausalInfluenceLoss(
        encoder=kit.shared_initializer.make_linear(kit.observation_size, hidden_size, RELU_GAIN),
        factor_layer=kit.shared_initializer.make_linear(hidden_size, factor_count, FACTOR_INIT_GAIN),
        threshold=to_float32(0.0),
        graph=kit.graph,
        action_count=kit.action_space.size,
        percentile=settings.percentile,
    )
    networks = kit.networks(kit.policy(exchange), influence=influence_loss)
    return Recipe(networks, groups=(ParamGroup(lambda networks: networks.auxiliaries),))
