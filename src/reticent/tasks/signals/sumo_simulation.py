"""One SUMO simulation in a worker process. It reports the same sensor data as the JAX simulator."""

import collections
import math
import re
from collections.abc import Sequence
from xml.etree import ElementTree
from xml.sax.saxutils import quoteattr

import libsumo
import numpy as np
from jaxtyping import Int

from reticent.process_pool import StepData
from reticent.tasks.signals.cache import write_cache_file
from reticent.tasks.signals.lights import get_light_sequence
from reticent.tasks.signals.network import SignalNetwork
from reticent.tasks.signals.phase_demand import ZONE_METERS
from reticent.tasks.signals.programs import start_actuated_program
from reticent.tasks.signals.scenario import ACTUATED_ACTION, SumoOptions
from reticent.tasks.signals.sumo_runtime import SumoRuntime, is_option_enabled

TRIP_OUTPUT_OPTIONS: SumoOptions = {"--tripinfo-output": "stdout"}
"""Only this output tells a vehicle that arrived from one that SUMO removed."""
REMOVED_TRIP_PATTERN = re.compile(r'(<tripinfo .* vaporized="[^"]+")')
"""The start tag of a removed vehicle's record. `vaporized`, the cause, is its last attribute."""
DELAY_PATTERN = re.compile(r'<tripinfo .* departDelay="([^"]+)" .* timeLoss="([^"]+)"')


