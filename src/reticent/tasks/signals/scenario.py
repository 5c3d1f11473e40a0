"""A scenario: SUMO's input files, the signals, and the definition of the control problem."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple
from xml.sax.saxutils import quoteattr

from reticent.tasks.signals.cache import write_cache_file

SumoOptions = dict[str, str | int]
"""SUMO's command-line options, such as `{"--end": 3600}`."""

TimingSeconds = int | Literal["network"]

OWN_PLAN_ACTION, ACTUATED_ACTION = -1, -2
"""The actions that leave a signal to SUMO: to its own program, or to an actuated version of that."""
FLOW_PERIOD_SECONDS = 300
VEHICLE_TYPE_XML = '<vType id="car" length="5" accel="5" decel="10"/>'
PEAK_HOUR_OPTIONS: SumoOptions = {"--time-to-teleport": 600, "--end": 3600}


@dataclass(frozen=True)
class Signal:
    """One traffic signal, which is one agent.

    Attributes:
        id: SUMO's id of the traffic light.
        phases: The phases that an action selects among. Each has one letter per link.
        neighbors: The ids of the signals from which this one receives messages.
        upstream_lanes: Id of a short lane -> ids of the upstream lanes that are observed together with it.
        phase_durations: The seconds of each phase. Only a signal that runs its own program has them.
        min_green_seconds: The minimum length of each phase.
        max_green_seconds: Its maximum length, where 0 is no limit.
        all_red_seconds: The clearance after a yellow, in which no link gains green.
    """

    id: str
    phases: Sequence[str]
    neighbors: Sequence[str] = ()
    upstream_lanes: dict[str, list[str]] = field(default_factory=dict)
    phase_durations: Sequence[float] = ()
    min_green_seconds: Sequence[int] = ()
    max_green_seconds: Sequence[int] = ()
    all_red_seconds: int = 0


@dataclass(frozen=True)
class ControlConfig:
    """The timing, observation and published reward of a scenario. The defaults are Monaco's.

    Attributes:
        interval_seconds: The control interval: simulated seconds per step.
        yellow_seconds: The length of the transition between two phases. With None, an action jumps to a
            phase of the signal's own program, which then runs on.
        detector_length: The meters before the stop line that a detector covers. None is the whole lane.
        halting_speed: The speed in m/s below which a vehicle counts as halted.
        observation_unit: The value that is observed as 1, in vehicles with a `detector_length` and
            otherwise in vehicles per meter.
        max_observation: The upper clipping bound of an observation.
        max_halted_per_link: The cap on each link's halted count in the published reward.
        reward_divisor: The divisor of the published reward.
        observe_phase: Whether the observation includes the current phase.
        observe_demand: Whether it includes the vehicle counts that each phase would serve.
        infer_upstream_lanes: Whether to find the lanes that are observed together with a short lane in the
            network, instead of in `Signal.upstream_lanes`.
        min_green_seconds: The minimum length of every phase. With "network", each phase has its own.
        max_green_seconds: Likewise, the maximum. 0 is no limit.
        all_red_seconds: Likewise, the clearance after a yellow.
    """

    interval_seconds: int = 5
    yellow_seconds: int | None = 2
    detector_length: float | None = None
    halting_speed: float = 0.1
    observation_unit: float = 1 / 7.5
    max_observation: float = math.inf
    max_halted_per_link: float = 10
    reward_divisor: float = 1
    observe_phase: bool = False
    observe_demand: bool = False
    infer_upstream_lanes: bool = False
    min_green_seconds: TimingSeconds = 0
    max_green_seconds: TimingSeconds = 0
    all_red_seconds: TimingSeconds = 0


@dataclass(frozen=True)
class Scenario:
    """All that is needed to load a traffic signal task.

    Attributes:
        name: The prefix of error messages: the path of the network file, or the task's name.
        sumo_options: The options that start SUMO on this scenario.
        control: The definition of the control problem.
        signals: The signals, in agent order. If empty, they are read from the network.
        episode_seconds: The episode length. With 0, SUMO's begin and end times determine it.
        blockade_actions: The constant action of each agent that blocks the network's entries, if known.
        is_legacy: Whether actions are only a program's green phases, and an episode with no end time lasts
            an hour, as for stored runs of `scenario_version` 1.
        breaks_deadlocks: Whether the JAX simulator resolves deadlocks at junctions and lane swaps.
            The published scenarios leave them to teleports.
    """

    name: str
    sumo_options: SumoOptions
    control: ControlConfig
    signals: Sequence[Signal] = ()
    episode_seconds: int = 0
    blockade_actions: Sequence[int] = ()
    is_legacy: bool = False
    breaks_deadlocks: bool = False


class Flow(NamedTuple):
    """The demand between an origin and a destination.

    Attributes:
        edge_ids: The origin, any via edges, and the destination.
        hourly_rates: Vehicles per hour in each period of `FLOW_PERIOD_SECONDS`.
    """

    edge_ids: Sequence[str]
    hourly_rates: Sequence[float]


def write_route_file(flows: Sequence[Flow]) -> str:
    """Write `flows` to a SUMO route file in the cache, and return its path."""
    elements = []
    # Ordering by period and then by flow reproduces the random draws of the reference implementation.
    for period in range(max(len(flow.hourly_rates) for flow in flows)):
        begin = period * FLOW_PERIOD_SECONDS
        for flow_index, (edge_ids, hourly_rates) in enumerate(flows):
            if period >= len(hourly_rates) or hourly_rates[period] == 0:
                continue
            origin, *via_edges, destination = edge_ids
            via_attribute = f" via={quoteattr(' '.join(via_edges))}" if via_edges else ""
            elements.append(
                f'<flow id="{flow_index}_{period}" from={quoteattr(origin)} to={quoteattr(destination)}'
                f'{via_attribute} begin="{begin}" end="{begin + FLOW_PERIOD_SECONDS}" '
                f'vehsPerHour="{hourly_rates[period]}" departPos="random_free" type="car"/>'
            )
    return write_cache_file("\n".join(["<routes>", VEHICLE_TYPE_XML, *elements, "</routes>"]), ".rou.xml")
