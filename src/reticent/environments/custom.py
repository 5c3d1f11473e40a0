"""Vector environments for a user's task: an `AbstractTask`, or a PettingZoo or JaxMARL environment."""

import contextlib
import dataclasses
import inspect
import itertools
import time
from collections.abc import Iterator, Mapping

import jax
from jaxtyping import Array, PRNGKeyArray, PyTree

from reticent.config.array_args import decode_arrays
from reticent.config.task_settings import CustomTaskSettings, TaskProfile
from reticent.config.tasks import split_adapter_prefix
from reticent.environments.agent_specs import AgentSpecs, format_overrun
from reticent.environments.base import AbstractVectorEnv, JaxVectorEnv, RandomStep
from reticent.environments.constructors import is_user_callable
from reticent.environments.host import SubprocessVectorEnv
from reticent.environments.validation import MAX_CHECK_STEPS, check_shapes, iterate_validated_steps
from reticent.errors import DeviceTimeoutError, TaskError, require_extra
from reticent.graph import Graph, parse_graph, reject_ambiguous_graph
from reticent.objects import export_objects
from reticent.process_pool import SimulatorPool
from reticent.tasks.base import AbstractTask, Outcome
from reticent.user_code import format_timeout, import_reference, wrap_user_errors

PETTINGZOO_ADAPTER = "reticent.environments.from_pettingzoo:PettingZooAdapter"

TIMEOUT_FACTOR = 10
"""Compiled code may take the timeout plus this multiple of its duration at the previous call's speed."""
INITIAL_SECONDS_PER_STEP = 2e-4
MAX_POLL_INTERVAL = 0.005


def make_custom_env(
    name: str, settings: CustomTaskSettings, routing_hops: int | None, worker_count: int
) -> AbstractVectorEnv:
    """Build the vector environment of a user's task.

    Args:
        name: A reference to the task, optionally prefixed with `pettingzoo:` or `jaxmarl:`.
        settings: The constructor's arguments, the timeout, and overrides of the graph and the horizon.
        routing_hops: For range methods, the hop radius of the neighbor table.
        worker_count: The number of worker processes, for a PettingZoo environment.
    """
    adapter, reference = split_adapter_prefix(name)
    kwargs = decode_arrays(settings.args)  # A copy, since the constructor may mutate its arguments.
    keeps_structure = settings.encoder != "flat"
    if adapter:
        require_extra(adapter, adapter)
    profile = settings.profile
    if settings.horizon:
        profile = dataclasses.replace(profile, length_bound=0)
    graph = settings.graph
    env: AbstractVectorEnv
    if adapter == "pettingzoo":
        init_args = reference, kwargs, profile, keeps_structure, export_objects(reference)
        pool = SimulatorPool(name, PETTINGZOO_ADAPTER, init_args, worker_count, settings.timeout)
        env = SubprocessVectorEnv(pool, graph or None, settings.horizon, routing_hops)
    else:
        with _prefix_task_errors(name):
            with wrap_user_errors("Its constructor", settings.timeout):
                task, agent_specs = _make_jax_task(
                    reference, kwargs, profile, keeps_structure, is_jaxmarl=adapter == "jaxmarl"
                )
            graph = graph or task.graph
            _apply_overrides(task, settings)
            env_class = LengthBoundedVectorEnv if profile.length_bound else CheckedVectorEnv
            env = env_class(name, task, routing_hops, settings.timeout, agent_specs)
    env.encoder = settings.encoder
    env.observes_time = profile.observes_time
    if not profile.is_legacy:
        reject_ambiguous_graph(graph, env.graph.agent_count)
    return env