class SumoSimulation:
    """One environment. `reset` and `step` return the fields of a `SensorData`, and `mean_delay`."""

    def __init__(self, network: SignalNetwork) -> None:
        self.network = network
        self.control = network.scenario.control
        self.runtime = SumoRuntime(network.scenario)
        self.detector_options: SumoOptions = {}
        if self.control.detector_length:
            detector_path = _write_detector_file(network.lane_ids, self.control.detector_length)
            self.detector_options["--additional-files"] = detector_path

    def reset(self, seed: int) -> StepData:
        """Restart SUMO with `seed`, and advance it to the start of the episode."""
        self.phase = np.zeros(len(self.network.signals), int)
        self.step_count = 0
        self.arrived_count = 0
        self.removed_counts = collections.Counter[int]()
        self.departed_count = 0
        self.vehicle_seconds = 0
        self.finished_delay_seconds = 0.0
        self.state_by_signal: dict[str, str] = {}
        self.origin_agent_by_vehicle: dict[str, int] = {}
        with self.runtime.wrap_sumo_errors():
            self.runtime.start(self.detector_options | TRIP_OUTPUT_OPTIONS | {"--seed": seed})
            self.runtime.read_output()  # The previous episode's last records are discarded.
            # Setting --begin or --end instead would change the demand from that which the loader read.
            if self.network.begin_seconds > libsumo.simulation.getTime():
                libsumo.simulationStep(self.network.begin_seconds)
            return self._read_sensors(pending_ids=())

    def step(self, action: Int[np.ndarray, " agent"]) -> StepData:
        """Simulate one control interval, with `action` as each signal's phase, or a negative code."""
        simulation = libsumo.simulation
        light_sequences = {}
        with self.runtime.wrap_sumo_errors():
            for signal, previous_phase, phase in zip(
                self.network.signals, self.phase, action.tolist(), strict=True
            ):
                if phase < 0:
                    if phase == ACTUATED_ACTION and self.step_count == 0:
                        start_actuated_program(signal)
                elif self.control.yellow_seconds is None:
                    libsumo.trafficlight.setPhase(signal.id, phase)
                else:
                    light_sequences[signal.id] = get_light_sequence(
                        signal, self.control, previous_phase, phase
                    )
            for second in range(self.control.interval_seconds):
                for signal_id, states in light_sequences.items():
                    if self.state_by_signal.get(signal_id) != states[second]:
                        libsumo.trafficlight.setRedYellowGreenState(signal_id, states[second])
                        self.state_by_signal[signal_id] = states[second]
                libsumo.simulationStep(simulation.getTime() + 1)
                self._count_finished_vehicles()
                self.departed_count += simulation.getDepartedNumber()
                pending_ids = simulation.getPendingVehicles()
                self.vehicle_seconds += self.departed_count - self.arrived_count + len(pending_ids)
            self.phase = action.clip(0)
            self.step_count += 1
            return self._read_sensors(pending_ids)

    def close(self) -> None:
        """Stop SUMO, which completes its output files."""
        libsumo.close()

    def _count_finished_vehicles(self) -> None:
        """Add the vehicles that left in the last second to `arrived_count` or to `removed_counts`.

        A removed vehicle never arrives: it stays assigned to the agent on whose edge it was removed.
        """
        finished_count = libsumo.simulation.getArrivedNumber()
        if finished_count == 0:
            return
        self.arrived_count += finished_count
        records = self.runtime.read_output()
        for depart_delay, time_loss in DELAY_PATTERN.findall(records):
            self.finished_delay_seconds += float(depart_delay) + float(time_loss)
        for start_tag in REMOVED_TRIP_PATTERN.findall(records):
            trip = ElementTree.fromstring(f"{start_tag}/>").attrib
            # SUMO gives the same cause if a vehicle teleports to the end of its route, which is an arrival.
            if trip["vaporized"] == "teleport" and not is_option_enabled("time-to-teleport.remove"):
                continue
            edge_id = libsumo.lane.getEdgeID(trip["arrivalLane"] or trip["departLane"])
            self.removed_counts[self.network.agent_by_edge[edge_id]] += 1
            self.arrived_count -= 1

    def _read_sensors(self, pending_ids: Sequence[str]) -> StepData:
        """Return the fields of a `SensorData`. `pending_ids` are the vehicles that are waiting to depart."""
        lane_ids = self.network.lane_ids
        sensor = libsumo.lanearea if self.control.detector_length else libsumo.lane
        zone_data = {"zone_count": self._count_zone_vehicles()} if self.control.observe_demand else {}
        return zone_data | {
            "vehicle_count": [*map(libsumo.lane.getLastStepVehicleNumber, lane_ids), 0],
            "detected_count": [*map(sensor.getLastStepVehicleNumber, lane_ids), 0],
            "halted_count": [*map(sensor.getLastStepHaltingNumber, lane_ids), 0],
            "assigned_count": self._count_assigned_vehicles(pending_ids),
            "arrived_count": self.arrived_count,
            "loaded_count": self.departed_count + len(pending_ids),
            "vehicle_seconds": self.vehicle_seconds,
            "phase": self.phase,
            "step_count": self.step_count,
            "mean_delay": self._compute_mean_delay(pending_ids),
        }

    def _count_zone_vehicles(self) -> Int[np.ndarray, "lane zone"]:
        """Count the vehicles within each of `ZONE_METERS` of each lane's end."""
        counts = np.zeros((len(self.network.lane_ids) + 1, len(ZONE_METERS)), int)
        for index, lane_id in enumerate(self.network.lane_ids):
            for vehicle_id in libsumo.lane.getLastStepVehicleIDs(lane_id):
                distance = self.network.lane_lengths[index] - libsumo.vehicle.getLanePosition(vehicle_id)
                counts[index] += np.less(distance, ZONE_METERS)
        return counts

    def _compute_mean_delay(self, pending_ids: Sequence[str]) -> float:
        """Return the mean of time loss plus depart delay. Unfinished trips count at the end."""
        vehicle, seconds = libsumo.vehicle, self.finished_delay_seconds
        if self.step_count == self.network.horizon:
            running_ids = {*vehicle.getIDList(), *vehicle.getTeleportingIDList()}
            seconds += math.fsum(map(vehicle.getTimeLoss, running_ids))
            seconds += math.fsum(map(vehicle.getDepartDelay, [*running_ids, *pending_ids]))
        return seconds / max(self.departed_count + len(pending_ids), 1)

    def _count_assigned_vehicles(self, pending_ids: Sequence[str]) -> list[int]:
        """Count each agent's vehicles: pending ones by origin, and the others by their latest edge."""
        vehicle = libsumo.vehicle
        agent_by_edge = self.network.agent_by_edge
        for vehicle_id in pending_ids:
            if vehicle_id not in self.origin_agent_by_vehicle:
                self.origin_agent_by_vehicle[vehicle_id] = agent_by_edge[vehicle.getRoute(vehicle_id)[0]]
        edge_by_vehicle = {vehicle_id: vehicle.getRoadID(vehicle_id) for vehicle_id in vehicle.getIDList()}
        for vehicle_id in vehicle.getTeleportingIDList():
            edge_by_vehicle[vehicle_id] = vehicle.getRoute(vehicle_id)[vehicle.getRouteIndex(vehicle_id)]
        counts = collections.Counter(map(self.origin_agent_by_vehicle.get, pending_ids))
        counts.update(agent_by_edge[edge_id] for edge_id in edge_by_vehicle.values())
        counts.update(self.removed_counts)
        return [counts[agent] for agent in range(len(self.network.signals))]


def _write_detector_file(lane_ids: Sequence[str], detector_length: float) -> str:
    """Write a lane area detector for the last `detector_length` meters of each lane, and return the path."""
    elements = [
        f'<laneAreaDetector id={quoteattr(lane_id)} lane={quoteattr(lane_id)} pos="{-detector_length}" '
        'endPos="-1" period="1000000" file="NUL"/>'
        for lane_id in lane_ids
    ]
    return write_cache_file("\n".join(["<additional>", *elements, "</additional>"]), ".add.xml")
