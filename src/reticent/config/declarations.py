"""Lookups over the declarations of all settings, and the settings that each command accepts."""

import dataclasses
from collections.abc import Iterable

from reticent.config.channel import ChannelSettings
from reticent.config.diagnostics import DIAGNOSTICS
from reticent.config.fields import Settings, SettingValues
from reticent.config.methods import CUSTOM_METHOD, METHODS, MethodSpec, get_method_spec
from reticent.config.presets import NEW_RUN_PRESET
from reticent.config.tasks import CUSTOM_TASK, PETTINGZOO_TASK, TASKS, get_task_spec
from reticent.config.training import CheckpointSettings, EvaluationSettings, TrainingSettings

CUSTOM_METHODS_LABEL = "custom methods"
CUSTOM_TASKS_LABEL = "custom tasks"
INTERNAL_SETTINGS = "detected", "declared"
"""Settings that a run stores, but that have no flag because the user never sets them."""
COMMON_GROUPS = TrainingSettings, EvaluationSettings, CheckpointSettings


def list_setting_names(groups: Iterable[type[Settings]]) -> tuple[str, ...]:
    """Return the names of the settings in `groups`, in order and without repeats."""
    return tuple(dict.fromkeys(name for group in groups for name in group.get_fields()))


def _exclude(names: Iterable[str], *excluded: str) -> tuple[str, ...]:
    return tuple(name for name in names if name not in excluded)


TASK_VARIANT_SETTINGS = "agents", "args", "graph"
"""They evaluate a policy on another task than that of training."""
EVALUATION_SETTINGS = (
    "episodes",
    "actions",
    "seed",
    "budget",
    *_exclude(ChannelSettings.get_fields(), "inbox"),
    "simulator",
    *TASK_VARIANT_SETTINGS,
)
FRONTIER_SETTINGS = _exclude(EVALUATION_SETTINGS, "budget")
AUDIT_SETTINGS = _exclude(EVALUATION_SETTINGS, "loss", "delay")
WATCH_SETTINGS = _exclude(EVALUATION_SETTINGS, "episodes")
TASK_SETTINGS = _exclude(
    list_setting_names(spec.settings for spec in (*TASKS.values(), CUSTOM_TASK)), *INTERNAL_SETTINGS
)
SCRIPT_SETTINGS = (
    "episodes",
    "seed",
    *_exclude(list_setting_names(spec.settings for spec in TASKS.values() if spec.scripts), "judge_in_sumo"),
)


@dataclasses.dataclass(frozen=True)
class Declaration:
    """One declaration of a setting. `owner` is its task or method, or None if every run has it."""

    field: dataclasses.Field
    topic: str
    owner: str | None


def get_all_settings() -> dict[str, list[Declaration]]:
    """Return every setting's name with its declarations, one for each task or method that accepts it."""
    groups: list[tuple[str | None, type[Settings]]] = [(None, group) for group in COMMON_GROUPS]
    groups += [(name, spec.settings) for name, spec in TASKS.items()]
    groups.append((CUSTOM_TASKS_LABEL, CUSTOM_TASK.settings))
    groups += [(name, group) for name, spec in METHODS.items() for group in get_method_groups(spec)]
    groups.append((CUSTOM_METHODS_LABEL, CUSTOM_METHOD.settings))
    declarations: dict[str, list[Declaration]] = {}
    for owner, group in groups:
        for name, field in group.get_fields().items():
            topic = field.metadata.get("topic") or group.topic
            declarations.setdefault(name, []).append(Declaration(field, topic, owner))
    return {name: declarations[name] for name in _exclude(declarations, *INTERNAL_SETTINGS)}


def get_setting_names(task: str, method: str) -> set[str]:
    """Return the names of the settings that a run of `method` on `task` accepts."""
    groups = get_task_spec(task).settings, *get_method_groups(get_method_spec(method)), *COMMON_GROUPS
    return set(list_setting_names(groups))


def get_method_groups(spec: MethodSpec) -> tuple[type[Settings], ...]:
    """Return the groups of settings that the method of `spec` adds to a run."""
    return (ChannelSettings, spec.settings) if spec.uses_channel else (spec.settings,)


def format_default(declarations: list[Declaration]) -> str:
    """Describe the default of the setting with these `declarations`, or return "" if it has none."""
    field = declarations[0].field
    if "metavar" in field.metadata:
        return ""
    owners_by_default: dict[str, list[str]] = {}
    for declaration in declarations:
        owners_by_default.setdefault(format_value(declaration.field.default), []).append(
            str(declaration.owner)
        )
    common_default, *other_defaults = sorted(
        owners_by_default, key=lambda text: -len(owners_by_default[text])
    )
    exceptions = [f"{text} for {', '.join(owners_by_default[text])}" for text in other_defaults]
    description = "; ".join([common_default, *exceptions])
    if any(field.name in preset for preset in list_presets().values()):
        return f"{description}, or a preset"
    return description


def format_value(value: object) -> str:
    """Format a setting's `value` for help texts and the reference."""
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, float):
        return f"{value:g}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def list_presets() -> dict[tuple[str | None, str | None], SettingValues]:
    """Return every preset by its task and method. None stands for all tasks, or for all methods."""
    presets: dict[tuple[str | None, str | None], SettingValues] = {(None, None): NEW_RUN_PRESET}
    presets |= {(None, method): spec.preset for method, spec in METHODS.items() if spec.preset}
    for method, spec in METHODS.items():
        presets |= {(task, method): values for task, values in spec.published.items()}
    tuned_tasks = {name: spec for name, spec in TASKS.items() if name not in DIAGNOSTICS}
    for task, task_spec in (
        tuned_tasks | {CUSTOM_TASKS_LABEL: CUSTOM_TASK, "pettingzoo": PETTINGZOO_TASK}
    ).items():
        presets[task, None] = task_spec.preset
        presets |= {(task, method): preset for method, preset in task_spec.method_presets.items()}
    return presets
