"""An adapter from a JaxMARL environment to `AbstractTask`."""

from collections.abc import Callable, Iterable, Mapping

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from reticent.config.task_settings import TaskProfile
from reticent.environments import jaxmarl_families as families
from reticent.environments.agent_specs import DEFAULT_HORIZON, AgentSpecs, redistribute_inactive_rewards
from reticent.environments.base import make_action_space
from reticent.environments.structured import find_layout
from reticent.tasks.base import AbstractTask, Outcome, View

WIN_METRIC = "win_rate"


class JaxMarlState(eqx.Module):
    """The state of a `JaxMarlAdapter`.

    Attributes:
        env_state: The JaxMARL environment's state.
        observation: The padded observations that JaxMARL returned with that state.
        active_mask: The agents that are not done.
        step_count: The number of steps since the reset.
        world_state: The critic's input that JaxMARL returned with the observations, if any.
    """

    env_state: PyTree
    observation: Float[Array, "agent feature"]
    active_mask: Bool[Array, " agent"]
    step_count: Int[Array, ""]
    world_state: Float[Array, " hint"] | None = None


class JaxMarlAdapter(AbstractTask):
    """A JaxMARL environment as a task.

    JaxMARL has a single `done` flag. It is a truncation only if nothing but the time limit caused it.

    Args:
        name: A name in JaxMARL's registry, or a `LOCATION:NAME` reference to an environment class.
        kwargs: The constructor's arguments.
        profile: What inspecting the environment has found.
        keeps_structure: Whether the agent specs get the layout of the observations.
    """

    def __init__(
        self, name: str, kwargs: Mapping[str, object], profile: TaskProfile, keeps_structure: bool = False
    ) -> None:
        self.env = families.make_env(name, kwargs, profile.is_legacy)
        self.profile = profile
        self.agents = list(self.env.agents)
        self.max_steps = getattr(self.env, "max_steps", DEFAULT_HORIZON if profile.is_legacy else None)
        # JaxMARL's MPE environments run one step past `max_steps`.
        time_limit = families.get_time_limit(self.env) if self.max_steps is None else int(self.max_steps) + 1
        self.horizon = profile.length_bound or time_limit or DEFAULT_HORIZON

        def reset_env(key: PRNGKeyArray) -> tuple[list[PyTree], PyTree]:
            observations, env_state = self.env.reset(key)
            return families.split_observations(self.env, observations), env_state

        observations, env_state = jax.eval_shape(reset_env, jax.random.key(0))
        observation_sizes = [sum(leaf.size for leaf in jax.tree.leaves(tree)) for tree in observations]
        self.agent_specs = AgentSpecs.from_env(
            self.env, self.agents, observation_sizes, time_limit, families.get_speaker_names(self.env)
        )
        if keeps_structure:
            self.agent_specs = self.agent_specs.with_layouts([find_layout(tree, 0) for tree in observations])
        self.actions = make_action_space(self.agent_specs)
        self._get_action_masks = self._find_action_mask_function(env_state)
        self._reports_wins = families.is_smax(self.env) and not profile.is_legacy

    @property
    def verdicts(self) -> tuple[str, ...]:  # type: ignore[override]
        return (WIN_METRIC,) if self._reports_wins else ()

    def reset(self, key: PRNGKeyArray) -> JaxMarlState:
        observations, env_state = self.env.reset(key)
        return JaxMarlState(
            # An explicit dtype removes weak typing, as `step` does, so that both states share compiled code.
            env_state=jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.asarray(leaf).dtype), env_state),
            observation=self._stack_observations(observations),
            active_mask=jnp.ones(len(self.agents), bool),
            step_count=jnp.zeros((), int),
            world_state=self._read_world_state(observations),
        )

    def observe(self, state: JaxMarlState) -> View:
        specs = self.agent_specs
        action_mask = None if specs.action_mask.all() else jnp.asarray(specs.action_mask)
        if self._get_action_masks is not None:
            action_mask = self._stack_action_masks(self._get_action_masks(state.env_state))
        observation_mask = None if specs.observation_mask.all() else jnp.asarray(specs.observation_mask)
        hints = None if state.world_state is None else jnp.tile(state.world_state, (len(self.agents), 1))
        return View(
            state.observation, state.active_mask, sensed=observation_mask, legal=action_mask, hints=hints
        )

    def step(self, state: JaxMarlState, action: Array, key: PRNGKeyArray) -> tuple[JaxMarlState, Outcome]:
        agent_actions = [
            action_spec.unflatten_action(jnp.asarray(action_spec.decode_action(agent_action)))
            for action_spec, agent_action in zip(self.agent_specs.action_specs, action, strict=True)
        ]
        actions = families.join_actions(self.env, agent_actions)
        observations, env_state, rewards, dones, info = self.env.step_env(key, state.env_state, actions)
        # JaxMARL may change a leaf's dtype in a step, which the carry of a scan does not allow.
        env_state = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), env_state, state.env_state)

        done = jnp.asarray(dones["__all__"], bool).reshape(())
        agent_done = jnp.hstack([dones.get(agent, done) for agent in self.agents]).astype(bool)
        step_count = state.step_count + 1
        truncated = done & (self.max_steps is not None and step_count >= self.max_steps)
        if not self.profile.is_legacy:
            if "truncation" in info:  # Brax tells the two endings apart itself.
                truncated = done & (info["truncation"] > 0)
            elif self.max_steps is not None:
                truncated &= ~families.is_terminal(self.env, key, state.env_state, actions, env_state)
        # At the last step all agents are done, but they stay active so that the critic can bootstrap.
        active_mask = jnp.where(done, state.active_mask, ~agent_done)
        next_state = JaxMarlState(
            env_state,
            self._stack_observations(observations),
            active_mask,
            step_count,
            self._read_world_state(observations),
        )

        reward = self._stack_rewards(rewards, state.active_mask)
        shaped = None
        if "shaped_reward" in info and not self.profile.is_legacy:
            shaped = reward + self._stack_rewards(info["shaped_reward"], state.active_mask)
        metrics = {WIN_METRIC: families.has_won_battle(self.env, env_state)} if self._reports_wins else {}
        return next_state, Outcome(reward, done & ~truncated, metrics, shaped, cut=truncated)

    def _find_action_mask_function(self, env_state: PyTree) -> Callable[[PyTree], dict[str, Array]] | None:
        """Return the environment's function from a state to each agent's action mask, if it has one."""
        if not self.agent_specs.discrete:
            return None
        if families.has_placeholder_masks(self.env) and not self.profile.is_legacy:
            return None
        get_action_masks = getattr(self.env, "get_legal_moves", self.env.get_avail_actions)
        try:
            jax.eval_shape(get_action_masks, env_state)
        except NotImplementedError:
            return None
        return get_action_masks

    def _stack_action_masks(self, masks: Mapping[str, PyTree]) -> Bool[Array, "agent action"]:
        rows = [masks[agent] for agent in self.agents]
        if self.profile.is_legacy:
            return _stack_padded(rows, self.actions.size) > 0
        for index, spec in enumerate(self.agent_specs.action_specs):
            is_padded = len(spec.counts) == 1 and getattr(rows[index], "shape", None) == (self.actions.size,)
            if not is_padded:
                rows[index] = spec.expand_mask(rows[index], self.agents[index])
        return (_stack_padded(rows, self.actions.size) > 0) & self.agent_specs.action_mask

    def _stack_rewards(self, rewards: PyTree, active_mask: Bool[Array, " agent"]) -> Float[Array, " agent"]:
        """Stack `rewards` so that their sum is the team's, and give an inactive agent's to its own side."""
        reward = jnp.hstack([rewards[agent] for agent in self.agents]).astype(float)
        if self.profile.identical_rewards:  # Each agent holds a copy of the team's reward.
            reward /= len(self.agents)
        adversary_mask = self.agent_specs.adversary_mask
        if self.profile.is_legacy or not adversary_mask.any():
            return redistribute_inactive_rewards(reward, active_mask)
        first_side, second_side = (
            redistribute_inactive_rewards(reward * side_mask, active_mask & side_mask)
            for side_mask in (adversary_mask, ~adversary_mask)
        )
        return first_side + second_side

    def _stack_observations(self, observations: PyTree) -> Float[Array, "agent feature"]:
        template, layout = self.agent_specs.observation_template, self.agent_specs.layout
        rows: Iterable[PyTree] = families.split_observations(self.env, observations)
        if layout is not None:
            rows = layout.pool_pixels(_stack_padded(rows, layout.raw_size))
        return _stack_padded(rows, template.shape[1]) + template

    def _read_world_state(self, observations: PyTree) -> Float[Array, " hint"] | None:
        """Return the `world_state` of `observations`, scaled to order 1 by a symmetric logarithm."""
        if self.profile.is_legacy or not (
            isinstance(observations, Mapping) and "world_state" in observations
        ):
            return None
        world_state = jnp.ravel(observations["world_state"]).astype(float)
        return jnp.sign(world_state) * jnp.log1p(jnp.abs(world_state))


def _stack_padded(values: Iterable[PyTree], width: int) -> Float[Array, "agent width"]:
    """Flatten each agent's entry of `values` into one row, padded with zeros to `width`."""
    rows = [jnp.hstack([jnp.ravel(leaf) for leaf in jax.tree.leaves(value)], dtype=float) for value in values]
    return jnp.stack([jnp.pad(row, (0, width - len(row))) for row in rows])
