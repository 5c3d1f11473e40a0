"""The dial's gate losses. Each trains an edge's score s_e to predict what a message on it is worth.

Reward cannot train this: its gradient vanishes where the receiver's policy is confident and wrong. Both
losses compare the policy of receiver i under the edge mask m with its policy on all edges,

    kl_gap_i(m) = KL(pi_i(. | all edges open) || pi_i(. | m)),

and are binary_cross_entropy(sigmoid(s_e - 4), label_e) + 0.01 kl_gap_i(m). The all-edges policy and the
labels are targets, with no gradient.
"""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from reticent.agents.exchange import Exchange, ExchangeOutput, map_exchanges
from reticent.agents.heads import ActionDistribution, DiagonalGaussian, compute_kl
from reticent.agents.history_exchange import PeerHistoryExchange
from reticent.agents.min_gru import InboxFeedback
from reticent.agents.policy import PolicyNoise, PolicyOutput
from reticent.agents.routers import EdgeValues, Ports
from reticent.agents.stage import ActorInput
from reticent.channel.messages import Messages
from reticent.graph import Graph
from reticent.learning.batch import Batch
from reticent.learning.recipe import AbstractAuxiliary, PolicyReplay
from reticent.learning.step_sample import StepSample
from reticent.ops import binary_cross_entropy

AgentValues = Float[Array, "time env agent"]

PRIOR_LOGIT = -4.0
"""The logit of the predicted label at a score of 0."""
MIN_ATTRIBUTION = 1e-4
"""Bounds the scores of useless edges from below. Otherwise they, and the offsets with them, would diverge."""
MIN_GAIN = 1e-5
"""Likewise, for the labels of `EdgeFlipGateLoss`."""
LATER_GAIN_DISCOUNT = 0.8
UNLIMITED_SECONDS = 1e12
STEP_STRIDE = 4
"""`EdgeFlipGateLoss` labels one step in this many. Labelling all would take a third of the training time."""
DISTILLATION_COEF = 0.01
"""The coefficient of the KL gap in the actor's loss, which trains the actor to act well on few messages."""


class CounterfactualGateLoss(AbstractAuxiliary):
    """The loss without a cache. A closed edge's label is the part of the gap that it removes, to first order:

        label_e = clip(-d/dm_e sum_i log(1 + kl_gap_i), 1e-4, 1).

    The policy's first stage must hold its only exchange, with a `RankingGate`.

    Attributes:
        graph: The task's graph.
    """

    graph: Graph = eqx.field(static=True)

    def __call__(self, policy_output: PolicyOutput, batch: Batch, replay: PolicyReplay) -> AgentValues:
        route = policy_output.exchange_outputs[0].route
        assert route.scores is not None
        active_mask = batch.actor_input.active_mask
        target_replay = dataclasses.replace(replay, policy=map_exchanges(_remove_collisions, replay.policy))
        target_actions = jax.lax.stop_gradient(
            target_replay.with_edge_mask(jnp.ones_like(route.edge_mask)).actions
        )

        def sum_log_kl_gaps(mask: EdgeValues) -> Float[Array, ""]:
            kl_gap = compute_kl(target_actions, replay.with_edge_mask(mask).actions)
            return (jnp.log1p(kl_gap) * active_mask).sum()

        mask_grad = jax.lax.stop_gradient(jax.grad(sum_log_kl_gaps)(route.edge_mask))
        attribution = jnp.clip(-mask_grad, MIN_ATTRIBUTION, 1)
        cross_entropy = binary_cross_entropy(PRIOR_LOGIT + route.scores, attribution)
        closed_mask = Ports.from_input(self.graph, batch.actor_input).live * (1 - route.edge_mask)
        gate_loss = (closed_mask * cross_entropy).sum(-1)
        return gate_loss + DISTILLATION_COEF * compute_kl(target_actions, policy_output.actions)


