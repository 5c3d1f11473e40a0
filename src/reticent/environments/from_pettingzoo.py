"""An adapter from a PettingZoo parallel environment to `Simulator`. It runs in a worker, without JAX."""

import functools
import importlib
import itertools
import re
from collections.abc import Callable, Hashable, Mapping, Set
from typing import Any

import numpy as np
import pettingzoo
from gymnasium import spaces
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike

from reticent.config.inputs import PETTINGZOO_REGISTRY_NAME
from reticent.config.task_settings import TaskProfile
from reticent.environments.agent_specs import (
    DEFAULT_HORIZON,
    AgentSpecs,
    format_overrun,
    redistribute_inactive_rewards,
)
from reticent.environments.constructors import import_env_constructor
from reticent.errors import TaskError, require_extra
from reticent.objects import import_objects
from reticent.observations import WHOLE_OBSERVATION, ObservationLayout
from reticent.process_pool import StepData

ACTION_MASK_KEY = "action_mask"
TIME_LIMIT_NAMES = "max_cycles", "max_steps"
RESET_FIELDS = "observations", "infos"
STEP_FIELDS = "observations", "rewards", "terminations", "truncations", "infos"


class PettingZooAdapter:
    """A PettingZoo parallel environment whose results are validated and padded into arrays.

    Args:
        reference: A name in PettingZoo's registry, or a `LOCATION:NAME` reference to the environment's
            constructor. NAME defaults to `parallel_env`.
        kwargs: The constructor's arguments.
        profile: What inspecting the environment has found.
        keeps_structure: Whether the agent specs get the layout of the observations.
        objects: The result of `export_objects`, if `reference` names an object of the parent process.
    """

    def __init__(
        self,
        reference: str,
        kwargs: Mapping[str, object],
        profile: TaskProfile,
        keeps_structure: bool = False,
        objects: Mapping[str, bytes] | None = None,
    ) -> None:
        import_objects(objects or {})
        self.env = _make_env(reference, kwargs)
        self.profile = profile
        if hasattr(self.env, "agent_iter"):
            raise TaskError(
                f"{reference} is a turn-based (AEC) environment. Wrap it in pettingzoo.utils.aec_to_parallel."
            )
        self.agents = list(getattr(self.env, "possible_agents", ()))
        if not self.agents:
            raise TaskError(f"{reference} must list its possible_agents.")
        self.observation_spaces = [self.env.observation_space(agent) for agent in self.agents]
        observation_sizes = [spaces.flatdim(space) for space in self.observation_spaces]
        unwrapped_env = getattr(self.env, "unwrapped", self.env)
        self.agent_specs = AgentSpecs.from_env(
            self.env,
            self.agents,
            observation_sizes,
            _find_time_limit(unwrapped_env, profile.is_legacy),
            _find_speakers(unwrapped_env),
        )
        if keeps_structure:
            shapes = [_get_part_shapes(space) for space in self.observation_spaces]
            self.agent_specs = self.agent_specs.with_layouts(list(map(ObservationLayout.from_shapes, shapes)))
        self.acting_agents: set[Hashable] = set()
        self.step_count = 0

    def get_specs(self) -> tuple[AgentSpecs, int]:
        """Return the agents' specs and the horizon."""
        return self.agent_specs, self.profile.length_bound or self.agent_specs.time_limit or DEFAULT_HORIZON

    def close(self) -> None:
        """Release the environment's resources."""
        if hasattr(self.env, "close"):
            self.env.close()

    def reset(self, seed: int) -> StepData:
        """Start an episode from `seed`, and return the `View` fields."""
        observations, infos = _check_result("reset", self.env.reset(seed=seed), RESET_FIELDS)
        self.acting_agents = set(self.env.agents)
        self.step_count = 0
        return self._build_view("reset", observations, infos, self.acting_agents)

    def step(self, action: np.ndarray) -> StepData:
        """Apply the padded joint `action`, and return the `View` and `Outcome` fields."""
        result = self.env.step(self._decode_actions(action))
        observations, rewards, terminations, truncations, infos = _check_result("step", result, STEP_FIELDS)
        previous_agents = self.acting_agents
        self.acting_agents = {
            agent for agent in self.env.agents if not (terminations.get(agent) or truncations.get(agent))
        }
        done = not self.acting_agents
        self.step_count += 1
        if not done and self.step_count == self.profile.length_bound:
            raise TaskError(format_overrun(self.step_count))
        truncated_agents = {
            agent for agent in previous_agents if truncations.get(agent) and not terminations.get(agent)
        }
        truncated = done and bool(truncated_agents)
        # The critic bootstraps from the last observation of a truncated agent.
        bootstrapped_agents = truncated_agents & observations.keys()
        active_agents = bootstrapped_agents if done else self.acting_agents

        view = self._build_view("step", observations, infos, active_agents | bootstrapped_agents)
        reward = self._stack_rewards(rewards, previous_agents)
        reward = redistribute_inactive_rewards(reward, self._make_agent_mask(previous_agents | active_agents))
        return {
            **view,
            "present": self._make_agent_mask(active_agents),
            "agent_truncated": self._make_agent_mask(bootstrapped_agents),
            "reward": reward,
            "ended": done and not truncated,
            "cut": truncated,
        }

    def _make_agent_mask(self, agents: Set[Hashable]) -> Bool[np.ndarray, " agent"]:
        return np.array([agent in agents for agent in self.agents])

    def _decode_actions(self, action: np.ndarray) -> dict[Hashable, object]:
        """Convert the padded joint `action` to each acting agent's action in its own space."""
        action_specs = self.agent_specs.action_specs
        return {
            agent: _clip_to_space(
                self.env.action_space(agent),
                action_spec.unflatten_action(np.asarray(action_spec.decode_action(agent_action))),
            )
            for agent, action_spec, agent_action in zip(self.agents, action_specs, action, strict=True)
            if agent in self.acting_agents
        }

    def _stack_rewards(self, rewards: dict, required_agents: Set[Hashable]) -> Float[np.ndarray, " agent"]:
        """Convert `rewards` to an array. Only `required_agents` must have an entry."""
        reward = np.zeros(len(self.agents), np.float32)
        for index, agent in enumerate(self.agents):
            if agent in required_agents or agent in rewards:
                value = _get_agent_entry("step", "reward", agent, rewards)
                reward[index] = _convert_to_vector("step", "reward", agent, value, 1)[0]
        return reward

    def _build_view(
        self, method: str, observations: dict, infos: dict, active_agents: Set[Hashable]
    ) -> StepData:
        """Build the padded observations and masks of `active_agents` from what `method` returned."""
        unknown_agents = active_agents - set(self.agents)
        if unknown_agents:
            agent = next(iter(unknown_agents))
            raise TaskError(f"After {method}, {agent} is in agents but not in possible_agents.")
        specs = self.agent_specs
        padded_observations = specs.observation_template.copy()
        action_mask = specs.action_mask.copy()
        for index, agent in enumerate(self.agents):
            if agent not in active_agents:
                continue
            observation = _get_agent_entry(method, "observation", agent, observations)
            size = specs.observation_sizes[index]
            flatten = functools.partial(_flatten_observation, self.observation_spaces[index])
            raw_size = size if specs.layout is None else specs.layout.raw_size
            vector = _convert_to_vector(method, "observation", agent, observation, raw_size, flatten)
            padded_observations[index, :size] = (
                vector if specs.layout is None else specs.layout.pool_pixels(vector)
            )
            # A mask in the info takes precedence over one in the observation.
            for source in (observation, infos.get(agent)):
                if specs.discrete and isinstance(source, dict) and ACTION_MASK_KEY in source:
                    action_spec = specs.action_specs[index]
                    expand = functools.partial(
                        action_spec.expand_mask, agent=agent, allow_ambiguous=self.profile.is_legacy
                    )
                    action_mask[index, : action_spec.size] = _convert_to_vector(
                        method, ACTION_MASK_KEY, agent, source[ACTION_MASK_KEY], action_spec.size, expand
                    )
            if agent in self.acting_agents and not action_mask[index].any():
                raise TaskError(f"After {method}, the {ACTION_MASK_KEY} of {agent} allows no action.")
        return {
            "observation": padded_observations,
            "legal": action_mask,
            "present": self._make_agent_mask(active_agents),
        }


