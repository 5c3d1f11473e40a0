"""A platoon under cooperative adaptive cruise control (Chu et al. 2020). Car 0 follows a scripted leader.

Units are meters and seconds.
"""

import abc
import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from reticent.config.task_settings import PlatoonSettings
from reticent.graph import Graph
from reticent.ops import tree_where
from reticent.tasks.base import AbstractTask, Discrete, Outcome, View
from reticent.tasks.render_layouts import RenderLayout

TIME_STEP = 0.1
TARGET_HEADWAY, TARGET_SPEED = 20.0, 15.0
MAX_SPEED, MAX_ACCELERATION = 30.0, 2.5
STOP_HEADWAY, FREE_FLOW_HEADWAY = 5.0, 35.0
COLLISION_HEADWAY = 1.0
COLLISION_PENALTY = 1000.0
SAFE_HEADWAY = 10.0
SAFETY_WEIGHT = 5.0
ACCELERATION_WEIGHT = 0.1
CONTROLLER_GAIN = 0.5
LEADER_BRAKING_STEPS = 299


class PlatoonState(eqx.Module):
    """The cars, front to back.

    Attributes:
        headway: Each car's distance to the car ahead.
        speed: Each car's speed.
        acceleration: Each car's actual acceleration in the last step.
        initial_speed: The leader's speed at the start of the episode.
        step_count: The number of steps since the reset.
        collided: Whether a collision has occurred. After one, only `step_count` changes.
    """

    headway: Float[Array, " car"]
    speed: Float[Array, " car"]
    acceleration: Float[Array, " car"]
    initial_speed: Float[Array, ""]
    step_count: Int[Array, ""]
    collided: Bool[Array, ""]

    @property
    def speed_ahead(self) -> Float[Array, " car"]:
        """The speed of the car ahead. The leader's changes linearly to `TARGET_SPEED`."""
        braking_fraction = jnp.minimum(self.step_count / LEADER_BRAKING_STEPS, 1)
        leader_speed = self.initial_speed + (TARGET_SPEED - self.initial_speed) * braking_fraction
        return jnp.append(leader_speed, self.speed[:-1])

    @property
    def optimal_speed(self) -> Float[Array, " car"]:
        """The speed that the optimal velocity model (OVM) prescribes for each headway."""
        fraction = jnp.clip((self.headway - STOP_HEADWAY) / (FREE_FLOW_HEADWAY - STOP_HEADWAY), 0, 1)
        return MAX_SPEED / 2 * (1 - jnp.cos(jnp.pi * fraction))


