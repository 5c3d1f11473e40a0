"""Range policies: each agent's distribution over communication ranges, in hops."""

import abc
from typing import ClassVar

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Bool, Float
from scipy import special

from reticent.agents.heads import Categorical
from reticent.agents.layers import Linear, apply_weight
from reticent.agents.messages import Aggregate
from reticent.agents.routers import Own
from reticent.agents.stage import Cue
from reticent.channel.meter import make_range_cost_table

MAX_LOGIT_OFFSET = 7.0
OFFSET_GRID = np.linspace(-MAX_LOGIT_OFFSET, MAX_LOGIT_OFFSET, 2801)


def solve_logit_offsets(budgets: np.ndarray | float, range_count: int) -> np.ndarray:
    """Solve for the offsets at which softmax(sinh(offset) * costs) has the expected costs `budgets`.

    The sinh lets small steps in the offset span cost coefficients of every magnitude.

    Args:
        budgets: The expected range costs.
        range_count: The number of ranges, including range 0.
    """
    costs = make_range_cost_table(range_count)
    expected_costs = special.softmax(np.sinh(OFFSET_GRID)[:, None] * costs, -1) @ costs
    return np.asarray(np.interp(budgets, expected_costs, OFFSET_GRID))


def compute_max_entropy_logits(budget: float, range_count: int) -> Float[np.ndarray, " range"]:
    """Return the logits of the maximum-entropy distribution of `range_count` ranges with cost `budget`."""
    return np.sinh(solve_logit_offsets(budget, range_count)) * make_range_cost_table(range_count)


class AbstractRangePolicy(eqx.Module):
    """A distribution over communication ranges."""

    reads_observation: ClassVar[bool] = False
    """Whether `features` is the agent's observation, so that no weight is shared with the actor."""

    @abc.abstractmethod
    def __call__(
        self, features: Own, previous_aggregated: Aggregate, active_mask: Bool[Array, "..."], cue: Cue
    ) -> Categorical:
        """Return each agent's distribution over ranges.

        Args:
            features: The agent's features.
            previous_aggregated: Its aggregated inbox of the previous step.
            active_mask: Whether the agent is active.
            cue: The policy context, which holds the budget.
        """


class RangePolicy(AbstractRangePolicy):
    """A two-layer MLP from an agent's features and its previous aggregated inbox to range logits.

    Attributes:
        self_layer: The hidden layer's weights for the features, and its bias.
        message_weight: The hidden layer's weights for the previous aggregated inbox.
        output_layer: The output layer.
    """

    self_layer: Linear
    message_weight: Float[Array, "*agent value hidden"]
    output_layer: Linear

    def compute_logits(self, features: Own, previous_aggregated: Aggregate) -> Float[Array, "... range"]:
        """Compute the unnormalized logit of each range from `features` and `previous_aggregated`."""
        hidden = self.self_layer(features) + apply_weight(previous_aggregated, self.message_weight)
        return self.output_layer(jax.nn.relu(hidden))

    def __call__(
        self, features: Own, previous_aggregated: Aggregate, active_mask: Bool[Array, "..."], cue: Cue
    ) -> Categorical:
        return Categorical(jax.nn.log_softmax(self.compute_logits(features, previous_aggregated)))


class SeparateRangePolicy(AbstractRangePolicy):
    """A `RangePolicy` with its own observation encoder (ACR-PPO, appendix D.3).

    Attributes:
        encoder: The first hidden layer.
        policy: The second hidden layer and the output layer.
    """

    reads_observation = True

    encoder: Linear
    policy: RangePolicy

    def __call__(
        self, features: Own, previous_aggregated: Aggregate, active_mask: Bool[Array, "..."], cue: Cue
    ) -> Categorical:
        return self.policy(jax.nn.relu(self.encoder(features)), previous_aggregated, active_mask, cue)
