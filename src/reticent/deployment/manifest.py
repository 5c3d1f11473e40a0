"""The manifest of an exported agent: its calls in order, and the shape and meaning of every value."""

import math
from importlib.metadata import version
from typing import Any

import numpy as np

from reticent.channel.messages import Precision
from reticent.deployment.jaxpr_simplify import ExportedFunction
from reticent.deployment.single_agent import SingleAgentStep

MANIFEST_FORMAT = 1
MAX_LISTED_BITS = 8
PRECONDITIONS = (
    "Every input is finite: no NaN and no infinity.",
    "The action mask legal, where it is an input, has at least one true entry.",
    "The ONNX models do not check these conditions. If one is violated, their outputs are meaningless.",
)
DESCRIPTIONS = {
    "observation": "The agent's observation, flattened and not normalised.",
    "arrived": "True at the agent's first step of an episode.",
    "state": "The previous step's next_state. Initially zeros.",
    "peers_present": "Whether each slot's peer is present.",
    "peers_arrived": "Whether this is the first step of each slot's peer.",
    "sensed": "Which entries of the observation are not padding.",
    "legal": "The action mask: which actions are allowed.",
    "links": "The task's features of each slot's link.",
    "hops": "The current distance to each slot's peer, in hops.",
    "budget": "The usage, on a radio the frames per step, or for a range method the range cost.",
    "noise": "New random samples at each step. Zeros for noise_action select the greedy action.",
    "open": "1 for each slot whose peer must be sent this exchange's message, else 0.",
    "message": "The payload: one row for all peers, or one row for each slot.",
    "received": "1 for each slot whose peer's message of this exchange arrived, else 0.",
    "inbox": "Each slot's message of this exchange, and zeros where none arrived.",
    "action": "The agent's action.",
    "next_state": "The state for the next step.",
}
"""By a value's name, or else by the part of it before the first underscore."""


def make_manifest(
    step: SingleAgentStep, functions: dict[str, ExportedFunction], task: str, method: str
) -> dict[str, Any]:
    """Build the content of `manifest.json`.

    Args:
        step: The agent's step.
        functions: The function of each of the step's calls.
        task: The name of the run's task.
        method: The name of the run's method.
    """
    used_names: set[str] = set()
    for function in functions.values():
        used_names.update(function.input_templates, function.output_names)
    return {
        "format": MANIFEST_FORMAT,
        "reticent": version("reticent"),
        "task": task,
        "method": method,
        "agent": step.agent_index,
        "peers": step.peers,
        "channel": "radio" if any(exchange.channel.radio for exchange in step.policy.exchanges) else "links",
        "preconditions": list(PRECONDITIONS),
        "calls": [_describe_call(step, name, function) for name, function in functions.items()],
        "values": {
            name: _describe_value(step, name)
            for name in step.input_templates | step.output_specs
            if name in used_names
        },
    }


def _describe_call(step: SingleAgentStep, name: str, function: ExportedFunction) -> dict[str, Any]:
    description: dict[str, Any] = {
        "name": name,
        "file": f"{name}.onnx",
        "inputs": list(function.input_templates),
        "outputs": function.output_names,
    }
    if send_names := step.calls[name].send_names:
        channel = step.policy.exchanges[0].channel
        value_count = step.output_specs[send_names["message"]].shape[-1] if "message" in send_names else 0
        description["sends"] = send_names | {"copies": channel.copies}
        description["wire"] = _describe_wire_format(value_count, channel.precision)
    return description


def _describe_wire_format(value_count: int, bits: Precision) -> dict[str, Any]:
    """Return the `layout` of `wire.py`, with the quantiser's levels if they are few."""
    if bits == "variable":
        return {"values": value_count, "bits_per_value": bits}
    layout = {"values": value_count, "bits_per_value": bits, "bytes": math.ceil(value_count * bits / 8)}
    if bits > MAX_LISTED_BITS:
        return layout
    return layout | {"levels": np.linspace(-1, 1, 2**bits).tolist()}


def _describe_value(step: SingleAgentStep, name: str) -> dict[str, Any]:
    spec = step.output_specs[name] if name in step.output_specs else step.input_templates[name]
    description_key = name if name in DESCRIPTIONS else name.partition("_")[0]
    description: dict[str, Any] = {
        "shape": list(spec.shape),
        "dtype": str(spec.dtype),
        "about": DESCRIPTIONS[description_key],
    }
    if name in step.noise_distributions:
        description["distribution"] = step.noise_distributions[name]
    if name == "observation" and step.layout is not None:
        description["parts"] = [
            {"name": part.name, "shape": list(part.raw_shape)} for part in step.layout.parts
        ]
    if name == "budget" and step.budget_adjustable:
        description["default"] = float(f"{step.policy.budget * step.policy.full_cost:.6g}")
    return description
