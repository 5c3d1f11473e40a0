"""The control methods: MAPPO (Yu et al. 2022) with no links, all links or random links.

Each maximizes the return with PPO. None has a cost objective or learns which links to open.
"""

from reticent.agents.routers import AllLinks, RandomLinks
from reticent.config.method_settings import MethodSettings, RandomSettings, ReaderChoice
from reticent.learning.recipe import Recipe
from reticent.methods.kit import Kit


def build_silent(kit: Kit, settings: MethodSettings) -> Recipe:
    """Build `silent`: no messages. A dense layer replaces the exchange, so that the depth is the same."""
    policy = kit.policy(kit.make_dense())
    return Recipe(kit.networks(policy))


def build_broadcast(kit: Kit, settings: ReaderChoice) -> Recipe:
    """Build `broadcast`: every link is open at every step."""
    policy = kit.policy(kit.exchange(AllLinks(), settings, settings.reader))
    return Recipe(kit.networks(policy))


def build_random(kit: Kit, settings: RandomSettings) -> Recipe:
    """Build `random`: each link opens with probability `settings.budget`."""
    policy = kit.policy(kit.exchange(RandomLinks(), settings, settings.reader), budget=settings.budget)
    return Recipe(kit.networks(policy))
