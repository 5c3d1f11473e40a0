"""Value functions, centralised (MAPPO) or local (IPPO), with PopArt normalisation.

Critics exist only in training, so they may see privileged information that actors do not.
"""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from reticent.agents.encoders import StructuredEncoder
from reticent.agents.layers import OUTPUT_INIT_GAIN, RELU_GAIN, Initializer, Linear, apply_weight, to_float32
from reticent.agents.normalization import RunningMeanStd
from reticent.agents.policy import MessageEmbeddings
from reticent.agents.stage import ActorInput
from reticent.graph import Graph
from reticent.learning.rollout import Rollout
from reticent.tasks.base import MaskedView

POPART_RATE = 0.05
POPART_INITIAL_COUNT = 1e30
"""The initial sample count under `learner_version` 1. It holds every update to `POPART_RATE`,
so that the first targets cannot shrink the standard deviation below their distance from 0."""
EXTRA_INPUT_GAIN = 0.5

RewardFn = Callable[[Rollout], Float[Array, "time env agent"]]
"""Extracts from a rollout the per-agent reward or cost whose return a critic predicts."""


class PopArt(eqx.Module):
    """A value head that predicts normalised returns (van Hasselt et al. 2016).

    Attributes:
        layer: Maps features to one normalised value.
        target_stats: Moving mean and variance of the returns.
    """

    layer: Linear
    target_stats: RunningMeanStd

    def __init__(self, hidden_size: int, initializer: Initializer, fits_first_rollout: bool = False) -> None:
        """If `fits_first_rollout`, the first returns replace the statistics, which start at variance 0."""
        self.layer = initializer.make_linear(hidden_size, 1, OUTPUT_INIT_GAIN)
        self.target_stats = RunningMeanStd.create(initial_count=POPART_INITIAL_COUNT)
        if fits_first_rollout:
            self.target_stats = RunningMeanStd(*(to_float32(0.0) for _ in range(3)))

    def __call__(self, features: Float[Array, "... hidden"]) -> Float[Array, "..."]:
        return self.layer(features)[..., 0]

    def update_statistics(self, returns: Array, mask: Bool[Array, "..."]) -> "PopArt":
        """Update the statistics from the `returns` in `mask`, preserving the denormalised predictions."""
        old_stats = self.target_stats
        new_stats = old_stats.update(returns, mask, POPART_RATE)
        layer = Linear(
            weight=self.layer.weight * old_stats.std / new_stats.std,
            bias=new_stats.normalize(old_stats.denormalize(self.layer.bias)),
        )
        return eqx.tree_at(lambda head: (head.layer, head.target_stats), self, (layer, new_stats))


def get_task_reward(rollout: Rollout) -> Float[Array, "time env agent"]:
    """Return the task's training reward from `rollout`. This is the default `RewardFn`."""
    return rollout.reward


class CriticInput(eqx.Module):
    """What critics see in addition to `ActorInput`.

    Attributes:
        privileged_features: The task's critic-only features, `View.hints`.
        budget: The environment's budget fraction, repeated for each agent.
        message_embeddings: Each agent's aggregated inboxes.
    """

    privileged_features: Float[Array, "... agent privileged_feature"]
    budget: Float[Array, "... agent 1"]
    message_embeddings: MessageEmbeddings

    @staticmethod
    def from_view(
        view: MaskedView, budget: Float[Array, " env"], message_embeddings: MessageEmbeddings
    ) -> "CriticInput":
        """Build the input for `view`, broadcasting each environment's `budget` over steps and agents."""
        agent_budget = jnp.broadcast_to(budget[:, None, None], (*view.present.shape, 1))
        return CriticInput(view.hints, agent_budget, message_embeddings)


def gather_neighbor_observations(actor_input: ActorInput, graph: Graph) -> Float[Array, "... agent feature"]:
    """Concatenate the observations in each agent's slots of `graph`. Padding and inactive agents give 0."""
    observation = jnp.where(actor_input.active_mask[..., None], actor_input.observation, 0)
    is_neighbor = (graph.hops + graph.incoming_hops > 0)[..., None]
    return (observation[..., graph.peer, :] * is_neighbor).reshape(*observation.shape[:-1], -1)


