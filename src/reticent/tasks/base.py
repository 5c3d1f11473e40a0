"""The task interface. A task defines one environment; the trainer batches it with `vmap`."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from reticent.graph import Graph
from reticent.neighbors import NeighborTable

if TYPE_CHECKING:
    from reticent.tasks.render_layouts import RenderLayout

ScriptedPolicy = Callable[[PyTree], np.ndarray]
"""A rule-based policy: maps a batch of task states to actions, in NumPy. Called once per step, in order."""


@dataclass(frozen=True)
class Discrete:
    """A discrete action space: each agent's action is an integer in `range(size)`."""

    size: int


@dataclass(frozen=True)
class Continuous:
    """A continuous action space: each agent's action is `size` unbounded floats, which the task clips."""

    size: int


class View(eqx.Module):
    """The observations of all agents at one step, with their masks. Only `observation` is required.

    Attributes:
        observation: Each agent's local observation: a vector, an image, or a dictionary of arrays. A vector
            environment flattens it.
        present: Active-agent mask: the rows that hold an agent. All other data of an inactive row is
            ignored. By default every agent is active.
        arrived: First-step flag: a new agent has replaced the one that held this row at the previous step,
            so its recurrent state is reset. It need not be set for a row that was inactive.
        sensed: Observation mask: false for padding, if observation sizes differ between agents.
        legal: Action mask: the discrete actions, or the dimensions of a continuous action, that an agent has.
        links: Edge features: what an agent's own observation says about the neighbor in each slot of
            `AbstractTask.graph`, scaled to order 1.
        hints: Privileged features, which only critics receive, scaled to order 1.
        hops: The current hop count to each neighbor. Tasks leave it None; the vector environment computes it.
        neighbors: The current peers, if `AbstractTask.graph` is a `MovingGraph`.
        distances: The distance to each neighbor, in hops. The vector environment computes it for a radio.
    """

    observation: Float[Array, "... agent feature"]
    present: Bool[Array, "... agent"] | None = None
    arrived: Bool[Array, "... agent"] | None = None
    sensed: Bool[Array, "... agent feature"] | None = None
    legal: Bool[Array, "... agent action"] | None = None
    links: Float[Array, "... agent slot link_feature"] | None = None
    hints: Float[Array, "... agent hint"] | None = None
    hops: Int[Array, "... agent slot"] | None = None
    neighbors: NeighborTable | None = None
    distances: Float[Array, "... agent slot"] | None = None


class Outcome(eqx.Module):
    """The rewards, termination flags and metrics of one step. Only `reward` is required.

    Attributes:
        reward: Each agent's reward; the team reward is their sum. It is ignored in a row that is inactive
            both before and after the step.
        ended: `terminated`: the episode reached a terminal state, whose value is 0. A time limit is not one.
        measures: The task's scalar metrics at this step, by name.
        shaped: A shaped reward that replaces `reward` in training. It is never reported.
        marks: Event heat map: where on the task's map failures, such as collisions, occurred at this step.
            Reports sum it over steps.
        cut: `truncated`: the task's own time limit stopped the episode before `AbstractTask.horizon`. The
            critic bootstraps from the value of the last observation.
        final_view: The next observations, in which the agents that this step truncated on their own are
            still active. Tasks leave it None; the vector environment of PettingZoo sets it.
    """

    reward: Float[Array, "... agent"]
    ended: Bool[Array, "..."] | bool = False
    measures: dict[str, Array] = eqx.field(default_factory=dict)
    shaped: Float[Array, "... agent"] | None = None
    marks: Float[Array, "... row column"] | None = None
    cut: Bool[Array, "..."] | bool = False
    final_view: "MaskedView | None" = None


