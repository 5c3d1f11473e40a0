"""The check that every Ray node has a study's input files, which are not sent with its jobs."""

from collections.abc import Iterable, Sequence

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from reticent.config.inputs import hash_inputs, select_inputs
from reticent.config.run import RunConfig
from reticent.errors import UsageError

type Input = tuple[str, str]
"""The name and the value of a setting that names files."""

NODE_TIMEOUT_SECONDS = 60


def require_inputs_on_nodes(configs: Iterable[RunConfig]) -> None:
    """Raise `UsageError` if an input of `configs` is missing or different on a node that can train."""
    inputs = sorted({item for config in configs for item in select_inputs(config.to_dict()).items()})
    if not inputs:
        return
    local_digests = compute_digests(inputs)
    for address, node_digests in _compute_digests_on_nodes(inputs):
        for (name, value), expected, actual in zip(inputs, local_digests, node_digests, strict=True):
            if expected is not None and actual != expected:
                raise UsageError(
                    f"{name}={value} is {'missing' if actual is None else 'different'} on the Ray node "
                    f"{address}. Copy its files to the same paths on every node, or use a shared file system."
                )


def compute_digests(inputs: Sequence[Input]) -> list[str | None]:
    """Return the hash of each of `inputs` on this machine, or None where it is unreadable."""
    return [hash_inputs({name: value}).get(name) for name, value in inputs]


def _compute_digests_on_nodes(inputs: Sequence[Input]) -> list[tuple[str, list[str | None]]]:
    """Return the address of each node that can hold a worker, with its result of `compute_digests`."""
    resource_name = "GPU" if ray.cluster_resources().get("GPU") else "CPU"
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get(resource_name)]
    remote_function = ray.remote(num_cpus=0)(compute_digests)
    strategies = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
    result_refs = [remote_function.options(scheduling_strategy=node).remote(inputs) for node in strategies]
    try:
        results = ray.get(result_refs, timeout=NODE_TIMEOUT_SECONDS)
    except ray.exceptions.RayError as error:
        reason = str(error).strip().splitlines()[-1]
        raise UsageError(f"Cannot check the study's input files on the Ray nodes: {reason}") from error
    return [(node["NodeManagerAddress"], digests) for node, digests in zip(nodes, results, strict=True)]
