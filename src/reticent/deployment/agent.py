"""One agent of a trained policy, as a short sequence of calls on NumPy arrays."""

import numbers
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from reticent.agents.identity import select_agent_embeddings
from reticent.agents.policy import Policy
from reticent.deployment.jaxpr_simplify import extract_function
from reticent.deployment.manifest import make_manifest
from reticent.deployment.single_agent import SingleAgentStep
from reticent.environments.base import AbstractVectorEnv
from reticent.errors import UsageError, make_unknown_name_error


class ExportedAgent:
    """One agent's policy for decentralized execution. `agent(name, values)` makes one call of a step.

    Args:
        policy: The trained policy of all agents.
        shared_policy: The same architecture under `parameters="shared"`. Only its shapes are used.
        env: The environment that the policy was trained in.
        index: The agent's index.
        task: The task's name, for the manifest.
        method: The method's name, for the manifest.
        budget_adjustable: Whether the budget is an input.

    Attributes:
        calls: The function of each call, by name.
        manifest: Lists the calls of a step in order, and describes their inputs and outputs.
    """

    def __init__(
        self,
        policy: Policy,
        shared_policy: Policy,
        env: AbstractVectorEnv,
        index: int,
        *,
        task: str,
        method: str,
        budget_adjustable: bool,
    ) -> None:
        agent_count = env.graph.agent_count
        is_integer = isinstance(index, numbers.Integral) and not isinstance(index, bool)
        if not is_integer or not 0 <= index < agent_count:
            raise UsageError(f"agent must be an integer from 0 to {agent_count - 1}, not {index!r}.")
        agent_policy = _select_agent_parameters(policy, shared_policy, int(index))
        step = SingleAgentStep(agent_policy, env, int(index), budget_adjustable)
        self.calls = {
            name: extract_function(step, step.input_templates, call.output_names)
            for name, call in step.calls.items()
        }
        self.manifest: dict[str, Any] = make_manifest(step, self.calls, task, method)
        self._compiled_functions = {name: jax.jit(call.function) for name, call in self.calls.items()}

    def __call__(self, name: str, values: Mapping[str, ArrayLike]) -> dict[str, np.ndarray]:
        """Run the call `name` on its inputs in `values`, which may hold others too. Return its outputs."""
        if name not in self.calls:
            raise make_unknown_name_error("call", name, self.calls)
        call = self.calls[name]
        inputs = []
        for input_name, template in call.input_templates.items():
            if input_name not in values or np.shape(values[input_name]) != template.shape:
                problem = (
                    f"has shape {np.shape(values[input_name])}" if input_name in values else "is missing"
                )
                raise UsageError(f"{name} needs {input_name} of shape {template.shape}, which {problem}.")
            inputs.append(np.asarray(values[input_name], template.dtype))
            _check_precondition(name, input_name, inputs[-1])
        outputs = self._compiled_functions[name](*inputs)
        return dict(zip(call.output_names, map(np.asarray, outputs), strict=True))


def _check_precondition(call_name: str, input_name: str, value: np.ndarray) -> None:
    """Raise `UsageError` if `value` violates the manifest's `preconditions`."""
    if not np.isfinite(value).all():
        raise UsageError(f"{call_name} needs a finite {input_name}, but it holds NaN or infinity: {value}.")
    if input_name == "legal" and not value.any():
        raise UsageError(f"{call_name} needs at least one true entry in legal, but it allows no action.")


def _select_agent_parameters(policy: Policy, shared_policy: Policy, agent_index: int) -> Policy:
    """Index the per-agent parameters of `policy`: those with one more axis than in `shared_policy`."""
    leaves, structure = jax.tree.flatten(jax.device_get(policy))
    agent_leaves = [
        leaf[agent_index] if leaf.ndim > shared_leaf.ndim else leaf
        for leaf, shared_leaf in zip(leaves, jax.tree.leaves(shared_policy), strict=True)
    ]
    return select_agent_embeddings(jax.tree.unflatten(structure, agent_leaves), agent_index)
