"""Trains on every environment of JaxMARL, mpe2, SISL and Butterfly, and compares random play with theirs.

python benchmarks/environments.py [TASK ...]

It adds the missing tasks to results/environments.json, and prints the table. The learning rate is so low that
the evaluated policy is the initial one: uniform over the legal actions, or a Gaussian across the bounds.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree
from scipy import stats

import reticent
from reticent.agents.heads import INITIAL_LOG_STD

Space = Any
"""An action space of Gymnasium or of JaxMARL."""

RESULTS_PATH = Path(__file__).parents[1] / "results" / "environments.json"
SETTINGS = {
    "steps": 24,
    "envs": 2,
    "rollout": 4,
    "epochs": 1,
    "minibatches": 1,
    "hidden": 4,
    "critic_hidden": 4,
    "learning_rate": 1e-8,
    "timeout": 120,
    "progress": False,
}
INITIAL_STD = np.exp(INITIAL_LOG_STD)
EPISODES, SLOW_EPISODES = 64, 8
SLOW_TASKS = (
    "sisl/multiwalker-v10",
    "sisl/pursuit-v6",
    "butterfly/pistonball-v6",
    "butterfly/cooperative_pong-v6",
    "storm",
    "storm_np",
)
PETTINGZOO_FAMILIES = "mpe/", "sisl/", "butterfly/"


def list_tasks() -> list[str]:
    import jaxmarl
    import mpe2  # noqa: F401 (it registers its environments)
    import pettingzoo

    names = [name for name in pettingzoo.parallel_registry if name.startswith(PETTINGZOO_FAMILIES)]
    return [f"jaxmarl:{name}" for name in jaxmarl.registered_envs] + [f"pettingzoo:{name}" for name in names]


def scale_to_bounds(noise: np.ndarray, space: Space) -> np.ndarray:
    """Map standard normal `noise` to the initial policy's action in the bounded Box `space`."""
    return space.low + (space.high - space.low) * ((INITIAL_STD * noise).clip(-1, 1) + 1) / 2


def play_pettingzoo(name: str, episode_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the team's return and the length of random episodes, using only PettingZoo."""
    import mpe2  # noqa: F401
    import pettingzoo

    rng = np.random.default_rng(1)

    def sample_action(space: Space) -> np.ndarray:
        if hasattr(space, "n"):
            return rng.integers(space.n)
        return scale_to_bounds(rng.normal(size=space.shape), space).astype(space.dtype)

    returns, lengths = np.zeros((2, episode_count))
    for episode in range(episode_count):
        # A new instance, as in an evaluation: `reset` of knights_archers_zombies keeps its spawn timer.
        env = pettingzoo.make("parallel", name)
        env.reset(seed=episode)
        while env.agents:
            _, rewards, *_ = env.step({agent: sample_action(env.action_space(agent)) for agent in env.agents})
            returns[episode] += sum(rewards.values())
            lengths[episode] += 1
        env.close()
    return returns, lengths


def play_jaxmarl(name: str, episode_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the team's return and the length of random episodes, using only JaxMARL."""
    import jaxmarl

    env = jaxmarl.make(name)

    def sample_action(key: PRNGKeyArray, state: PyTree, agent: str) -> jax.Array:
        space = env.action_space(agent)
        if not hasattr(space, "n"):
            return scale_to_bounds(jax.random.normal(key, space.shape), space)
        mask = jnp.ones(space.n)
        if name == "hanabi":
            mask = env.get_legal_moves(state)[agent]
        elif "SMAX" in name:
            mask = env.get_avail_actions(state)[agent]
        return jax.random.categorical(key, jnp.where(mask > 0, 0, -jnp.inf))

    def take_step(carry: tuple) -> tuple:
        key, state, returns, length, _ = carry
        key, step_key, *keys = jax.random.split(key, 2 + len(env.agents))
        actions = {
            agent: sample_action(key, state, agent) for key, agent in zip(keys, env.agents, strict=True)
        }
        if name.startswith("storm"):
            actions = tuple(actions.values())
        _, next_state, rewards, dones, _ = env.step_env(step_key, state, actions)
        next_state = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), next_state, state)
        returns += jnp.hstack([rewards[agent] for agent in env.agents])
        return key, next_state, returns, length + 1, jnp.reshape(dones["__all__"], ())

    def play_episode(key: PRNGKeyArray) -> tuple[jax.Array, jax.Array]:
        key, reset_key = jax.random.split(key)
        state = jax.tree.map(jnp.asarray, env.reset(reset_key)[1])
        carry = key, state, jnp.zeros(len(env.agents)), 0, False
        return jax.lax.while_loop(lambda carry: ~carry[-1], take_step, carry)[2:4]

    keys = jax.random.split(jax.random.key(1), episode_count)
    returns, lengths = jax.device_get(jax.jit(jax.vmap(play_episode))(keys))
    is_shared = (returns == returns[:, :1]).all()
    return returns[:, 0] if is_shared else returns.sum(1), lengths


