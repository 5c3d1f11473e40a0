"""The settings that the two papers prescribe, by task. None stands for all tasks."""

from reticent.config.fields import SettingValues

COBE: dict[str | None, SettingValues] = {
    None: {"memory": "gru", "gate_memory": True, "parameters": "per-agent", "reader": "mean"}
}


def _make_table_1_column(
    clip: float, kl_stop: float, actor_rate: float, critic_rate: float, budget: float
) -> SettingValues:
    """Return one task's settings. `budget` is its cost bound, divided by the steps of an episode."""
    return {
        "clip": clip,
        "value_clip": clip,
        "kl_stop": kl_stop,
        "learning_rate": actor_rate,
        "critic_learning_rate": critic_rate,
        "budget": budget,
    }


_RING = _make_table_1_column(0.15, 7.5e-3, 5e-4, 5e-4, 3000 / 1500)
_CATCHUP = _make_table_1_column(0.2, 0.01, 5e-5, 7e-4, 1200 / 600)
_MONACO = _make_table_1_column(0.2, 7.5e-3, 5e-4, 5e-4, 3000 / 720)
_POWERGRID = _make_table_1_column(0.2, 7.5e-3, 5e-5, 5e-4, 3000 / 20)

ACR_PPO: dict[str | None, SettingValues] = {
    # A "buffer" of 15 minibatches, each of 256 steps.
    None: _MONACO
    | {"envs": 60, "rollout": 64, "minibatches": 15, "hidden": 64, "critic_hidden": 64, "critic": "local"}
    | {"discount": 0.99, "gae_lambda": 0.5, "entropy": 0.0, "memory": "none", "critic_hops": 0},
    **dict.fromkeys(("ring", "eight"), _RING),
    **dict.fromkeys(("catchup", "slowdown"), _CATCHUP),
    "powergrid": _POWERGRID,
}
