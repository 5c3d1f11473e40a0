"""The traffic signal task. Observations and rewards are functions of `SensorData`, from either simulator."""

import pkgutil

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from reticent.config.task_settings import SignalSettings
from reticent.errors import require_extra
from reticent.graph import Graph, parse_graph
from reticent.process_pool import SimulatorPool
from reticent.tasks.base import AbstractTask, Discrete, Outcome, View
from reticent.tasks.render_layouts import Points, RenderLayout
from reticent.tasks.signals.gathers import gather_unchecked
from reticent.tasks.signals.green_limits import GreenLimits
from reticent.tasks.signals.lights import build_light_tables
from reticent.tasks.signals.network import SignalNetwork
from reticent.tasks.signals.phase_demand import ZONE_METERS, compute_service_weights
from reticent.tasks.signals.queues import VehicleState
from reticent.tasks.signals.simulator import TrafficSimulator
from reticent.tasks.signals.tables import SimulatorTables

SUMO_TIMEOUT_SECONDS = 600.0
"""The time limit of one call to a SUMO worker process."""
MAX_ONE_HOT_AGENTS = 50
"""Up to this many agents, the critic identifies an agent by a one-hot vector. Above it, by its position."""
GREEN_SECONDS_UNIT = 40.0
RENDER_MARGIN_METERS = 200.0
RENDER_JAM_VEHICLE_COUNT = 30


class SensorData(eqx.Module):
    """A simulator's report after a step. Each per-lane array ends in a 0, which padded lane indices select.

    Attributes:
        vehicle_count: The vehicles on each lane.
        detected_count: The vehicles on each lane's detector, or on the whole lane if it has none.
        halted_count: The detected vehicles that are halted.
        assigned_count: The vehicles on each agent's edges, including those that are waiting to depart.
        arrived_count: The vehicles that have completed their trip in this episode.
        loaded_count: The vehicles that have become due to depart in this episode.
        vehicle_seconds: The time in this episode from due departure to arrival, summed over vehicles.
        phase: The index of the phase that each signal last selected.
        step_count: The number of steps in this episode so far.
        zone_count: The vehicles within each of `ZONE_METERS` of each lane's end, if they are observed.
    """

    vehicle_count: Float[Array, " lane"]
    detected_count: Float[Array, " lane"]
    halted_count: Float[Array, " lane"]
    assigned_count: Float[Array, " agent"]
    arrived_count: Float[Array, ""]
    loaded_count: Float[Array, ""]
    vehicle_seconds: Float[Array, ""]
    phase: Int[Array, " agent"]
    step_count: Int[Array, ""]
    zone_count: Float[Array, "lane zone"] | None = None


class SignalState(eqx.Module):
    """The state of one environment.

    Attributes:
        sensor_data: The simulator's latest report.
        traffic: The vehicles of the JAX simulator. It is None with SUMO, whose state stays in its process.
        green_seconds: How long each signal has shown its phase. It is None if no phase has a limit.
    """

    sensor_data: SensorData
    traffic: VehicleState | None = None
    green_seconds: Int[Array, " agent"] | None = None