class Critic(eqx.Module):
    """A state-value function for the return of `reward_fn`.

    A centralised critic (MAPPO; Yu et al. 2022) also sees the mean-pooled features of all active agents, so
    its size does not grow with their number. Under team credit it outputs one value for the team. A local
    critic (IPPO; de Witt et al. 2020) sees one agent's inputs. It depends on other agents only through
    `message_input` and `graph`.

    Attributes:
        encoder: Encodes an agent's observation.
        extra_input_weight: Encodes the privileged features, the budget, messages and neighbors.
        pooling_layer: Transforms the mean over agents. None for a local critic.
        layer: The hidden layer.
        head: The value head.
        credit: The credit assignment: "own", "neighbourhood" or "team".
        message_input: The field of `MessageEmbeddings` that is an input, if any.
        reward_fn: The reward or cost whose return is predicted.
        budget_exponent: The power of the budget that is an input. Below 1, it separates low budgets.
        graph: The neighbors whose observations are inputs, if any.
    """

    encoder: Linear | StructuredEncoder
    extra_input_weight: Float[Array, "extra hidden"]
    pooling_layer: Linear | None
    layer: Linear
    head: PopArt
    credit: str = eqx.field(static=True)
    message_input: str | None = eqx.field(static=True)
    reward_fn: RewardFn = eqx.field(static=True)
    budget_exponent: float = eqx.field(static=True)
    graph: Graph | None = eqx.field(static=True)

    def __init__(
        self,
        observation_size: int,
        privileged_feature_size: int,
        message_size: int,
        hidden_size: int,
        initializer: Initializer,
        *,
        central: bool,
        credit: str,
        message_input: str = "aggregated",
        reward_fn: RewardFn = get_task_reward,
        fits_first_rollout: bool = False,
        budget_exponent: float = 1,
        graph: Graph | None = None,
    ) -> None:
        """Initialise the parameters.

        Args:
            observation_size: Size of one agent's observation.
            privileged_feature_size: Size of one agent's critic-only features.
            message_size: Size of the message embedding, or 0 if the critic sees none.
            hidden_size: Size of the hidden layers.
            initializer: Samples the parameters.
            central: True for a centralised critic, and False for a local one.
            credit: The credit assignment.
            message_input: "aggregated" or "previous_aggregated".
            reward_fn: The reward or cost whose return is predicted.
            fits_first_rollout: Whether PopArt's statistics start from the first returns.
            budget_exponent: The power of the budget that is an input.
            graph: The neighbors whose observations are inputs.
        """
        extra_input_size = privileged_feature_size + 1 + message_size  # The 1 is the budget.
        extra_input_size += 0 if graph is None else graph.slot_count * observation_size
        self.encoder = initializer.make_linear(observation_size, hidden_size)
        self.extra_input_weight = initializer.make_matrix(extra_input_size, hidden_size, EXTRA_INPUT_GAIN)
        self.pooling_layer = initializer.make_linear(hidden_size, hidden_size) if central else None
        self.layer = initializer.make_linear(hidden_size, hidden_size, RELU_GAIN)
        self.head = PopArt(hidden_size, initializer, fits_first_rollout)
        self.credit = credit
        self.message_input = message_input if message_size > 0 else None
        self.reward_fn = reward_fn
        self.budget_exponent = budget_exponent
        self.graph = graph

    def __call__(self, actor_input: ActorInput, critic_input: CriticInput) -> Float[Array, "... #agent"]:
        """Return the values of `actor_input` and `critic_input`, in PopArt's normalised units."""
        features = self._encode_agents(actor_input, critic_input)
        if self.pooling_layer is None:
            return self.head(jax.nn.relu(self.layer(features)))
        team_features = self.pooling_layer(features.mean(-2, keepdims=True))
        if self.credit == "team":
            return self.head(jax.nn.relu(self.layer(jax.nn.relu(team_features))))
        return self.head(jax.nn.relu(self.layer(features) + team_features))

    def shift_values(self, shift: Array) -> "Critic":
        """Return the critic with `shift` added to every denormalised value."""
        return eqx.tree_at(
            lambda node: node.head.target_stats.mean, self, replace_fn=lambda mean: mean + shift
        )

    def _encode_agents(
        self, actor_input: ActorInput, critic_input: CriticInput
    ) -> Float[Array, "... agent hidden"]:
        """Return each agent's features, which are zero for inactive agents."""
        scaled_budget = 4 * critic_input.budget**self.budget_exponent - 2  # From [0, 1] to [-2, 2].
        extra_inputs = [critic_input.privileged_features, scaled_budget]
        if self.message_input is not None:
            extra_inputs.append(getattr(critic_input.message_embeddings, self.message_input))
        if self.graph is not None:
            extra_inputs.append(gather_neighbor_observations(actor_input, self.graph))
        encoded = self.encoder(actor_input.observation)
        encoded += apply_weight(jnp.concatenate(extra_inputs, axis=-1), self.extra_input_weight)
        return jnp.where(actor_input.active_mask[..., None], jax.nn.relu(encoded), 0)
