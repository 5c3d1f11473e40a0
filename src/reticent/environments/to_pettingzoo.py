"""An adapter from `AbstractTask` to a PettingZoo parallel environment, for use in other libraries."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, PRNGKeyArray, PyTree
from pettingzoo import ParallelEnv

from reticent.environments.structured import flatten_view
from reticent.errors import UsageError
from reticent.tasks.base import AbstractTask, Discrete, MaskedView, Outcome, apply_masks

Observations = dict[str, np.ndarray]
Infos = dict[str, dict[str, bool | float | np.ndarray]]


class TaskParallelEnv(ParallelEnv):
    """A task as a PettingZoo `ParallelEnv`.

    PettingZoo lets no agent rejoin an episode, so each of its agents is one row of the task's `View`. An
    inactive row observes zeros. Each info holds the row's `present`, `arrived` and `links`, its
    `action_mask` if the task has one, and the step's metrics.

    Attributes:
        task: The adapted task.
        task_state: The task's current state.
        clock: The step count of the current episode.
    """

    render_mode = None

    def __init__(self, task: AbstractTask, name: str) -> None:
        self.task = task
        self.metadata = {"name": name, "render_modes": []}
        self.possible_agents = [f"agent_{index}" for index in range(task.graph.agent_count)]
        self.agents: list[str] = []
        self.task_state: PyTree = None
        self.clock = 0
        self._key: PRNGKeyArray | None = None
        self._active_mask = np.zeros(self.max_num_agents, bool)

        def reset_task(key: PRNGKeyArray) -> tuple[PRNGKeyArray, PyTree, MaskedView]:
            key, reset_key = jax.random.split(key)
            state = task.reset(reset_key)
            return key, state, apply_masks(flatten_view(task.observe(state)), task.graph)

        def step_task(
            key: PRNGKeyArray, state: PyTree, action: Array
        ) -> tuple[PRNGKeyArray, PyTree, MaskedView, Outcome]:
            key, step_key = jax.random.split(key)
            next_state, outcome = task.step(state, action, step_key)
            return key, next_state, apply_masks(flatten_view(task.observe(next_state)), task.graph), outcome

        self._reset_task = jax.jit(reset_task)
        self._step_task = jax.jit(step_task)
        _, _, view_spec = self._reset_task.eval_shape(jax.random.key(0))
        shape = view_spec.observation.shape[1:]
        self.observation_spaces = {
            agent: spaces.Box(-np.inf, np.inf, shape) for agent in self.possible_agents
        }
        self.action_spaces = {agent: _make_gymnasium_action_space(task) for agent in self.possible_agents}

    def observation_space(self, agent: str) -> spaces.Space:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> spaces.Space:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[Observations, Infos]:
        """Start an episode. Without a `seed`, the random stream continues. `options` is ignored."""
        if seed is not None or self._key is None:
            self._key = jax.random.key(np.random.default_rng(seed).integers(2**31))
        self._key, self.task_state, view = self._reset_task(self._key)
        self.agents = list(self.possible_agents)
        self.clock = 0
        self._active_mask = np.zeros(self.max_num_agents, bool)
        return self._build_observations(view, {})

    def step(
        self, actions: Mapping[str, Any]
    ) -> tuple[Observations, dict[str, float], dict[str, bool], dict[str, bool], Infos]:
        """Apply every agent's action. Returns observations, rewards, terminations, truncations and infos."""
        if not self.agents:
            raise UsageError("No episode is in progress. Call reset first.")
        joint_action = self._stack_actions(actions)
        self._key, self.task_state, view, outcome = self._step_task(self._key, self.task_state, joint_action)
        outcome = jax.device_get(outcome)
        self.clock += 1

        reward_mask = self._active_mask | np.asarray(view.present)
        rewards = dict(zip(self.agents, np.where(reward_mask, outcome.reward, 0).tolist(), strict=True))
        metrics = {name: value.item() for name, value in outcome.measures.items()}
        observations, infos = self._build_observations(view, metrics)
        terminated = bool(outcome.ended)
        truncated = not terminated and (bool(outcome.cut) or self.clock >= self.task.horizon)
        terminations = dict.fromkeys(self.agents, terminated)
        truncations = dict.fromkeys(self.agents, truncated)
        if terminated or truncated:
            self.agents = []
        return observations, rewards, terminations, truncations, infos

    def _stack_actions(self, actions: Mapping[str, Any]) -> np.ndarray:
        """Validate each agent's entry of `actions`, and stack them into the joint action."""
        for agent in self.agents:
            space = self.action_spaces[agent]
            is_valid = agent in actions
            if is_valid and isinstance(space, spaces.Discrete):
                is_valid = 0 <= actions[agent] < space.n
            if not is_valid:
                raise UsageError(f"{agent} needs an action from {space}, and got {actions.get(agent)!r}.")
        dtype = self.action_spaces[self.agents[0]].dtype
        return np.array([actions[agent] for agent in self.agents], dtype)

    def _build_observations(self, view: MaskedView, metrics: dict[str, float]) -> tuple[Observations, Infos]:
        """Split `view` into each agent's observation and info, and record which agents are active."""
        arrays = jax.tree.map(np.array, view)
        is_first = arrays.arrived | ~self._active_mask
        self._active_mask = arrays.present
        infos: Infos = {}
        for index, agent in enumerate(self.agents):
            infos[agent] = {
                "present": bool(arrays.present[index]),
                "arrived": bool(is_first[index]),
                "links": arrays.links[index],
                **metrics,
            }
            if arrays.legal is not None:
                infos[agent]["action_mask"] = arrays.legal[index].astype(np.int8)
        return dict(zip(self.agents, arrays.observation, strict=True)), infos


def _make_gymnasium_action_space(task: AbstractTask) -> spaces.Space:
    if isinstance(task.actions, Discrete):
        return spaces.Discrete(task.actions.size)
    return spaces.Box(-task.action_limit, task.action_limit, (task.actions.size,))
