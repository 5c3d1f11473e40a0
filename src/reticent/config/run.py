"""The complete, validated configuration of a run."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from reticent.config import declarations
from reticent.config.channel import ChannelSettings
from reticent.config.custom_methods import CustomMethodSettings, read_declaration
from reticent.config.defaults import get_default_settings
from reticent.config.fields import SettingValues
from reticent.config.method_settings import DialSettings, MethodSettings
from reticent.config.methods import (
    CUSTOM_BUDGET_METHOD,
    DEFAULT_LINK_METHOD,
    DEFAULT_NETWORK_METHOD,
    METHODS,
    MethodSpec,
    get_method_spec,
)
from reticent.config.task_objects import make_task_reference
from reticent.config.task_settings import TaskSettings
from reticent.config.tasks import TASKS, TaskSpec, get_task_spec, split_adapter_prefix
from reticent.config.training import CheckpointSettings, EvaluationSettings, TrainingSettings
from reticent.errors import UsageError, make_unknown_name_error, validate_names
from reticent.objects import LOCATION_PATTERN
from reticent.user_code import make_reference, make_reference_absolute

PROVENANCE = "written_by"
"""The table of `config.toml` that records versions. It holds no settings."""
SCHEDULE_SETTINGS = "steps", "max_steps", "envs", "rollout", "epochs", "minibatches", "episodes"
ANNEALED_SETTINGS = "learning_rate", "entropy", "entropy_kept"


@dataclass(frozen=True)
class RunConfig:
    """All settings of a run, in groups. `channel` has its defaults if the method sends no messages."""

    task: str
    method: str
    task_settings: TaskSettings
    channel: ChannelSettings
    method_settings: MethodSettings
    training: TrainingSettings
    evaluation: EvaluationSettings
    checkpointing: CheckpointSettings

    @staticmethod
    def resolve(settings: Mapping[str, object], saved: bool = False) -> "RunConfig":
        """Fill in the defaults and validate.

        Args:
            settings: Values by setting name, with `task` and optionally `method`.
            saved: Whether they are a stored run's. It gets no preset, since it was trained without any
                setting that was added later.
        """
        values = {name.replace("-", "_"): value for name, value in settings.items() if name != PROVENANCE}
        if values.get("task") is None:
            raise UsageError(f"Name a task: {', '.join(TASKS)}.")
        task = _normalize_reference(make_task_reference(values.pop("task"), values.get("args")), "task")
        task_spec = get_task_spec(task)
        default_method = DEFAULT_LINK_METHOD
        if task_spec.network and values.get("channel") != "radio":
            default_method = DEFAULT_NETWORK_METHOD
        method = _normalize_reference(values.pop("method", default_method), "method")
        if unused_names := values.keys() - declarations.get_setting_names(task, method):
            raise _make_unused_setting_error(min(unused_names), task, method)
        if not saved:
            if method not in METHODS and "declared" not in values:
                values = read_declaration(method, values)
            values = get_default_settings(task, method, values) | values
        config = RunConfig(
            task,
            method,
            task_spec.settings.from_mapping(values),
            ChannelSettings.from_mapping(values),
            get_method_spec(method).settings.from_mapping(values),
            TrainingSettings.from_mapping(values),
            EvaluationSettings.from_mapping(values),
            CheckpointSettings.from_mapping(values),
        )
        if config.training.envs < (min_envs := config.method_spec.min_envs):
            raise UsageError(
                f"{method} needs envs of at least {min_envs} to cover its budget levels, "
                f"not {config.training.envs}."
            )
        if config.channel.is_radio:
            config._validate_radio()
        if task in TASKS:
            config.validate_compatibility(task_spec.continuous, task_spec.has_link_features)
        return config

    @staticmethod
    def for_scripts(task: str | None, settings: Mapping[str, object]) -> "RunConfig":
        """Return a config for evaluating the scripted policies of `task` under `settings`."""
        validate_names("setting of scripts", settings, declarations.SCRIPT_SETTINGS)
        config = RunConfig.resolve({"task": task, "method": "silent", **settings})
        if config.task_spec.scripts is None:
            scripted_tasks = ", ".join(name for name, spec in TASKS.items() if spec.scripts)
            raise UsageError(f"{task} has no scripts. Tasks that have: {scripted_tasks}.")
        return config

    @staticmethod
    def for_task(task: object, settings: Mapping[str, object]) -> "RunConfig":
        """Return a config for constructing `task` alone. `settings` may hold only the task's own."""
        config = RunConfig.resolve({"task": task, **settings, "method": "silent"})
        if other_names := settings.keys() - config.task_settings.get_fields().keys():
            raise UsageError(f"{min(other_names)} is not a setting of the task itself.")
        return config

    def for_evaluation(self, overrides: Mapping[str, object]) -> "RunConfig":
        """Return this config with `overrides`, which must not require retraining."""
        validate_names("setting of evaluation", overrides, declarations.EVALUATION_SETTINGS)
        if "budget" in overrides:
            self._require_adjustable_budget()
        values = self.to_dict()
        if isinstance(args := overrides.get("args"), dict) and isinstance(
            run_args := values.get("args"), dict
        ):
            overrides = {**overrides, "args": run_args | args}
        if overrides.get("channel") == "links":
            values = {name: values[name] for name in values.keys() - ChannelSettings.get_radio_names()}
        return RunConfig.resolve(values | dict(overrides))

    def for_final_evaluation(self, overrides: Mapping[str, object]) -> "RunConfig":
        """Return `for_evaluation(overrides)`, by default in the simulator of the run's reported metrics."""
        return self.for_evaluation(self.task_settings.get_final_evaluation_overrides() | dict(overrides))

    def for_frontier(self, overrides: Mapping[str, object]) -> "RunConfig":
        """Return `for_evaluation(overrides)`, if the frontier can be measured with those."""
        validate_names("setting of a frontier", overrides, declarations.FRONTIER_SETTINGS)
        self._require_adjustable_budget()
        return self.for_evaluation(overrides)

    def for_audit(self, overrides: Mapping[str, object]) -> "RunConfig":
        """Return `for_evaluation(overrides)`, if the audit does not vary those itself."""
        validate_names("setting of an audit", overrides, declarations.AUDIT_SETTINGS)
        return self.for_evaluation(overrides)

    def get_inherited_settings(self) -> SettingValues:
        """Return the settings that a run inherits if it names this one as `start_from`."""
        excluded = *SCHEDULE_SETTINGS, *ANNEALED_SETTINGS
        return {name: value for name, value in self.to_dict().items() if name not in excluded}

    def validate_compatibility(self, continuous: bool, has_link_features: bool) -> None:
        """Raise `UsageError` if the method cannot run on a task with these properties."""
        if self.method_spec.requires_discrete_actions and continuous:
            raise UsageError(
                f"{self.method} needs discrete actions, and those of {self.task} are continuous."
            )
        if getattr(self.method_settings, "addressed", False) and not has_link_features:
            raise UsageError(f"addressed needs link features, and {self.task} has none.")

    @property
    def task_spec(self) -> TaskSpec:
        return get_task_spec(self.task)

    @property
    def method_spec(self) -> MethodSpec:
        settings = self.method_settings
        is_conditioned = isinstance(settings, CustomMethodSettings) and settings.trains_all_budgets
        return CUSTOM_BUDGET_METHOD if is_conditioned else get_method_spec(self.method)

    @property
    def budget(self) -> float | Literal["auto", "knee"] | None:
        """The method's `budget` setting, or None if it has none."""
        budget: Any = getattr(self.method_settings, "budget", None)
        return None if budget == "none" else budget

    @property
    def title(self) -> str:
        """The phrase "METHOD on TASK", without the directories of a user's files."""
        separator = rf"[/\\]|{LOCATION_PATTERN.pattern}:"
        return " on ".join(re.split(separator, name)[-1] for name in (self.method, self.task))

    @property
    def directory_prefix(self) -> str:
        """The start of a run directory's name: "TASK-METHOD", from the last word of each."""
        return "-".join(
            re.findall(r"[\w-]+", name.removesuffix(".py"))[-1] for name in (self.task, self.method)
        )

    def without_seed(self) -> "RunConfig":
        """Return this config with seed 0, so that runs which differ only in their seeds compare equal."""
        return dataclasses.replace(self, training=dataclasses.replace(self.training, seed=0))

    def to_dict(self) -> SettingValues:
        """Return every setting by name. This is the inverse of `resolve`."""
        channel = [self.channel] if self.method_spec.uses_channel else []
        groups = self.task_settings, *channel, self.method_settings, self.training, self.evaluation
        values: SettingValues = {"task": self.task, "method": self.method}
        for group in (*groups, self.checkpointing):
            values |= dataclasses.asdict(group)
        return values

    def _validate_radio(self) -> None:
        if self.method_settings.max_hops is not None:
            raise UsageError(
                f"channel='radio' is for link methods, and {self.method} relays over several hops. "
                "Choose another, such as --method dial."
            )
        for name, expected in ("addressed", False), ("copies", 1):
            if (value := getattr(self.method_settings, name, expected)) != expected:
                raise UsageError(
                    f"{name} must be {expected} on a radio, not {value}: one frame goes to all peers."
                )
        if isinstance(settings := self.method_settings, DialSettings) and settings.bit_penalty:
            raise UsageError(
                f"bit_penalty must be 0 on a radio, not {settings.bit_penalty}: frames have a fixed length. "
                "Set precision instead."
            )

    def _require_adjustable_budget(self) -> None:
        if not self.method_spec.budget_adjustable:
            adjustable = ", ".join(name for name, spec in METHODS.items() if spec.budget_adjustable)
            raise UsageError(
                f"{self.method} is not budget-conditioned: it was trained for one operating point, and "
                f"cannot run at another budget. Methods that can: {adjustable}."
            )


