"""Estimates of the memory that training needs, and the check against what is available."""

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from reticent.agents.policy import PolicyState
from reticent.agents.stage import Cue
from reticent.config.training import TrainingSettings
from reticent.errors import UsageError
from reticent.learning.trainer import Trainer
from reticent.memory_limit import MemoryLimit, get_host_memory_limit
from reticent.tasks.base import MaskedView

BYTES_PER_FLOAT = 4
BYTES_PER_GIB = 2**30
FLOATS_PER_WEIGHT = 4
"""The weight, its gradient and Adam's two moments."""
EXTRA_FLOATS_PER_AGENT_STEP = 4
"""What a rollout stores beside the observation, at least: action, log-probability, reward and value."""


class InsufficientMemoryError(UsageError):
    """The settings need more memory than is available.

    Attributes:
        required_fraction: The required bytes divided by the available bytes.
    """

    required_fraction: float


def get_memory_limit(device_count: int) -> MemoryLimit:
    """Return the memory of `device_count` GPUs, or on a CPU the main memory that this process may use."""
    if memory_stats := jax.local_devices()[0].memory_stats():
        return MemoryLimit(memory_stats["bytes_limit"] * device_count, f"on {device_count} x GPU")
    return get_host_memory_limit()


def estimate_min_bytes(training: TrainingSettings, agent_count: int, observation_size: int) -> int:
    """Return a lower bound on the memory of any method: one layer of its actors, and one rollout.

    Args:
        training: Gives the sizes of the network and of the batch.
        agent_count: Number of agents.
        observation_size: Number of features in one agent's observation.
    """
    actor_count = agent_count if training.parameters == "per-agent" else 1
    weight_count = actor_count * training.hidden * (training.hidden + observation_size)
    rollout_floats = training.batch_size * agent_count * (observation_size + EXTRA_FLOATS_PER_AGENT_STEP)
    return BYTES_PER_FLOAT * (FLOATS_PER_WEIGHT * weight_count + rollout_floats)


def estimate_min_update_bytes(trainer: Trainer) -> int:
    """Return a lower bound on the memory of the `trainer`'s update, from array shapes alone.

    It counts the recurrent state before and after the update, which includes delayed messages. For each
    step, it counts the observations, the policy's noise and samples, and the critic's per-agent layers.
    """
    policy, training = trainer.recipe.networks.policy, trainer.settings
    agent_count = trainer.env.graph.agent_count

    def step_one_env(view: MaskedView) -> tuple[PolicyState, PyTree]:
        noise = policy.noise(jax.random.key(0), 1, agent_count)
        noise = jax.tree.map(lambda leaf: leaf[:, None], noise)
        actor_input = policy.perceive(jax.tree.map(lambda leaf: leaf[None], view))
        state, output = policy(policy.start(1, agent_count), actor_input, Cue(jnp.ones(1)), noise)
        return state, (view.observation, noise, output.samples)

    recurrent_state, step_data = jax.eval_shape(step_one_env, trainer.env.get_observation_spec())
    critic_layer_count = 1 if training.credit == "team" else 2  # A team's value is computed after pooling.
    critic_bytes = BYTES_PER_FLOAT * agent_count * critic_layer_count * training.critic_hidden
    step_bytes = _count_bytes(step_data) + critic_bytes
    return training.batch_size * step_bytes + 2 * training.envs * _count_bytes(recurrent_state)


def check_memory(
    required_bytes: int, device_count: int, training: TrainingSettings, agent_count: int
) -> float:
    """Return the fraction of the memory limit that training needs, or raise `InsufficientMemoryError`.

    Args:
        required_bytes: A lower bound on the memory that training needs.
        device_count: Number of devices that share it.
        training: Named in the error message.
        agent_count: Named in the error message.
    """
    limit = get_memory_limit(device_count)
    required_fraction = required_bytes / max(limit.byte_count, 1)
    if required_fraction > 1:
        error = InsufficientMemoryError(
            f"These settings need at least {required_bytes / BYTES_PER_GIB:,.1f} GiB, and "
            f"{limit.byte_count / BYTES_PER_GIB:,.1f} GiB are available {limit.source}. "
            f"Memory grows with envs ({training.envs:,}) x rollout ({training.rollout:,}) x agents "
            f"({agent_count:,}), and with hidden ({training.hidden:,}), range and delay. Lower one of them."
        )
        error.required_fraction = required_fraction
        raise error
    return required_fraction


def _count_bytes(specs: PyTree) -> int:
    return sum(spec.size * spec.dtype.itemsize for spec in jax.tree.leaves(specs))
