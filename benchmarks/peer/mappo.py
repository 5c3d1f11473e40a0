"""Train JaxMARL's GRU MAPPO, unchanged, and print its learning curve as JSON. It needs `jaxmarl[algs]`.

python benchmarks/peer/mappo.py CHECKOUT FAMILY OVERRIDES_JSON
"""

import json
import runpy
import sys
import time
from pathlib import Path

import jax
import wandb
import yaml


def train_mappo(checkout: Path, family: str, overrides: dict[str, object]) -> list[tuple[float, int, float]]:
    """Return the Unix time, the step count and the mean return of each update.

    Args:
        checkout: A checkout of JaxMARL. Its wheel has no baselines.
        family: "mpe" or "smax", which selects the script and its config.
        overrides: Replace entries of that config.
    """
    directory = checkout / "baselines" / "MAPPO"
    config = yaml.safe_load((directory / "config" / f"mappo_homogenous_rnn_{family}.yaml").read_text())
    config |= {"LR": float(config["LR"])} | overrides  # PyYAML reads 2e-3 as text.
    batch_size = config["NUM_ENVS"] * config["NUM_STEPS"]
    curve = []
    wandb.log = lambda row: curve.append(
        (time.time(), int(row["env_step"]) + batch_size, float(row["returns"]))
    )
    make_train = runpy.run_path(str(directory / f"mappo_rnn_{family}.py"))["make_train"]
    jax.block_until_ready(jax.jit(make_train(config))(jax.random.PRNGKey(config["SEED"])))
    return curve


if __name__ == "__main__":
    print(json.dumps(train_mappo(Path(sys.argv[1]), sys.argv[2], json.loads(sys.argv[3]))))
