"""A diagnostic task that needs the sender's identity, and whose information rarely changes."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from reticent.config.task_settings import TaskSettings
from reticent.graph import Graph
from reticent.tasks.base import AbstractTask, Discrete, Outcome, View

AGENT_COUNT = 4
FLIP_PROBABILITY = 0.05


class RingEstimationState(eqx.Module):
    """The bits of one step.

    Attributes:
        bit: Each agent's private bit.
        changed: Whether it flipped at this step. True at the first step.
    """

    bit: Bool[Array, " agent"]
    changed: Bool[Array, " agent"]


class RingEstimation(AbstractTask):
    """Four agents on a cycle each estimate the bits of both neighbors. A bit flips with probability 0.05.

    An agent observes its own bit and whether it has just changed, but not its index. Its action is
    2 x (the previous agent's bit) + (the next agent's bit), and each correct bit is rewarded with 0.5.

    Reference, in `accuracy`, the fraction of correct bits:
        Optimum: 1.
        Best silent: 1/2, because the bits are uniform and independent.
        Sufficient usage: each agent sends to both neighbors at the first step and whenever its bit flips,
            (1 + 39 x 0.05) / 40 = 0.07375.
    """

    graph: Graph
    actions = Discrete(4)
    horizon = 40
    headline = "accuracy"

    def __init__(self, settings: TaskSettings) -> None:
        self.graph = Graph.line(AGENT_COUNT, closed=True)

    def reset(self, key: PRNGKeyArray) -> RingEstimationState:
        return RingEstimationState(
            jax.random.bernoulli(key, 0.5, (AGENT_COUNT,)), jnp.ones(AGENT_COUNT, bool)
        )

    def observe(self, state: RingEstimationState) -> View:
        return View(jnp.column_stack([~state.bit, state.bit, state.changed]).astype(float))

    def step(
        self, state: RingEstimationState, action: Int[Array, " agent"], key: PRNGKeyArray
    ) -> tuple[RingEstimationState, Outcome]:
        neighbor_bits = jnp.stack([jnp.roll(state.bit, 1), jnp.roll(state.bit, -1)])
        reward = (jnp.stack([action // 2, action % 2]) == neighbor_bits).mean(0)
        flip_mask = jax.random.bernoulli(key, FLIP_PROBABILITY, (AGENT_COUNT,))
        next_state = RingEstimationState(state.bit ^ flip_mask, flip_mask)
        return next_state, Outcome(reward, measures={"accuracy": reward.mean()})
