"""Flow's ring and figure eight (Vinitsky et al. 2018), with SUMO's car-following model ported to JAX.

Units are meters and seconds.
"""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from reticent.config.fields import Settings
from reticent.config.task_settings import RingSettings
from reticent.graph import Graph
from reticent.tasks.base import AbstractTask, Continuous, Outcome, View
from reticent.tasks.render_layouts import CIRCLE_RADIUS, Points, RenderLayout, compute_circle_points

TIME_STEP = 0.1
CAR_LENGTH = 5.0
SPEED_LIMIT = 30.0
MAX_COMMANDED_ACCELERATION = 3.0
IDM_ACCELERATION, IDM_DECELERATION, IDM_JAM_GAP = 2.6, 4.5, 2.5
COMMAND_RAMP_STEPS = 1.01
"""SUMO applies a speed command as a ramp that lasts one millisecond longer than a step."""

ARC_LENGTH = 45 * math.pi
# For each segment: its true start, the position that Flow reports there, and that position's slope.
FIGURE_EIGHT_SEGMENTS = np.array(
    [
        (0, 0.28, 1),
        (30, 30.28, 1),
        (39.4, 36.48, 1),
        (69.4, 66.48, 0),
        (69.5, 66.76, 1),
        (210.87, 66.76 + ARC_LENGTH, 0),
        (210.97, 67.04 + ARC_LENGTH, 1),
        (240.97, 97.04 + ARC_LENGTH, 1),
        (250.37, 103.24 + ARC_LENGTH, 1),
        (280.37, 133.24 + ARC_LENGTH, 0),
        (283.47, 133.52 + ARC_LENGTH, 1),
        (424.84, 0, 0),
    ]
)
FIGURE_EIGHT_INITIAL_POSITIONS = (
    0, 39.4, 68.167143, 96.754286, 125.521429, 154.288571, 183.055714,
    211.641188, 240.408331, 272.375473, 303.962616, 332.729759, 361.496902, 390.264045,
)  # fmt: skip
CROSSING_ENTRIES = 30.0, 240.97
"""The two positions at which the figure eight's lane enters the crossing."""
CROSSING_OCCUPIED_LENGTH = 11.3
"""A car occupies the crossing until it is this far past the entry."""
STOP_LINE_DEPTH = 0.6
"""The distance past the entry at which a blocked car stops."""
MIN_STOP_GAP = 0.01


class RingRoadState(eqx.Module):
    """The cars on a closed single-lane road.

    Attributes:
        position: The distance of each front bumper along the road.
        gap: The bumper-to-bumper distance to the car ahead. It is integrated separately, because differences
            of positions lose precision in float32.
        speed: Each car's speed.
        desired_speed: Each car's free-flow speed in the intelligent driver model.
        crossing_steps: The number of steps for which each car has occupied the crossing.
    """

    position: Float[Array, " car"]
    gap: Float[Array, " car"]
    speed: Float[Array, " car"]
    desired_speed: Float[Array, " car"]
    crossing_steps: Float[Array, " car"]


def compute_idm_speed(state: RingRoadState, gap: Array, speed_ahead: Array | float, jam_gap: float) -> Array:
    """Compute the next speed under the intelligent driver model (IDM). SUMO caps every command at it.

    v' = max(0, v + dt a (1 - (v / v0)^4 - (s* / s)^2)), where s* = s0 + max(0, v T + v dv / (2 sqrt(a b)))
    and the time headway T is 1 second.

    Args:
        state: Supplies each car's speed v and desired speed v0.
        gap: The distance s to the obstacle ahead.
        speed_ahead: The obstacle's speed, v - dv.
        jam_gap: The gap s0 at a standstill.
    """
    speed = state.speed
    braking_gap = speed * (speed - speed_ahead) / (2 * math.sqrt(IDM_ACCELERATION * IDM_DECELERATION))
    desired_gap = jam_gap + jnp.maximum(speed + braking_gap, 0)
    acceleration_fraction = 1 - (speed / state.desired_speed) ** 4 - (desired_gap / gap) ** 2
    return jnp.maximum(speed + TIME_STEP * IDM_ACCELERATION * acceleration_fraction, 0)


