"""Validation of a JAX task against the task interface. Each error names the field, and any agent."""

import functools
import itertools
import numbers
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from reticent.compilation import jit_with_options
from reticent.config.task_settings import MAX_HORIZON
from reticent.environments.base import JaxVectorEnv, RandomStep
from reticent.environments.structured import find_layout, flatten_view
from reticent.errors import TaskError
from reticent.estimates import INTERVAL_SUFFIX
from reticent.graph import parse_graph
from reticent.neighbors import MovingGraph
from reticent.observations import ObservationLayout
from reticent.tasks.base import AbstractTask, Continuous, Discrete, MaskedView, Outcome, View
from reticent.user_code import wrap_user_errors

CHECK_ENV_COUNT = 8
MAX_CHECK_STEPS = 50

# A task's metrics share one flat namespace with the other keys of results and the columns of metrics.csv.
RESERVED_METRIC_NAMES = frozenset(
    {"task", "method", "seed", "path", "steps", "episodes"}  # Identify a run or an evaluation.
    | {"budget", "loss", "delay"}  # The conditions of an evaluation.
    | {"reward", "return", "length"}  # Episode statistics.
    | {"usage", "bits", "range", "range_cost"}  # Communication costs.
    | {"sent", "delivered", "dropped", "withheld"}  # The channel's message counts.
    | {"entropy", "kl"}  # Training diagnostics.
)
SERIES_INFIX = "_by_"
"""Marks a list-valued result, such as `range_by_step`. Reports do not read such a key as a scalar metric."""


def check_shapes(
    task: AbstractTask, agent_names: Sequence[str] | None, timeout: float
) -> ObservationLayout | None:
    """Validate the types and shapes of a task by tracing it, and replace `task.graph` with a `Graph`.

    Args:
        task: The task to validate.
        agent_names: The names that `task.graph` may use, or None if the agents have only indices.
        timeout: The time limit for tracing each method, in seconds.

    Returns:
        The structure of an observation, or None if it is a vector.
    """
    _check_attributes(task)
    key = jax.random.key(0)
    state = _trace_method(task, "reset", timeout, key)
    view = _trace_method(task, "observe", timeout, state)
    if not isinstance(view, View):
        raise TaskError(f"observe must return a View, as in View(observation), not {_format_type(view)}.")
    layout = _check_observation(view)
    if layout is not None:
        view = jax.eval_shape(flatten_view, view)
    agent_count = view.observation.shape[0]
    task.graph = parse_graph(task.graph, agent_names or range(agent_count))
    if isinstance(task.graph, MovingGraph) != (view.neighbors is not None):
        raise TaskError("observe must return neighbors if, and only if, graph is a MovingGraph.")
    _check_optional_view_fields(view, task.actions.size, task.graph.slot_count)

    if isinstance(task.actions, Discrete):
        action = jax.ShapeDtypeStruct((agent_count,), jnp.int32)
    else:
        action = jax.ShapeDtypeStruct((agent_count, task.actions.size), jnp.float32)
    result = _trace_method(task, "step", timeout, state, action, key)
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Outcome)):
        raise TaskError(
            "step must return the next state and an Outcome, as in: return state, Outcome(reward)"
        )
    next_state, outcome = result
    _check_state_types(state, next_state)
    _check_outcome(outcome, agent_count)
    _check_metrics(task, outcome.measures)
    return layout


