"""The settings of the built-in tasks and of custom tasks."""

import dataclasses
import math
from dataclasses import dataclass
from typing import ClassVar, Literal

from reticent.config.array_args import encode_arrays
from reticent.config.fields import (
    Settings,
    SettingValues,
    path_field,
    reference_field,
    scalar_field,
    toml_field,
)
from reticent.errors import UsageError, validate_names
from reticent.graph_input import graph_to_builtins

AGENTS_HELP = "Number of agents."
READING_HELP = "Reward variant: which interpretation of the published reward to use."
REWARD_HELP = (
    "Reward function. Junctions: IC3Net's per car (original) or COBE's per team (cobe). "
    "Signals: vehicle counts (vehicles) or the published one."
)
NET_HELP = "A SUMO network file, instead of a download. The task signals also accepts a .sumocfg."
ROUTES_HELP = "Comma-separated SUMO route files."
SIMULATOR_LABELS = {"fast": "in the fast model", "sumo": "in SUMO"}
MAX_NETWORK_AGENTS = 10_000
MAX_HORIZON = 1_000_000
ADAPTER_VERSION = 2
SUMO_STEP_SLOWDOWN, SUMO_EPISODE_SECONDS = 60, 8.0


@dataclass(frozen=True)
class TaskSettings(Settings):
    """Base class of a task's own settings. A task with several simulators overrides the methods."""

    topic = "task"

    def get_vector_env_reference(self) -> str:
        """Return the `module:class` of the vector environment that steps the task."""
        return "reticent.environments.base:JaxVectorEnv"

    def get_result_labels(self) -> dict[str, str]:
        """Return the settings that every result must state, because they change what its metrics mean."""
        return {}

    def get_variant_label(self) -> str:
        """Return the result labels as a phrase for titles, or "" if there are none."""
        return ""

    def get_final_evaluation_overrides(self) -> SettingValues:
        """Return the settings in which a run's final evaluation differs from its training."""
        return {}

    def estimate_seconds(self, compiled_seconds: float, episode_count: int) -> float:
        """Estimate the time to train and evaluate, given the time to train on the compiled task."""
        return compiled_seconds


@dataclass(frozen=True)
class AgentCountSettings(TaskSettings):
    agents: int = scalar_field(7, AGENTS_HELP, 2, 100)


@dataclass(frozen=True)
class NavigationSettings(AgentCountSettings):
    reading: Literal["A", "B", "C"] = scalar_field("B", READING_HELP)


@dataclass(frozen=True)
class PursuitSettings(AgentCountSettings):
    reading: Literal["A", "B", "C"] = scalar_field("C", READING_HELP)


@dataclass(frozen=True)
class JunctionSettings(TaskSettings):
    vision: int = scalar_field(0, "Vision radius of a car, in cells.", 0, 1)
    reward: Literal["original", "cobe"] = scalar_field("original", REWARD_HELP)
    reward_version: int = scalar_field(
        1, "Version of the training reward. New runs get the latest; a stored run keeps its own.", 1, 2
    )


@dataclass(frozen=True)
class PredatorPreySettings(TaskSettings):
    difficulty: Literal["easy", "medium", "hard"] = scalar_field(
        "medium", "3 hunters on 5 x 5 cells, 5 on 10 x 10, or 10 on 20 x 20."
    )


@dataclass(frozen=True)
class SwarmSettings(TaskSettings):
    agents: int = scalar_field(64, AGENTS_HELP, 2, MAX_NETWORK_AGENTS)


@dataclass(frozen=True)
class PlatoonSettings(TaskSettings):
    agents: int = scalar_field(8, AGENTS_HELP, 1, MAX_NETWORK_AGENTS)


@dataclass(frozen=True)
class RingSettings(TaskSettings):
    agents: int = scalar_field(22, AGENTS_HELP, 2, MAX_NETWORK_AGENTS)


@dataclass(frozen=True)
class RelaySettings(TaskSettings):
    agents: int = scalar_field(16, AGENTS_HELP, 9, MAX_NETWORK_AGENTS)


