"""The settings of a user's method. A run stores what the method declares, so opening it executes no code."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from reticent.config.fields import SettingValues, scalar_field, toml_field
from reticent.config.method_settings import BUDGET_HELP, RANGE_HELP, ReaderChoice
from reticent.errors import UsageError, validate_names
from reticent.user_code import import_reference

DECLARATION_ATTRIBUTE = "_reticent_declaration"
BUILDER_PARAMETER_COUNT = 2
"""A method's function takes the kit and the settings, and then its own settings."""


@dataclass(frozen=True)
class CustomMethodSettings(ReaderChoice):
    """The `settings` argument of a method of your own.

    Attributes:
        budget: "none" unless the method declares a budget.
        range: "none" unless the method declares a range.
        method_args: The values of the function's keyword arguments.
        declared: The arguments of `declare_method`.
    """

    budget: float | Literal["auto", "knee", "none"] = scalar_field("none", BUDGET_HELP, 0, 100_000)
    range: int | Literal["none"] = scalar_field("none", RANGE_HELP, 0, 100)
    method_args: dict = toml_field(dict, "Keyword arguments of the method's function.", "NAME=VALUE")
    declared: dict = toml_field(dict, "What the method declares.", "")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in "budget", "range":
            if (value := getattr(self, name)) != "none" and name not in self.declared:
                raise UsageError(
                    f"The method has no setting {name!r}, so {name}={value} would have no effect. "
                    f"Declare it with @reticent.parts.declare_method({name}=...)."
                )
            if value == "none" and name in self.declared:
                raise UsageError(f"The method declares {name}, so it must not be 'none'.")
        if self.budget in ("auto", "knee") and not self.trains_all_budgets:
            raise UsageError(f"budget must be a number, not {self.budget!r}: the method trains one budget.")

    def __hash__(self) -> int:
        return hash((self.budget, self.range, *sorted(self.method_args)))

    @property
    def max_hops(self) -> int | None:
        return None if self.range == "none" else self.range

    @property
    def trains_all_budgets(self) -> bool:
        return self.declared.get("budget") == "auto"


def declare_method[Builder: Callable](
    *, budget: float | Literal["auto"] | None = None, range: int | None = None
) -> Callable[[Builder], Builder]:
    """Return a decorator that gives a method of your own a budget or a range.

    Args:
        budget: The default of `--budget`. With "auto", one run trains every budget and ends with a frontier.
        range: The default of `--range`. The neighbor table then spans that many hops, and the cost is
            `range_cost`.
    """

    def attach_declaration(builder: Builder) -> Builder:
        declaration = {"budget": budget, "range": range}
        setattr(builder, DECLARATION_ATTRIBUTE, {k: v for k, v in declaration.items() if v is not None})
        return builder

    return attach_declaration


def read_declaration(method: str, values: SettingValues) -> SettingValues:
    """Import the function `method`, and return the user's `values` with the defaults that it declares."""
    builder = import_reference(method)
    if not callable(builder):
        raise UsageError(f"{method} must be a function that returns a Recipe, not {type(builder).__name__}.")
    parameters = list(inspect.signature(builder).parameters.values())[BUILDER_PARAMETER_COUNT:]
    defaults = {each.name: each.default for each in parameters if each.default not in (each.empty, None)}
    method_args = values.get("method_args", {})
    if not isinstance(method_args, dict):
        raise UsageError(f"method_args must be a table of names and values, not {method_args!r}.")
    if method_args and not parameters:
        raise UsageError(
            f"{method} has no keyword arguments, so method_args cannot set {min(method_args)!r}."
        )
    validate_names("key of method_args", method_args, [parameter.name for parameter in parameters])
    for name, value in method_args.items():
        expected_type = type(defaults.get(name, value))
        if type(value) is not expected_type and (expected_type, type(value)) != (float, int):
            raise UsageError(f"{name} in method_args must be a {expected_type.__name__}, not {value!r}.")
    scalar_defaults = {
        name: value for name, value in defaults.items() if isinstance(value, int | float | str)
    }
    declared = getattr(builder, DECLARATION_ATTRIBUTE, {})
    return declared | values | {"declared": declared, "method_args": scalar_defaults | method_args}