def _make_env(reference: str, kwargs: Mapping[str, Any]) -> Any:
    """Construct the environment that `reference` names, with `kwargs`."""
    if not PETTINGZOO_REGISTRY_NAME.fullmatch(reference):
        return import_env_constructor(reference, "parallel_env")(**kwargs)
    if reference.startswith("mpe/"):
        require_extra("mpe2", "pettingzoo")
        importlib.import_module("mpe2")  # It registers its environments on import.
    registry_name = re.sub(r"_v(\d+)$", r"-v\1", reference)
    is_turn_based = registry_name in pettingzoo.aec_registry.keys() - pettingzoo.parallel_registry.keys()
    if is_turn_based:
        raise TaskError(f"{reference} is turn-based: PettingZoo registers no parallel environment of it.")
    return pettingzoo.make("parallel", reference, **kwargs)


def _find_time_limit(unwrapped_env: object, is_legacy: bool) -> int:
    """Return the time limit that the environment declares, or 0. A legacy run finds fewer of them."""
    # Some environments, such as SISL's, keep their time limit in a simulator that they hold as `env`.
    holders = [unwrapped_env] if is_legacy else [unwrapped_env, getattr(unwrapped_env, "env", None)]
    for holder, name in itertools.product(holders, TIME_LIMIT_NAMES):
        limit = getattr(holder, name, None)
        if isinstance(limit, np.integer) and not is_legacy:
            limit = int(limit)
        if isinstance(limit, int) and limit > 0:
            return limit
    return 0


