"""Vector environments: batches of one task that are stepped together, in JAX or on the host."""

import abc
import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from reticent.environments.agent_specs import AgentSpecs
from reticent.environments.structured import flatten_view
from reticent.errors import UsageError
from reticent.graph import Graph
from reticent.neighbors import MovingGraph
from reticent.observations import ObservationLayout
from reticent.ops import tree_where
from reticent.tasks.base import AbstractTask, Continuous, Discrete, MaskedView, Outcome, View, apply_masks

if TYPE_CHECKING:
    from reticent.tasks.render_layouts import RenderLayout


def make_action_space(agent_specs: AgentSpecs) -> Discrete | Continuous:
    """Return the action space that all agents of `agent_specs` share, padded to the largest of theirs."""
    size = agent_specs.action_mask.shape[1]
    return Discrete(size) if agent_specs.discrete else Continuous(size)


class RandomStep(NamedTuple):
    """The outcome of one step of random play in a few environments. The last two fields precede it."""

    reward: Float[np.ndarray, "env agent"]
    terminated: Bool[np.ndarray, " env"]
    truncated: Bool[np.ndarray, " env"]
    active_mask: Bool[np.ndarray, "env agent"]
    observation: Float[np.ndarray, "env agent feature"]


@dataclasses.dataclass(frozen=True)
class HostTask:
    """The static attributes and render hooks of `AbstractTask`, for a task that a host simulator steps."""

    graph: Graph
    actions: Discrete | Continuous
    horizon: int
    verdicts: tuple[str, ...] = ()
    scores: tuple[str, ...] = ()
    headline: str | None = None
    high_variance: bool = False

    def select_render_state(self, states: PyTree) -> PyTree:
        """Return `states` unchanged."""
        return states

    def make_render_layout(self, states: PyTree) -> "RenderLayout | None":
        """Return None, so that the animation draws the communication graph."""
        return None

    def render(self, state: PyTree) -> None:
        """Return None, since the simulator's state is in another process."""


