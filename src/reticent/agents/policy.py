"""The decentralised policy (actor): an observation encoder, a sequence of stages, and an action head."""

import dataclasses
from typing import Any, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree
from scipy.special import logit

from reticent.agents.budget import AbstractBudgetConditioned
from reticent.agents.encoders import StructuredEncoder
from reticent.agents.exchange import Exchange, ExchangeOutput
from reticent.agents.heads import ActionHead, Categorical, DiagonalGaussian
from reticent.agents.identity import AgentEmbedding
from reticent.agents.layers import Linear, to_float32
from reticent.agents.normalization import RunningMeanStd
from reticent.agents.routers import RangeOutput
from reticent.agents.stage import AbstractStage, ActorInput, Cue
from reticent.channel.messages import quantize
from reticent.channel.meter import CommCost
from reticent.channel.radio import RadioStats
from reticent.tasks.base import MaskedView

OBSERVATION_CLIP = 10.0
"""Normalised observations are clipped to this many standard deviations."""
MAX_BUDGET_LOGIT = 200.0
"""A finite logit whose sigmoid is exactly 1, and whose negative gives exactly 0."""

PolicyState = tuple[PyTree, ...]
"""The recurrent state of each stage, such as a GRU's hidden state or a channel's delay queue."""

StageSamples = tuple[PyTree, ...]
"""Each stage's sampled communication decisions. A rollout stores them, and the loss replays them."""


class PolicyNoise(eqx.Module):
    """All random numbers that a policy uses. Given these, it is deterministic.

    Attributes:
        stages: The noise of each stage.
        action: Gumbel noise for discrete actions, or standard normal noise for continuous ones.
    """

    stages: tuple[PyTree, ...]
    action: Float[Array, "... agent action"]


class MessageEmbeddings(eqx.Module):
    """Each agent's aggregated inboxes, concatenated over exchanges, as an input for critics.

    Attributes:
        aggregated: The inboxes of this step.
        previous_aggregated: Those of the previous step, for exchanges whose router depends on them.
    """

    aggregated: Float[Array, "... agent value"]
    previous_aggregated: Float[Array, "... agent value"]

    def shift_one_step(self) -> "MessageEmbeddings":
        """Return the next step's embeddings before its exchanges: `aggregated` stands in for both."""
        # The size is 0 if the method does not use the previous step's messages.
        previous_size = self.previous_aggregated.shape[-1]
        return MessageEmbeddings(self.aggregated, self.aggregated[..., :previous_size])


class PolicyOutput(eqx.Module):
    """The result of running a policy over a sequence of steps.

    Attributes:
        actions: The action distribution of each agent.
        stage_outputs: For each stage, the outputs of its exchanges, or None if it does not communicate.
    """

    actions: Categorical | DiagonalGaussian
    stage_outputs: tuple[ExchangeOutput | tuple[ExchangeOutput, ...] | None, ...]

    @property
    def exchange_outputs(self) -> list[ExchangeOutput]:
        """The output of every exchange, in execution order."""
        return jax.tree.leaves(self.stage_outputs, is_leaf=_is_exchange_output)

    @property
    def samples(self) -> StageSamples:
        """The routers' samples, with the structure of `stage_outputs`."""
        return jax.tree.map(lambda output: output.route.draw, self.stage_outputs, is_leaf=_is_exchange_output)

    @property
    def range_output(self) -> RangeOutput | None:
        """The communication ranges, or None if the policy does not choose ranges."""
        return self.exchange_outputs[0].route.range_output if self.exchange_outputs else None

    def log_prob(self, action: Array) -> Float[Array, "time env agent"]:
        """Return the joint log-probability of `action` and the routers' samples."""
        router_log_probs = [output.route.log_prob for output in self.exchange_outputs]
        return sum(router_log_probs, start=self.actions.log_prob(action))

    def entropy(self) -> Float[Array, "time env agent"]:
        """Return the entropy of the action distribution plus that of the routers."""
        router_entropies = [output.route.entropy for output in self.exchange_outputs]
        return sum(router_entropies, start=self.actions.entropy())

    def charge(self) -> CommCost:
        """Return the communication cost of each step: messages and bits, summed over exchanges."""
        zeros = self._make_step_zeros()
        return sum((output.comm_cost for output in self.exchange_outputs), start=CommCost(zeros, zeros))

    def get_message_counts(self) -> dict[str, Float[Array, "time env"]]:
        """Return the numbers of messages sent, delivered and withheld. Empty if there is no exchange."""
        return _sum_by_name([output.message_counts for output in self.exchange_outputs])

    def get_radio_stats(self) -> RadioStats:
        """Return the radio's readings, summed over exchanges. Empty on links."""
        return _sum_by_name([output.radio_stats for output in self.exchange_outputs])

    def count_paper_messages(self) -> Float[Array, "time env"] | None:
        """Count only the messages that the method's paper counts. None if it counts all of them."""
        counts = [output.comm_cost.messages for output in self.exchange_outputs if output.declared]
        if len(counts) == len(self.exchange_outputs):
            return None
        return sum(counts, start=self._make_step_zeros())

    def count_expected_messages(self) -> Float[Array, "time env"]:
        """Return the expected number of messages, or on a radio of frames."""
        counts = [output.send_probs.sum((-2, -1)) for output in self.exchange_outputs]
        return sum(counts, start=self._make_step_zeros())

    def compute_message_variance(self) -> Float[Array, "time env"]:
        """Return the variance of that number, which is also its derivative by an offset on all logits."""
        edge_probs = [output.send_probs for output in self.exchange_outputs]
        return sum(
            ((probs * (1 - probs)).sum((-2, -1)) for probs in edge_probs), start=self._make_step_zeros()
        )

    def get_message_embeddings(self) -> MessageEmbeddings:
        """Concatenate the aggregated inboxes of all exchanges."""
        empty = jnp.zeros((*self._batch_shape, 0))
        current = [output.aggregated for output in self.exchange_outputs]
        previous = [
            output.previous_aggregated
            for output in self.exchange_outputs
            if output.previous_aggregated is not None
        ]
        return MessageEmbeddings(
            jnp.concatenate([empty, *current], axis=-1), jnp.concatenate([empty, *previous], axis=-1)
        )

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        """The shape `[time, env, agent]`."""
        return jax.tree.leaves(self.actions)[0].shape[:-1]

    def _make_step_zeros(self) -> Float[Array, "time env"]:
        return jnp.zeros(self._batch_shape[:-1])