def _find_speakers(unwrapped_env: object) -> list[str]:
    """Return the names of the agents of an MPE world that are not `silent`."""
    world = getattr(unwrapped_env, "world", None)
    if not getattr(world, "dim_c", 0):
        return []
    return [agent.name for agent in getattr(world, "agents", ()) if not getattr(agent, "silent", True)]


def _clip_to_space(space: spaces.Space, action: Any) -> object:
    """Cast `action` to the dtype of `space` and clip it again, as a float32 bound may lie outside it."""
    if isinstance(space, spaces.Dict):
        return {key: _clip_to_space(subspace, action[key]) for key, subspace in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_clip_to_space, space, action))
    action = np.asarray(action, space.dtype)[()]  # `[()]` converts a 0-d array to a hashable scalar.
    return action.clip(space.low, space.high) if isinstance(space, spaces.Box) else action


def _get_part_shapes(space: spaces.Space, name: str = "") -> dict[str, tuple[int, ...]]:
    """Return the shape of each array of `space` by its name, in the order of `spaces.flatten`."""
    if not isinstance(space, spaces.Dict):
        shape = space.shape if isinstance(space, spaces.Box) else (spaces.flatdim(space),)
        return {name or WHOLE_OBSERVATION: shape}
    return {
        part_name: shape
        for key, subspace in space.items()
        for part_name, shape in _get_part_shapes(subspace, f"{name}/{key}" if name else str(key)).items()
    }


def _flatten_observation(space: spaces.Space, observation: Any) -> ArrayLike:
    # `spaces.flatten` would only add a cast to the space's dtype for a `Box`.
    return observation if isinstance(space, spaces.Box) else spaces.flatten(space, observation)


def _check_result(method: str, result: object, fields: tuple[str, ...]) -> tuple[dict, ...]:
    """Return the `result` of `method` if it is a tuple with one dict for each of `fields`."""
    if (
        isinstance(result, tuple)
        and len(result) == len(fields)
        and all(isinstance(entry, dict) for entry in result)
    ):
        return result
    raise TaskError(f"{method} must return {len(fields)} dictionaries by agent: {', '.join(fields)}.")


def _get_agent_entry(method: str, field: str, agent: Hashable, values: dict) -> Any:
    if agent not in values:
        raise TaskError(f"{method} returned no {field} for {agent}.")
    return values[agent]


def _convert_to_vector(
    method: str,
    field: str,
    agent: Hashable,
    value: Any,
    size: int,
    flatten: Callable[[Any], ArrayLike] | None = None,
) -> Float[np.ndarray, " size"]:
    """Convert a user's `value` to `size` finite floats. `method`, `field` and `agent` name it in errors."""
    try:
        vector = np.asarray(value if flatten is None else flatten(value), np.float32).ravel()
    except TaskError:
        raise
    except (ValueError, TypeError, LookupError) as error:
        raise TaskError(
            f"After {method}, the {field} of {agent} does not fit its space: {error!r}."
        ) from error
    if len(vector) != size:
        raise TaskError(f"After {method}, the {field} of {agent} has size {len(vector)}; expected {size}.")
    if not np.isfinite(vector).all():
        raise TaskError(f"After {method}, the {field} of {agent} is NaN or infinite.")
    return vector
