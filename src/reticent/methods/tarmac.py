"""TarMAC (Das et al. 2019): each agent broadcasts a key and a value, and each receiver attends to them.

The objective is the return alone. Attention closes no link, so every message is metered.
"""

from reticent.agents.routers import AllLinks
from reticent.config.method_settings import TarmacSettings
from reticent.learning.recipe import Recipe
from reticent.methods.kit import Kit


def build_tarmac(kit: Kit, settings: TarmacSettings) -> Recipe:
    """Build `tarmac` with `settings.rounds` exchanges. `usage_declared` counts only the first."""
    rounds = [
        kit.exchange(AllLinks(), settings, "attention", declared=index == 0)
        for index in range(settings.rounds)
    ]
    return Recipe(kit.networks(kit.policy(*rounds)))
