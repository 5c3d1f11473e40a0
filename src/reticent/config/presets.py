"""Tuned default settings. All methods share a task's preset, so that only their communication differs."""

from reticent.config.channel import ChannelSettings
from reticent.config.fields import SettingValues
from reticent.config.method_settings import MAX_COPIES
from reticent.config.methods import RANGE_PRESET
from reticent.config.sumo_files import find_sumo_only_feature, read_options
from reticent.config.task_settings import SumoNetworkSettings
from reticent.errors import UsageError

NEW_RUN_PRESET: SettingValues = {
    "learner_version": 2,
    "reward_version": 2,
    "scenario_version": 2,
    "cache_version": 2,
}
"""Defaults of every new run. A stored run that lacks one of these settings gets the dataclass's default."""
RADIO_PRESET: SettingValues = {"addressed": False, "copies": 1}
DRIVING_PRESET: SettingValues = RANGE_PRESET | {
    "envs": 32,
    "rollout": 100,
    "minibatches": 8,
    "hidden": 32,
    "critic_hidden": 32,
    "credit": "neighbourhood",
    "learning_rate": 0.004,
    "entropy": 0.02,
    "discount": 0.995,
    "gae_lambda": 0.97,
    "episodes": 500,
    "message": 8,
}
PARTICLE_PRESET: SettingValues = {
    "steps": 4_000_000,
    "memory": "gru",
    "learning_rate": 0.005,
    "entropy": 0.2,
    "discount": 0.96,
    "message": 8,
}
JUNCTION_PRESET: SettingValues = {
    "steps": 4_000_000,
    "envs": 256,
    "minibatches": 4,
    "learning_rate": 0.003,
    "entropy": 0.3,
    "credit": "own",
    "critic_hidden": 32,
    "standardise": False,
}
ATTENTION_PRESET: SettingValues = {"reader": "attention", "envs": 128, "hidden": 48}
SMALL_ATTENTION_PRESET: SettingValues = ATTENTION_PRESET | {"steps": 3_000_000, "message": 16}
HIGH_ENTROPY_PRESET: SettingValues = {"envs": 256, "learning_rate": 0.005, "entropy": 0.6}
"""Crashes give a weak gradient here, and with less entropy the policy converges to a poor right of way."""
HARD_JUNCTION_DIAL_PRESET: SettingValues = {
    "steps": 5_000_000,
    "envs": 128,
    "minibatches": 8,
    "learning_rate": 0.007,
    "orthogonalize": True,
    "entropy": 0.5,
    "discount": 0.9,
}
MAX_SIGNAL_RANGE = 3
"""It costs more than the default budget of `acr`, which can therefore bind."""
SIGNAL_PRESET: SettingValues = RANGE_PRESET | {
    "steps": 200_000,
    "envs": 16,
    "rollout": 20,
    "minibatches": 2,
    "epochs": 2,
    "hidden": 32,
    "critic_hidden": 32,
    "credit": "neighbourhood",
    "neighbour_weight": 0.5,
    "learning_rate": 0.006,
    "entropy": 0.2,
    "discount": 0.8,
    "gae_lambda": 0.8,
    "episodes": 8,
    "message": 8,
}
CITY_PRESET: SettingValues = SIGNAL_PRESET | {
    "steps": 400_000,
    "epochs": 1,
    "memory": "gru",
    "parameters": "per-agent",
    "neighbour_weight": 0.3,
    "learning_rate": 0.008,
    "entropy": 0.6,
    "entropy_kept": 0.2,
}
"""Without a GRU and an entropy floor, a signal starves a lane, and its queue gridlocks the network."""
SUMO_NETWORK_PRESET: SettingValues = CITY_PRESET | {
    "scenario_version": 2,
    "observe_demand": True,
    "steps": 200_000,
    "epochs": 3,
    "entropy": 0.2,
    **dict.fromkeys(("min_green", "max_green", "all_red"), "network"),
}
VOTE_PRESET: SettingValues = {
    "steps": 300_000,
    "rollout": 10,
    "hidden": 32,
    "critic_hidden": 32,
    "credit": "own",
    "discount": 0.0,
    "addressed": True,
    "message": 4,
}
SWARM_PRESET: SettingValues = {
    "steps": 120_000,
    "envs": 20,
    "rollout": 4,
    "minibatches": 2,
    "reader": "attention",
    "hidden": 32,
    "critic_hidden": 16,
    "critic": "local",
    "credit": "own",
    "discount": 0.0,
    "learning_rate": 0.005,
    "standardise": False,
    "message": 4,
    "episodes": 64,
}
POWERGRID_PRESET: SettingValues = RANGE_PRESET | {
    "steps": 200_000,
    "rollout": 20,
    "envs": 64,
    "minibatches": 4,
    "credit": "neighbourhood",
    "discount": 0.5,
    "parameters": "per-agent",
    "hidden": 32,
    "critic_hidden": 32,
    "episodes": 200,
    "message": 8,
}
RELAY_PRESET: SettingValues = RANGE_PRESET | {
    "steps": 300_000,
    "envs": 128,
    "minibatches": 8,
    "episodes": 2000,
    "hidden": 48,
    "rollout": 10,
    "credit": "own",
    "discount": 0.0,
    "critic_hidden": 16,
    "standardise": False,
}
RING_PRESET = DRIVING_PRESET | {
    "steps": 200_000,
    "rollout": 20,
    "minibatches": 2,
    "entropy": 0.0,
    "discount": 0.9,
    "gae_lambda": 0.7,
    "episodes": 16,
}
FIGURE_EIGHT_PRESET = DRIVING_PRESET | {
    "steps": 1_200_000,
    "entropy": 0.03,
    "discount": 0.99,
    "gae_lambda": 0.98,
    "episodes": 32,
}
JUNCTION_METHOD_PRESETS = {
    **dict.fromkeys(("cobe", "cobe-min", "cobe-median", "cobe-max", "penalty"), ATTENTION_PRESET),
    **dict.fromkeys(
        ("periodic", "send-on-change", "ndq", "expocomm"), SMALL_ATTENTION_PRESET | {"steps": 4_000_000}
    ),
    **dict.fromkeys(("random", "magic", "commformer"), SMALL_ATTENTION_PRESET),
    "ddcl": ATTENTION_PRESET,
    "lagrangian": SMALL_ATTENTION_PRESET | {"price_scale": 0.1},
    "dial": SMALL_ATTENTION_PRESET | {"steps": 4_000_000},
    "ic3net": SMALL_ATTENTION_PRESET | {"steps": 6_000_000, "learning_rate": 0.005},
    "i2c": SMALL_ATTENTION_PRESET | HIGH_ENTROPY_PRESET | {"steps": 4_000_000, "percentile": 15},
}
QUANTIZED_JUNCTION_PRESET: SettingValues = {"steps": 5_000_000, "entropy": 0.45}
"""A quantized protocol takes longer to learn, so the policy must explore for longer."""
RADIO_JUNCTION_PRESET: SettingValues = {
    "steps": 4_000_000,
    "minibatches": 8,
    "learning_rate": 0.007,
    "orthogonalize": True,
    "entropy": 0.3,
    "discount": 0.9,
    "inbox": "cache",
    "reader": "multi-head",
    "message": 8,
    "precision": 4,
    "initial_slack": 0.25,
}
"""A protocol that forms while every car sends needs almost every frame, so budgets bind from the start."""
SUMO_PRESET: SettingValues = {"steps": 50_000, "envs": 8, "epochs": 4}
CUSTOM_TASK_PRESET: SettingValues = {
    "steps": 600_000,
    "max_steps": 5_000_000,
    "hidden": 48,
    "critic_hidden": 48,
    "memory": "mingru",
    "identity": True,
    "standardise_features": True,
    "reader": "multi-head",
    "message": 16,
    "learning_rate": 0.005,
    "orthogonalize": True,
    "max_kl": 0.02,
    "entropy": "auto",
    "log_barrier": 0.01,
    "advantage_floor": 0.3,
    "discount": 0.97,
    "gae_lambda": 0.8,
    "episodes": 1000,
}
PREDATOR_PREY_PRESET = CUSTOM_TASK_PRESET | {
    "steps": 4_000_000,
    "max_steps": 0,
    "credit": "own",
    "log_barrier": 0.002,
    "episodes": 10_000,
}
CUSTOM_METHOD_PRESETS: dict[str, SettingValues] = {
    **{method: {"inbox": "cache"} for method in ("dial", "random", "lagrangian")},
    "ndq": {"message": 4},
    "ddcl": {"message": 4, "bit_penalty": 0.0003},
}
"""Methods that close links, and that no paper defines, cache their messages. NDQ and DDCL send few values,
since each costs bits."""
HOST_TASK_PRESET = CUSTOM_TASK_PRESET | {
    "max_steps": 1_000_000,
    "envs": 64,
    "rollout": 25,
    "epochs": 4,
    "minibatches": 4,
    "learning_rate": 0.002,
    "episodes": 256,
}
"""A step in Python is slow, so each sample is reused for several epochs."""
SPEECH_STEPS = 3_000_000
SPEECH_PRESET: SettingValues = {"steps": SPEECH_STEPS, "advantage_floor": 0.0, "log_barrier": 0.0}
"""For a task whose actions include messages. With no gradient through them, a protocol emerges only after a
long plateau of the return, and only if nothing keeps the speakers random."""
TARGET_RESIDUAL_LOSS = 0.01
"""The probability of losing all copies of a message that the junction tolerates."""


