"""The task registry: one `TaskSpec` for each built-in task."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from reticent.config import presets
from reticent.config import task_settings as settings
from reticent.config.diagnostics import DIAGNOSTICS, Diagnostic, DiagnosticSettings
from reticent.config.fields import RegistryEntry, SettingValues
from reticent.errors import UsageError, make_unknown_name_error

ADAPTERS = "pettingzoo", "jaxmarl"


@dataclass(frozen=True)
class TaskSpec(RegistryEntry[settings.TaskSettings]):
    """Everything that is known of a task without importing it. `builder` maps its settings to the task.

    Attributes:
        preset: Default settings for all methods.
        method_presets: Method name -> default settings that override `preset`.
        get_overrides: Maps the method and the user's settings to defaults that depend on them.
        has_link_features: Whether its `View` has `links`.
        network: Whether it has a sparse graph, on which the default method learns ranges.
        continuous: Whether its actions are continuous.
        scripts: The `module:function` that maps the task to its scripted policies.
        scale_steps_with_agents: Whether a larger network needs fewer steps, as each has more samples.
        silent_steps_per_second: Speed of `silent` on one core, for a study's time estimate.
        version: Incremented whenever the same state, action and key give another result.
    """

    preset: SettingValues = field(default_factory=dict)
    method_presets: Mapping[str, SettingValues] = field(default_factory=dict)
    get_overrides: Callable[[str, SettingValues], SettingValues] | None = None
    has_link_features: bool = False
    network: bool = False
    continuous: bool = False
    scripts: str | None = None
    scale_steps_with_agents: bool = False
    silent_steps_per_second: int = 80_000
    version: int = 1


def _make_signal_spec(
    summary: str,
    settings_type: type[settings.SignalSettings],
    preset: SettingValues,
    silent_steps_per_second: int,
    get_overrides: Callable[[str, SettingValues], SettingValues] = presets.get_signal_overrides,
) -> TaskSpec:
    return TaskSpec(
        summary,
        "reticent.tasks.signals.task:make_signal_task",
        settings_type,
        preset,
        {method: {"range": presets.MAX_SIGNAL_RANGE} for method in ("acr", "dial-range", "random-range")},
        get_overrides,
        network=True,
        scripts="reticent.tasks.signals.controllers:make_scripted_policies",
        scale_steps_with_agents=True,
        silent_steps_per_second=silent_steps_per_second,
    )


def _make_diagnostic_spec(diagnostic: Diagnostic) -> TaskSpec:
    """Return a spec with the defaults of a custom task, so that nothing is tuned for `diagnostic` alone."""
    return TaskSpec(
        f"Diagnostic: {diagnostic.summary}",
        f"reticent.tasks.diagnostics.{diagnostic.builder}",
        DiagnosticSettings,
        presets.CUSTOM_TASK_PRESET,
        presets.CUSTOM_METHOD_PRESETS,
        continuous=diagnostic.continuous,
        version=diagnostic.version,
    )


TASKS = {
    "navigation": TaskSpec(
        "Cover as many landmarks as there are agents, without colliding.",
        "reticent.tasks.navigation:Navigation",
        settings.NavigationSettings,
        presets.PARTICLE_PRESET,
        has_link_features=True,
        scripts="reticent.tasks.particle_scripted:make_scripted_policies",
    ),
    "pursuit": TaskSpec(
        "Catch three faster prey, without colliding.",
        "reticent.tasks.pursuit:Pursuit",
        settings.PursuitSettings,
        presets.PARTICLE_PRESET,
        {"i2c": {"percentile": 40}},
        has_link_features=True,
        scripts="reticent.tasks.particle_scripted:make_scripted_policies",
    ),
    "junction": TaskSpec(
        "Ten blind cars cross a junction. This requires communication.",
        "reticent.tasks.junction:Junction",
        settings.JunctionSettings,
        presets.JUNCTION_PRESET,
        presets.JUNCTION_METHOD_PRESETS,
        presets.get_junction_overrides,
        scripts="reticent.tasks.junction_scripted:make_scripted_policies",
    ),
    "junction-hard": TaskSpec(
        "Twenty blind cars cross four junctions.",
        "reticent.tasks.junction:HardJunction",
        settings.JunctionSettings,
        presets.JUNCTION_PRESET
        | presets.HIGH_ENTROPY_PRESET
        | {"steps": 8_000_000, "reader": "attention", "message": 16},
        {"dial": presets.HARD_JUNCTION_DIAL_PRESET},
        presets.get_junction_reward_overrides,
        scripts="reticent.tasks.junction_scripted:make_scripted_policies",
        silent_steps_per_second=45_000,
    ),
    "predator-prey": TaskSpec(
        "Hunters search a grid for a prey, and all must reach it.",
        "reticent.tasks.predator_prey:PredatorPrey",
        settings.PredatorPreySettings,
        presets.PREDATOR_PREY_PRESET,
        presets.CUSTOM_METHOD_PRESETS,
    ),
    "vote": TaskSpec(
        "Guess the sign of a weighted vote. A few links carry most of the weight.",
        "reticent.tasks.vote:Vote",
        settings.AgentCountSettings,
        presets.VOTE_PRESET,
        {"dial": {"steps": 1_000_000, "sees_budget": True}},
        has_link_features=True,
        silent_steps_per_second=150_000,
    ),
    "swarm": TaskSpec(
        "A drifting swarm faces a wind that few of its agents measure. Its neighbours change.",
        "reticent.tasks.swarm:Swarm",
        settings.SwarmSettings,
        presets.SWARM_PRESET,
        silent_steps_per_second=8000,
    ),
    "catchup": TaskSpec(
        "A platoon closes the gap to its leader, without a collision.",
        "reticent.tasks.platoon:Catchup",
        settings.PlatoonSettings,
        presets.DRIVING_PRESET
        | {"agents": 16, "steps": 3_500_000, "neighbour_weight": 0.95, "critic_hops": 3, "episodes": 2000},
        {"acr": {"budget": 0.3, "range": 5}, "dial-range": {"steps": 6_000_000}},
        network=True,
    ),
    "slowdown": TaskSpec(
        "A platoon brakes behind its leader, without a collision.",
        "reticent.tasks.platoon:Slowdown",
        settings.PlatoonSettings,
        presets.DRIVING_PRESET | {"steps": 3_500_000, "neighbour_weight": 0.4, "episodes": 1000},
        network=True,
    ),
    "ring": TaskSpec(
        "Cars keep moving round a crowded ring road.",
        "reticent.tasks.ring_road:Ring",
        settings.RingSettings,
        presets.RING_PRESET,
        {"acr": {"min_price": 0.02}},
        network=True,
        continuous=True,
        silent_steps_per_second=60_000,
    ),
    "eight": TaskSpec(
        "Fourteen cars share the crossing of a figure eight.",
        "reticent.tasks.ring_road:FigureEight",
        settings.TaskSettings,
        presets.FIGURE_EIGHT_PRESET,
        network=True,
        continuous=True,
    ),
    "powergrid": TaskSpec(
        "Generators regulate their voltage under varying loads.",
        "reticent.tasks.powergrid:PowerGrid",
        settings.PowerGridSettings,
        presets.POWERGRID_PRESET,
        network=True,
        silent_steps_per_second=20_000,
    ),
    "relay": TaskSpec(
        "Report the sign of an agent up to four hops away. The value of each range is known.",
        "reticent.tasks.relay:Relay",
        settings.RelaySettings,
        presets.RELAY_PRESET,
        {"dial-range": {"steps": 700_000}},
        network=True,
    ),
    "signals-grid": _make_signal_spec(
        "Traffic signals keep a square grid moving through a rush hour.",
        settings.GridSettings,
        presets.SIGNAL_PRESET,
        silent_steps_per_second=25_000,
    ),
    "signals-monaco": _make_signal_spec(
        "Twenty-eight traffic signals in Monaco.",
        settings.MonacoSettings,
        presets.CITY_PRESET,
        silent_steps_per_second=18_000,
    ),
    "signals-newyork": _make_signal_spec(
        "Hundreds of traffic signals in Manhattan.",
        settings.NewYorkSettings,
        presets.CITY_PRESET,
        silent_steps_per_second=1500,
    ),
    "signals": _make_signal_spec(
        "The traffic signals of your own SUMO network.",
        settings.SumoNetworkSettings,
        presets.SUMO_NETWORK_PRESET,
        silent_steps_per_second=20_000,
        get_overrides=presets.get_sumo_network_overrides,
    ),
    **{name: _make_diagnostic_spec(diagnostic) for name, diagnostic in DIAGNOSTICS.items()},
}
CUSTOM_TASK = TaskSpec(
    "A custom task.",
    "",
    settings.CustomTaskSettings,
    presets.CUSTOM_TASK_PRESET,
    presets.CUSTOM_METHOD_PRESETS,
    get_overrides=settings.get_custom_task_defaults,
)
PETTINGZOO_TASK = dataclasses.replace(CUSTOM_TASK, preset=presets.HOST_TASK_PRESET)


def get_task_spec(name: object) -> TaskSpec:
    """Return the spec of the built-in task `name`, or a generic spec for a `module:name` reference."""
    if isinstance(name, str) and name in TASKS:
        return TASKS[name]
    if isinstance(name, str) and ":" in name:
        adapter, _ = split_adapter_prefix(name)
        return PETTINGZOO_TASK if adapter == "pettingzoo" else CUSTOM_TASK
    if str(name).endswith(".py"):
        raise UsageError(f"Name the class too, as in {name}:MyTask.")
    raise make_unknown_name_error("task", name, TASKS)


def split_adapter_prefix(name: str) -> tuple[str, str]:
    """Split a task `name` into its adapter ("" if it has none) and the remaining reference."""
    adapter, _, reference = name.partition(":")
    return (adapter, reference) if adapter in ADAPTERS else ("", name)
