"""A weighted vote: a diagnostic task in which the value of every link is known."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from reticent.config.task_settings import AgentCountSettings
from reticent.graph import Graph
from reticent.tasks.base import AbstractTask, Discrete, Outcome, View
from reticent.tasks.render_layouts import RenderLayout, make_graph_layout

ACTION_VALUES = (1.0, -1.0, 0.0)
"""The actions: predict a positive sum, predict a negative sum, or abstain."""


class VoteState(eqx.Module):
    """The votes of one step.

    Attributes:
        sign: Each agent's vote s_i, which is 1 or -1.
        weight: The weight w_ij of sender i's vote for receiver j. The diagonal is 0.
    """

    sign: Float[Array, " sender"]
    weight: Float[Array, "sender receiver"]

    @property
    def weighted_sums(self) -> Float[Array, " receiver"]:
        """The sum over i of w_ij s_i, for each receiver j."""
        return (self.sign[:, None] * self.weight).sum(0)


class Vote(AbstractTask):
    """Agent j's reward is its action's value times sum_i w_ij s_i. Only agent i observes s_i and w_ij.

    Each step draws a new state. A weight is a uniform draw to the fourth power, so a few links dominate.
    """

    graph: Graph
    actions = Discrete(len(ACTION_VALUES))
    horizon = 10

    def __init__(self, settings: AgentCountSettings) -> None:
        self.graph = Graph.complete(settings.agents)

    def reset(self, key: PRNGKeyArray) -> VoteState:
        noise = jax.random.uniform(key, (self.graph.agent_count + 1, self.graph.agent_count))
        sign = jnp.where(noise[0] < 0.5, 1.0, -1.0)
        return VoteState(sign, weight=noise[1:] ** 4 * (self.graph.hops > 0))

    def observe(self, state: VoteState) -> View:
        return View(
            observation=jnp.concatenate([state.sign[:, None], state.weight], axis=-1),
            links=4 * state.weight[..., None],
            hints=jnp.abs(state.weighted_sums)[:, None],
        )

    def step(
        self, state: VoteState, action: Int[Array, " agent"], key: PRNGKeyArray
    ) -> tuple[VoteState, Outcome]:
        return self.reset(key), Outcome(jnp.array(ACTION_VALUES)[action] * state.weighted_sums)

    def make_render_layout(self, states: VoteState) -> RenderLayout:
        return make_graph_layout(self.graph, "red: a negative sign", np.asarray(states.sign) < 0)
