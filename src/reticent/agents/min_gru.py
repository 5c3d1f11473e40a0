"""A minimal GRU, and the stage that feeds an agent's previous inbox into it."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from reticent.agents.exchange import ExchangeOutput, scan_stage
from reticent.agents.history_exchange import PeerHistoryExchange
from reticent.agents.layers import Initializer, Linear, apply_weight, to_float32
from reticent.agents.stage import AbstractStage, ActorInput, Cue, Features
from reticent.channel.noise import NoiseDistribution

HiddenState = Float[Array, "env agent hidden"]
Aggregates = Float[Array, "*time env agent value"]
FeedbackState = tuple[HiddenState, Aggregates, PyTree[Array]]
"""The recurrent cell's state, the last aggregated inbox, and the state of the wrapped stage."""

FORGET_BIAS_RANGE = -1.0, 3.0
"""The initial biases of the forget gates span this range, which gives time constants of 1 to 20 steps."""
CANDIDATE_SCALE = 0.3
"""Keeps the memory small, and slow to grow, beside the observation. Where it is not needed, it is noise."""
STORED_FEEDBACK_SCALE = 0.1
"""The factor on the previous inbox if no gradient follows it through time. At 1, training can diverge."""


@jax.custom_vjp
def scan_linear_recurrence(initial_state: HiddenState, factors: Features, increments: Features) -> Features:
    """Return the state after each step of h' = factor * h + increment, from `initial_state`.

    The gradient is the same recurrence in reverse. Automatic differentiation would store more in each step.
    """

    def step_state(state: HiddenState, step: tuple[Array, Array]) -> tuple[HiddenState, HiddenState]:
        factor, increment = step
        state = factor * state + increment
        return state, state

    return jax.lax.scan(step_state, initial_state, (factors, increments))[1]


def _scan_forward(initial_state: Array, factors: Array, increments: Array) -> tuple[Array, tuple[Array, ...]]:
    states = scan_linear_recurrence(initial_state, factors, increments)
    return states, (initial_state, factors, states)


def _scan_backward(residuals: tuple[Array, ...], states_grad: Array) -> tuple[Array, Array, Array]:
    initial_state, factors, states = residuals

    def step_gradient(later_grad: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        factor, state_grad = step
        total_grad = later_grad + state_grad
        return factor * total_grad, total_grad

    initial_grad, increments_grad = jax.lax.scan(
        step_gradient, jnp.zeros_like(initial_state), (factors, states_grad), reverse=True
    )
    previous_states = jnp.concatenate([initial_state[None], states[:-1]])
    return initial_grad, increments_grad * previous_states, increments_grad


scan_linear_recurrence.defvjp(_scan_forward, _scan_backward)


class ResidualMinGRU(AbstractStage):
    """A minGRU (Feng et al. 2024) with a residual connection. A new agent's hidden state starts at zero.

        f = sigmoid(x W_f + b_f)
        h' = f * h + (1 - f) * 0.3 (x W_n + b_n), and the output is x + h'

    The gates do not read h, so no matrix product is inside the scan over time.

    Attributes:
        forget_layer: W_f and b_f.
        candidate_layer: W_n and b_n.
    """

    forget_layer: Linear
    candidate_layer: Linear

    def __init__(self, hidden_size: int, initializer: Initializer) -> None:
        forget_bias = np.linspace(*FORGET_BIAS_RANGE, hidden_size)
        self.forget_layer = Linear(
            initializer.make_matrix(hidden_size, hidden_size),
            to_float32(np.broadcast_to(forget_bias, (*initializer.agent_shape, hidden_size))),
        )
        self.candidate_layer = initializer.make_linear(hidden_size, hidden_size)

    def init_state(self, env_count: int, agent_count: int) -> HiddenState:
        return jnp.zeros((env_count, agent_count, self.candidate_layer.output_size))

    def __call__(
        self,
        carry: HiddenState,
        features: Features,
        actor_input: ActorInput,
        cue: Cue,
        noise: None,
        draw: None,
    ) -> tuple[HiddenState, Features, None]:
        states = self.compute_states(carry, features, actor_input)
        return states[-1], features + states, None

    def compute_states(self, carry: HiddenState, features: Features, actor_input: ActorInput) -> Features:
        """Return the hidden state after each step. The arguments are those of `__call__`."""
        forget = jax.nn.sigmoid(self.forget_layer(features)) * actor_input.continuing_mask
        increment = (1 - forget) * CANDIDATE_SCALE * self.candidate_layer(features)
        return scan_linear_recurrence(carry, forget, increment)


class InboxFeedback(AbstractStage):
    """Adds the previous step's aggregated inbox to the features, then runs a recurrent cell and an exchange.

    An agent's messages and gates then depend on what it has received, so it can relay and answer.

    Attributes:
        feedback_weight: The weight on tanh of the previous aggregated inbox.
        cell: The recurrent cell.
        stage: A stage with one exchange.
        backpropagate: Whether a replay scans over time, so that a gradient reaches the origin of a relayed
            message. Otherwise the draw holds the previous inbox, and a replay is faster.
    """

    feedback_weight: Float[Array, "*agent value hidden"]
    cell: ResidualMinGRU
    stage: AbstractStage
    backpropagate: bool = eqx.field(static=True)

    def init_state(self, env_count: int, agent_count: int) -> FeedbackState:
        return (
            self.cell.init_state(env_count, agent_count),
            jnp.zeros((env_count, agent_count, self.feedback_weight.shape[-2])),
            self.stage.init_state(env_count, agent_count),
        )

    def sample_noise(self, key: PRNGKeyArray, step_count: int) -> PyTree[Array]:
        return self.stage.sample_noise(key, step_count)

    def get_noise_distributions(self) -> PyTree[NoiseDistribution]:
        return self.stage.get_noise_distributions()

    def __call__(
        self,
        carry: FeedbackState,
        features: Features,
        actor_input: ActorInput,
        cue: Cue,
        noise: PyTree[Array],
        draw: tuple[Aggregates | None, PyTree[Array]] | None,
    ) -> tuple[FeedbackState, Features, ExchangeOutput]:
        cell_state, last_aggregated, stage_state = carry
        if len(features) > 1 and (draw is None or self.backpropagate):
            return scan_stage(self, carry, features, actor_input, cue, noise, draw)
        feedback = jnp.tanh(last_aggregated[None]) * actor_input.continuing_mask
        feedback *= 1 if self.backpropagate else STORED_FEEDBACK_SCALE
        stored, stage_draw = draw or (None if self.backpropagate else feedback, None)

        features += apply_weight(feedback if stored is None else stored, self.feedback_weight)
        cell_states = self.cell.compute_states(cell_state, features, actor_input)
        stage_state, features, output = self.stage(
            stage_state, features + cell_states, actor_input, cue, noise, stage_draw
        )
        output = dataclasses.replace(output.with_sample((stored, output.route.draw)), cell_state=cell_states)
        return (cell_states[-1], output.aggregated[-1], stage_state), features, output

    def rebuild_state(self, output: ExchangeOutput) -> FeedbackState:
        """Return the state after the step of `output`, as `PeerHistoryExchange.rebuild_state` does."""
        assert isinstance(self.stage, PeerHistoryExchange) and output.cell_state is not None
        return output.cell_state, output.aggregated, self.stage.rebuild_state(output)