def get_junction_reward_overrides(method: str, values: SettingValues) -> SettingValues:
    """Return the defaults that follow from the user's `values`: COBE's reward is one value for the team."""
    return {"credit": "team"} if values.get("reward") == "cobe" else {}


def get_junction_overrides(method: str, values: SettingValues) -> SettingValues:
    """Return the defaults of `method` that follow from the reward, precision and channel in `values`."""
    overrides = get_junction_reward_overrides(method, values)
    if values.get("precision", 32) != 32:
        overrides |= QUANTIZED_JUNCTION_PRESET
    if values.get("channel") == "radio" and method in ("dial", "periodic", "send-on-change"):
        return overrides | RADIO_JUNCTION_PRESET
    if method == "dial":
        overrides |= _get_repetition_overrides(ChannelSettings.from_mapping(values))
    return overrides


def get_signal_overrides(method: str, values: SettingValues) -> SettingValues:
    """Return the defaults that follow from the simulator in `values`."""
    return SUMO_PRESET if values.get("simulator") == "sumo" else {}


def get_sumo_network_overrides(method: str, values: SettingValues) -> SettingValues:
    """Return `get_signal_overrides`, with SUMO as the default if the fast simulator cannot run the files."""
    settings = SumoNetworkSettings.from_mapping(SUMO_NETWORK_PRESET | values)
    if "simulator" in values or settings.is_legacy:
        return get_signal_overrides(method, values)
    try:
        requires_sumo = bool(find_sumo_only_feature(read_options(settings)))
    except UsageError:
        return {}  # A config needs neither SUMO nor valid files. Loading the task reports the error.
    return SUMO_PRESET | {"simulator": "sumo"} if requires_sumo else {}


def _get_repetition_overrides(channel: ChannelSettings) -> SettingValues:
    """Repeat messages under independent loss. A burst drops all copies, and a cap leaves no room for them."""
    if channel.loss <= TARGET_RESIDUAL_LOSS or channel.burst > 1 or channel.cap:
        return {}
    sufficient = (copies for copies in range(2, MAX_COPIES) if channel.loss**copies <= TARGET_RESIDUAL_LOSS)
    return {"copies": next(sufficient, MAX_COPIES), "steps": 5_000_000}