def estimate_mean(values: np.ndarray) -> list[float]:
    """Return the mean of `values`, and the bounds of its 95% Student's t interval."""
    values = np.asarray(values, float)
    margin = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return [values.mean(), values.mean() - margin, values.mean() + margin]


def measure_task(task: str) -> dict:
    """Return the record of `task`: the reason that it is refused, or both measurements of random play."""
    adapter, name = task.split(":")
    episode_count = SLOW_EPISODES if name in SLOW_TASKS else EPISODES
    with tempfile.TemporaryDirectory() as directory:
        try:
            run = reticent.train(task, "silent", episodes=episode_count, out=directory, **SETTINGS)
        except reticent.UsageError as error:
            return {"refused": str(error).removeprefix(f"{task}: ").splitlines()[0]}
        summary = run.summary
    record = {"episodes": episode_count, "credit": run.config.training.credit}
    samples = (play_jaxmarl if adapter == "jaxmarl" else play_pettingzoo)(name, episode_count)
    for metric, values in zip(("return", "length"), samples, strict=True):
        ours = [summary[metric], *summary[f"{metric}_interval"]]
        record[metric] = {"reticent": ours, "library": estimate_mean(values)}
    return record


def format_estimate(mean: float, low: float, high: float) -> str:
    return f"{mean:.4g}" if low == high else f"{mean:.4g} ± {(high - low) / 2:.2g}"


def format_tables() -> list[str]:
    """Return the Markdown tables of the recorded tasks that train, and of those that are refused."""
    trained = [
        "| Task | Credit | Return | Library's | Length | Library's | Intervals overlap |",
        "|---|---|---|---|---|---|---|",
    ]
    refused = ["| Task | Refused because |", "|---|---|"]
    for task, record in sorted(json.loads(RESULTS_PATH.read_text()).items()):
        label = "`" + task.replace("|", "\\|") + "`"
        if "refused" in record:
            refused.append(f"| {label} | {record['refused'].replace('|', '\\|')} |")
            continue
        pairs = [(record[metric]["reticent"], record[metric]["library"]) for metric in ("return", "length")]
        overlap = all(max(ours[1], theirs[1]) <= min(ours[2], theirs[2]) for ours, theirs in pairs)
        cells = [format_estimate(*estimate) for pair in pairs for estimate in pair]
        trained.append(
            f"| {label} | {record['credit']} | {' | '.join(cells)} | {'yes' if overlap else 'no'} |"
        )
    return ["\n".join(trained), "\n".join(refused)]


def main() -> None:
    records = json.loads(RESULTS_PATH.read_text()) if RESULTS_PATH.exists() else {}
    for task in sys.argv[1:] or list_tasks():
        if task not in records:
            records[task] = measure_task(task)
            RESULTS_PATH.write_text(json.dumps(records, indent=1, sort_keys=True) + "\n")
            print(task, records[task], file=sys.stderr, flush=True)
            jax.clear_caches()
    print(*format_tables(), sep="\n\n")


if __name__ == "__main__":
    main()