class AbstractPlatoon(AbstractTask):
    """Each car switches the two gains of its controller to hold the target headway and speed.

    An action's low bit enables the gain toward the optimal speed, and its high bit the gain toward the speed
    of the car ahead.
    """

    graph: Graph
    actions = Discrete(4)
    horizon = 600
    verdicts = ("collision_rate",)

    def __init__(self, settings: PlatoonSettings) -> None:
        self.graph = Graph.line(settings.agents)

    @abc.abstractmethod
    def make_initial_state(self, noise: Float[Array, ""]) -> PlatoonState:
        """Build the initial state from `noise`, which is uniform in [0, 1)."""

    def reset(self, key: PRNGKeyArray) -> PlatoonState:
        return self.make_initial_state(jax.random.uniform(key))

    def observe(self, state: PlatoonState) -> View:
        relative_speed = state.speed_ahead - state.speed
        features = [
            (state.speed - TARGET_SPEED) / TARGET_SPEED,
            jnp.clip(relative_speed / 5, -2, 2),
            jnp.clip((state.optimal_speed - state.speed) / 5, -2, 2),
            (state.headway + relative_speed * TIME_STEP - TARGET_HEADWAY) / TARGET_HEADWAY,
            state.acceleration / MAX_ACCELERATION,
        ]
        scaled_time = state.step_count / LEADER_BRAKING_STEPS - 1
        scaled_car_index = jnp.linspace(-1, 1, self.graph.agent_count)
        privileged_features = jnp.broadcast_arrays(state.collided, scaled_time, scaled_car_index)
        return View(jnp.stack(features, axis=-1), hints=jnp.stack(privileged_features, axis=-1))

    def step(
        self, state: PlatoonState, action: Int[Array, " car"], key: PRNGKeyArray
    ) -> tuple[PlatoonState, Outcome]:
        frozen_state = dataclasses.replace(state, step_count=state.step_count + 1)
        next_state: PlatoonState = tree_where(state.collided, frozen_state, _move_cars(state, action))
        cost = (
            (next_state.headway - TARGET_HEADWAY) ** 2
            + (next_state.speed - TARGET_SPEED) ** 2
            + ACCELERATION_WEIGHT * next_state.acceleration**2
        )
        reward = -jnp.where(next_state.collided, COLLISION_PENALTY, cost)
        # After a collision, train on the frozen state's cost: COLLISION_PENALTY would dominate the return.
        shaped_reward = -cost - SAFETY_WEIGHT * jnp.minimum(next_state.headway - SAFE_HEADWAY, 0) ** 2
        metrics = {"collision_rate": next_state.collided}
        return next_state, Outcome(reward, measures=metrics, shaped=shaped_reward)

    def make_render_layout(self, states: PlatoonState) -> RenderLayout:
        leader_x, road_y = 0.96, 0.25
        headway = np.asarray(states.headway)
        leader_distance = headway.cumsum(-1)
        car_x = leader_x - 0.92 * leader_distance / leader_distance.max()
        return RenderLayout(
            positions=np.stack(np.broadcast_arrays(car_x, road_y), axis=-1),
            agent_radius=min(0.2 / self.graph.agent_count, 0.015),
            legend="green: the leader; red: 2 m off its headway",
            highlight_mask=abs(headway - TARGET_HEADWAY) > 2,
            roads=[np.array([[0, road_y], [1, road_y]])],
            road_width=0.045,
            target_positions=np.full((len(headway), 1, 2), [leader_x, road_y]),
            edge_curvature=0.45,
            height=0.5,
        )

    def _make_state(self, first_headway: Array | float, speed: Array | float) -> PlatoonState:
        """Build a state in which all cars have `speed`, and all but the first have `TARGET_HEADWAY`."""
        zeros = jnp.zeros(self.graph.agent_count)
        return PlatoonState(
            headway=(zeros + TARGET_HEADWAY).at[0].set(first_headway),
            speed=zeros + speed,
            acceleration=zeros,
            initial_speed=zeros[0] + speed,
            step_count=jnp.zeros((), int),
            collided=jnp.array(False),
        )


class Catchup(AbstractPlatoon):
    """The first car starts at 1.5 to 2.5 times the target headway."""

    def make_initial_state(self, noise: Float[Array, ""]) -> PlatoonState:
        return self._make_state(TARGET_HEADWAY * (1.5 + noise), TARGET_SPEED)


class Slowdown(AbstractPlatoon):
    """All cars start at 1.5 to 2.5 times the target speed, and the leader brakes for half of the episode."""

    def make_initial_state(self, noise: Float[Array, ""]) -> PlatoonState:
        return self._make_state(TARGET_HEADWAY, TARGET_SPEED * (1.5 + noise))


def _move_cars(state: PlatoonState, action: Int[Array, " car"]) -> PlatoonState:
    """Apply the controller for one step, and integrate the headways by the trapezoidal rule."""
    relative_speed = state.speed_ahead - state.speed
    optimal_speed_term = (action % 2) * (state.optimal_speed - state.speed)
    relative_speed_term = (action // 2) * relative_speed
    command = CONTROLLER_GAIN * (optimal_speed_term + relative_speed_term)
    speed_change = jnp.clip(command, -MAX_ACCELERATION, MAX_ACCELERATION) * TIME_STEP
    speed = jnp.clip(state.speed + speed_change, 0, MAX_SPEED)
    next_state = dataclasses.replace(
        state, speed=speed, acceleration=(speed - state.speed) / TIME_STEP, step_count=state.step_count + 1
    )
    headway = state.headway + TIME_STEP / 2 * (relative_speed + next_state.speed_ahead - speed)
    return dataclasses.replace(next_state, headway=headway, collided=headway.min() < COLLISION_HEADWAY)