class CheckedVectorEnv(JaxVectorEnv):
    """A user's JAX task, validated against the task interface and run under a timeout.

    Args:
        name: The prefix of error messages.
        task: The task. Its `graph` is replaced by a `Graph`.
        routing_hops: For range methods, the hop radius of the neighbor table.
        timeout: The time limit of a call to the task, in seconds.
        agent_specs: The agents' names and spaces, if `task` adapts another library's environment.
    """

    episodic = True

    def __init__(
        self,
        name: str,
        task: AbstractTask,
        routing_hops: int | None,
        timeout: float,
        agent_specs: AgentSpecs | None = None,
    ) -> None:
        self.name = name
        self.timeout = timeout
        self.agent_specs = agent_specs
        self._agent_names = None if agent_specs is None else agent_specs.names
        self._seconds_per_step = INITIAL_SECONDS_PER_STEP
        layout = check_shapes(task, self._agent_names, timeout)
        self.observation_layout = layout if agent_specs is None else agent_specs.layout
        super().__init__(task, routing_hops)

    def check(self) -> None:
        list(itertools.islice(self.iterate_random_steps(), min(self.horizon, MAX_CHECK_STEPS)))

    def iterate_random_steps(self) -> Iterator[RandomStep]:
        with _prefix_task_errors(self.name):
            yield from iterate_validated_steps(self, self._agent_names)

    def block_until_ready[T](self, result: T, steps: int = 0) -> T:
        start_time = time.monotonic()
        time_limit = self.timeout + TIMEOUT_FACTOR * steps * self._seconds_per_step
        # PRNG key arrays have no `is_ready`; they become ready with the other leaves.
        arrays = [leaf for leaf in jax.tree.leaves(result) if hasattr(leaf, "is_ready")]
        while not all(array.is_ready() for array in arrays):
            elapsed = time.monotonic() - start_time
            if elapsed > time_limit:
                message = format_timeout("Its compiled code", elapsed)
                raise DeviceTimeoutError(f"{self.name}: {message}{self.format_source_location('step')}")
            time.sleep(min(elapsed / 10, MAX_POLL_INTERVAL))
        if steps:
            self._seconds_per_step = (time.monotonic() - start_time) / steps
        return result

    def format_source_location(self, method: str) -> str:
        if self.agent_specs is not None:
            return f" It comes from {self.name}."  # The method itself is the adapter's, not the user's.
        code = inspect.unwrap(getattr(self.task, method)).__code__
        return f'\n  File "{code.co_filename}", line {code.co_firstlineno}, in {method}'


class LengthBoundedVectorEnv(CheckedVectorEnv):
    """A JaxMARL environment whose `horizon` is only a bound. An episode that exceeds it is an error."""

    _has_overrun = False

    def step(self, states: PyTree, actions: Array, keys: PRNGKeyArray) -> tuple[PyTree, Outcome]:
        next_states, outcome = super().step(states, actions, keys)
        has_overrun = ((next_states.step_count >= self.horizon) & ~(outcome.ended | outcome.cut)).any()
        # Under a `vmap` over seeds both branches run, so the callback reads the predicate too.
        jax.lax.cond(has_overrun, lambda: jax.debug.callback(self._record_overrun, has_overrun), lambda: None)
        return next_states, outcome

    def block_until_ready[T](self, result: T, steps: int = 0) -> T:
        super().block_until_ready(result, steps)
        jax.effects_barrier()
        if self._has_overrun:
            self._has_overrun = False
            raise TaskError(f"{self.name}: {format_overrun(self.horizon)}")
        return result

    def _record_overrun(self, has_overrun: Array) -> None:
        if has_overrun:
            self._has_overrun = True


def _make_jax_task(
    reference: str,
    kwargs: Mapping[str, object],
    profile: TaskProfile,
    keeps_structure: bool,
    is_jaxmarl: bool,
) -> tuple[AbstractTask, AgentSpecs | None]:
    """Construct the task that `reference` names. Only a JaxMARL environment has agent specs."""
    if is_jaxmarl:
        from reticent.environments.from_jaxmarl import JaxMarlAdapter

        adapter = JaxMarlAdapter(reference, kwargs, profile, keeps_structure)
        return adapter, adapter.agent_specs
    constructor = import_reference(reference)
    is_valid = (
        issubclass(constructor, AbstractTask)
        if inspect.isclass(constructor)
        else is_user_callable(constructor)
    )
    task = constructor(**kwargs) if is_valid else None
    if not isinstance(task, AbstractTask):
        raise TaskError(
            "It must subclass reticent.AbstractTask. For another library's environment, put pettingzoo: or "
            "jaxmarl: before its name."
        )
    return task, None


def _apply_overrides(task: AbstractTask, settings: CustomTaskSettings) -> None:
    """Replace the horizon and the graph of `task` with those of `settings`, where they are set."""
    if settings.horizon:
        task.horizon = settings.horizon
    if not settings.graph:
        return
    if isinstance(task.graph, Graph):
        # The task may read its `Graph` while it is traced, before validation would parse the new one.
        task.graph = parse_graph(settings.graph, range(task.graph.agent_count))
    else:
        task.graph = settings.graph


@contextlib.contextmanager
def _prefix_task_errors(name: str) -> Iterator[None]:
    """Prefix the message of a `TaskError` with `name`. A `DeviceTimeoutError` already has the prefix."""
    try:
        yield
    except DeviceTimeoutError:
        raise
    except TaskError as error:
        raise TaskError(f"{name}: {error}") from error.__cause__
