"""Generalised advantage estimation (GAE), and credit assignment over a neighbourhood."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from reticent.graph import Graph


def compute_gae(
    rewards: Float[Array, "time ..."],
    values: Float[Array, "time ..."],
    bootstrap_values: Float[Array, "time ..."],
    terminated: Bool[Array, "time ..."],
    truncated: Bool[Array, "time ..."],
    discount: Array | float,
    gae_lambda: Array | float,
) -> Float[Array, "time ..."]:
    """Compute GAE (Schulman et al. 2016, eq. 16) along the leading time axis.

        delta_t = r_t + discount * V(s_{t+1}) - V(s_t)
        A_t = delta_t + discount * gae_lambda * A_{t+1}

    The recursion restarts (A_{t+1} = 0) wherever step t is terminated or truncated.

    Args:
        rewards: The rewards r_t.
        values: The value estimates V(s_t).
        bootstrap_values: V(s_{t+1}) before any reset. Read only where truncated, and at the last step.
        terminated: The episode reached a terminal state, so V(s_{t+1}) = 0. It overrides `truncated`.
        truncated: The episode hit a time limit, so V(s_{t+1}) is `bootstrap_values[t]`. The last step of the
            sequence always counts as truncated.
        discount: The discount factor, gamma.
        gae_lambda: 0 gives the one-step TD error, and 1 the Monte Carlo advantage.
    """
    truncated = truncated.at[-1].set(True)
    next_values = jnp.where(truncated, bootstrap_values, jnp.roll(values, -1, axis=0))
    next_values = jnp.where(terminated, 0, next_values)
    td_errors = rewards + discount * next_values - values

    def accumulate_advantage(next_advantage: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        td_error, done = step
        advantage = td_error + discount * gae_lambda * jnp.where(done, 0, next_advantage)
        return advantage, advantage

    _, advantages = jax.lax.scan(
        accumulate_advantage, jnp.zeros_like(td_errors[0]), (td_errors, terminated | truncated), reverse=True
    )
    return advantages


def add_neighbor_advantages(
    advantages: Float[Array, "... agent"], graph: Graph, spatial_discount: Array | float
) -> Float[Array, "... agent"]:
    """Compute A_i + sum_j spatial_discount^hops(i, j) * A_j, over the neighbours j of each agent i.

    Mixing advantages rather than rewards leaves each critic only its own agent's return to predict.

    Args:
        advantages: Each agent's advantage under its own reward.
        graph: The neighbour table.
        spatial_discount: The factor per hop.
    """
    # With the agent axis first, a neighbour's values are one contiguous block.
    agent_advantages = jnp.moveaxis(advantages, -1, 0)
    edge_weights = jnp.where(graph.hops > 0, spatial_discount**graph.hops, 0)
    slot_weights = jnp.expand_dims(edge_weights.T, range(2, advantages.ndim + 1))

    def add_slot(total: Array, slot: tuple[Array, Array]) -> tuple[Array, None]:
        weights, neighbors = slot
        return total + weights * agent_advantages[neighbors], None

    slot_neighbors = jnp.asarray(graph.peer.T)
    mixed_advantages, _ = jax.lax.scan(add_slot, agent_advantages, (slot_weights, slot_neighbors))
    return jnp.moveaxis(mixed_advantages, 0, -1)