class Policy(eqx.Module):
    """The actors of all agents. They share information only through the exchanges among `stages`.

    Attributes:
        observation_stats: Running statistics for observation normalisation, or None if it is off.
        encoder: Maps an observation to features.
        stages: Exchanges, dense layers and recurrent cells, applied in order.
        head: Maps the final features to an action distribution.
        budget_logit: The logit of the default communication budget, as a fraction of `full_cost`.
        budget_embedding: If set, the policy is budget-conditioned: that fraction is an input of the encoder.
        full_cost: The maximum cost: the usage or range cost of unrestricted communication.
        agent_embedding: If set, the agent's index is an input of the encoder.
        link_stats: Running statistics of the edge features, if they are normalised.
        hint_stats: Those of the critics' privileged features.
    """

    observation_stats: RunningMeanStd | None
    encoder: Linear | StructuredEncoder
    stages: tuple[AbstractStage, ...]
    head: ActionHead
    budget_logit: Float[Array, ""]
    budget_embedding: Float[Array, "*agent 1 hidden"] | None = None
    full_cost: float = eqx.field(static=True, default=1.0)
    agent_embedding: AgentEmbedding | None = None
    link_stats: RunningMeanStd | None = None
    hint_stats: RunningMeanStd | None = None

    @property
    def budget(self) -> Float[Array, ""]:
        """The default budget, as a fraction of `full_cost`."""
        return jax.nn.sigmoid(self.budget_logit)

    def with_budget(self, budget: float) -> "Policy":
        """Return the policy with the default `budget`: a usage or a range cost, clipped to `full_cost`."""
        fraction = 1.0 if budget >= self.full_cost else budget / self.full_cost
        budget_logit = np.clip(logit(fraction), -MAX_BUDGET_LOGIT, MAX_BUDGET_LOGIT)
        return dataclasses.replace(self, budget_logit=to_float32(budget_logit))

    @property
    def exchanges(self) -> list[Exchange]:
        """Every exchange, including those nested in other stages."""
        nodes = jax.tree.leaves(self.stages, is_leaf=lambda node: isinstance(node, Exchange))
        return [node for node in nodes if isinstance(node, Exchange)]

    @property
    def has_budget_gate(self) -> bool:
        """Whether the first exchange's links follow from logit offsets, which can be recalibrated."""
        return any(isinstance(exchange.router, AbstractBudgetConditioned) for exchange in self.exchanges[:1])

    def list_transmissions(self, output: PolicyOutput) -> tuple[tuple[Array, Array], ...]:
        """Return the payloads of each exchange in `output` as they are sent, and its `sent_counts`."""
        return tuple(
            (quantize(each.payload, exchange.channel.precision), cast(Array, each.sent_counts))
            for exchange, each in zip(self.exchanges, output.exchange_outputs, strict=True)
        )

    def start(self, envs: int, agents: int) -> PolicyState:
        """Return the initial recurrent state for `envs` environments of `agents` agents each."""
        return tuple(stage.init_state(envs, agents) for stage in self.stages)

    def noise(self, key: PRNGKeyArray, steps: int, agents: int) -> PolicyNoise:
        """Sample from `key` one environment's noise for `steps` steps and `agents` agents."""
        action_key, *stage_keys = jax.random.split(key, 1 + len(self.stages))
        stage_noise = tuple(
            stage.sample_noise(stage_key, steps)
            for stage, stage_key in zip(self.stages, stage_keys, strict=True)
        )
        return PolicyNoise(stage_noise, self.head.sample_noise(action_key, (steps, agents)))

    def perceive(self, view: MaskedView) -> ActorInput:
        """Preprocess `view` for the actors: normalise the observations, and drop critic-only features."""
        return ActorInput(
            observation=_standardize(self.observation_stats, view.observation, _get_observation_mask(view)),
            active_mask=view.present,
            is_first=view.arrived,
            action_mask=view.legal,
            edge_features=view.links
            if self.link_stats is None
            else _standardize(self.link_stats, view.links, self._get_edge_mask(view)),
            hops=view.hops,
            neighbors=view.neighbors,
            distances=view.distances,
        )

    def update_observation_stats(self, view: MaskedView) -> "Policy":
        """Return the policy with the data of `view` merged into the running statistics that it has."""
        stats: dict[str, Any] = {}
        if self.observation_stats is not None:
            merged = self.observation_stats.update(view.observation, _get_observation_mask(view))
            stats["observation_stats"] = (
                self.encoder.share_statistics(merged)
                if isinstance(self.encoder, StructuredEncoder)
                else merged
            )
        if self.link_stats is not None:
            stats["link_stats"] = self.link_stats.update(view.links, self._get_edge_mask(view))
        if self.hint_stats is not None:
            stats["hint_stats"] = self.hint_stats.update(view.hints, view.present[..., None])
        return dataclasses.replace(self, **stats)

    def normalize_hints(self, view: MaskedView) -> MaskedView:
        """Return `view` with its privileged features as critics receive them."""
        return dataclasses.replace(
            view, hints=_standardize(self.hint_stats, view.hints, view.present[..., None])
        )

    def _get_edge_mask(self, view: MaskedView) -> Bool[Array, "... agent slot 1"]:
        graph = self.exchanges[0].channel.graph.with_neighbors(view.neighbors)
        return graph.get_active_edges(view.present)[..., None]

    def __call__(
        self,
        state: PolicyState,
        actor_input: ActorInput,
        cue: Cue,
        noise: PolicyNoise,
        samples: StageSamples | None = None,
    ) -> tuple[PolicyState, PolicyOutput]:
        """Run the policy over a sequence of steps: one in a rollout, the whole rollout in the loss.

        Args:
            state: The recurrent state before the first step.
            actor_input: The result of `perceive`, with leading axes `[time, env, agent]`.
            cue: Each environment's budget, and the anneal factor.
            noise: The random numbers of these steps, with leading axes `[time, env]`.
            samples: Stored router samples to replay. If None, the routers sample from `noise`.

        Returns:
            The recurrent state after the last step, and the output of every step.
        """
        features = self._encode_observation(actor_input.observation, cue.budget)
        return self.run_stages(0, features, state, actor_input, cue, noise, samples)

    def run_stages(
        self,
        first_index: int,
        features: Array,
        state: PolicyState,
        actor_input: ActorInput,
        cue: Cue,
        noise: PolicyNoise,
        samples: StageSamples | None,
    ) -> tuple[PolicyState, PolicyOutput]:
        """Run the stages from `first_index` on `features`, and the head. The rest is as in `__call__`."""

        def sample_actions(final_features: Array) -> Array:
            return self.head(final_features, actor_input.action_mask).sample(noise.action)

        cue = dataclasses.replace(cue, sample_actions=sample_actions)
        next_state, stage_outputs = [], []
        for index in range(first_index, len(self.stages)):
            sample = None if samples is None else samples[index]
            stage_state, features, stage_output = self.stages[index](
                state[index], features, actor_input, cue, noise.stages[index], sample
            )
            next_state.append(stage_state)
            stage_outputs.append(stage_output)
        action_distribution = self.head(features, actor_input.action_mask)
        return tuple(next_state), PolicyOutput(action_distribution, tuple(stage_outputs))

    def _encode_observation(self, observation: Array, budget: Float[Array, " env"]) -> Array:
        encoded = self.encoder(observation)
        if self.budget_embedding is not None:
            centered_budget = 2 * jax.lax.stop_gradient(budget) - 1
            encoded += centered_budget[..., None, None] * self.budget_embedding[..., 0, :]
        if self.agent_embedding is not None:
            encoded += self.agent_embedding()
        return jax.nn.relu(encoded)


def _standardize(stats: RunningMeanStd | None, values: Array, mask: Array) -> Array:
    """Normalise and clip `values` by `stats`, if there are any, with zeros outside `mask`."""
    if stats is None:
        return values
    return jnp.where(mask, jnp.clip(stats.normalize(values), -OBSERVATION_CLIP, OBSERVATION_CLIP), 0)


def _sum_by_name(readings: list[dict[str, Array]]) -> dict[str, Array]:
    return jax.tree.map(lambda *values: sum(values), *readings) if readings else {}


def _is_exchange_output(node: PyTree) -> bool:
    return isinstance(node, ExchangeOutput)


def _get_observation_mask(view: MaskedView) -> Bool[Array, "... agent #feature"]:
    """Return the observation entries that belong to an active agent and are not padding."""
    active_mask = view.present[..., None]
    return active_mask if view.sensed is None else active_mask & view.sensed