class AbstractTask(abc.ABC):
    """A multi-agent environment, as pure functions of a state that is any pytree of arrays.

    A subclass sets `actions` and `horizon`, and implements `reset`, `observe` and `step` for a single
    environment. Everything else is optional.

    Attributes:
        actions: The action space of every agent.
        horizon: The maximum episode length, at which an episode is truncated.
        graph: The communication graph, in any form that `reticent.graph.parse_graph` accepts. None is the
            complete graph. It is replaced by a `Graph` when the task is validated.
        verdicts: Names of the boolean metrics that are read at an episode's last step, such as success.
            Metrics in neither `verdicts` nor `scores` are averaged over steps.
        scores: Names of the numeric metrics that are read at an episode's last step.
        headline: Name of the primary metric, which a frontier shows beside the reward. By default it is the
            first of `verdicts`, or else the first metric.
        high_variance: Whether episodes from the same initial state vary widely. If so, a frontier evaluates
            more episodes.
        max_hops: For mobile agents without a fixed graph: the upper bound on their distance, in hops. It is
            read only if the task overrides `distances`.
        action_limit: The magnitude at which the task clips a continuous action. It only sets the bounds of
            the action spaces of `reticent.parallel_env`.
    """

    actions: Discrete | Continuous
    horizon: int
    graph: Any = None

    verdicts: ClassVar[tuple[str, ...]] = ()
    scores: ClassVar[tuple[str, ...]] = ()
    headline: ClassVar[str | None] = None
    high_variance: ClassVar[bool] = False
    max_hops: ClassVar[int | None] = None
    action_limit: ClassVar[float] = 1.0

    @abc.abstractmethod
    def reset(self, key: PRNGKeyArray) -> PyTree:
        """Sample an initial state, using `key` as the only source of randomness."""

    @abc.abstractmethod
    def observe(self, state: PyTree) -> View:
        """Compute every agent's observation of `state`."""

    @abc.abstractmethod
    def step(self, state: PyTree, action: Array, key: PRNGKeyArray) -> tuple[PyTree, Outcome]:
        """Compute the next state and the step's `Outcome`.

        Args:
            state: The current state. The next state must have the same structure, shapes and dtypes.
            action: The joint action: `int[agent]` if `actions` is `Discrete`, else `float[agent, size]`.
            key: The only source of randomness.
        """

    def distances(self, state: PyTree) -> Float[Array, "agent agent"]:
        """Compute the pairwise distances of mobile agents in `state`, in hops. Set `max_hops` with it."""
        raise NotImplementedError

    def select_render_state(self, states: PyTree) -> PyTree:
        """Return the part of `states` that `make_render_layout` reads, so that the rest is not stored.

        It is traced by JAX, and each leaf of `states` has the leading axes `[time, env]`.
        """
        return states

    def render(self, state: PyTree) -> np.ndarray | None:
        """Return an RGB image `uint8[height, width, 3]` of `state`, whose arrays are NumPy's, for a GIF.

        With None, `make_render_layout` decides what is drawn.
        """
        return None

    def make_render_layout(self, states: PyTree) -> "RenderLayout | None":
        """Return the layout of an episode's animation, or None to draw the communication graph.

        `states` is the result of `select_render_state` for one episode, with a leading time axis.
        """
        return None


class MaskedView(View):
    """A `View` after `apply_masks`: `present`, `arrived`, `links` and `hints` are always arrays.

    Vector environments return it, and everything that learns or evaluates receives it. `links` and `hints`
    have zero features if the task defines none.
    """

    present: Bool[Array, "... agent"]
    arrived: Bool[Array, "... agent"]
    sensed: Bool[Array, "... agent feature"] | None
    legal: Bool[Array, "... agent action"] | None
    links: Float[Array, "... agent slot link_feature"]
    hints: Float[Array, "... agent hint"]


def apply_masks(view: View, graph: Graph) -> MaskedView:
    """Fill in the defaults of `view`, and zero the data of inactive agents, inactive edges and padding.

    Args:
        view: A task's observations, with any leading batch axes.
        graph: The neighbor table to whose slots `view.links` and `view.hops` refer.
    """
    agent_shape = view.observation.shape[:-1]
    active_mask = jnp.ones(agent_shape, bool) if view.present is None else view.present
    row_mask = active_mask[..., None]
    edge_mask = graph.with_neighbors(view.neighbors).get_active_edges(active_mask)
    observation_mask = row_mask if view.sensed is None else row_mask & view.sensed
    edge_features = jnp.zeros((*agent_shape, graph.slot_count, 0)) if view.links is None else view.links
    privileged_features = jnp.zeros((*agent_shape, 0)) if view.hints is None else view.hints
    return MaskedView(
        observation=jnp.where(observation_mask, view.observation, 0.0).astype(float),
        present=active_mask,
        arrived=jnp.zeros(agent_shape, bool) if view.arrived is None else view.arrived,
        sensed=view.sensed,
        # An inactive row allows every action, so that its action distribution stays defined.
        legal=None if view.legal is None else view.legal | ~row_mask,
        links=jnp.where(edge_mask[..., None], edge_features, 0.0),
        hints=jnp.where(row_mask, privileged_features, 0.0),
        hops=None if view.hops is None else jnp.where(edge_mask, view.hops, 1),
        neighbors=view.neighbors,
        distances=view.distances if view.neighbors is None else view.neighbors.distance,
    )
