"""The logged metrics and NaN checks of an update."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from reticent.environments.base import AbstractVectorEnv
from reticent.learning.rollout import Rollout

MAX_LOGGED_AGENTS = 500
"""With more agents, per-agent metrics would make the table too wide, and are dropped."""


class UpdateMetrics(eqx.Module):
    """One update's metrics, packed into two arrays so that reading them takes two device transfers.

    Attributes:
        values: The value of each metric in `names`.
        is_finite: For each quantity in `check_names`, whether it is free of NaN and infinity.
        names: The metrics' names.
        check_names: The checked quantities' names.
    """

    values: Float[Array, "... metric"]
    is_finite: Bool[Array, "... check"]
    names: tuple[str, ...] = eqx.field(static=True)
    check_names: tuple[str, ...] = eqx.field(static=True)

    @staticmethod
    def pack(metrics: dict[str, Array], finite_checks: dict[str, PyTree]) -> "UpdateMetrics":
        """Pack the results of an update.

        Args:
            metrics: Scalars, or vectors with one entry per agent, which become `name_0`, `name_1` and so on.
            finite_checks: The quantities that must stay finite, with causes before their effects.
        """
        metrics = {name: value for name, value in metrics.items() if value.size <= MAX_LOGGED_AGENTS}
        names = []
        for name, value in metrics.items():
            if value.ndim == 0:
                names.append(name)
            else:
                names.extend(f"{name}_{agent}" for agent in range(value.size))
        return UpdateMetrics(
            values=jnp.hstack(list(metrics.values()), dtype=float),
            is_finite=jnp.array([_is_tree_finite(tree) for tree in finite_checks.values()]),
            names=tuple(names),
            check_names=tuple(finite_checks),
        )

    def to_dict(self) -> dict[str, float | None]:
        """Return the metrics by name. None marks an undefined one, such as success if no episode ended."""
        values = np.asarray(self.values).tolist()
        return {
            name: None if math.isnan(value) else value for name, value in zip(self.names, values, strict=True)
        }

    def find_non_finite(self) -> str | None:
        """Return the name of the first checked quantity that is NaN or infinite, if any."""
        is_finite = np.asarray(self.is_finite)
        return None if is_finite.all() else self.check_names[is_finite.argmin()]


def compute_rollout_metrics(
    rollout: Rollout, env_mask: Bool[np.ndarray, " env"], env: AbstractVectorEnv
) -> dict[str, Array]:
    """Average reward and cost over steps, and the task's metrics over completed episodes.

    Args:
        rollout: The transitions.
        env_mask: The environments to include.
        env: The vector environment that produced `rollout`.
    """
    ratios = rollout.step_stats.get_ratios(env.graph.agent_count)
    ratios |= rollout.completed_episodes.get_task_ratios(env)
    metrics = {
        name: (numerator * env_mask).sum() / (denominator * env_mask).sum()
        for name, (numerator, denominator) in ratios.items()
    }
    agent_mask = rollout.view.present & env_mask[:, None]
    for name, values in rollout.range_stats.items():
        metrics[f"{name}_of"] = (values * agent_mask).sum((0, 1)) / agent_mask.sum((0, 1))
    return metrics


def _is_tree_finite(tree: PyTree) -> Bool[Array, ""]:
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()