class AbstractVectorEnv(abc.ABC):
    """A batch of environments, as the trainer steps it. Every array has a leading `env` axis.

    Attributes:
        on_host: Whether the simulator state lives in host processes. It is then neither checkpointed nor
            sharded.
        episodic: Whether episodes may differ in length, so that `return` and `length` are reported too.
        max_eval_envs: The maximum number of evaluation episodes that run in parallel.
        task: The task of every environment.
        graph: The neighbor table that messages are routed on.
        reference_graph: The table whose edges are the denominator of usage: the task's own.
        action_space: The action space of every agent.
        horizon: The maximum episode length.
        routing_hops: For range methods, the hop radius of `graph`. None if `graph` is the task's own.
        max_hops: The upper bound of `compute_hops`, or None if the agents do not move.
        final_binary_metrics: Names of the boolean metrics that are read at an episode's last step.
        final_scalar_metrics: Names of the numeric metrics that are read at an episode's last step.
        primary_metric: Name of the metric that a frontier shows beside the reward, if the task sets one.
        observation_layout: The structure of an observation, unless it is a vector.
        encoder: The setting of that name.
        observes_time: Whether observations identify the step. Training then treats time limits as terminal.
        measures_distances: Whether views have `distances`, if the agents move.
        agent_specs: The agents' names and spaces, if the task comes from another library.
    """

    on_host: ClassVar[bool] = False
    episodic: ClassVar[bool] = False
    max_eval_envs: ClassVar[int] = 256

    agent_specs: AgentSpecs | None = None
    max_hops: int | None = None
    measures_distances = False
    observes_time = False
    observation_layout: ObservationLayout | None = None
    encoder = "flat"

    def __init__(self, task: AbstractTask | HostTask, routing_hops: int | None) -> None:
        if isinstance(task.graph, MovingGraph) and routing_hops is not None:
            raise UsageError("This task's neighbours change, and a range method needs fixed routes.")
        self.task = task
        self.graph: Graph = task.graph if routing_hops is None else task.graph.expand_to_hops(routing_hops)
        self.reference_graph: Graph = task.graph
        self.action_space = task.actions
        self.horizon = task.horizon
        self.routing_hops = routing_hops
        self.final_binary_metrics = task.verdicts
        self.final_scalar_metrics = task.scores
        self.primary_metric = task.headline

    @property
    def final_metrics(self) -> tuple[str, ...]:
        """Names of all metrics that are read at an episode's last step."""
        return *self.final_binary_metrics, *self.final_scalar_metrics

    @abc.abstractmethod
    def reset(self, keys: PRNGKeyArray) -> PyTree:
        """Return the initial state of one environment for each of `keys`."""

    @abc.abstractmethod
    def reset_where(self, states: PyTree, done: Bool[Array, " env"], keys: PRNGKeyArray) -> PyTree:
        """Return `states` with each environment that is `done` reset from its entry of `keys`."""

    @abc.abstractmethod
    def observe(self, states: PyTree) -> MaskedView:
        """Compute the masked observations of `states`."""

    @abc.abstractmethod
    def step(self, states: PyTree, actions: Array, keys: PRNGKeyArray) -> tuple[PyTree, Outcome]:
        """Apply `actions` to `states`, with one of `keys` per environment. It never resets an environment."""

    def block_until_ready[T](self, result: T, steps: int = 0) -> T:
        """Return `result`, after raising any error or timeout of the task in the code that computes it.

        A built-in JAX task cannot fail in this way, so the default does not wait.

        Args:
            result: The output of a compiled function that steps this environment.
            steps: The number of environment steps in that function, which scales the timeout.
        """
        return result

    def check(self) -> None:  # noqa: B027
        """Raise `TaskError` if a short random rollout violates the task interface.

        The default does nothing, because the test suite validates the built-in tasks.
        """

    def iterate_random_steps(self) -> Iterator[RandomStep]:
        """Take random legal actions from a fixed seed, in a custom task. It ignores `horizon`."""
        raise NotImplementedError

    def close(self) -> None:  # noqa: B027
        """Stop any worker processes. They restart on the next call."""

    def format_source_location(self, method: str) -> str:
        """Return the source location of `method` of a user's task, as a suffix for an error message."""
        return ""

    def compute_hops(self, states: PyTree) -> Int[Array, "env agent agent"] | None:
        """Compute the pairwise hop counts in `states`, or return None if the agents do not move."""
        return None

    def get_observation_spec(self) -> MaskedView:
        """Return the shapes and dtypes of the observations of a batch of one environment."""

        def observe_initial_state() -> MaskedView:
            keys = jax.random.split(jax.random.key(0), 1)
            return self.observe(self.reset(keys))

        return jax.eval_shape(observe_initial_state)

    def mask_view(self, view: View) -> MaskedView:
        """Apply the masks of the task's `view`, on this environment's neighbor table."""
        if self.routing_hops is not None:
            # Edge features are indexed by the slots of the task's own table, which range methods replace.
            view = dataclasses.replace(view, links=None)
        return apply_masks(view, self.graph)


class JaxVectorEnv(AbstractVectorEnv):
    """A task written in JAX, batched with `vmap`."""

    task: AbstractTask

    def __init__(self, task: AbstractTask, routing_hops: int | None = None) -> None:
        super().__init__(task, routing_hops)
        # A user's task may have an unrelated attribute named `max_hops`.
        if type(task).distances is not AbstractTask.distances:
            self.max_hops = task.max_hops
        if routing_hops and self.max_hops:
            self.graph = Graph.complete(task.graph.agent_count, min(routing_hops, self.max_hops))

    def reset(self, keys: PRNGKeyArray) -> PyTree:
        return jax.vmap(self.task.reset)(keys)

    def reset_where(self, states: PyTree, done: Bool[Array, " env"], keys: PRNGKeyArray) -> PyTree:
        return tree_where(done, self.reset(keys), states)

    def observe(self, states: PyTree) -> MaskedView:
        view = jax.vmap(lambda state: flatten_view(self.task.observe(state)))(states)
        if self.routing_hops:
            view = dataclasses.replace(view, hops=self.compute_hops(states))
        if self.measures_distances and self.max_hops:
            distances = jax.vmap(self.task.distances)(states)
            agent_index = np.arange(self.graph.agent_count)[:, None]
            view = dataclasses.replace(view, distances=distances[:, agent_index, self.graph.peer])
        return self.mask_view(view)

    def compute_hops(self, states: PyTree) -> Int[Array, "env agent agent"] | None:
        if not self.max_hops:
            return None
        distances = jax.vmap(self.task.distances)(states)
        return jnp.clip(jnp.ceil(distances), 1, self.max_hops).astype(int)

    def step(self, states: PyTree, actions: Array, keys: PRNGKeyArray) -> tuple[PyTree, Outcome]:
        next_states, outcome = jax.vmap(self.task.step)(states, actions, keys)
        return next_states, dataclasses.replace(outcome, reward=outcome.reward.astype(float))
