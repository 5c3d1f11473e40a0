"""Reads the demand of one episode from a running SUMO."""

import collections
import math
from typing import NamedTuple

import libsumo

from reticent.errors import TaskError
from reticent.tasks.signals.routing import Trip
from reticent.tasks.signals.scenario import Scenario
from reticent.tasks.signals.tables import VehicleType

DEFAULT_EPISODE_SECONDS = 3600
"""The shortest episode of a scenario that has no end time."""
CLEARANCE_SECONDS = 900
"""How long such an episode continues after the last departure, so that the last vehicles can arrive."""
MAX_EPISODE_SECONDS = 86_400
MAX_BEGIN_SECONDS = 7 * 86_400
MAX_VEHICLE_COUNT = 1_000_000


class Departure(NamedTuple):
    """One vehicle's `trip`, and its scheduled departure `time` in seconds from the start of the episode."""

    time: float
    trip: Trip


class Demand(NamedTuple):
    """The vehicles of one episode.

    Attributes:
        begin_seconds: The simulation time at which the episode starts.
        horizon: The number of steps per episode.
        departures: One entry per vehicle, in order of time.
        vehicle_type: The most common type among the vehicles.
    """

    begin_seconds: float
    horizon: int
    departures: list[Departure]
    vehicle_type: VehicleType


def read_demand(scenario: Scenario) -> Demand:
    """Step SUMO through one episode of `scenario`, and record each vehicle as it becomes due.

    SUMO must have been started with `--max-num-vehicles 0`, so that every vehicle stays pending. If no end
    time is set, the episode starts at the first departure. Unless `scenario` gives its length, it then ends
    `CLEARANCE_SECONDS` after the last one, or after `MAX_EPISODE_SECONDS`.

    Raises:
        TaskError: If the episode is too long, or has no vehicles or too many.
    """
    simulation = libsumo.simulation
    interval_seconds = scenario.control.interval_seconds
    begin_seconds = simulation.getTime()
    end_seconds = simulation.getEndTime()
    configured_seconds = scenario.episode_seconds or max(end_seconds - begin_seconds, 0)
    default_seconds = DEFAULT_EPISODE_SECONDS if scenario.is_legacy else MAX_EPISODE_SECONDS
    episode_seconds = configured_seconds or default_seconds
    if episode_seconds > MAX_EPISODE_SECONDS:
        raise TaskError(
            f"The episode length is {episode_seconds:,.0f} s: expected at most {MAX_EPISODE_SECONDS:,} s. "
            "Set --seconds."
        )
    horizon = math.ceil(episode_seconds / interval_seconds)

    # A calibrator can insert vehicles before the first departure of the route files.
    has_calibrators = libsumo.calibrator.getIDCount() > 0 and not scenario.is_legacy
    starts_at_first_departure = end_seconds < 0 and not has_calibrators
    departures: list[Departure] = []
    type_counts = collections.Counter[str]()
    while (time := simulation.getTime()) < begin_seconds + horizon * interval_seconds:
        libsumo.simulationStep(time + 1)
        for vehicle_id in simulation.getPendingVehicles():
            departures.append(Departure(time - begin_seconds, _read_trip(vehicle_id)))
            type_counts[libsumo.vehicle.getTypeID(vehicle_id)] += 1
            libsumo.vehicle.remove(vehicle_id)
        if len(departures) > MAX_VEHICLE_COUNT:
            raise TaskError(f"Over {MAX_VEHICLE_COUNT:,} vehicles depart in one episode. Reduce --seconds.")
        if simulation.getMinExpectedNumber() == 0:
            break
        if starts_at_first_departure and not departures and time < MAX_BEGIN_SECONDS:
            begin_seconds = time + 1
    if not departures:
        route_files = simulation.getOption("route-files") or "the route files"
        raise TaskError(f"No vehicle of {route_files} departs between the begin and end times.")
    if not configured_seconds:
        demand_seconds = max(departures[-1].time + CLEARANCE_SECONDS, DEFAULT_EPISODE_SECONDS)
        horizon = min(horizon, math.ceil(demand_seconds / interval_seconds))
    most_common_type, _ = type_counts.most_common(1)[0]
    return Demand(begin_seconds, horizon, departures, _read_vehicle_type(most_common_type))


def _read_trip(vehicle_id: str) -> Trip:
    vehicle = libsumo.vehicle
    edge_ids = vehicle.getRoute(vehicle_id)
    is_reroutable = vehicle.getParameter(vehicle_id, "has.rerouting.device") == "true"
    stop_edges = [libsumo.lane.getEdgeID(stop.lane) for stop in vehicle.getStops(vehicle_id) if stop.lane]
    if is_reroutable:
        via_edges = vehicle.getVia(vehicle_id) or stop_edges
        edge_ids = (edge_ids[0], *via_edges, edge_ids[-1])
    return Trip(edge_ids, is_reroutable, vehicle.getVehicleClass(vehicle_id), vehicle_id)


def _read_vehicle_type(type_id: str) -> VehicleType:
    return VehicleType(
        length=libsumo.vehicletype.getLength(type_id),
        min_gap=libsumo.vehicletype.getMinGap(type_id),
        acceleration=libsumo.vehicletype.getAccel(type_id),
        deceleration=libsumo.vehicletype.getDecel(type_id),
        imperfection=libsumo.vehicletype.getImperfection(type_id),
        reaction_seconds=libsumo.vehicletype.getTau(type_id),
        max_speed=libsumo.vehicletype.getMaxSpeed(type_id),
    )