@dataclass(frozen=True)
class PowerGridSettings(TaskSettings):
    agents: int = scalar_field(20, AGENTS_HELP, 20, 40)
    wiring: Literal["corrected", "reference"] = scalar_field(
        "corrected", "Circuit variant. 'reference' keeps the wiring bugs of the original simulator."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.agents not in (20, 40):
            raise UsageError(f"agents must be 20 or 40 to fit a power grid's graph, not {self.agents}.")
        if self.wiring == "reference" and self.agents != 20:
            raise UsageError(
                "wiring 'reference' exists only for 20 agents. The grid of 40 is always corrected."
            )


@dataclass(frozen=True)
class SignalSettings(TaskSettings):
    """Settings of all traffic signal tasks. `scenario` is the `module:function` that builds the scenario."""

    scenario: ClassVar[str]
    simulator: Literal["fast", "sumo"] = scalar_field("fast", "Traffic simulator: the JAX model, or SUMO.")
    judge_in_sumo: bool = scalar_field(True, "Evaluate in SUMO after training on the fast model.")
    reward: Literal["vehicles", "published"] = scalar_field("vehicles", REWARD_HELP)

    def __post_init__(self) -> None:
        super().__post_init__()
        if "," in (net := getattr(self, "net", "")):
            raise UsageError(f"SUMO would read net={net} as two files. Move it to a path with no comma.")

    def get_vector_env_reference(self) -> str:
        if self.simulator == "sumo":
            return "reticent.environments.sumo:SumoVectorEnv"
        return super().get_vector_env_reference()

    def get_result_labels(self) -> dict[str, str]:
        return {"simulator": self.simulator}

    def get_variant_label(self) -> str:
        return SIMULATOR_LABELS[self.simulator]

    def get_final_evaluation_overrides(self) -> SettingValues:
        return {"simulator": "sumo"} if self.judge_in_sumo else {}

    def estimate_seconds(self, compiled_seconds: float, episode_count: int) -> float:
        evaluation_seconds = SUMO_EPISODE_SECONDS * episode_count
        if self.simulator == "sumo":
            return SUMO_STEP_SLOWDOWN * compiled_seconds + evaluation_seconds
        return compiled_seconds + evaluation_seconds if self.judge_in_sumo else compiled_seconds


@dataclass(frozen=True)
class GridSettings(SignalSettings):
    scenario = "reticent.tasks.signals.grid:make_grid_scenario"
    agents: int = scalar_field(25, AGENTS_HELP, 4, 1024)

    def __post_init__(self) -> None:
        super().__post_init__()
        if (side := math.isqrt(self.agents)) ** 2 != self.agents:
            raise UsageError(
                f"agents must be a square, such as {side**2} or {(side + 1) ** 2}, not {self.agents}."
            )


@dataclass(frozen=True)
class MonacoSettings(SignalSettings):
    scenario = "reticent.tasks.signals.cities:make_monaco_scenario"
    net: str = path_field(NET_HELP)


@dataclass(frozen=True)
class RouteFileSettings(SignalSettings):
    """Settings of the signal tasks that accept a user's route files."""

    net: str = path_field(NET_HELP)
    routes: str = path_field(ROUTES_HELP, multiple=True)
    scenario_version: int = scalar_field(
        1,
        "Rules that derive the task from the files. New runs get the latest; a stored run keeps its own.",
        1,
        2,
    )

    @property
    def is_legacy(self) -> bool:
        """Whether the files are read as they were for stored runs that have no `scenario_version`."""
        return self.scenario_version == 1


@dataclass(frozen=True)
class NewYorkSettings(RouteFileSettings):
    scenario = "reticent.tasks.signals.cities:make_new_york_scenario"
    agents: int = scalar_field(436, AGENTS_HELP, 167, 436)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.agents not in (167, 436):
            raise UsageError(f"agents must be 436 or 167 to name a network of New York, not {self.agents}.")


@dataclass(frozen=True)
class SumoNetworkSettings(RouteFileSettings):
    scenario = "reticent.tasks.signals.custom:make_custom_scenario"
    interval: int = scalar_field(10, "Control interval: seconds between a signal's actions.", 1, 120)
    yellow: int = scalar_field(3, "Seconds of yellow after a green.", 0, 30)
    all_red: int | Literal["network"] = scalar_field(
        0, "Seconds of red after a yellow, before the next green. 'network' is each signal's own.", 0, 30
    )
    min_green: int | Literal["network"] = scalar_field(
        0, "Minimum seconds of a green phase. 'network' is its minDur, if it has one.", 0, 3600
    )
    max_green: int | Literal["network"] = scalar_field(
        0, "Maximum seconds of a green phase. 0 is no limit. 'network' is its maxDur, if it has one.", 0, 3600
    )
    observe_demand: bool = scalar_field(False, "Observe the vehicle counts that each phase would serve.")
    seconds: int = scalar_field(
        0, "Episode length in seconds. 0 is that of the .sumocfg, or else covers the demand.", 0, 86_400
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.is_configuration or (self.net and self.routes)):
            raise UsageError("signals needs --net FILE.sumocfg, or --net FILE.net.xml --routes FILE.rou.xml")
        if self.yellow >= self.interval:
            raise UsageError(f"yellow ({self.yellow}) must be shorter than interval ({self.interval}).")

    @property
    def is_configuration(self) -> bool:
        """Whether `net` is a SUMO configuration file rather than a network file."""
        return self.net.lower().endswith("cfg")


@dataclass(frozen=True)
class TaskProfile:
    """What inspecting a custom task has found. A run stores it as the table `detected`.

    Attributes:
        adapter_version: How the adapters read the environment. A run without the table has version 1.
        detect_credit: Whether `credit` is yet to be chosen by the inspection, as the user has not set it.
        length_bound: An upper bound on the episode length of an environment that declares no valid time
            limit, or else 0. It is never a truncation: an episode that exceeds it is an error.
        identical_rewards: Whether all agents receive the same reward at every step.
        opposed_rewards: Whether one agent's gain is another's loss.
        observes_time: Whether an agent's observation identifies the step of the episode.
        unmetered_speakers: The comma-separated agents whose actions include the environment's own messages.
    """

    adapter_version: int = 1
    detect_credit: bool = False
    length_bound: int = 0
    identical_rewards: bool = False
    opposed_rewards: bool = False
    unmetered_speakers: str = ""
    observes_time: bool = False

    @property
    def is_legacy(self) -> bool:
        """Whether the environment must be read as it was for the runs of `adapter_version` 1."""
        return self.adapter_version == 1


@dataclass(frozen=True)
class CustomTaskSettings(TaskSettings):
    """Settings of a task that a `module:name` reference names."""

    args: dict = toml_field(dict, "Keyword arguments of the task's constructor.", "NAME=VALUE")
    graph: list | dict = toml_field(
        list, "Communication graph: an edge list or an adjacency matrix. Empty is the task's.", "[[0,1],...]"
    )
    horizon: int = scalar_field(
        0, "Step at which an episode is truncated. 0 runs it to its own end.", 0, MAX_HORIZON
    )
    timeout: float = scalar_field(60.0, "Timeout of a call to the task, in seconds.", 1, 86_400)
    encoder: str = reference_field(
        "Observation encoder: 'auto' is a CNN on images, 'flat' one layer on all values.",
        "auto|flat|FILE.py:FUNCTION",
        ("flat", "auto"),
    )
    detected: dict = toml_field(dict, "The fields of a `TaskProfile` that are not at their defaults.", "")

    def __post_init__(self) -> None:
        object.__setattr__(self, "graph", graph_to_builtins(self.graph))
        object.__setattr__(self, "args", encode_arrays(self.args))
        super().__post_init__()
        for name, table in (("args", self.args), ("detected", self.detected)):
            if not isinstance(table, dict):
                raise UsageError(f"{name} must be a table of names and values, not {table!r}.")
        validate_names("key of detected", self.detected, dataclasses.asdict(TaskProfile()))

    def __hash__(self) -> int:
        return hash((self.horizon, *sorted(self.args)))

    @property
    def profile(self) -> TaskProfile:
        return TaskProfile(**self.detected)

    def with_profile(self, profile: TaskProfile) -> "CustomTaskSettings":
        """Return these settings with `profile` as their `detected` table."""
        detected = {name: value for name, value in dataclasses.asdict(profile).items() if value}
        return dataclasses.replace(self, detected=detected)

    def get_result_labels(self) -> dict[str, str]:
        speakers = self.profile.unmetered_speakers
        return {"unmetered_speakers": speakers} if speakers else {}

    def get_variant_label(self) -> str:
        return "with unmetered communication actions" if self.profile.unmetered_speakers else ""


def get_custom_task_defaults(method: str, values: SettingValues) -> SettingValues:
    """Return `detected` and `encoder` of a new run with the user's `values`, before its task is inspected."""
    detected = {"adapter_version": ADAPTER_VERSION, "detect_credit": "credit" not in values}
    return {"detected": detected, "encoder": "auto"}