def iterate_validated_steps(env: JaxVectorEnv, agent_names: Sequence[str] | None) -> Iterator[RandomStep]:
    """Take random actions, and validate that every step has only finite values and no empty action mask.

    Args:
        env: The vector environment of a task that has passed `check_shapes`.
        agent_names: The names for error messages, or None if the agents have only indices.
    """
    chunk_length = min(env.horizon, MAX_CHECK_STEPS)

    def step_randomly(states: PyTree, keys: PRNGKeyArray) -> tuple[PyTree, PyTree]:
        action_keys, step_keys, reset_keys = keys
        view = env.observe(states)
        noise = jax.random.normal(action_keys[0], (*view.present.shape, env.action_space.size))
        action_mask = jnp.ones(noise.shape, bool) if view.legal is None else view.legal
        if isinstance(env.action_space, Discrete):
            actions = jnp.where(action_mask, noise, -jnp.inf).argmax(-1)
        else:
            actions = noise * action_mask
        next_states, outcome = env.step(states, actions, step_keys)
        terminated, truncated = jnp.asarray(outcome.ended), jnp.asarray(outcome.cut)
        reward = jnp.where(view.present, outcome.reward, 0)
        step = reward, terminated, truncated, view.present, view.observation
        violations = _find_violations(view, action_mask, outcome)
        return env.reset_where(next_states, terminated | truncated, reset_keys), (step, violations)

    def split_keys(chunk_index: int) -> PRNGKeyArray:
        return jax.random.split(jax.random.key(chunk_index), (1 + chunk_length, 3, CHECK_ENV_COUNT))

    @functools.partial(jit_with_options, optimize=False)
    def run_chunk(states: PyTree, chunk_index: int) -> tuple[PyTree, PyTree]:
        return jax.lax.scan(step_randomly, states, split_keys(chunk_index)[1:])

    states = None
    for chunk_index in itertools.count():
        with wrap_user_errors("A batched random rollout"):
            if chunk_index == 0:
                states = jit_with_options(lambda: env.reset(split_keys(0)[0, 0]), optimize=False)()
            states, results = env.block_until_ready(
                run_chunk(states, chunk_index), chunk_length * CHECK_ENV_COUNT
            )
            steps, violations = jax.device_get(results)
        for index, step in enumerate(zip(*steps, strict=True)):
            for message, masks in violations.items():
                if masks[index].any():
                    raise TaskError(
                        f"{message}{_format_agent(masks[index], agent_names)}, "
                        f"at step {chunk_index * chunk_length + index + 1} of a random rollout."
                    )
            yield RandomStep(*step)


def _format_agent(mask: np.ndarray, agent_names: Sequence[str] | None) -> str:
    """Name the first agent in an `[env, agent]` mask. The `[env]` mask of a metric has none."""
    if mask.ndim == 1:
        return ""
    index = int(np.argwhere(mask)[0, 1])
    return f" for {agent_names[index]}" if agent_names else f" for agent {index}"


def _find_violations(view: MaskedView, action_mask: Array, outcome: Outcome) -> dict[str, Array]:
    """Map each possible error message to the `[env, agent]` or `[env]` mask of where it applies."""
    agent_values = {
        "observe returned NaN or infinite observation": view.observation,
        "observe returned NaN or infinite links": view.links,
        "observe returned NaN or infinite hints": view.hints,
        "step returned a NaN or infinite reward": outcome.reward,
        "step returned a NaN or infinite shaped": outcome.shaped,
    }
    violations = {"observe returned no legal action": ~action_mask.any(-1)}
    for message, value in agent_values.items():
        if value is not None:
            feature_axes = tuple(range(2, value.ndim))
            violations[message] = view.present & ~jnp.isfinite(value).all(feature_axes)
    for name, value in outcome.measures.items():
        violations[f"step returned a NaN or infinite {name}"] = ~jnp.isfinite(value)
    return violations


def _check_attributes(task: AbstractTask) -> None:
    actions = getattr(task, "actions", None)
    if not (isinstance(actions, Discrete | Continuous) and _is_integer(actions.size) and actions.size > 0):
        raise TaskError(f"actions must be reticent's Discrete(n) or Continuous(n), not {actions!r}.")
    horizon = getattr(task, "horizon", None)
    if not (_is_integer(horizon) and 1 <= task.horizon <= MAX_HORIZON):
        raise TaskError(f"horizon must be an integer from 1 to {MAX_HORIZON:,}, not {horizon!r}.")


def _check_observation(view: View) -> ObservationLayout | None:
    """Validate the observation of `view`, and return its layout unless it has one row for each agent."""
    if not isinstance(view.observation, dict) and np.ndim(view.observation) <= 2:
        _check_array("observe", "observation", view.observation, "number", agent=None, feature=None)
        return None
    agent_counts = {leaf.shape[:1] for leaf in jax.tree.leaves(view.observation)}
    if len(agent_counts) != 1 or agent_counts == {()}:
        shapes = jax.tree.map(_format_type, view.observation)
        raise TaskError(
            f"In observe, every array of observation must start with the agent axis, not {shapes}."
        )
    return find_layout(view.observation, 1)


def _check_optional_view_fields(view: View, action_count: int, slot_count: int) -> None:
    agent_count, feature_count = view.observation.shape

    def check_field(field: str, kind: Literal["bool", "number"], **trailing_axes: int | None) -> None:
        value = getattr(view, field)
        if value is not None:
            _check_array("observe", field, value, kind, agent=agent_count, **trailing_axes)

    if view.neighbors is not None:
        _check_array(
            "observe", "neighbors", view.neighbors.peer, "number", agent=agent_count, slot=slot_count
        )
    check_field("present", "bool")
    check_field("arrived", "bool")
    check_field("sensed", "bool", feature=feature_count)
    check_field("legal", "bool", action=action_count)
    check_field("hints", "number", hint=None)
    check_field("links", "number", slot=slot_count, link_feature=None)