def _normalize_reference(value: object, kind: Literal["task", "method"]) -> str:
    """Return a built-in name as it is, and a class, function or reference as an absolute reference."""
    name = make_reference(value) if hasattr(value, "__qualname__") else value
    if not isinstance(name, str):
        raise make_unknown_name_error(kind, name, TASKS if kind == "task" else METHODS)
    if ":" not in name:
        return name
    adapter, reference = split_adapter_prefix(name)
    if not re.search(r"\w$", reference):
        raise UsageError(f"{name!r} lacks a name after its colon.")
    reference = make_reference_absolute(reference)
    return f"{adapter}:{reference}" if adapter else reference


def _make_unused_setting_error(name: str, task: str, method: str) -> UsageError:
    all_settings = declarations.get_all_settings()
    if name not in all_settings:
        return make_unknown_name_error("setting", name, [*all_settings, "task", "method"])
    owners = [str(declaration.owner) for declaration in all_settings[name]]
    is_method_setting = owners[0] in (*METHODS, declarations.CUSTOM_METHODS_LABEL)
    if not is_method_setting and task not in TASKS:
        return UsageError(f"{task} has no setting {name!r}. Give its own arguments as: --args NAME=VALUE")
    owner = method if is_method_setting else task
    return UsageError(f"{owner} has no setting {name!r}. It belongs to: {', '.join(owners)}.")
