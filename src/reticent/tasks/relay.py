"""A diagnostic task on a ring, in which the communication range that each agent needs is known."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from reticent.config.task_settings import RelaySettings
from reticent.graph import Graph
from reticent.tasks.base import AbstractTask, Discrete, Outcome, View
from reticent.tasks.render_layouts import RenderLayout, make_graph_layout

OFFSETS = (-4, -3, -2, -1, 1, 2, 3, 4)


class RelayState(eqx.Module):
    """The signs and queries of one step.

    Attributes:
        positive: Whether each agent's sign is positive.
        offset_index: The index in `OFFSETS` of the offset from each agent to its target agent.
    """

    positive: Bool[Array, " agent"]
    offset_index: Int[Array, " agent"]


class Relay(AbstractTask):
    """Each agent observes its sign and an offset, and predicts the sign of the agent at that offset.

    The reward is 1 for a correct prediction and -1 otherwise. Each step draws a new state.
    """

    graph: Graph
    actions = Discrete(2)
    horizon = 10

    def __init__(self, settings: RelaySettings) -> None:
        self.graph = Graph.line(settings.agents, closed=True).expand_to_hops(max(OFFSETS))

    def reset(self, key: PRNGKeyArray) -> RelayState:
        joint_index = jax.random.randint(key, (self.graph.agent_count,), 0, 2 * len(OFFSETS))
        return RelayState(positive=joint_index % 2 == 1, offset_index=joint_index // 2)

    def observe(self, state: RelayState) -> View:
        sign = jnp.where(state.positive, 1.0, -1.0)
        offset_one_hot = jax.nn.one_hot(state.offset_index, len(OFFSETS))
        return View(jnp.concatenate([sign[:, None], offset_one_hot], axis=-1))

    def step(
        self, state: RelayState, action: Int[Array, " agent"], key: PRNGKeyArray
    ) -> tuple[RelayState, Outcome]:
        agent_count = self.graph.agent_count
        target_index = (jnp.arange(agent_count) + jnp.array(OFFSETS)[state.offset_index]) % agent_count
        return self.reset(key), Outcome(jnp.where(action == state.positive[target_index], 1.0, -1.0))

    def make_render_layout(self, states: RelayState) -> RenderLayout:
        return make_graph_layout(self.graph, "red: a negative sign", ~np.asarray(states.positive))
