"""A method of your own: each agent sends to just one peer, and learns from reward which.

reticent train examples/lookout.py:Lookout --args both_ways=true --method examples/spokesman.py:spokesman
"""

import jax

from reticent.agents.gates import link_scores
from reticent.agents.heads import IMPOSSIBLE, Categorical
from reticent.agents.layers import Linear
from reticent.agents.routers import AbstractRouter, Own, Ports, Route
from reticent.agents.stage import Cue
from reticent.learning.recipe import Recipe
from reticent.methods.catalogue import ReaderChoice
from reticent.methods.kit import Kit


class OnePeer(AbstractRouter):
    scores: Linear

    def noise(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return jax.random.gumbel(key, shape)

    def route(self, features: Own, ports: Ports, cue: Cue, noise: jax.Array, draw: jax.Array | None) -> Route:
        scores = link_scores(self.scores, features, ports) + IMPOSSIBLE * ~ports.live
        distribution = Categorical(jax.nn.log_softmax(scores))
        # The loss replays the rollout's sample, `draw`, and `log_prob` makes it part of the action.
        slot = distribution.sample(noise) if draw is None else draw
        edge_mask, edge_probs = jax.nn.one_hot(slot, scores.shape[-1]), jax.numpy.exp(distribution.log_probs)
        return Route(edge_mask, edge_probs * ports.live, distribution.log_prob(slot), draw=slot)


def spokesman(kit: Kit, settings: ReaderChoice) -> Recipe:
    exchange = kit.exchange(OnePeer(kit.link_scores()), settings, settings.reader)
    return Recipe(kit.networks(kit.policy(exchange)))
