"""Training speed on a PettingZoo task, beside the speed at which its workers can step it.

python benchmarks/hosted.py [TASK]
"""

import sys
import tempfile
import time

import numpy as np

import reticent

task = sys.argv[1] if sys.argv[1:] else "pettingzoo:mpe2.simple_spread_v4"
with tempfile.TemporaryDirectory() as directory:
    run = reticent.train(task, steps=80_000, episodes=8, out=directory, progress=False)
    training_rate, env = run.summary["steps_per_second"], run.experiment.env

pool, env_indices = env.pool, range(run.config.training.envs)
actions = dict.fromkeys(env_indices, np.zeros(env.graph.agent_count, int))
pool.call("reset", dict.fromkeys(env_indices, 0))
episode_count, start_time = 25, time.perf_counter()
for episode in range(episode_count):
    pool.call("reset", dict.fromkeys(env_indices, episode))
    for _ in range(env.horizon):
        pool.call("step", actions)
stepping_rate = episode_count * env.horizon * len(env_indices) / (time.perf_counter() - start_time)
print(f"{pool.worker_count} workers: {stepping_rate:,.0f} steps/s.")
print(f"Training: {training_rate:,.0f} steps/s, {training_rate / stepping_rate:.0%}.")
