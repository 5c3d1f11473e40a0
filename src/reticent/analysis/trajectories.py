"""The steps of evaluation episodes, as named arrays."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from reticent.agents.policy import Policy
from reticent.environments.base import AbstractVectorEnv
from reticent.errors import UsageError
from reticent.learning.rollout import Rollout

MAX_TRAJECTORY_BYTES = 2**31
BYTES_PER_VALUE = 4


def select_trajectory_arrays(rollout: Rollout, step_mask: Bool[Array, "time env"]) -> dict[str, Array]:
    """Return the arrays of `Run.collect_trajectories` for `rollout`, with zeros outside `step_mask`."""
    arrays = {
        "valid": step_mask,
        "observations": rollout.view.observation,
        "present": rollout.view.present,
        "actions": rollout.action,
        "rewards": rollout.task_reward,
        "terminated": rollout.terminated,
        "truncated": rollout.done & ~rollout.terminated,
    }
    for index, (payload, sent_counts) in enumerate(rollout.transmissions):
        arrays |= {f"messages_{index}": payload, f"links_{index}": sent_counts.astype(jnp.uint8)}
    if rollout.view.neighbors is not None:
        arrays["peers"] = rollout.view.neighbors.peer
    return {
        name: jnp.where(jnp.expand_dims(step_mask, range(2, array.ndim)), array, jnp.zeros((), array.dtype))
        for name, array in arrays.items()
    }


def finish_trajectories(
    arrays: dict[str, np.ndarray], env: AbstractVectorEnv, policy: Policy
) -> dict[str, np.ndarray]:
    """Cut the `[episode, step]` `arrays` to the longest episode, and restore the observations' structure."""
    step_count = arrays["valid"].sum(1).max()
    arrays = {name: array[:, :step_count] for name, array in arrays.items()}
    if (layout := env.observation_layout) is not None:
        parts = layout.unflatten(arrays.pop("observations"))
        names = [f"observations/{name}" if len(parts) > 1 else "observations" for name in parts]
        arrays |= dict(zip(names, parts.values(), strict=True))
    if policy.exchanges:
        arrays.setdefault("peers", policy.exchanges[0].channel.graph.peer)
    return arrays


def require_trajectories_fit(env: AbstractVectorEnv, policy: Policy, episode_count: int) -> None:
    """Raise `UsageError` if the arrays of `episode_count` episodes could exceed `MAX_TRAJECTORY_BYTES`."""
    message_size = sum(exchange.message_encoder.payload_size for exchange in policy.exchanges)
    agent_size = env.get_observation_spec().observation.shape[-1] + message_size + env.graph.slot_count
    episode_bytes = BYTES_PER_VALUE * env.horizon * env.graph.agent_count * agent_size
    if episode_count * episode_bytes > MAX_TRAJECTORY_BYTES:
        raise UsageError(
            f"episodes={episode_count:,} could take {episode_count * episode_bytes / 2**30:,.1f} GiB, "
            f"and the limit is {MAX_TRAJECTORY_BYTES // 2**30} GiB. Collect at most "
            f"{MAX_TRAJECTORY_BYTES // episode_bytes:,} at a time, each time with another seed."
        )