class AbstractRingRoad(AbstractTask):
    """Car i follows car i + 1 on a closed single-lane road. An action is a commanded acceleration.

    Attributes:
        road_length: The length of one lap.
        initial_positions: Each car's position after a reset.
        target_speed: The speed at which a car's reward is highest.
    """

    graph: Graph
    actions = Continuous(1)
    horizon = 1500
    action_limit = MAX_COMMANDED_ACCELERATION

    def __init__(self, road_length: float, initial_positions: np.ndarray, target_speed: float) -> None:
        self.road_length = road_length
        self.initial_positions = initial_positions
        self.target_speed = target_speed
        self.graph = Graph.line(len(initial_positions), closed=True)

    def reset(self, key: PRNGKeyArray) -> RingRoadState:
        car_count = self.graph.agent_count
        speed_factor = 1 + 0.1 * jax.random.normal(key, (car_count,))
        return self.make_initial_state(
            jnp.asarray(self.initial_positions), jnp.zeros(car_count), speed_factor
        )

    def make_initial_state(self, position: Array, speed: Array, speed_factor: Array) -> RingRoadState:
        """Build a state in which no car has entered the crossing.

        Args:
            position: Each car's distance along the road.
            speed: Each car's speed.
            speed_factor: Each car's desired speed as a fraction of `SPEED_LIMIT`. It is capped at 1.
        """
        gap = (jnp.roll(position, -1) - position) % self.road_length - CAR_LENGTH
        desired_speed = SPEED_LIMIT * jnp.minimum(speed_factor, 1)
        return RingRoadState(position, gap, speed, desired_speed, crossing_steps=jnp.zeros_like(speed))

    def observe(self, state: RingRoadState) -> View:
        observed_position = self.compute_observed_position(state.position)
        features = [state.speed / SPEED_LIMIT, observed_position / self.road_length]
        privileged_features = [jnp.log(state.gap / 10), (jnp.roll(state.speed, -1) - state.speed) / 5]
        return View(jnp.stack(features, axis=-1), hints=jnp.stack(privileged_features, axis=-1))

    def step(
        self, state: RingRoadState, action: Float[Array, "car 1"], key: PRNGKeyArray
    ) -> tuple[RingRoadState, Outcome]:
        acceleration = jnp.clip(action[:, 0], -MAX_COMMANDED_ACCELERATION, MAX_COMMANDED_ACCELERATION)
        speed_change = jnp.maximum(acceleration * TIME_STEP, -state.speed)
        commanded_speed = state.speed + speed_change / COMMAND_RAMP_STEPS
        following_limit = compute_idm_speed(state, state.gap, jnp.roll(state.speed, -1), IDM_JAM_GAP)
        crossing_steps, crossing_limit = self.apply_right_of_way(state)
        speed = jnp.minimum(commanded_speed, jnp.minimum(following_limit, crossing_limit))
        position = (state.position + TIME_STEP * speed) % self.road_length
        gap = state.gap + TIME_STEP * (jnp.roll(speed, -1) - speed)
        next_state = RingRoadState(position, gap, speed, state.desired_speed, crossing_steps)

        speed_error = speed - self.target_speed
        reward = self.target_speed - jnp.abs(speed_error)
        standstill_error_norm = self.target_speed * math.sqrt(self.graph.agent_count)
        # Metrics are averaged over steps and the published score is a sum, so scale by the horizon.
        score = self.horizon * jnp.maximum(1 - jnp.linalg.norm(speed_error) / standstill_error_norm, 0)
        # Train on each car's term of the score: the published reward does not penalize stop-and-go waves.
        shaped_reward = self.target_speed - speed_error**2 / self.target_speed
        return next_state, Outcome(reward, measures={"score": score}, shaped=shaped_reward)

    def compute_observed_position(self, position: Array) -> Array:
        """Map each true `position` to the one that Flow reports."""
        return position

    def apply_right_of_way(self, state: RingRoadState) -> tuple[Array, Array | float]:
        """Return the next `crossing_steps` of `state`, and the speed limit that cross traffic imposes."""
        return state.crossing_steps, SPEED_LIMIT

    def project_to_image(self, position: np.ndarray) -> Points:
        """Map each `position` along the road to image coordinates."""
        return compute_circle_points(position / self.road_length)

    def make_render_layout(self, states: RingRoadState) -> RenderLayout:
        return RenderLayout(
            positions=self.project_to_image(np.asarray(states.position)),
            agent_radius=min(0.5 / self.graph.agent_count, 0.016),
            legend="red: under 1 m/s",
            highlight_mask=np.asarray(states.speed) < 1,
            roads=[self.project_to_image(np.linspace(0, self.road_length, 200))],
            road_width=0.045,
        )


