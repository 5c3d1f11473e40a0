"""Run the junction with one process for each car, and check it against the batched policy.

reticent train junction --out runs/junction
python examples/fleet.py runs/junction
"""

import collections
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

import reticent
from reticent.agents.exchange import map_exchanges
from reticent.agents.stage import Cue
from reticent.deployment.single_agent import remove_network_models

EPISODES = 10


def send_requests(cars: list[subprocess.Popen], requests: list[Any]) -> list[dict[str, Any]]:
    for car, request in zip(cars, requests, strict=True):
        print(json.dumps(request, default=np.ndarray.tolist), file=car.stdin, flush=True)
    return [json.loads(car.stdout.readline()) for car in cars]


def run_episodes(run: reticent.Run, cars: list[subprocess.Popen], manifest: dict[str, Any]) -> dict[str, Any]:
    env, policy = reticent.parallel_env("junction"), map_exchanges(remove_network_models, run.policy)
    noise_names = [name for name in manifest["values"] if name.startswith("noise")]
    totals, seconds = collections.Counter(), []

    @jax.jit
    def step_batched_policy(policy_state: Any, view_fields: Any, key: jax.Array) -> Any:
        noise = jax.tree.map(lambda leaf: leaf[None], policy.noise(key, 1, len(cars)))
        view = jax.tree.map(lambda leaf: leaf[None, None], reticent.View(**view_fields))
        policy_state, output = policy(policy_state, policy.perceive(view), Cue(policy.budget[None]), noise)
        noise_arrays = [leaf[0, 0] for leaf in jax.tree.leaves(noise)]
        return (
            policy_state,
            noise_arrays,
            output.actions.sample(noise.action)[0, 0],
            output.charge().messages.sum(),
            output.get_radio_stats().get("bytes", output.charge().bits / 8).sum(),
        )

    for episode in range(EPISODES):
        (observations, infos), policy_state = env.reset(seed=episode), policy.start(1, len(cars))
        while env.agents:
            view_fields = {
                name: np.array([info[name] for info in infos.values()])
                for name in ("present", "arrived", "links")
            }
            view_fields["observation"] = np.array(list(observations.values()))
            key = jax.random.key(episode * 1000 + env.clock)
            policy_state, noise_arrays, expected, metered, metered_bytes = step_batched_policy(
                policy_state, view_fields, key
            )

            # On the junction slot k holds car k. In use, each car would draw its own noise.
            agent_inputs = view_fields | dict(zip(noise_names, jax.device_get(noise_arrays), strict=True))
            shared_inputs = {"peers_present": view_fields["present"], "peers_arrived": view_fields["arrived"]}
            shared_inputs |= {"budget": float(policy.budget) * policy.full_cost}
            active_indices = np.flatnonzero(view_fields["present"])
            active_cars = [cars[k] for k in active_indices]
            responses = send_requests(
                active_cars,
                [
                    shared_inputs | {name: agent_inputs[name][k].tolist() for name in agent_inputs}
                    for k in active_indices
                ],
            )
            while responses and "action" not in responses[0]:
                responses = send_requests(active_cars, ["tick"] * len(active_cars))

            actions = np.zeros(len(cars), int)
            actions[active_indices] = [response["action"] for response in responses]
            observations, *_, infos = env.step(dict(zip(env.agents, actions, strict=True)))
            totals["actions"] += len(active_indices)
            totals["same_actions"] += int((actions == expected)[active_indices].sum())
            for name in "sent", "frames", "payload_bytes":
                totals[name] += sum(response[name] for response in responses)
            totals["metered"] += int(metered)
            totals["metered_bytes"] += float(metered_bytes)
            seconds += [response["seconds"] for response in responses]
        totals["successes"] += infos["agent_0"]["success"]
    return {"episodes": EPISODES, **totals, "median_microseconds": round(1e6 * np.median(seconds))}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        manifests = [reticent.export(sys.argv[1], agent=k, out=f"{directory}/{k}") for k in range(10)]
        command = [sys.executable, Path(__file__).with_name("car.py")]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        cars = [subprocess.Popen([*command, manifest["out"]], **pipes) for manifest in manifests]
        ports = [json.loads(car.stdout.readline())["port"] for car in cars]
        for car in cars:
            print(json.dumps(ports), file=car.stdin, flush=True)
        print(json.dumps(run_episodes(reticent.load(sys.argv[1]), cars, manifests[0])))
        for car in cars:
            car.communicate()
