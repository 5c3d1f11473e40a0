"""The network builder: it creates layers, exchanges, policies and critics with the sizes of one task."""

import dataclasses
from collections.abc import Callable

import equinox as eqx
from jaxtyping import Array

from reticent.agents.exchange import Exchange
from reticent.agents.gru import ResidualGRU
from reticent.agents.heads import ActionHead
from reticent.agents.history_exchange import PeerHistoryExchange
from reticent.agents.identity import AgentEmbedding
from reticent.agents.layers import RELU_GAIN, to_float32
from reticent.agents.min_gru import InboxFeedback, ResidualMinGRU
from reticent.agents.normalization import RunningMeanStd
from reticent.agents.policy import Policy
from reticent.agents.stage import AbstractStage
from reticent.learning.critics import Critic, get_task_reward
from reticent.learning.recipe import AbstractAuxiliary, Networks, ParamGroup, make_adam
from reticent.learning.rollout import Rollout
from reticent.methods.channels import share_capacity
from reticent.methods.exchange_builder import ExchangeBuilder

BUDGET_INIT_GAIN = 0.1
"""At a larger gain, each budget starts with its own features, which are learned from fewer samples."""
CACHE_LEVEL_EXPONENT = 2.0
"""With a cache, the useful budgets are lower. Budget levels are then evenly spaced in this root."""
AGENT_EMBEDDING_STD = 0.05
FEEDBACK_INIT_GAIN = 0.7
GATE_LR_MULTIPLIER = 8
"""The gates' learning rate over the actor's. Their logits must change a lot, through one small layer."""
GATE_PARAM_GROUP = ParamGroup(
    lambda networks: (networks.policy.budget_logit, networks.policy.exchanges[0].router),
    lambda learning_rate, progress: make_adam(GATE_LR_MULTIPLIER * learning_rate, progress),
)


class Kit(ExchangeBuilder):
    """Builds the networks of a method: its exchanges, and from them a policy and critics."""

    def make_gru(self) -> ResidualGRU | None:
        """Build a recurrent stage under `memory="gru"`, and otherwise return None."""
        return ResidualGRU(self.hidden_size, self.initializer) if self.training.memory == "gru" else None

    def policy(
        self, *stages: AbstractStage, budget: float = 1.0, sees_budget: bool = False, append_gru: bool = True
    ) -> Policy:
        """Build a policy: an observation encoder, `stages`, an optional recurrent cell and an action head.

        Args:
            stages: The stages, in the order in which they run.
            budget: The initial budget, as a usage or a range cost.
            sees_budget: Whether the budget is an input of the encoder.
            append_gru: Whether to append the GRU under `memory="gru"`. False if a stage contains it.
        """
        gru = self.make_gru() if append_gru else None
        if self.training.memory == "mingru":
            stages = self._prepend_min_gru(stages)
        budget_gain = BUDGET_INIT_GAIN if self.training.learner_version > 1 else 1.0
        agent_embedding = None
        if self.training.identity:
            agent_embedding = AgentEmbedding(self._make_index_table(self.hidden_size, AGENT_EMBEDDING_STD))
        observation_stats = (
            RunningMeanStd.create(self.observation_size) if self.training.standardise else None
        )
        policy = Policy(
            observation_stats=observation_stats,
            encoder=self._make_encoder(self.hidden_size, self.initializer)
            or self.initializer.make_linear(self.observation_size, self.hidden_size, RELU_GAIN),
            stages=stages if gru is None else (*stages, gru),
            head=ActionHead(self.hidden_size, self.action_space, self.initializer),
            budget_logit=to_float32(0.0),
            budget_embedding=self.initializer.make_matrix(1, self.hidden_size, budget_gain)
            if sees_budget
            else None,
            full_cost=self.full_cost,
            agent_embedding=agent_embedding,
        )
        if self.training.standardise_features:
            link_size, hint_size = (
                self.edge_feature_size * bool(policy.exchanges),
                self.privileged_feature_size,
            )
            link_stats, hint_stats = (
                RunningMeanStd.create(size) if size else None for size in (link_size, hint_size)
            )
            policy = dataclasses.replace(policy, link_stats=link_stats, hint_stats=hint_stats)
        return share_capacity(policy.with_budget(budget))

    def make_critic(
        self,
        message_size: int = 0,
        *,
        central: bool | None = None,
        credit: str | None = None,
        message_input: str = "aggregated",
        reward_fn: Callable[[Rollout], Array] = get_task_reward,
    ) -> Critic:
        """Build a critic. Its parameters are shared by all agents.

        Args:
            message_size: The size of the aggregated inbox that the critic reads. 0 reads none.
            central: Whether the critic is centralized. None uses the training settings'.
            credit: The credit assignment. None uses the training settings'.
            message_input: The field of `MessageEmbeddings` that holds that inbox.
            reward_fn: Computes the reward whose return the critic predicts.
        """
        critic = Critic(
            self.observation_size,
            self.privileged_feature_size,
            message_size,
            self.training.critic_hidden,
            self.shared_initializer,
            central=self.training.critic == "central" if central is None else central,
            credit=self.training.credit if credit is None else credit,
            message_input=message_input,
            reward_fn=reward_fn,
            fits_first_rollout=self.training.learner_version > 1,
            budget_exponent=1 / CACHE_LEVEL_EXPONENT if self.channel.inbox == "cache" else 1,
            graph=self.critic_graph,
        )
        encoder = self._make_encoder(self.training.critic_hidden, self.shared_initializer)
        return critic if encoder is None else eqx.tree_at(lambda node: node.encoder, critic, encoder)

    def networks(self, policy: Policy, message_size: int = 0, **auxiliaries: AbstractAuxiliary) -> Networks:
        """Combine a policy with a critic of the task's reward.

        Args:
            policy: The actor.
            message_size: The size of the aggregated inbox that the critic reads. 0 reads none.
            auxiliaries: Auxiliary losses, by name.
        """
        return Networks(policy, {"reward": self.make_critic(message_size)}, auxiliaries)

    def _prepend_min_gru(self, stages: tuple[AbstractStage, ...]) -> tuple[AbstractStage, ...]:
        """Put a minGRU before `stages`. It reads the previous inbox if the first is a plain exchange."""
        cell = ResidualMinGRU(self.hidden_size, self.initializer)
        first_stage = stages[0] if stages else None
        exchange = first_stage.exchange if isinstance(first_stage, PeerHistoryExchange) else first_stage
        if not isinstance(exchange, Exchange):
            return cell, *stages
        aggregate_size = exchange.message_weight.shape[-2]
        feedback_weight = self.initializer.make_matrix(aggregate_size, self.hidden_size, FEEDBACK_INIT_GAIN)
        agent_count = self.graph.agent_count
        needs_relays = bool((self.graph.hops > 0).sum() < agent_count * (agent_count - 1))
        return InboxFeedback(feedback_weight, cell, stages[0], backpropagate=needs_relays), *stages[1:]
