"""The method registry: one `MethodSpec` for each built-in method."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from reticent.config import method_settings as settings
from reticent.config import published_settings
from reticent.config.custom_methods import CustomMethodSettings
from reticent.config.fields import RegistryEntry, SettingValues
from reticent.errors import make_unknown_name_error


@dataclass(frozen=True)
class MethodSpec(RegistryEntry[settings.MethodSettings]):
    """Everything that is known of a method without importing it. `builder` maps a `Kit` to a `Recipe`.

    Attributes:
        preset: Its default settings. A task's presets override them.
        published: Task, or None for all -> its paper's settings. They override presets, also in a study.
        uses_channel: Whether it accepts `ChannelSettings`.
        budget_adjustable: Whether a trained policy can run at another budget.
        trains_all_budgets: Whether one run serves every budget, and ends by measuring the frontier.
        calibrates_after_training: Whether training leaves the gate's offsets uncalibrated.
        min_envs: The minimum `envs` that covers its budget levels.
        requires_discrete_actions: Whether it rejects tasks with continuous actions.
        range_selection: Its role in a report's plots of reward against range, if it has one.
        relative_step_cost: Time per step relative to `silent`, for a study's time estimate.
    """

    preset: SettingValues = field(default_factory=dict)
    published: Mapping[str | None, SettingValues] = field(default_factory=dict)
    uses_channel: bool = True
    budget_adjustable: bool = False
    trains_all_budgets: bool = False
    calibrates_after_training: bool = False
    min_envs: int = 1
    requires_discrete_actions: bool = False
    range_selection: Literal["fixed", "learned"] | None = None
    relative_step_cost: float = 2.2

    def get_published_settings(self, task: str) -> SettingValues:
        """Return the settings that the method's paper prescribes for `task`."""
        return self.published.get(None, {}) | self.published.get(task, {})


RANGE_PRESET: SettingValues = {"critic": "local", "kl_stop": 0.01}
"""The learner of the range methods. On a network task, every method has it, so that controls are fair."""
COBE_PRESET: SettingValues = {"memory": "gru", "start": 0.8}

