"""A method of your own with a setting, a budget and a frontier: the strongest signals are sent first.

reticent train examples/lookout.py:Lookout --method examples/loudest.py:loudest --method-args sharpness=4
"""

import jax
import jax.numpy as jnp

from reticent import parts


class LoudestFirst(parts.AbstractBudgetGate):
    """Opens an agent's links if the norm of its features is above the budget's threshold."""

    sharpness: jax.Array  # The control of a frontier sets every array of a gate to 0.

    def route(
        self, features: parts.Own, ports: parts.Ports, cue: parts.Cue, noise: jax.Array, draw: None
    ) -> parts.Route:
        score = jnp.log((features**2).mean(-1, keepdims=True) + 0.01)
        logits = jax.lax.stop_gradient(self.sharpness * score + self.compute_logit_bias(cue))
        edge_mask = parts.force_budget_extremes((logits + ports.share_noise(noise) > 0).astype(float), cue)
        return parts.Route(edge_mask, jax.nn.sigmoid(logits) * ports.live)


@parts.declare_method(budget="auto")
def loudest(kit: parts.Kit, settings: parts.CustomMethodSettings, sharpness: float = 2.0) -> parts.Recipe:
    objective = parts.make_link_objective(kit)
    gate = LoudestFirst(jnp.zeros(objective.level_count), objective.level_exponent, jnp.float32(sharpness))
    return parts.Recipe(kit.networks(kit.policy(kit.exchange(gate, settings, settings.reader))), objective)