class EdgeFlipGateLoss(AbstractAuxiliary):
    """The loss with a cache. In a sample of the steps, each receiver i flips one random incoming edge e:

        gain_e       = max(log(1 + kl_gap_i(e closed)) - log(1 + kl_gap_i(e open)), 0)
        later_gain_e = sum over i's outgoing edges f of max(next_label_f(e open) - next_label_f(e closed), 0)
        label_e      = clip(gain_e + 0.8 later_gain_e, 1e-5, 1).

    A closed edge leaves its cached message in place, so a repetition is worth nothing. `next_label` is the
    gate's own prediction in the next step, as in a temporal-difference target. It values a message that the
    receiver will relay, and a request that it will answer.

    The policy's first stage must hold its only exchange, with a cache and a `RankingGate`.

    Attributes:
        graph: The task's graph.
        delay: The channel's latency.
    """

    graph: Graph = eqx.field(static=True)
    delay: int = eqx.field(static=True)

    def __call__(self, policy_output: PolicyOutput, batch: Batch, replay: PolicyReplay) -> AgentValues:
        [exchange], [outputs] = replay.policy.exchanges, policy_output.exchange_outputs
        # The router's noise is indexed by sender. As noise for receivers, it is independent of their inboxes.
        noise = batch.noise.stages[0].router
        # A recurrent stage after the exchange needs every step.
        steps = StepSample.create(noise[..., 0, 0], 1 if replay.policy.stages[1:] else STEP_STRIDE)
        output, actions, step_batch = steps.select((outputs, policy_output.actions, batch))
        features, cached, arrival_mask = output.features, output.cached, output.inbox.mask
        assert features is not None and cached is not None

        graph = self.graph.with_neighbors(step_batch.actor_input.neighbors)
        active_edges = graph.get_active_edges(step_batch.actor_input.active_mask).astype(float)
        outbox = Messages(exchange.reconstruct_payload(output.payload), active_edges)
        available = dataclasses.replace(exchange.channel, graph=graph).transmit(outbox)
        if self.delay:
            available = available.overwrite(output.inbox)

        def replace_inbox(mask: EdgeValues) -> tuple[ExchangeOutput, ActionDistribution]:
            inbox = Messages(available.payload, mask)
            aggregated = exchange.aggregator(features, cached.overwrite(inbox))
            step_replay = dataclasses.replace(replay, batch=step_batch)
            new_actions = step_replay.compute_actions(exchange.combine(features, aggregated))
            new_output = dataclasses.replace(output, inbox=inbox, aggregated=aggregated)
            return jax.lax.stop_gradient((new_output, new_actions))

        flip_mask = _select_random_edge(available.mask, steps.select(noise))
        _, target_actions = replace_inbox(available.mask)
        flipped_output, flipped_actions = replace_inbox(jnp.abs(arrival_mask - flip_mask))
        if isinstance(actions, DiagonalGaussian):  # Distillation would otherwise widen the distribution.
            actions = dataclasses.replace(actions, log_std=jax.lax.stop_gradient(actions.log_std))
        kl_gap = compute_kl(target_actions, actions)
        # 1 if the flip opens the edge, and -1 if it closes it.
        direction = (flip_mask * (1 - 2 * arrival_mask)).sum(-1)
        gain = direction * (jnp.log1p(kl_gap) - jnp.log1p(compute_kl(target_actions, flipped_actions)))
        next_labels = [predict_next_labels(replay, steps, each) for each in (output, flipped_output)]
        later_gain = jax.nn.relu(direction[..., None] * (next_labels[1] - next_labels[0])).sum(-1)
        label = jnp.clip(jax.nn.relu(gain) + LATER_GAIN_DISCOUNT * later_gain, MIN_GAIN, 1)

        # A label belongs to the sender, in the step in which it sent the message.
        send_steps = steps.shift(-self.delay)
        send_output, send_input = send_steps.select((outputs, batch.actor_input))
        ports = Ports.from_input(self.graph, send_input, send_output.peer_history)
        # Recomputed, so that the steps outside the sample need no scores.
        scores = exchange.router.score_layer(send_output.features, ports)  # type: ignore[attr-defined]
        scores = (graph.gather_reverse_edges(scores) * flip_mask).sum(-1)
        cross_entropy = binary_cross_entropy(PRIOR_LOGIT + scores, jax.lax.stop_gradient(label))
        label_mask = flip_mask.sum(-1) * send_steps.valid_mask[..., None]
        return steps.scatter(label_mask * cross_entropy + DISTILLATION_COEF * kl_gap)


def predict_next_labels(replay: PolicyReplay, steps: StepSample, output: ExchangeOutput) -> EdgeValues:
    """Return the labels that the gates predict one step after `steps`, if those had ended in `output`."""
    policy, stage, next_steps = replay.policy, replay.policy.stages[0], steps.shift(1)
    assert isinstance(stage, InboxFeedback | PeerHistoryExchange)
    actor_input, noise = next_steps.select((replay.batch.actor_input, replay.batch.noise))

    def predict_step(step_output: ExchangeOutput, step_inputs: tuple[ActorInput, PolicyNoise]) -> EdgeValues:
        step_input, step_noise = jax.tree.map(lambda leaf: leaf[None], step_inputs)
        state = stage.rebuild_state(step_output), *replay.initial_state[1:]
        route = policy(state, step_input, replay.cue, step_noise)[1].exchange_outputs[0].route
        assert route.scores is not None
        active_edges = Ports.from_input(policy.exchanges[0].channel.graph, step_input).live
        return (jax.nn.sigmoid(PRIOR_LOGIT + route.scores) * active_edges)[0]

    axes = jax.tree.map(lambda leaf: 0 if jnp.ndim(leaf) else None, output)
    labels = jax.vmap(predict_step, (axes, 0))(output, (actor_input, noise))
    return jax.lax.stop_gradient(labels * next_steps.valid_mask[..., None, None])


def _remove_collisions(exchange: Exchange) -> Exchange:
    """Give any radio unlimited time. On a busy one, opening all edges would inform receivers less."""
    radio = exchange.channel.radio and dataclasses.replace(
        exchange.channel.radio, step_seconds=UNLIMITED_SECONDS
    )
    return dataclasses.replace(exchange, channel=dataclasses.replace(exchange.channel, radio=radio))


def _select_random_edge(mask: EdgeValues, noise: EdgeValues) -> EdgeValues:
    """Return the one-hot mask of the edge in `mask` with the largest `noise`, or zeros if there is none."""
    masked_noise = jnp.where(mask > 0, noise, -jnp.inf)
    return mask * (masked_noise == masked_noise.max(-1, keepdims=True))
