"""Loads a scenario in a worker process. SUMO parses the files, so any input that it accepts is valid."""

import gc

import libsumo
import sumolib

from reticent.errors import TaskError
from reticent.tasks.signals.demand import read_demand
from reticent.tasks.signals.network import SignalNetwork
from reticent.tasks.signals.network_builder import build_signal_network
from reticent.tasks.signals.programs import read_signal
from reticent.tasks.signals.routing import RoadGraph
from reticent.tasks.signals.scenario import Scenario, Signal
from reticent.tasks.signals.sumo_runtime import SumoRuntime, is_option_enabled
from reticent.tasks.signals.table_builder import TableBuilder
from reticent.tasks.signals.tables import SimulatorTables


class ScenarioLoader:
    """The worker-side object that converts one scenario to tables."""

    def __init__(self, scenario: Scenario) -> None:
        gc.disable()  # The process exits after one call of `load`.
        self.scenario = scenario
        self.runtime = SumoRuntime(scenario)

    def load(self, build_tables: bool) -> tuple[SignalNetwork, SimulatorTables | None]:
        """Return the signal network and, if `build_tables`, the tables of the JAX simulator."""
        get_option = libsumo.simulation.getOption
        with self.runtime.wrap_sumo_errors():
            # SUMO inserts no vehicle, so the demand is read without being simulated.
            self.runtime.start({"--max-num-vehicles": 0})
            _validate_step_length()
            net = sumolib.net.readNet(get_option("net-file"), withInternal=True)
            signals = _read_signals(self.scenario, net)
            demand = read_demand(self.scenario)
            teleport_seconds = sumolib.miscutils.parseTime(get_option("time-to-teleport"))
            road_graph = RoadGraph(net, is_option_enabled("ignore-route-errors"))
            network = build_signal_network(
                self.scenario, signals, road_graph, demand.begin_seconds, demand.horizon
            )
        if not build_tables:
            return network, None
        builder = TableBuilder(network, road_graph, demand.vehicle_type)
        return network, builder.build_tables(demand.departures, teleport_seconds)


def _validate_step_length() -> None:
    """Reject a `step-length` under which the per-second vehicle counts would be wrong."""
    step_seconds = libsumo.simulation.getDeltaT()
    step_milliseconds = round(1000 * step_seconds)
    if 1000 % step_milliseconds != 0:
        raise TaskError(f"The option step-length is {step_seconds:g} s: expected a divisor of 1 s.")


def _read_signals(scenario: Scenario, net: sumolib.net.Net) -> list[Signal]:
    """Return the scenario's signals, validated against `net`. If it lists none, return all road signals."""
    rail_ids = {node.getID() for node in net.getNodes() if node.getType().startswith("rail")}
    signal_ids = [signal_id for signal_id in libsumo.trafficlight.getIDList() if signal_id not in rail_ids]
    if not signal_ids:
        raise TaskError(
            f"{libsumo.simulation.getOption('net-file')} has no traffic signals: "
            "no junction is of type traffic_light. netconvert --tls.guess can add some."
        )
    if not scenario.signals:
        return [read_signal(scenario, signal_id) for signal_id in signal_ids]
    for signal in scenario.signals:
        link_count = len(signal.phases[0])
        if (
            signal.id not in signal_ids
            or len(libsumo.trafficlight.getControlledLinks(signal.id)) != link_count
        ):
            raise TaskError(
                f"The network does not match the task: junction {signal.id} should have a signal with "
                f"{link_count} links. For a custom network, use the task: signals"
            )
    return list(scenario.signals)
