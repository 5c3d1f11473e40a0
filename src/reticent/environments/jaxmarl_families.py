"""Where the families of JaxMARL's environments depart from its common interface."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import jaxmarl
import numpy as np
from jaxmarl import environments
from jaxmarl.environments.smax import map_name_to_scenario
from jaxmarl.environments.smax.heuristic_enemy_smax_env import EnemySMAX
from jaxtyping import Array, Bool, PRNGKeyArray, PyTree

from reticent.environments.constructors import import_env_constructor
from reticent.errors import TaskError, make_unknown_name_error

STORM_CLASSES = environments.InTheGrid, environments.InTheGrid_2p, environments.InTheMatrix
BRAX_NAMES = "ant_4x2", "halfcheetah_6x1", "hopper_3x1", "humanoid_9|8", "walker2d_2x3"


def make_env(name: str, kwargs: Mapping[str, object], is_legacy: bool) -> Any:
    """Construct a JaxMARL environment.

    Args:
        name: A name in JaxMARL's registry, or a `LOCATION:NAME` reference to an environment class.
        kwargs: The constructor's arguments. SMAX's `scenario` and Overcooked's `layout` may be names.
        is_legacy: Whether Brax must keep resetting by itself, which discards an episode's last observation.
    """
    is_reference = ":" in name
    if not is_reference and name not in jaxmarl.registered_envs:
        raise make_unknown_name_error("JaxMARL environment", name, jaxmarl.registered_envs)
    if name == "LearnedPolicyEnemySMAX":
        raise TaskError(
            "It needs the enemy's network and parameters, which args cannot hold. Write a function that "
            "constructs it, and name that as jaxmarl:file.py:function."
        )
    kwargs = dict(kwargs)
    if isinstance(scenario := kwargs.get("scenario"), str):
        kwargs["scenario"] = map_name_to_scenario(scenario)
    if name == "overcooked" and isinstance(layout := kwargs.get("layout"), str):
        if layout not in environments.overcooked_layouts:
            raise make_unknown_name_error("layout", layout, environments.overcooked_layouts)
        kwargs["layout"] = environments.overcooked_layouts[layout]
    if name in BRAX_NAMES and not is_legacy:
        kwargs.setdefault("auto_reset", False)
    return import_env_constructor(name)(**kwargs) if is_reference else jaxmarl.make(name, **kwargs)


def get_time_limit(env: Any) -> int:
    """Return the episode length that an `env` without `max_steps` declares, or 0."""
    if hasattr(env, "num_inner_steps") and hasattr(env, "num_outer_steps"):
        return int(env.num_inner_steps * env.num_outer_steps)
    return int(getattr(env, "episode_length", 0))


def get_speaker_names(env: Any) -> list[str]:
    """Return the agents with communication actions: hints, the switch riddle's light, or MPE's utterances."""
    if isinstance(env, (environments.Hanabi, environments.SwitchRiddle)):
        return list(env.agents)
    if not isinstance(env, environments.SimpleMPE):
        return []
    return [agent for agent, silent in zip(env.agents, np.asarray(env.silent), strict=True) if not silent]


def has_placeholder_masks(env: Any) -> bool:
    """Return whether `get_avail_actions` is JaxNav's, which has two entries whatever the action space."""
    return getattr(type(env), "get_avail_actions", None) is environments.JaxNav.get_avail_actions


def split_observations(env: Any, observations: PyTree) -> list[PyTree]:
    """Return each agent's part of `observations`, in the order of `env.agents`."""
    if isinstance(env, environments.InTheGrid):
        grids, inventories = observations["observations"], observations["inventory"]
        return [(grids[agent], inventories[:, agent]) for agent in env.agents]
    return [observations[agent] for agent in env.agents]


def join_actions(env: Any, actions: Sequence[PyTree]) -> PyTree:
    """Convert each agent's action to the argument of `step_env`: a tuple for STORM, and else a dict."""
    return tuple(actions) if isinstance(env, STORM_CLASSES) else dict(zip(env.agents, actions, strict=True))


def is_terminal(
    env: Any, key: PRNGKeyArray, state: PyTree, actions: PyTree, next_state: PyTree
) -> Bool[Array, ""]:
    """Return whether a step would have ended the episode without the time limit. False if that is unknown.

    In general it repeats the step under a later `max_steps`. The compiler removes all that `done` does not
    depend on.

    Args:
        env: An environment with `max_steps`.
        key: The step's key.
        state: The state before the step.
        actions: The step's actions.
        next_state: The state after the step.
    """
    if is_smax(env):
        return ~_find_surviving_sides(env, next_state).all()
    # A wrapper, a property or a closure would keep reading the original limit.
    if not isinstance(inspect.getattr_static(env, "max_steps", None), int) or "step_env" in vars(env):
        return jnp.array(False)
    extended_env = copy.copy(env)
    extended_env.max_steps += 2
    _, _, _, dones, _ = extended_env.step_env(key, state, actions)
    return jnp.asarray(dones["__all__"], bool).reshape(())


def is_smax(env: Any) -> bool:
    return isinstance(env, environments.SMAX | EnemySMAX)


def has_won_battle(env: Any, state: PyTree) -> Bool[Array, ""]:
    """Return whether, in SMAX's `state`, an ally is alive and no enemy is."""
    is_ally_alive, is_enemy_alive = _find_surviving_sides(env, state)
    return is_ally_alive & ~is_enemy_alive


def _find_surviving_sides(env: Any, state: PyTree) -> Bool[Array, " 2"]:
    """Return whether any ally, and whether any enemy, is alive in SMAX's `state`."""
    alive_mask = (state.state if isinstance(env, EnemySMAX) else state).unit_alive
    return jnp.stack([alive_mask[: env.num_allies].any(), alive_mask[env.num_allies :].any()])
