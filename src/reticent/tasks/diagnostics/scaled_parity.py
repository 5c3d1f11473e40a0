"""A diagnostic task whose rewards are scaled by 1,000 and shifted."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from reticent.config.task_settings import TaskSettings
from reticent.graph import Graph
from reticent.ops import tree_where
from reticent.tasks.base import AbstractTask, Discrete, Outcome, View

AGENT_COUNT = 4
BIT_DURATION = 5
REWARD_SCALE, REWARD_OFFSET = 1000.0, -5000.0


class ScaledParityState(eqx.Module):
    """The bits of one round.

    Attributes:
        bit: Each agent's bit.
        age: The number of steps since they were drawn.
    """

    bit: Bool[Array, " agent"]
    age: Int[Array, ""]


class ScaledParity(AbstractTask):
    """Each of 4 agents observes a bit, drawn every 5 steps, and must select its XOR with that of its partner.

    The partners are agents 0 and 1, and agents 2 and 3. The reward is -4,000 if correct, and else -5,000.

    Reference, in `score`, the fraction of the actions that are correct:
        Optimum: 1.
        Best silent: 1/2, because the bits are uniform and independent.
        Sufficient usage: each agent sends its bit to its partner at first and when it changes,
            4 x (1 + 3 / 2) / (20 steps x 12 links) = 0.0417.
    """

    graph: Graph
    actions = Discrete(2)
    horizon = 20
    headline = "score"

    def __init__(self, settings: TaskSettings) -> None:
        self.graph = Graph.complete(AGENT_COUNT)

    def reset(self, key: PRNGKeyArray) -> ScaledParityState:
        return ScaledParityState(jax.random.bernoulli(key, 0.5, (AGENT_COUNT,)), jnp.zeros((), int))

    def observe(self, state: ScaledParityState) -> View:
        return View(state.bit[:, None].astype(float))

    def step(
        self, state: ScaledParityState, action: Int[Array, " agent"], key: PRNGKeyArray
    ) -> tuple[ScaledParityState, Outcome]:
        is_correct = action == state.bit ^ state.bit[jnp.arange(AGENT_COUNT) ^ 1]
        aged_state = ScaledParityState(state.bit, state.age + 1)
        next_state = tree_where(aged_state.age == BIT_DURATION, self.reset(key), aged_state)
        reward = REWARD_SCALE * is_correct + REWARD_OFFSET
        return next_state, Outcome(reward, measures={"score": is_correct.mean()})
