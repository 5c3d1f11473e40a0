"""The auxiliary losses of the methods that penalize the content of their messages."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from reticent.agents.messages import Payload
from reticent.agents.policy import PolicyOutput
from reticent.learning.batch import Batch
from reticent.learning.recipe import AbstractAuxiliary, PolicyReplay


class MessagePenaltyLoss(AbstractAuxiliary):
    """The `message_penalty` of the first exchange, times `coef`."""

    coef: float = eqx.field(static=True)

    def __call__(
        self, policy_output: PolicyOutput, batch: Batch, replay: PolicyReplay
    ) -> Float[Array, "time env agent"]:
        penalty = policy_output.exchange_outputs[0].message_penalty
        assert penalty is not None
        return self.coef * penalty


class CodeLengthLoss(AbstractAuxiliary):
    """`estimate_code_bits` of the first exchange's payloads, whether or not they are sent.

    Its coefficient rises from 0 to `coef` over training. At its full size from the start, it can round every
    value to 0 before a protocol has formed.
    """

    coef: float = eqx.field(static=True)

    def __call__(
        self, policy_output: PolicyOutput, batch: Batch, replay: PolicyReplay
    ) -> Float[Array, "time env agent"]:
        coef = self.coef * (1 - replay.cue.anneal_factor) ** 2
        return coef * estimate_code_bits(policy_output.exchange_outputs[0].payload)


def estimate_code_bits(values: Payload) -> Float[Array, "..."]:
    """Return DDCL's differentiable estimate of the length of `values`, as the mean over the slots."""
    return jnp.log2(2 * jnp.abs(values) + 1).sum(-1).mean(-1)
