"""The sending rules of practice: `periodic`, and `send-on-change` (TMC, Zhang et al. 2020; ETSI's CAM rule).

Messages and actions are learned as under `dial`, and receivers hold each peer's last message. Only the choice
of when to send is a rule. Its threshold is calibrated at each budget level, so one run gives a frontier.
"""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from reticent.agents.gates import AbstractBudgetGate
from reticent.agents.history_exchange import PeerHistoryExchange
from reticent.agents.layers import to_float32
from reticent.agents.routers import Own, Ports, Route
from reticent.agents.stage import Cue
from reticent.config.method_settings import SendOnChangeSettings, TriggerSettings
from reticent.errors import UsageError
from reticent.learning.recipe import Recipe
from reticent.methods.dial import make_link_objective
from reticent.methods.kit import Kit
from reticent.methods.multi_budget import get_level_count

PERIOD_SCORE_SCALE = 24.0
CHANGE_SCORE_SCALE = 6.0
OVERDUE_SCORE = 3.0
"""The score of an edge whose timeout has passed. It is above the logarithm of any usual change."""


class TriggerGate(AbstractBudgetGate):
    """Opens an edge where the time, or the change, since its last message is above the budget's threshold.

    Attributes:
        score_scale: The scale of the scores relative to the noise. It has no gradient.
        timeout: For `send-on-change`, the steps after which an edge comes first. None is `periodic`.
    """

    score_scale: Float[Array, ""]
    timeout: int | None = eqx.field(static=True)

    def route(self, features: Own, ports: Ports, cue: Cue, noise: Array, draw: Array | None) -> Route:
        assert ports.peer_history is not None
        age = ports.peer_history.compute_sent_age()
        if self.timeout is None:
            # One timer for all of a sender's edges.
            scores = jnp.log(age.min(-1, keepdims=True))
            noise = noise[..., :1]
        else:
            assert ports.peer_history.cache_features is not None
            change = ports.peer_history.cache_features.innovation
            scores = ports.pool_scores(jnp.where(age >= self.timeout, OVERDUE_SCORE, change), "max")
            noise = ports.share_noise(noise)
        return self.route_by_scores(self.score_scale * scores, ports, cue, noise, draw)


def build_periodic(kit: Kit, settings: TriggerSettings) -> Recipe:
    """Build `periodic`: each agent sends to all of its peers, at a period that follows from the budget."""
    return _build_triggered(kit, settings, PERIOD_SCORE_SCALE, None)


def build_send_on_change(kit: Kit, settings: SendOnChangeSettings) -> Recipe:
    """Build `send-on-change`: a message is sent once it differs enough from the last, or after a timeout."""
    if kit.channel.inbox != "cache":
        raise UsageError(f"send-on-change needs inbox='cache' to measure change, not {kit.channel.inbox!r}.")
    return _build_triggered(kit, settings, CHANGE_SCORE_SCALE, settings.send_timeout)


def _build_triggered(kit: Kit, settings: TriggerSettings, score_scale: float, timeout: int | None) -> Recipe:
    objective = make_link_objective(kit, initial_slack=settings.initial_slack)
    offsets = to_float32(np.zeros(get_level_count(kit)))
    gate = TriggerGate(offsets, objective.level_exponent, to_float32(score_scale), timeout)
    policy = kit.policy(PeerHistoryExchange(kit.exchange(gate, settings, settings.reader)))
    return Recipe(kit.networks(policy), objective)
