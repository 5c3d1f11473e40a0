"""Setting declarations: each has its type, default, limits and help text once, in a frozen dataclass."""

import dataclasses
import numbers
import os
import pkgutil
import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal, Self, get_args, get_origin

import tomli_w

from reticent.config.number_parsing import parse_number
from reticent.errors import UsageError
from reticent.user_code import make_reference, make_reference_absolute

SettingValues = dict[str, object]
"""Setting name -> value, before validation or in the form that TOML stores."""
MAX_RATIO_LIMIT = 10
"""A setting with a higher maximum is a count, a cost or a percentile, for which 20% would not mean 0.2."""


def scalar_field[Value](
    default: Value, help: str, low: float = 0, high: float = 1, topic: str | None = None
) -> Value:
    """Declare a number, a boolean or a choice of strings.

    Args:
        default: The value if neither a preset nor the user gives one.
        help: The text in `--help` and in the reference.
        low: The minimum of a number, inclusive.
        high: The maximum of a number, inclusive.
        topic: The heading in `--help`, if not the `topic` of the class.
    """
    metadata = {"help": help, "topic": topic, "limits": (low, high), "validate": _validate_scalar}
    return dataclasses.field(default=default, metadata=metadata)


def toml_field[Value](default_factory: Callable[[], Value], help: str, metavar: str) -> Value:
    """Declare a table or a list that TOML can store. `metavar` is its placeholder in `--help`."""
    metadata = {"help": help, "metavar": metavar, "validate": _round_trip_toml}
    return dataclasses.field(default_factory=default_factory, metadata=metadata)


def path_field(help: str, multiple: bool = False) -> str:
    """Declare an optional path, or `multiple` comma-separated ones. Paths are stored as absolute paths."""
    metadata = {"help": help, "metavar": "PATH", "multiple": multiple, "validate": _make_paths_absolute}
    return dataclasses.field(default="", metadata=metadata)


def reference_field(help: str, metavar: str, keywords: tuple[str, ...] = ("",)) -> str:
    """Declare a reference to a user's code, or one of `keywords`. The first of those is the default."""
    metadata = {"help": help, "metavar": metavar, "keywords": keywords, "validate": _validate_reference}
    return dataclasses.field(default=keywords[0], metadata=metadata)


@dataclass(frozen=True)
class Settings:
    """A group of settings, validated on construction. `topic` is its heading in `--help`."""

    topic: ClassVar[str]

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, field.metadata["validate"](field, getattr(self, field.name)))

    @classmethod
    def get_fields(cls) -> dict[str, dataclasses.Field]:
        """Return the declarations by setting name."""
        return {field.name: field for field in dataclasses.fields(cls)}

    @classmethod
    def from_mapping(cls, values: Mapping[str, object]) -> Self:
        """Create the group from the entries of `values` that it declares, and ignore the others."""
        return cls(**{name: values[name] for name in cls.get_fields() if name in values})


@dataclass(frozen=True)
class RegistryEntry[SettingsType: Settings]:
    """A registered task or method.

    Attributes:
        summary: The description in `reticent list`.
        builder: The `module:name` of its constructor, which is imported only when needed.
        settings: The class that declares its own settings.
    """

    summary: str
    builder: str
    settings: type[SettingsType]

    def import_builder(self) -> Callable:
        """Import and return the constructor that `builder` names."""
        return pkgutil.resolve_name(self.builder)


def get_member_types(field: dataclasses.Field) -> tuple:
    """Return the members of the field's union type, or else that type alone."""
    is_union = get_origin(field.type) not in (None, Literal)
    return get_args(field.type) if is_union else (field.type,)


def get_choices(field: dataclasses.Field) -> tuple:
    """Return the booleans or literal strings that the field accepts."""
    if field.type is bool:
        return True, False
    return tuple(choice for member in get_member_types(field) for choice in get_args(member))


def _validate_scalar(field: dataclasses.Field, value: object) -> object:
    """Return `value` as one of the field's choices, or as a built-in number within its limits."""
    choices = get_choices(field)
    if any(type(value) is type(choice) and value == choice for choice in choices):
        return value
    choice_list = ", ".join(map(repr, choices))
    number_type = get_member_types(field)[0]
    if number_type not in (int, float):
        raise UsageError(f"{field.name} must be one of {choice_list}, not {value!r}.")
    low, high = field.metadata["limits"]
    number = value
    if isinstance(value, str):
        is_ratio = number_type is float and high <= MAX_RATIO_LIMIT
        number = parse_number(value, is_integer=number_type is int, allow_percent=is_ratio)
    is_number = isinstance(number, numbers.Real) and not isinstance(number, bool)
    if is_number and low <= number <= high and (number_type is float or number == number_type(number)):
        return number_type(number)
    expected = f"{'an integer' if number_type is int else 'a number'} from {low:,} to {high:,}"
    if choices:
        expected += f", or {choice_list}"
    has_unclear_separator = number is None and re.search(r"\d[,.]\d", str(value))
    hint = " Write it as in 1500, 1.5k or 0.5." if has_unclear_separator else ""
    raise UsageError(f"{field.name} must be {expected}, not {value!r}.{hint}")


def _round_trip_toml(field: dataclasses.Field, value: object) -> object:
    """Return `value` as it will be read back from `config.toml`."""
    try:
        return tomllib.loads(tomli_w.dumps({field.name: value}))[field.name]
    except TypeError as error:
        raise UsageError(
            f"{field.name} can hold only strings, numbers, booleans, lists and tables: {error}."
        ) from None


def _make_paths_absolute(field: dataclasses.Field, value: object) -> str:
    """Return the absolute paths, comma-separated. Multiple paths may be a list or comma-separated."""
    multiple = field.metadata["multiple"]
    items = value if multiple and isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, str | os.PathLike) for item in items):
        raise UsageError(f"{field.name} must be a path, not {value!r}.")
    paths = [part.strip() for item in items for part in str(item).split(",")] if multiple else [str(value)]
    return ",".join(str(Path(path).expanduser().absolute()) for path in paths if path)


def _validate_reference(field: dataclasses.Field, value: object) -> str:
    reference = make_reference(value) if hasattr(value, "__qualname__") else value
    is_text = isinstance(reference, str)
    if not (
        is_text and (reference in field.metadata["keywords"] or re.fullmatch(r".+:[\w.]+", str(reference)))
    ):
        expected = field.metadata["metavar"].replace("|", " or ")
        raise UsageError(f"{field.name} must be {expected}, defined outside any function, not {value!r}.")
    return make_reference_absolute(str(reference))
