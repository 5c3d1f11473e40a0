"""The tasks on which both libraries train, and the peer's configurations."""

import tomllib
from dataclasses import dataclass
from pathlib import Path

SPREAD = tomllib.loads((Path(__file__).parents[1] / "spread.toml").read_text())
PEER_NAMES = {
    "envs": "NUM_ENVS",
    "rollout": "NUM_STEPS",
    "epochs": "UPDATE_EPOCHS",
    "minibatches": "NUM_MINIBATCHES",
    "learning_rate": "LR",
    "entropy": "ENT_COEF",
    "discount": "GAMMA",
    "gae_lambda": "GAE_LAMBDA",
}
CONFIG_NAMES = "shipped", "spread.toml"


@dataclass(frozen=True)
class Case:
    """One task.

    Attributes:
        env_name: Its name in JaxMARL's registry.
        args: Its constructor's arguments.
        family: Selects the peer's script.
    """

    env_name: str
    args: dict[str, object]
    family: str = "mpe"

    def make_peer_overrides(self, config_name: str) -> dict[str, object]:
        """Return the entries that turn the peer's shipped config into that of `config_name`."""
        overrides: dict[str, object] = {"ENV_NAME": self.env_name, "ENV_KWARGS": self.args}
        if self.family == "smax":
            overrides = {"MAP_NAME": self.args["scenario"]}
        if config_name == "shipped":
            return overrides
        if self.family != "smax":  # That script fails at any width but 128.
            overrides |= dict.fromkeys(("FC_DIM_SIZE", "GRU_HIDDEN_DIM"), SPREAD["hidden"])
        return overrides | {peer_name: SPREAD[name] for name, peer_name in PEER_NAMES.items()}


CASES = {
    "spread": Case("MPE_simple_spread_v3", SPREAD["args"]),
    "reference": Case("MPE_simple_reference_v3", {}),
    "smax": Case(
        "HeuristicEnemySMAX",
        {"scenario": "3m", "see_enemy_actions": True, "walls_cause_death": True, "attack_mode": "closest"},
        "smax",
    ),
}
