"""Cost objectives: how the cost of communication enters the PPO update."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from reticent.agents.policy import Policy, PolicyOutput
from reticent.learning.batch import Batch, ValueEstimate
from reticent.learning.rollout import Rollout
from reticent.ops import masked_normalize

USE_POLICY_BUDGET = -1.0
"""In place of an environment's budget: that environment runs at `Policy.budget`."""


class AbstractCostRule(eqx.Module):
    """A cost objective, such as a penalty or a constraint. The defaults ignore cost.

    The methods are public hooks, which the trainer calls in this order: `probes` (get the environments'
    budgets), `review` (update the state), `advantage`, `loss` and `adjust` (update the policy's buffers).
    Array fields are the objective's state, and are saved in checkpoints.
    """

    def probes(self, env_count: int) -> Float[np.ndarray, " env"]:
        """Return the budget of each of `env_count` environments: a fraction, or `USE_POLICY_BUDGET`.

        If any environment uses the policy's budget, only those environments count in the logged metrics.
        """
        return np.full(env_count, USE_POLICY_BUDGET)

    def review(
        self, rollout: Rollout, estimates: dict[str, ValueEstimate], anneal_factor: Array
    ) -> tuple["AbstractCostRule", PyTree, dict[str, Array]]:
        """Update the objective's state from a rollout, before the gradient steps.

        Args:
            rollout: The transitions.
            estimates: The values and advantages of each critic, by name.
            anneal_factor: Decays from 1 to 0 over training.

        Returns:
            The new objective; `Batch.cost_inputs`, with leading axes `[time, env]`; and metrics to log.
        """
        return self, None, {}

    def advantage(
        self, estimates: dict[str, ValueEstimate], active_mask: Bool[Array, "time env agent"]
    ) -> Float[Array, "time env #agent"]:
        """Combine the critics' `estimates` into PPO's advantage, normalised over `active_mask`."""
        estimate = estimates["reward"]
        return masked_normalize(estimate.advantage, active_mask, estimate.advantage_floor)

    def loss(self, policy_output: PolicyOutput, batch: Batch) -> Float[Array, ""]:
        """Return the cost term of the loss, for `policy_output` on `batch`.

        It must be a sum over environments, not a mean, because `batch` is one microbatch on one device.
        """
        return jnp.zeros(())

    def adjust(self, policy: Policy, rollout: Rollout) -> Policy:
        """Update the non-trainable buffers of `policy` from `rollout`, after the gradient steps."""
        return policy


class NoCost(AbstractCostRule):
    """Communication is not penalised. It is still metered."""


def resolve_env_budgets(policy: Policy, env_budgets: Float[Array, " env"]) -> Float[Array, " env"]:
    """Replace each `USE_POLICY_BUDGET` in `env_budgets` with `policy.budget`."""
    return jnp.where(env_budgets == USE_POLICY_BUDGET, policy.budget, env_budgets)


def compute_price_warmup(anneal_factor: Array | float) -> Float[Array, ""]:
    """Return the factor on a price of communication: 0 until 18% of training, and 1 from 42%.

    Before a protocol is learned, any price would end communication permanently.
    """
    return jnp.clip(2 - 3 * anneal_factor, 0, 1)