class Ring(AbstractRingRoad):
    """A circular road. Its length scales with the car count, to keep the density of the original 22 cars."""

    def __init__(self, settings: RingSettings) -> None:
        super().__init__(
            road_length=260.4 * settings.agents / 22,
            initial_positions=260 / 22 * np.arange(settings.agents),
            target_speed=10.0,
        )


class FigureEight(AbstractRingRoad):
    """Fourteen cars on a road that crosses itself once."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(
            road_length=427.94, initial_positions=np.array(FIGURE_EIGHT_INITIAL_POSITIONS), target_speed=20.0
        )

    def compute_observed_position(self, position: Array) -> Array:
        observed_position = position
        for start, observed_start, slope in FIGURE_EIGHT_SEGMENTS:
            segment_position = observed_start + slope * (position - start)
            observed_position = jnp.where(position >= start, segment_position, observed_position)
        return observed_position

    def apply_right_of_way(self, state: RingRoadState) -> tuple[Array, Array]:
        """Approximate SUMO's junction logic: a car stops for any that entered earlier from the other road."""
        first_depth, second_depth = [self._compute_depth(state.position, entry) for entry in CROSSING_ENTRIES]
        on_first_road = first_depth > second_depth
        depth = jnp.maximum(first_depth, second_depth)
        in_crossing = depth > 0
        steps = jnp.where(in_crossing, state.crossing_steps + 1, 0)
        # [i, j]: car j entered before car i. In a tie, the car that is farther in has priority.
        has_priority = (steps > steps[:, None]) | ((steps == steps[:, None]) & (depth > depth[:, None]))
        is_blocked = (in_crossing & has_priority & (on_first_road != on_first_road[:, None])).any(-1)
        stop_gap = STOP_LINE_DEPTH - depth
        braking_speed = compute_idm_speed(
            state, jnp.maximum(stop_gap, MIN_STOP_GAP), speed_ahead=0.0, jam_gap=0.0
        )
        blocked_limit = jnp.where(stop_gap < MIN_STOP_GAP, 0, braking_speed)
        return steps, jnp.where(is_blocked, blocked_limit, SPEED_LIMIT)

    def project_to_image(self, position: np.ndarray) -> Points:
        crossing_center = 35
        angle = 2 * np.pi * (position - crossing_center) / self.road_length
        return 0.5 + CIRCLE_RADIUS * np.stack([np.sin(angle), 0.6 * np.sin(2 * angle)], axis=-1)

    def _compute_depth(self, position: Array, entry: float) -> Array:
        """Compute the signed distance past `entry`. It wraps to negative when a car clears the crossing."""
        distance_past_exit = (position - entry - CROSSING_OCCUPIED_LENGTH) % self.road_length
        return distance_past_exit + CROSSING_OCCUPIED_LENGTH - self.road_length
