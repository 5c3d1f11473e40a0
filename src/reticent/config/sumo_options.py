"""How each option of a user's `.sumocfg` is treated. Names are SUMO's canonical ones, or glob patterns."""

import enum
from fnmatch import fnmatchcase


class OptionSupport(enum.Enum):
    """The treatment of a SUMO option.

    Attributes:
        DROPPED: It is not passed to SUMO, whose default applies.
        BOTH_SIMULATORS: It is passed to SUMO, and the fast simulator needs no model of it or has one.
        SUMO_ONLY: It is passed to SUMO, and changes dynamics that the fast simulator does not model.
        REFUSED: A scenario that sets it is rejected.
    """

    DROPPED = enum.auto()
    BOTH_SIMULATORS = enum.auto()
    SUMO_ONLY = enum.auto()
    REFUSED = enum.auto()


OUTPUT_OPTIONS = (
    "*-output", "*-output.*", "*.output", "output-*", "output.*", "netstate-dump*", "save-*", "write-*",
    "precision*", "human-readable-time", "pedestrian.jupedsim.wkt*", "pedestrian.jupedsim.py",
    "device.toc.file", "keep-after-arrival",
)  # fmt: skip
MEASUREMENT_OPTIONS = (
    "emissions.*", "phemlight-*", "device.emissions.*", "*device.btreceiver.*", "*device.btsender.*",
    "*device.fcd.*", "device.ssm.*", "device.tripinfo.*", "device.vehroute.*", "device.example.*",
)  # fmt: skip
LOGGING_OPTIONS = (
    "verbose", "print-options", "help", "version", "no-warnings", "aggregate-warnings", "log", "log.*",
    "*-log", "language", "duration-log.*", "step-log.*", "emergencydecel.warning-threshold",
)  # fmt: skip
INTERFACE_OPTIONS = (
    "configuration-file", "remote-port", "num-clients", "gui-*", "quit-on-end", "game", "game.mode", "start",
    "delay", "breakpoints", "edgedata-files", "alternative-net-file", "selection-file", "demo",
    "disable-textures", "registry-viewport", "window-*", "tracker-interval",
)  # fmt: skip
OVERRIDDEN_OPTIONS = (
    "random",  # The run's seed determines each episode.
    "max-depart-delay",  # A policy could otherwise reduce the demand by blocking an entry.
    "max-num-teleports",  # Only the horizon ends an episode.
)
DEMAND_OPTIONS = (
    "net-file", "route-files", "additional-files", "begin", "end", "route-steps", "scale", "scale-suffix",
    "random-depart-offset", "seed", "mapmatch.distance",
)  # fmt: skip
"""SUMO applies these while it loads the vehicles, so both simulators get the same demand."""
NEUTRAL_OPTIONS = (
    "xml-validation*", "threads", "thread-rngs", "device.rerouting.threads", "waiting-time-memory",
    "tls.all-off", "tls.actuated.*", "tls.delay_based.*", "meso-*", "load-state.*",
)  # fmt: skip
"""These affect only validation, parallelism, the programs that agents replace, or a refused mode."""
DYNAMICS_OPTIONS = (
    "step-length", "step-method.*", "extrapolate-departpos", "lateral-resolution", "no-internal-links",
    "ignore-*", "collision.*", "intermodal-collision.*", "max-num-vehicles", "max-num-persons",
    "time-to-teleport.*", "time-to-impatience", "startup-wait-threshold", "*-insert", "insertion-checks",
    "lanechange.*", "tls.yellow.min-decel", "default.*", "slope-centered", "parking.*", "use-stop-*",
    "railsignal*", "railway.*", "overhead-wire.*", "pedestrian.*", "persontrip.*", "ride.*",
    "weight-files", "weight-attribute", "weights.*", "routing-algorithm", "astar.*", "replay-rerouting",
    "junction-taz", "mapmatch.junctions", "mapmatch.taz", "*device.rerouting.*", "device.battery.*",
    "device.stationfinder.*", "device.elechybrid.*", "device.toc.*", "device.driverstate.*",
    "device.bluelight.*", "device.taxi.*", "device.glosa.*", "device.friction.*",
)  # fmt: skip
REFUSAL_REASONS = {
    "load-state": "an episode must start with no vehicles",
    "mesosim": "the mesoscopic model has no lane sensors",
    "device.fcd-replay.*": "replayed vehicles do not obey the signals",
}
UNKNOWN_OPTION_REASON = "its effect on the vehicle counts is unknown"
PATTERNS_BY_SUPPORT = {
    OptionSupport.DROPPED: (
        *OUTPUT_OPTIONS,
        *MEASUREMENT_OPTIONS,
        *LOGGING_OPTIONS,
        *INTERFACE_OPTIONS,
        *OVERRIDDEN_OPTIONS,
    ),
    OptionSupport.BOTH_SIMULATORS: (*DEMAND_OPTIONS, *NEUTRAL_OPTIONS, "time-to-teleport"),
    OptionSupport.SUMO_ONLY: DYNAMICS_OPTIONS,
}
"""The first match applies."""


def get_option_support(name: str) -> OptionSupport:
    """Return the treatment of the option `name`. An option that no pattern matches is refused."""
    for support, patterns in PATTERNS_BY_SUPPORT.items():
        if any(fnmatchcase(name, pattern) for pattern in patterns):
            return support
    return OptionSupport.REFUSED


def get_refusal_reason(name: str) -> str:
    """Return why the option `name` is refused, as a clause."""
    reasons = (reason for pattern, reason in REFUSAL_REASONS.items() if fnmatchcase(name, pattern))
    return next(reasons, UNKNOWN_OPTION_REASON)
