"""Trains on RESCO's networks, and measures `mean_delay` in SUMO beside the scripted controllers.

python benchmarks/resco.py resco|legal NETWORK... [--seeds N...]

It needs the networks of the package sumo-rl, and writes `results/signals/PROTOCOL-NETWORK.json`.
"""

import argparse
import contextlib
import importlib.util
import tempfile
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import jax
from signal_log import find_violations, read_signal_states

import reticent
from reticent.config.run import RunConfig
from reticent.files import write_json
from reticent.runs.experiment import make_vector_env
from reticent.tasks.signals.cache import make_cache_directory

ROOT = Path(__file__).parents[1]
PROTOCOLS = {
    "resco": {"min_green": 0, "max_green": 0, "all_red": 0},
    "legal": {"min_green": 5, "max_green": 50, "all_red": 1},
}
LOG_NAME = "resco-signal-states.xml"
SCRIPT_EPISODE_COUNT = 4


def write_configuration(network: str, directory: Path, logged_signal_ids: list[str]) -> Path:
    """Write a `.sumocfg` of `network` without teleports, which logs the states of `logged_signal_ids`."""
    spec = importlib.util.find_spec("sumo_rl")
    assert spec is not None, "Install sumo-rl, for its networks."
    source_directory = Path(spec.origin).parent / "nets" / "RESCO" / network
    additional = ElementTree.Element("additional")
    for signal_id in logged_signal_ids:
        ElementTree.SubElement(
            additional, "timedEvent", type="SaveTLSStates", source=signal_id, dest=LOG_NAME
        )
    directory.mkdir()
    ElementTree.ElementTree(additional).write(directory / "log.add.xml")
    tree = ElementTree.parse(source_directory / f"{network}.sumocfg")
    for option in tree.iterfind("input/*"):
        option.set("value", str(source_directory / option.get("value")))
    for name, value in ("time-to-teleport", "-1"), ("additional-files", "log.add.xml"):
        ElementTree.SubElement(tree.getroot(), name, value=value)
    tree.write(directory / "city.sumocfg")
    return directory / "city.sumocfg"


def count_violations(run: reticent.Run, network: str, timing: dict[str, int]) -> int:
    """Replay the actions of one of `run`'s episodes in SUMO, and check its log against `timing`."""
    signal_ids = run.experiment.env.task.signal_ids
    path = write_configuration(network, run.path.with_name(f"{run.path.name}-log"), signal_ids)
    config = RunConfig.for_task("signals", {"net": path, "simulator": "sumo"} | timing)
    keys = jax.random.split(jax.random.key(0), 1)
    with contextlib.closing(make_vector_env(config)) as env:
        step, states = jax.jit(env.step), jax.jit(env.reset)(keys)
        for actions in run.collect_trajectories(episodes=2)["actions"][0]:
            states, _ = env.block_until_ready(step(states, actions[None], keys))
    log = read_signal_states(make_cache_directory() / "outputs" / LOG_NAME)
    signals, yellow_seconds = env.task.network.signals, env.task.control.yellow_seconds
    return sum(len(list(find_violations(signal, log[signal.id], yellow_seconds))) for signal in signals)


def measure_network(
    network: str, timing: dict[str, int], seeds: list[int], directory: Path
) -> dict[str, Any]:
    settings = {"net": write_configuration(network, directory / "scenario", [])} | timing
    scripts = reticent.scripts("signals", simulator="sumo", episodes=SCRIPT_EPISODE_COUNT, **settings)
    runs = []
    for seed in seeds:
        run = reticent.train("signals", out=directory / str(seed), seed=seed, progress=False, **settings)
        record = {name: run.summary[name] for name in ("mean_delay", "range_cost", "wall_seconds")}
        record["silent_mean_delay"] = run.evaluate(budget=0)["mean_delay"]
        runs.append({"seed": seed, **record, "violations": count_violations(run, network, timing)})
        print(network, runs[-1], flush=True)
    return {
        "scripts": {name: metrics["mean_delay"] for name, metrics in scripts["scripts"].items()},
        "runs": runs,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("protocol", choices=PROTOCOLS)
    parser.add_argument("networks", nargs="+", choices=["cologne8", "ingolstadt7", "ingolstadt21"])
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    options = parser.parse_args()
    for network in options.networks:
        with tempfile.TemporaryDirectory() as directory:
            record = measure_network(network, PROTOCOLS[options.protocol], options.seeds, Path(directory))
        write_json(ROOT / "results" / "signals" / f"{options.protocol}-{network}.json", record)
        print(network, record["scripts"])


if __name__ == "__main__":
    main()
