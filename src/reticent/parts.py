"""The parts of a method or a link model of your own. `docs/parts.md` gives each shape."""

from reticent.agents.budget import AbstractBudgetConditioned
from reticent.agents.exchange import Exchange, ExchangeOutput
from reticent.agents.gates import (
    AbstractBudgetGate,
    AbstractGate,
    GumbelSigmoidGate,
    force_budget_extremes,
    link_scores,
)
from reticent.agents.heads import IMPOSSIBLE, Categorical, DiagonalGaussian
from reticent.agents.layers import Initializer, Linear
from reticent.agents.messages import AbstractReader
from reticent.agents.policy import PolicyOutput
from reticent.agents.ranges import AbstractRangeRouter, make_range_route
from reticent.agents.routers import AbstractRouter, AllLinks, EdgeValues, Own, Ports, RandomLinks, Route
from reticent.agents.stage import AbstractStage, ActorInput, Cue
from reticent.channel.link_models import AbstractLinkModel, LinkContext, Traffic
from reticent.channel.messages import Messages
from reticent.config.custom_methods import CustomMethodSettings, declare_method
from reticent.learning.batch import Batch
from reticent.learning.costs import AbstractCostRule
from reticent.learning.recipe import AbstractAuxiliary, PolicyReplay, Recipe
from reticent.methods.dial import make_link_objective
from reticent.methods.exchange_builder import ExchangeBuilder
from reticent.methods.kit import Kit
from reticent.neighbors import MovingGraph, NeighborTable

__all__ = [
    "IMPOSSIBLE",
    "AbstractAuxiliary",
    "AbstractBudgetConditioned",
    "AbstractBudgetGate",
    "AbstractCostRule",
    "AbstractGate",
    "AbstractLinkModel",
    "AbstractRangeRouter",
    "AbstractReader",
    "AbstractRouter",
    "AbstractStage",
    "ActorInput",
    "AllLinks",
    "Batch",
    "Categorical",
    "Cue",
    "CustomMethodSettings",
    "DiagonalGaussian",
    "EdgeValues",
    "Exchange",
    "ExchangeBuilder",
    "ExchangeOutput",
    "GumbelSigmoidGate",
    "Initializer",
    "Kit",
    "Linear",
    "LinkContext",
    "Messages",
    "MovingGraph",
    "NeighborTable",
    "Own",
    "PolicyOutput",
    "PolicyReplay",
    "Ports",
    "RandomLinks",
    "Recipe",
    "Route",
    "Traffic",
    "declare_method",
    "force_budget_extremes",
    "link_scores",
    "make_link_objective",
    "make_range_route",
]
