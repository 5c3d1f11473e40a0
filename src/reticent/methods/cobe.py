"""COBE (Lin, Zhang and Zeng 2026): learned links, aligned with the knee of the value-usage Pareto front.

    loss = PPO's loss + (expected usage - usage at the knee)^2 + 0.05 * action prediction loss

`cobe-literal` estimates the front from each minibatch's steps, as published. `cobe` estimates it from
environments that run at fixed usage levels. `cobe_front.py` computes the front and its knee, and
`cobe_objectives.py` the alignment loss. `docs/methods/cobe.md` gives each departure and its evidence.
"""

import dataclasses
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy.special import logit

from reticent.agents.budget import project_out_cost_gradient
from reticent.agents.exchange import Exchange
from reticent.agents.gates import (
    AbstractBudgetGate,
    GumbelSigmoidGate,
    force_budget_extremes,
    link_scores,
    sample_annealed_edges,
)
from reticent.agents.heads import ActionHead
from reticent.agents.layers import Linear, to_float32
from reticent.agents.policy import Policy, PolicyOutput
from reticent.agents.recurrent_gate import RecurrentGateExchange
from reticent.agents.routers import Own, Ports, Route
from reticent.agents.stage import Cue
from reticent.config.method_settings import (
    CobeSettings,
    LiteralCobeSettings,
    PenaltySettings,
    ProbingSettings,
)
from reticent.learning.batch import Batch
from reticent.learning.recipe import AbstractAuxiliary, Networks, PolicyReplay, Recipe
from reticent.methods.cobe_objectives import (
    LEVEL_COUNT,
    FixedUsagePenalty,
    PerStepKneeObjective,
    ProbedKneeObjective,
    TargetSelector,
    select_by_rank,
    select_knee,
)
from reticent.methods.exchange_builder import MESSAGE_INIT_GAIN
from reticent.methods.kit import GATE_PARAM_GROUP, Kit

SCORE_BOUND = 6.0
"""Bounds the gate's scores, so that the logit bias can always open or close an edge."""
ACTION_PREDICTION_COEF = 0.05


class StraightThroughBudgetGate(AbstractBudgetGate):
    """A budget-conditioned gate whose scores learn from reward, through a straight-through Gumbel-sigmoid.

    `edge_probs` has a gradient only for the budget, so the alignment loss trains the budget alone.

    Attributes:
        score_layer: Maps an agent's features to the coefficients of its edge scores.
        projects_cost_gradient: Whether the change in usage is projected out of the scores' gradient.
        entropy_bonus: Whether the gate's entropy is part of PPO's entropy bonus.
    """

    score_layer: Linear
    projects_cost_gradient: bool = eqx.field(static=True)
    entropy_bonus: bool = eqx.field(static=True)

    def route(self, features: Own, ports: Ports, cue: Cue, noise: Array, draw: Array) -> Route:
        scores = SCORE_BOUND * jnp.tanh(link_scores(self.score_layer, features, ports) / SCORE_BOUND)
        scores = ports.pool_scores(scores, "mean")
        logit_bias = self.compute_logit_bias(cue)
        edge_probs = jax.nn.sigmoid(jax.lax.stop_gradient(scores) + logit_bias) * ports.live
        logits = scores + jax.lax.stop_gradient(logit_bias)
        if self.projects_cost_gradient:
            cost_grad = jax.lax.stop_gradient(edge_probs * (1 - edge_probs))
            logits = project_out_cost_gradient(logits, cost_grad, 1.0)
        route = sample_annealed_edges(logits, ports, cue, noise)
        entropy = route.entropy if self.entropy_bonus else jnp.zeros(())
        return Route(force_budget_extremes(route.edge_mask, cue), edge_probs, entropy=entropy)


class ActionPredictionLoss(AbstractAuxiliary):
    """The negative log-likelihood of the sender's action given its message (COBE's intention loss).

    Attributes:
        action_head: A linear map from a payload to a distribution over actions.
    """

    action_head: ActionHead

    def __call__(
        self, policy_output: PolicyOutput, batch: Batch, replay: PolicyReplay
    ) -> Float[Array, "time env agent"]:
        mean_payload = policy_output.exchange_outputs[0].payload.mean(-2)
        prediction = self.action_head(mean_payload, batch.actor_input.action_mask)
        return -ACTION_PREDICTION_COEF * prediction.log_prob(batch.action)


