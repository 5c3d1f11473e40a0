"""Builds the recipe of a built-in or custom method from its name."""

from collections.abc import Callable

from reticent.config.method_settings import MethodSettings, ReaderChoice
from reticent.config.methods import METHODS
from reticent.errors import UsageError
from reticent.learning.recipe import Recipe
from reticent.methods.kit import Kit
from reticent.user_code import import_reference, wrap_user_errors

__all__ = ["CustomMethod", "ReaderChoice", "build_recipe"]

CustomMethod = Callable[[Kit, ReaderChoice], Recipe]
"""The signature of a function that `--method FILE.py:FUNCTION` names."""


def build_recipe(method: str, kit: Kit, settings: MethodSettings) -> Recipe:
    """Build a method's networks and cost objective.

    Args:
        method: A key of `METHODS`, or a reference to a `CustomMethod`.
        kit: The network builder for the task.
        settings: The method's own settings.
    """
    if method in METHODS:
        return METHODS[method].import_builder()(kit, settings)
    with wrap_user_errors(method):
        recipe = import_reference(method)(kit, settings, **getattr(settings, "method_args", {}))
    if not isinstance(recipe, Recipe):
        raise UsageError(f"{method} must return a Recipe, not {type(recipe).__name__}.")
    return recipe