class TrafficSignalTask(AbstractTask):
    """Adaptive traffic signal control: each agent is a signal, and its action selects the next phase.

    Args:
        network: The signals and their lanes.
        tables: The tables of the JAX simulator. With None, `reset` and `step` are not available, and only
            `SumoVectorEnv` can run the task.
        use_published_reward: Whether the reward is the papers' negative halted count, rather than the
            negative count of all assigned vehicles.
    """

    scores = ("time_in_system", "trips")
    high_variance = True
    graph: Graph

    def __init__(
        self, network: SignalNetwork, tables: SimulatorTables | None, use_published_reward: bool
    ) -> None:
        self.network = network
        self.control = network.scenario.control
        self.use_published_reward = use_published_reward
        self.horizon = network.horizon
        self.signal_ids = [signal.id for signal in network.signals]
        # `Signal.neighbors` lists the senders, whereas `parse_graph` takes the receivers.
        senders_by_signal = {signal.id: signal.neighbors for signal in network.signals}
        self.graph = parse_graph(senders_by_signal, self.signal_ids).reverse_edges()
        self.phase_counts = np.array([len(signal.phases) for signal in network.signals])
        self.actions = Discrete(int(self.phase_counts.max()))
        self.action_mask = np.arange(self.actions.size) < self.phase_counts[:, None]
        self.link_mask = network.incoming_lanes < len(network.lane_ids)
        self.density_scale = self.link_mask / self.control.observation_unit
        if not self.control.detector_length:
            observed_meters = np.append(network.lane_lengths, 0)[network.observed_lanes].sum(-1)
            self.density_scale /= np.maximum(observed_meters, 1e-3)
        has_limits = any(any([*each.min_green_seconds, *each.max_green_seconds]) for each in network.signals)
        self.green_limits = GreenLimits(network.signals, self.control) if has_limits else None
        self.runs_in_sumo = tables is None
        if tables is not None:
            self.simulator = TrafficSimulator(tables)
            self.light_tables = build_light_tables(network.signals, self.control, network.link_count)

    def reset(self, key: PRNGKeyArray) -> SignalState:
        sensor_data = SensorData(**jax.tree.map(jnp.asarray, self.make_sensor_template()))
        return self.make_initial_state(sensor_data, self.simulator.make_empty_state())

    def make_initial_state(self, sensor_data: SensorData, traffic: VehicleState | None = None) -> SignalState:
        """Return the state at the start of an episode, for one environment or a batch."""
        green_seconds = None if self.green_limits is None else jnp.zeros_like(sensor_data.phase)
        return SignalState(sensor_data, traffic, green_seconds)

    def observe(self, state: SignalState) -> View:
        sensor_data = state.sensor_data
        observation = self.compute_densities(sensor_data)
        observation_mask = self.link_mask
        phase_one_hot = jax.nn.one_hot(sensor_data.phase, self.actions.size)
        if self.control.observe_phase:
            observation = jnp.hstack([observation, phase_one_hot])
            observation_mask = np.hstack([observation_mask, self.action_mask])
        if self.control.observe_demand:
            demand = self.compute_phase_demand(sensor_data)
            observation = jnp.hstack([observation, jnp.log1p(demand).reshape(len(demand), -1)])
            observation_mask = np.hstack([observation_mask, self.action_mask.repeat(demand.shape[-1], 1)])
        action_mask = jnp.asarray(self.action_mask)
        if self.green_limits is not None:
            assert state.green_seconds is not None
            action_mask &= self.green_limits.get_action_mask(sensor_data.phase, state.green_seconds)
            observation = jnp.column_stack([observation, jnp.tanh(state.green_seconds / GREEN_SECONDS_UNIT)])
            observation_mask = np.pad(observation_mask, ((0, 0), (0, 1)), constant_values=True)
        return View(
            observation,
            sensed=jnp.asarray(observation_mask),
            legal=action_mask,
            hints=self._compute_privileged_features(sensor_data, phase_one_hot),
        )

    def step(
        self, state: SignalState, action: Int[Array, " agent"], key: PRNGKeyArray
    ) -> tuple[SignalState, Outcome]:
        assert state.traffic is not None, "The state must come from reset, not from SUMO."
        previous_data = state.sensor_data
        phase, green_seconds = self.select_phase(state, action)
        lights = self._get_lights(previous_data.phase, phase)
        start_time = previous_data.step_count * self.control.interval_seconds
        traffic, arrived_counts = self.simulator.simulate_interval(state.traffic, lights, start_time, key)
        sensor_data = self._read_sensors(traffic, previous_data, phase, arrived_counts)
        next_state = SignalState(sensor_data, traffic, green_seconds)
        return next_state, self.compute_outcome(previous_data, sensor_data)

    def select_render_state(self, states: SignalState) -> SignalState:
        """Drop the vehicles from `states`: over one episode of a city, they take gigabytes."""
        return SignalState(states.sensor_data)

    def make_render_layout(self, states: SignalState) -> RenderLayout:
        """Draw the signals on the road map, and highlight those that are congested in `states`."""
        positions = self.network.positions
        lower_corner = positions.min(0) - RENDER_MARGIN_METERS
        upper_corner = positions.max(0) + RENDER_MARGIN_METERS
        center = (lower_corner + upper_corner) / 2
        extent = (upper_corner - lower_corner).max()

        def map_to_canvas(points: Points) -> Points:
            return 0.5 + (points - center) * [1, -1] / extent

        roads = [map_to_canvas(shape) for shape in self.network.edge_shapes]
        return RenderLayout(
            positions=map_to_canvas(positions)[None],
            agent_radius=min(0.016, 0.09 / len(positions) ** 0.5),
            legend=f"red: over {RENDER_JAM_VEHICLE_COUNT} vehicles on its roads",
            highlight_mask=np.asarray(states.sensor_data.assigned_count) > RENDER_JAM_VEHICLE_COUNT,
            roads=[road for road in roads if (abs(road - 0.5) <= 0.5).all()],
            road_width=0.003,
            edge_curvature=0.15,
        )

    def make_sensor_template(self) -> dict[str, np.ndarray]:
        """Return the fields of `SensorData` for a network with no vehicles, as NumPy arrays."""
        lane_zeros = np.zeros(len(self.network.lane_ids) + 1, np.float32)
        scalar_zero = np.zeros((), np.float32)
        zone_data = {"zone_count": np.zeros((len(lane_zeros), len(ZONE_METERS)), np.float32)}
        return (zone_data if self.control.observe_demand else {}) | {
            "vehicle_count": lane_zeros,
            "detected_count": lane_zeros,
            "halted_count": lane_zeros,
            "assigned_count": np.zeros(len(self.signal_ids), np.float32),
            "arrived_count": scalar_zero,
            "loaded_count": scalar_zero,
            "vehicle_seconds": scalar_zero,
            "phase": np.zeros(len(self.signal_ids), np.int32),
            "step_count": np.zeros((), np.int32),
        }

    def compute_densities(self, sensor_data: SensorData) -> Float[Array, "*batch agent link"]:
        """Compute the papers' observation: each link's detected vehicles, scaled and clipped.

        `sensor_data` may also be a batch of NumPy arrays.
        """
        detected_count = sensor_data.detected_count[..., self.network.observed_lanes].sum(-1)
        return (detected_count * self.density_scale).clip(0, self.control.max_observation)

    def compute_pressures(self, sensor_data: SensorData) -> Float[Array, "*batch agent link"]:
        """Compute each link's pressure: the vehicles on its observed lanes, minus those on its outgoing lane.

        `sensor_data` may also be a batch of NumPy arrays.
        """
        incoming_count = sensor_data.vehicle_count[..., self.network.observed_lanes].sum(-1)
        return incoming_count - sensor_data.vehicle_count[..., self.network.outgoing_lanes]

    def compute_phase_demand(self, sensor_data: SensorData) -> Float[Array, "agent phase count"]:
        """Count the vehicles that each phase would serve: the halted ones, and those in each zone."""
        assert sensor_data.zone_count is not None
        lane_counts = jnp.column_stack([sensor_data.halted_count, sensor_data.zone_count])
        link_counts = lane_counts[self.network.observed_lanes].sum(-2)
        return compute_service_weights(self.network) @ link_counts

    def select_phase(self, state: SignalState, action: Array) -> tuple[Array, Array | None]:
        """Return the next phase and `green_seconds`. The phase is `action`, if that is in the action mask."""
        phase = action.astype(int) % self.phase_counts
        if self.green_limits is None:
            return phase, None
        assert state.green_seconds is not None
        return self.green_limits.enforce_limits(state.sensor_data.phase, state.green_seconds, phase)

    def compute_outcome(self, previous_data: SensorData, sensor_data: SensorData) -> Outcome:
        """Compute the reward and metrics of the step from `previous_data` to `sensor_data`."""
        halted_count = sensor_data.halted_count[self.network.incoming_lanes]
        capped_count = jnp.minimum(halted_count, self.control.max_halted_per_link)
        published_reward = -capped_count.sum(-1) / self.control.reward_divisor
        metrics = {
            "time_in_system": sensor_data.vehicle_seconds / jnp.maximum(sensor_data.loaded_count, 1),
            "trips": sensor_data.arrived_count,
            "published_reward": published_reward.sum(),
        }
        terminated = jnp.array(False)
        if self.use_published_reward:
            return Outcome(published_reward, terminated, metrics)
        # The discounted sum of a count's decrements is the initial count minus (1 - discount) times the
        # discounted sum of the counts. So the optimal policy is the same, and the critic need not predict a
        # backlog that no action caused.
        shaped_reward = previous_data.assigned_count - sensor_data.assigned_count
        return Outcome(-sensor_data.assigned_count, terminated, metrics, shaped=shaped_reward)

    def _compute_privileged_features(
        self, sensor_data: SensorData, phase_one_hot: Float[Array, "agent phase"]
    ) -> Float[Array, "agent feature"]:
        """Compute the critic's scaled inputs: phase, pressures, vehicle count, time and agent identity."""
        agent_count = len(self.signal_ids)
        if agent_count <= MAX_ONE_HOT_AGENTS:
            identity = np.eye(agent_count)
        else:
            centered_positions = self.network.positions - self.network.positions.mean(0)
            identity = centered_positions / centered_positions.std()
        scalar_features = [
            jnp.log1p(sensor_data.assigned_count) - 2,
            sensor_data.assigned_count / 100,
            jnp.full(agent_count, sensor_data.step_count / self.horizon),
        ]
        pressures = self.compute_pressures(sensor_data) / 10
        return jnp.hstack([phase_one_hot, pressures, jnp.stack(scalar_features, -1), identity])

    def _get_lights(
        self, previous_phase: Int[Array, " agent"], phase: Int[Array, " agent"]
    ) -> Int[Array, "second agent*link"]:
        """Return the `LightState` of every link in each second of a step."""
        state_index, lights = self.light_tables
        previous_index = previous_phase % state_index.shape[1]  # That axis may have size 1.
        rows = jnp.asarray(state_index)[np.arange(len(phase)), previous_index, phase]
        # Fused with the reshape, the gather would compute an index for each link.
        agent_lights = jax.lax.optimization_barrier(gather_unchecked(lights, rows.T))
        return agent_lights.reshape(self.control.interval_seconds, -1)

    def _read_sensors(
        self,
        traffic: VehicleState,
        previous_data: SensorData,
        phase: Int[Array, " agent"],
        arrived_counts: Int[Array, " second"],
    ) -> SensorData:
        """Compute the `SensorData` of the JAX simulator, at the end of the step after `previous_data`."""
        simulator = self.simulator
        tables = simulator.tables
        segments = tables.segments
        slot_mask = simulator.slot_indices < traffic.vehicle_count
        on_lane = slot_mask & (traffic.distance <= simulator.segment_lengths)
        detector_range = (self.control.detector_length or np.inf) - segments.distance_to_lane_end
        detected = on_lane & (traffic.distance < np.float32(detector_range))
        halted = detected & (traffic.speed < self.control.halting_speed)
        masks = [on_lane, detected, halted]
        for zone_meters in ZONE_METERS if self.control.observe_demand else ():
            masks.append(
                on_lane & (traffic.distance < np.float32(zone_meters - segments.distance_to_lane_end))
            )
        segment_counts = jnp.stack([mask.sum(0, dtype=float) for mask in masks], -1)
        lane_counts = jax.ops.segment_sum(segment_counts, segments.sensor_index, len(self.network.lane_ids))
        vehicle_count, detected_count, halted_count, *zone_counts = jnp.pad(lane_counts, ((0, 1), (0, 0))).T

        loaded_by_entry = jnp.asarray(tables.loaded_by_entry)[previous_data.step_count]
        pending_count = loaded_by_entry - traffic.departed_count
        queue_counts = jnp.append(traffic.vehicle_count, pending_count)
        queue_agents = np.append(segments.agent_index, tables.entry_agents)
        assigned_count = jax.ops.segment_sum(queue_counts, queue_agents, len(phase))
        in_system_counts = jnp.asarray(tables.loaded_by_second)[previous_data.step_count] - arrived_counts
        return SensorData(
            vehicle_count=vehicle_count,
            detected_count=detected_count,
            halted_count=halted_count,
            assigned_count=assigned_count.astype(float),
            arrived_count=arrived_counts[-1].astype(float),
            loaded_count=loaded_by_entry.sum(dtype=float),
            vehicle_seconds=previous_data.vehicle_seconds + in_system_counts.sum(),
            phase=phase,
            step_count=previous_data.step_count + 1,
            zone_count=jnp.stack(zone_counts, -1) if zone_counts else None,
        )


def make_signal_task(settings: SignalSettings) -> TrafficSignalTask:
    """Load the scenario of `settings` with SUMO, in a subprocess, and build its task."""
    require_extra("libsumo", "sumo")
    scenario = pkgutil.resolve_name(settings.scenario)(settings)
    loader_pool = SimulatorPool(
        scenario.name,
        "reticent.tasks.signals.loader:ScenarioLoader",
        init_args=(scenario,),
        worker_count=1,
        timeout=SUMO_TIMEOUT_SECONDS,
    )
    build_tables = settings.simulator == "fast"
    network, tables = loader_pool.call("load", {0: build_tables})[0]
    loader_pool.close()
    return TrafficSignalTask(network, tables, use_published_reward=settings.reward == "published")
