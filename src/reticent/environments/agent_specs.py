"""The spaces of heterogeneous agents, padded to common sizes. It accepts JAX arrays but imports no JAX."""

import dataclasses
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Bool, Float

from reticent.environments.action_spec import ActionSpec
from reticent.errors import TaskError
from reticent.observations import ObservationLayout

if TYPE_CHECKING:
    import jax

DEFAULT_HORIZON = 1000
"""The horizon of a legacy run on an environment that declares no time limit, and the least length bound."""
ADVERSARY_NAMES = "adversary", "enemy"


@dataclass(frozen=True)
class AgentSpecs:
    """The names and spaces of all agents of a PettingZoo or JaxMARL environment.

    A padded observation is the agent's flattened observation, zeros up to the largest observation size, and
    a one-hot role if there are several roles. Agents have the same role if their spaces are equal and their
    names differ only in trailing digits.

    Attributes:
        names: Each agent's name.
        observation_sizes: The size of each agent's flattened observation.
        action_specs: Each agent's action space.
        time_limit: The maximum episode length that the environment declares, or 0.
        speaker_names: The agents whose actions are known to include the environment's own messages.
        layout: The structure of an observation, if it is kept and all agents have the same. The observation
            sizes are then those after pooling.
    """

    names: tuple[str, ...]
    observation_sizes: tuple[int, ...]
    action_specs: tuple[ActionSpec, ...]
    time_limit: int = 0
    speaker_names: tuple[str, ...] = ()
    layout: ObservationLayout | None = None

    @staticmethod
    def from_env(
        env: Any,
        agents: Sequence[Hashable],
        observation_sizes: Sequence[int],
        time_limit: int,
        speaker_names: Sequence[str],
    ) -> "AgentSpecs":
        """Read the action spaces of `agents` from `env`, and combine them with the other attributes."""
        action_specs = tuple(ActionSpec.from_space(env.action_space(agent), agent) for agent in agents)
        for agent, action_spec in zip(agents, action_specs, strict=True):
            if action_spec.discrete != action_specs[0].discrete:
                raise TaskError(
                    f"Only one of {agents[0]} and {agent} has discrete actions. "
                    "Action spaces must be all discrete or all continuous."
                )
        return AgentSpecs(
            tuple(map(str, agents)), tuple(observation_sizes), action_specs, time_limit, tuple(speaker_names)
        )

    def with_layouts(self, layouts: Sequence[ObservationLayout | None]) -> "AgentSpecs":
        """Return the specs with the agents' `layouts`, if those are equal and not that of a vector."""
        layout = layouts[0]
        if layout is None or len(set(layouts)) > 1 or [len(part.raw_shape) for part in layout.parts] == [1]:
            return self
        return dataclasses.replace(self, layout=layout, observation_sizes=(layout.size,) * len(self.names))

    @property
    def discrete(self) -> bool:
        return self.action_specs[0].discrete

    @cached_property
    def adversary_mask(self) -> Bool[np.ndarray, " agent"]:
        """The agents that are named as the opponents of the others. All false if there are no others."""
        mask = np.array([any(word in name for word in ADVERSARY_NAMES) for name in self.names])
        return mask & ~mask.all()

    @cached_property
    def observation_template(self) -> Float[np.ndarray, "agent feature"]:
        """The padded observations with only the one-hot roles filled in."""
        base_names = [name.rstrip("0123456789") for name in self.names]
        agent_roles = list(zip(base_names, self.observation_sizes, self.action_specs, strict=True))
        roles = list(dict.fromkeys(agent_roles))
        zeros = np.zeros((len(self.names), max(self.observation_sizes)), np.float32)
        if len(roles) == 1:
            return zeros
        role_indices = [roles.index(role) for role in agent_roles]
        one_hot_roles = np.eye(len(roles), dtype=np.float32)[role_indices]
        return np.hstack([zeros, one_hot_roles])

    @cached_property
    def observation_mask(self) -> Bool[np.ndarray, "agent feature"]:
        """False for the padding in each agent's observation."""
        feature_indices = np.arange(self.observation_template.shape[1])
        sizes = np.array(self.observation_sizes)
        is_role_feature = feature_indices >= sizes.max()
        return (feature_indices < sizes[:, None]) | is_role_feature

    @cached_property
    def action_mask(self) -> Bool[np.ndarray, "agent action"]:
        """False for the padding in each agent's action space."""
        sizes = np.array([action_spec.size for action_spec in self.action_specs])
        return np.arange(sizes.max()) < sizes[:, None]


def format_overrun(length_bound: int) -> str:
    """Return the error message for an episode that is still running at its `TaskProfile.length_bound`."""
    return (
        f"an episode has not ended after {length_bound:,} steps, although the random ones did. "
        "Set --horizon, or horizon in the run's config.toml, to the step at which an episode is truncated."
    )


def redistribute_inactive_rewards[ArrayT: (np.ndarray, jax.Array)](
    rewards: ArrayT, active_mask: ArrayT
) -> ArrayT:
    """Split the `rewards` of inactive agents evenly among those in `active_mask`, preserving the sum."""
    inactive_total = (rewards * ~active_mask).sum()
    active_count = active_mask.sum().clip(1)
    return active_mask * (rewards + inactive_total / active_count)