METHODS = {
    "dial": MethodSpec(
        "A budget-conditioned policy with learned links: one run trains every budget. It is not DIAL.",
        "reticent.methods.dial:build_dial",
        settings.DialSettings,
        budget_adjustable=True,
        trains_all_budgets=True,
        min_envs=16,
    ),
    "dial-range": MethodSpec(
        "A budget-conditioned policy with learned ranges: one run trains every budget.",
        "reticent.methods.dial_range:build_dial_range",
        settings.DialRangeSettings,
        RANGE_PRESET | {"paired": True},
        budget_adjustable=True,
        trains_all_budgets=True,
        min_envs=16,
        range_selection="learned",
    ),
    "silent": MethodSpec(
        "No messages (MAPPO). The control for every comparison.",
        "reticent.methods.baselines:build_silent",
        settings.MethodSettings,
        uses_channel=False,
        relative_step_cost=1.0,
    ),
    "broadcast": MethodSpec(
        "Every link, at every step.",
        "reticent.methods.baselines:build_broadcast",
        settings.ReaderChoice,
        relative_step_cost=1.2,
    ),
    "random": MethodSpec(
        "Each link opens at random, with the budget as its probability.",
        "reticent.methods.baselines:build_random",
        settings.RandomSettings,
        budget_adjustable=True,
        relative_step_cost=1.5,
    ),
    **{
        name: MethodSpec(
            summary,
            f"reticent.methods.triggers:build_{name.replace('-', '_')}",
            settings_type,
            {"inbox": "cache"},
            budget_adjustable=True,
            trains_all_budgets=True,
            min_envs=16,
        )
        for name, summary, settings_type in (
            ("periodic", "Each agent sends to all peers at a fixed period.", settings.TriggerSettings),
            ("send-on-change", "A message is sent once it has changed.", settings.SendOnChangeSettings),
        )
    },
    "tarmac": MethodSpec(
        "Every link, aggregated by attention.",
        "reticent.methods.tarmac:build_tarmac",
        settings.TarmacSettings,
        relative_step_cost=1.5,
    ),
    "ic3net": MethodSpec(
        "Each agent learns whether to broadcast.",
        "reticent.methods.ic3net:build_ic3net",
        settings.MessageSizeSettings,
        relative_step_cost=1.2,
    ),
    "i2c": MethodSpec(
        "Requests to the peers with the highest causal influence.",
        "reticent.methods.i2c:build_i2c",
        settings.I2cSettings,
        requires_discrete_actions=True,
    ),
    "magic": MethodSpec(
        "A scheduled graph, and two rounds of graph attention.",
        "reticent.methods.magic:build_magic",
        settings.MagicSettings,
    ),
    "commformer": MethodSpec(
        "A transformer over one learned graph.",
        "reticent.methods.commformer:build_commformer",
        settings.CommformerSettings,
    ),
    "ndq": MethodSpec(
        "Gaussian messages, of which a budget prunes the smallest. A PPO port.",
        "reticent.methods.ndq:build_ndq",
        settings.NdqSettings,
        budget_adjustable=True,
        trains_all_budgets=True,
        calibrates_after_training=True,
    ),
    "ddcl": MethodSpec(
        "Every link, with messages of a learned number of bits. A PPO port.",
        "reticent.methods.ddcl:build_ddcl",
        settings.DdclSettings,
        {"message": 8},
    ),
    "expocomm": MethodSpec(
        "One message per agent, on an exponential graph. A PPO port.",
        "reticent.methods.expocomm:build_expocomm",
        settings.ReaderChoice,
    ),
    "cobe": MethodSpec(
        "Learned links, aligned with the knee of the Pareto front of value against usage.",
        "reticent.methods.cobe:build_cobe",
        settings.CobeSettings,
        COBE_PRESET,
        min_envs=18,
    ),
    "cobe-literal": MethodSpec(
        "COBE as published.",
        "reticent.methods.cobe:build_cobe_literal",
        settings.LiteralCobeSettings,
        published=published_settings.COBE,
    ),
    **{
        f"cobe-{rank}": MethodSpec(
            f"COBE, aligned with the front's point of {usage} usage.",
            f"reticent.methods.cobe:build_cobe_{rank}",
            settings.ProbingSettings,
            COBE_PRESET,
            min_envs=18,
        )
        for rank, usage in (("min", "lowest"), ("median", "median"), ("max", "highest"))
    },
    "penalty": MethodSpec(
        "COBE's links, with a fixed penalty on usage.",
        "reticent.methods.cobe:build_penalty",
        settings.PenaltySettings,
        COBE_PRESET,
    ),
    "lagrangian": MethodSpec(
        "Learned links, constrained to one budget.",
        "reticent.methods.lagrangian:build_lagrangian",
        settings.LagrangianSettings,
    ),
    "acr": MethodSpec(
        "Learned ranges, constrained to one budget.",
        "reticent.methods.acr:build_acr",
        settings.AcrSettings,
        RANGE_PRESET | {"paired": True, "range_entropy": False, "min_price": 0.001},
        range_selection="learned",
    ),
    "acr-literal": MethodSpec(
        "ACR-PPO as published.",
        "reticent.methods.acr:build_acr_literal",
        settings.LiteralAcrSettings,
        published=published_settings.ACR_PPO,
        range_selection="learned",
    ),
    "random-range": MethodSpec(
        "Ranges at random, with the budget as their mean cost.",
        "reticent.methods.range_baselines:build_random_range",
        settings.RangeBudgetSettings,
        RANGE_PRESET,
    ),
    "fixed-range": MethodSpec(
        "All peers within --range hops.",
        "reticent.methods.range_baselines:build_fixed_range",
        settings.FixedRangeSettings,
        RANGE_PRESET,
        range_selection="fixed",
    ),
    "cppo": MethodSpec(
        "The full range.",
        "reticent.methods.range_baselines:build_cppo",
        settings.RangeSettings,
        RANGE_PRESET,
        range_selection="fixed",
    ),
    "dppo": MethodSpec(
        "Range 0 (IPPO).",
        "reticent.methods.range_baselines:build_dppo",
        settings.RangeSettings,
        RANGE_PRESET,
        range_selection="fixed",
        relative_step_cost=1.2,
    ),
    "dppo-medium": MethodSpec(
        "Half of the full range.",
        "reticent.methods.range_baselines:build_dppo_medium",
        settings.RangeSettings,
        RANGE_PRESET,
    ),
    "cppo-sampling": MethodSpec(
        "A random fifth of the peers within the full range.",
        "reticent.methods.range_baselines:build_cppo_sampling",
        settings.RangeSettings,
        RANGE_PRESET,
    ),
    "cppo-l1": MethodSpec(
        "The full range, with an L1 penalty on an input scale.",
        "reticent.methods.range_baselines:build_cppo_l1",
        settings.L1Settings,
        RANGE_PRESET,
    ),
}
CUSTOM_METHOD = MethodSpec("A custom method.", "", CustomMethodSettings)
CUSTOM_BUDGET_METHOD = dataclasses.replace(
    CUSTOM_METHOD, budget_adjustable=True, trains_all_budgets=True, min_envs=16
)
DEFAULT_LINK_METHOD, DEFAULT_NETWORK_METHOD = "dial", "dial-range"


def get_method_spec(name: object) -> MethodSpec:
    """Return the spec of the built-in method `name`, or `CUSTOM_METHOD` for a `module:function`."""
    if isinstance(name, str) and (name in METHODS or ":" in name):
        return METHODS.get(name, CUSTOM_METHOD)
    raise make_unknown_name_error("method", name, METHODS)
