"""A gated recurrent unit (GRU) with a custom backward pass through time."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from reticent.agents.layers import Initializer, Linear, apply_weight, compute_weight_gradient
from reticent.agents.stage import AbstractStage, ActorInput, Cue, Features

HiddenState = Float[Array, "*batch hidden"]
HiddenSequence = Float[Array, "time *batch hidden"]
ContinuingMask = Bool[Array, "time *batch 1"]

GATE_COUNT = 3
"""The reset gate, the update gate and the candidate state, in that order."""


class ResidualGRU(AbstractStage):
    """A GRU (Cho et al. 2014) with a residual connection. A new agent's hidden state starts at zero.

        r = sigmoid(x W_r + b_r + h U_r)
        z = sigmoid(x W_z + b_z + h U_z)
        n = tanh(x W_n + b_n + r * (h U_n))
        h' = (1 - z) * n + z * h, and the output is x + h'

    Attributes:
        input_layers: W and b, for r, z and n.
        recurrent_weights: U, for r, z and n.
    """

    input_layers: tuple[Linear, ...]
    recurrent_weights: tuple[Array, ...]

    def __init__(self, hidden_size: int, initializer: Initializer) -> None:
        self.input_layers = tuple(
            initializer.make_linear(hidden_size, hidden_size) for _ in range(GATE_COUNT)
        )
        self.recurrent_weights = tuple(
            initializer.make_matrix(hidden_size, hidden_size) for _ in range(GATE_COUNT)
        )

    def init_state(self, env_count: int, agent_count: int) -> HiddenState:
        return jnp.zeros((env_count, agent_count, self.input_layers[0].output_size))

    def __call__(
        self,
        carry: HiddenState,
        features: Features,
        actor_input: ActorInput,
        cue: Cue,
        noise: None,
        draw: None,
    ) -> tuple[HiddenState, Features, None]:
        step_count, env_count, agent_count, hidden_size = features.shape
        # With shared parameters, agents are just rows, and XLA copies less in a scan over plain matrices.
        shares_parameters = self.recurrent_weights[0].ndim == 2
        batch_shape = (env_count * agent_count,) if shares_parameters else (env_count, agent_count)
        continuing_mask = actor_input.continuing_mask
        states = scan_gru(
            self,
            features.reshape(step_count, *batch_shape, hidden_size),
            carry.reshape(*batch_shape, hidden_size),
            continuing_mask.reshape(step_count, *batch_shape, 1),
        ).reshape(features.shape)
        return states[-1], features + states, None


class _Activations(NamedTuple):
    """The intermediate values that the backward pass needs: r * (h U_n), r, z and n."""

    gated_recurrent: Array
    reset: Array
    update: Array
    candidate: Array


class _Residuals(NamedTuple):
    """What the forward pass saves for the backward pass."""

    gru: ResidualGRU
    inputs: HiddenSequence
    initial_state: HiddenState
    states: HiddenSequence
    continuing_mask: ContinuingMask
    activations: _Activations


@jax.custom_vjp
def scan_gru(
    gru: ResidualGRU, inputs: HiddenSequence, initial_state: HiddenState, continuing_mask: ContinuingMask
) -> HiddenSequence:
    """Compute the hidden state after each step.

    Autodiff would save far more arrays than the custom backward pass, whose per-step matmuls also fit the
    CPU's cache.

    Args:
        gru: The parameters.
        inputs: The input x of each step.
        initial_state: The hidden state before the first step.
        continuing_mask: False where the hidden state is reset to zero before the step.
    """
    states, _ = _scan_gru_forward(gru, inputs, initial_state, continuing_mask)
    return states


def _scan_gru_forward(
    gru: ResidualGRU, inputs: HiddenSequence, initial_state: HiddenState, continuing_mask: ContinuingMask
) -> tuple[HiddenSequence, _Residuals]:
    reset_weight, update_weight, candidate_weight = gru.recurrent_weights

    def forward_step(
        state: HiddenState, step: tuple[Array, Array]
    ) -> tuple[HiddenState, tuple[HiddenState, _Activations]]:
        step_input, is_continuing = step
        reset_input, update_input, candidate_input = (layer(step_input) for layer in gru.input_layers)
        previous_state = jnp.where(is_continuing, state, 0)
        reset = jax.nn.sigmoid(reset_input + apply_weight(previous_state, reset_weight))
        update = jax.nn.sigmoid(update_input + apply_weight(previous_state, update_weight))
        gated_recurrent = reset * apply_weight(previous_state, candidate_weight)
        candidate = jnp.tanh(candidate_input + gated_recurrent)
        state = candidate + update * (previous_state - candidate)
        return state, (state, _Activations(gated_recurrent, reset, update, candidate))

    _, outputs = jax.lax.scan(forward_step, initial_state, (inputs, continuing_mask))
    states, activations = outputs
    return states, _Residuals(gru, inputs, initial_state, states, continuing_mask, activations)


def _scan_gru_backward(
    residuals: _Residuals, states_grad: HiddenSequence
) -> tuple[ResidualGRU, HiddenSequence, HiddenState, None]:
    gru, inputs, initial_state, states, continuing_mask, activations = residuals
    transposed_input_weights = [layer.weight.mT for layer in gru.input_layers]
    transposed_recurrent_weights = [weight.mT for weight in gru.recurrent_weights]

    def backward_step(
        carry: tuple[HiddenState, list[Array]], step: tuple[Array, Array, Array, Array, _Activations]
    ) -> tuple[tuple[HiddenState, list[Array]], HiddenState]:
        future_grad, parameter_grads = carry
        time, step_input, output_grad, is_continuing, (gated_recurrent, reset, update, candidate) = step
        previous_state = jnp.where(time > 0, states[jnp.maximum(time - 1, 0)], initial_state)
        previous_state = jnp.where(is_continuing, previous_state, 0)

        # Gradients with respect to the pre-activations, then to their input and recurrent terms.
        state_grad = output_grad + future_grad
        candidate_grad = state_grad * (1 - update) * (1 - candidate**2)
        update_grad = state_grad * (previous_state - candidate) * update * (1 - update)
        reset_grad = candidate_grad * gated_recurrent * (1 - reset)
        input_term_grads = reset_grad, update_grad, candidate_grad
        recurrent_term_grads = reset_grad, update_grad, candidate_grad * reset

        recurrent_grad = sum(map(apply_weight, recurrent_term_grads, transposed_recurrent_weights))
        previous_state_grad = state_grad * update + recurrent_grad
        input_layer_grads = [
            Linear(compute_weight_gradient(step_input, grad, weight), grad.sum(0))
            for grad, weight in zip(input_term_grads, transposed_input_weights, strict=True)
        ]
        recurrent_weight_grads = [
            compute_weight_gradient(previous_state, grad, weight)
            for grad, weight in zip(recurrent_term_grads, transposed_recurrent_weights, strict=True)
        ]
        step_parameter_grads = jax.tree.leaves((input_layer_grads, recurrent_weight_grads))
        parameter_grads = list(map(jnp.add, parameter_grads, step_parameter_grads))
        input_grad = sum(map(apply_weight, input_term_grads, transposed_input_weights))
        return (jnp.where(is_continuing, previous_state_grad, 0), parameter_grads), jnp.asarray(input_grad)

    parameters, treedef = jax.tree.flatten(gru)
    zero_grads = jax.tree.map(jnp.zeros_like, (initial_state, parameters))
    steps = jnp.arange(len(states)), inputs, states_grad, continuing_mask, activations
    (initial_state_grad, parameter_grads), inputs_grad = jax.lax.scan(
        backward_step, zero_grads, steps, reverse=True
    )
    return jax.tree.unflatten(treedef, parameter_grads), inputs_grad, initial_state_grad, None


scan_gru.defvjp(_scan_gru_forward, _scan_gru_backward)