def build_cobe(kit: Kit, settings: CobeSettings) -> Recipe:
    """Build `cobe`, whose target is the knee of the probed front."""
    return _build_probed(kit, settings, partial(select_knee, criterion=settings.knee, margin=settings.margin))


def build_cobe_min(kit: Kit, settings: ProbingSettings) -> Recipe:
    """Build `cobe-min`, whose target is the probed front's point of lowest usage."""
    return _build_probed(kit, settings, partial(select_by_rank, quantile=0.0))


def build_cobe_median(kit: Kit, settings: ProbingSettings) -> Recipe:
    """Build `cobe-median`, whose target is the probed front's point of median usage."""
    return _build_probed(kit, settings, partial(select_by_rank, quantile=0.5))


def build_cobe_max(kit: Kit, settings: ProbingSettings) -> Recipe:
    """Build `cobe-max`, whose target is the probed front's point of highest usage."""
    return _build_probed(kit, settings, partial(select_by_rank, quantile=1.0))


def build_cobe_literal(kit: Kit, settings: LiteralCobeSettings) -> Recipe:
    """Build `cobe-literal`, with the published objective."""
    networks = _make_gumbel_networks(kit, settings, entropy_bonus=True)
    return Recipe(networks, PerStepKneeObjective(kit.training.minibatches))


def build_penalty(kit: Kit, settings: PenaltySettings) -> Recipe:
    """Build `penalty`: the networks of `cobe-literal`, with a fixed penalty on usage."""
    networks = _make_gumbel_networks(kit, settings, entropy_bonus=False)
    return Recipe(networks, FixedUsagePenalty(kit.training.minibatches, settings.penalty))


def _build_probed(kit: Kit, settings: ProbingSettings, select_target: TargetSelector) -> Recipe:
    gate = StraightThroughBudgetGate(
        logit_offsets=to_float32(np.zeros(LEVEL_COUNT)),
        level_exponent=1.0,
        score_layer=kit.link_scores(),
        projects_cost_gradient=settings.centred,
        entropy_bonus=settings.gate_entropy,
    )
    exchange = kit.exchange(gate, settings, settings.reader)
    # Not with attention, whose protocols are harder to find from a small gain.
    if kit.training.learner_version > 1 and settings.reader == "mean":
        message_weight = to_float32(MESSAGE_INIT_GAIN * np.asarray(exchange.message_weight))
        exchange = dataclasses.replace(exchange, message_weight=message_weight)
    policy = _make_policy(kit, settings, exchange, budget=settings.start, sees_budget=True)
    objective = ProbedKneeObjective(
        minibatch_count=kit.training.minibatches,
        select_target=select_target,
        normalizes_by_level=settings.balanced,
        anneals_target=settings.optimistic,
    )
    return Recipe(_make_networks(kit, policy), objective, (GATE_PARAM_GROUP,))


def _make_gumbel_networks(kit: Kit, settings: LiteralCobeSettings, *, entropy_bonus: bool) -> Networks:
    """Return the networks with a `GumbelSigmoidGate` whose initial usage is `settings.start`."""
    gate = GumbelSigmoidGate(kit.link_scores(logit(settings.start)), entropy_bonus)
    return _make_networks(kit, _make_policy(kit, settings, kit.exchange(gate, settings, settings.reader)))


def _make_policy(
    kit: Kit,
    settings: LiteralCobeSettings,
    exchange: Exchange,
    budget: float = 1.0,
    sees_budget: bool = False,
) -> Policy:
    gru = kit.make_gru() if settings.gate_memory else None
    stage = exchange if gru is None else RecurrentGateExchange(exchange, gru)
    return kit.policy(stage, budget=budget, sees_budget=sees_budget, append_gru=gru is None)


def _make_networks(kit: Kit, policy: Policy) -> Networks:
    """Add to `policy` the action prediction loss, and a critic that also reads the aggregated inboxes."""
    exchange = policy.exchanges[0]
    action_head = ActionHead(exchange.message_encoder.payload_size, kit.action_space, kit.initializer)
    aggregate_size = exchange.message_weight.shape[-2]
    # The keyword is stored in checkpoints, and `metrics.csv` logs this loss as `intention_loss`.
    return kit.networks(policy, aggregate_size, intention=ActionPredictionLoss(action_head))