def _check_state_types(state: PyTree, next_state: PyTree) -> None:
    """Validate that `step` preserves the structure, shapes and dtypes of the state."""
    leaves = _get_leaves_by_path(state)
    next_leaves = _get_leaves_by_path(next_state)
    for path in leaves | next_leaves:
        reset_type = _format_type(leaves.get(path))
        step_type = _format_type(next_leaves.get(path))
        if reset_type != step_type:
            raise TaskError(
                f"state{path} is {reset_type} after reset, but {step_type} after step. It must not change."
            )


def _check_outcome(outcome: Outcome, agent_count: int) -> None:
    _check_array("step", "reward", outcome.reward, "number", agent=agent_count)
    _check_array("step", "ended", outcome.ended, "bool")
    _check_array("step", "cut", outcome.cut, "bool")
    if outcome.shaped is not None:
        _check_array("step", "shaped", outcome.shaped, "number", agent=agent_count)
    if outcome.marks is not None:
        _check_array("step", "marks", outcome.marks, "number", row=None, column=None)


def _check_metrics(task: AbstractTask, metrics: dict[str, Array]) -> None:
    """Validate that `metrics` are scalars with valid names, and include those that `task` declares."""
    for name, value in metrics.items():
        _check_array("step", f"measures[{name!r}]", value, "number")
        if not _is_valid_metric_name(name):
            raise TaskError(
                f"A key of measures cannot be named {name!r}. It must be an identifier that no built-in "
                f"metric has, without {SERIES_INFIX!r} or the suffix {INTERVAL_SUFFIX!r}."
            )
    declared_names = [name for name in (*task.verdicts, *task.scores, task.headline) if name]
    for name in declared_names:
        if name not in metrics:
            raise TaskError(
                f"{name!r} is in verdicts, scores or headline, but not in the measures that step returns."
            )
        if name in task.verdicts:
            _check_array("step", f"the verdict {name!r}", metrics[name], "bool")


def _is_valid_metric_name(name: str) -> bool:
    return (
        str(name).isidentifier()
        and name not in RESERVED_METRIC_NAMES
        and not name.endswith(INTERVAL_SUFFIX)
        and SERIES_INFIX not in name
    )


def _trace_method(task: AbstractTask, method: str, timeout: float, *arguments: PyTree) -> PyTree:
    """Return the shapes and dtypes of the result of `method`, after validating that it is pure.

    It is traced twice. The traces differ only if it reads something other than its arguments.
    """

    def trace() -> jax.stages.Traced:
        # A new function object each time bypasses JAX's trace cache.
        return jax.jit(lambda *inputs: getattr(task, method)(*inputs)).trace(*arguments)

    with wrap_user_errors(method, timeout):
        first_trace = trace()
        second_trace = trace()
    if first_trace.lower().as_text() != second_trace.lower().as_text():
        raise TaskError(
            f"{method} returns a different result for the same arguments. Derive all randomness from the "
            "key, and keep all mutable data in the state."
        )
    return first_trace.out_info


def _check_array(
    method: str, field: str, value: Any, kind: Literal["bool", "number"], **axes: int | None
) -> None:
    """Validate the shape and dtype of one array that a task returned.

    Args:
        method: The task's method that returned `value`.
        field: The name of `value` in the error message.
        value: The traced array, or whatever the task returned instead.
        kind: "bool" requires that dtype; "number" accepts any.
        axes: The expected size of each axis, in order. None accepts any size.
    """
    shape = getattr(value, "shape", None)
    is_valid = (
        shape is not None
        and len(shape) == len(axes)
        and all(expected in (None, actual) for expected, actual in zip(axes.values(), shape, strict=True))
        and (kind == "number" or value.dtype == bool)
    )
    if not is_valid:
        expected_axes = ", ".join(name if size is None else f"{name}: {size}" for name, size in axes.items())
        raise TaskError(f"In {method}, {field} must be {kind}[{expected_axes}], not {_format_type(value)}.")


def _get_leaves_by_path(tree: PyTree) -> dict[str, jax.ShapeDtypeStruct]:
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _format_type(value: Any) -> str:
    """Format the type of `value` for an error message, such as `float32[3, 2]`."""
    if hasattr(value, "dtype"):
        return f"{value.dtype}{list(value.shape)}"
    return "missing" if value is None else f"a {type(value).__name__}"


def _is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)
