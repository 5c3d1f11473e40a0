"""Command-line flags, generated from the declarations of the settings and parsed by tyro."""

import ast
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated

from reticent.config.declarations import Declaration, format_default, get_all_settings
from reticent.config.fields import get_choices, get_member_types
from reticent.config.number_parsing import GROUPED_NUMBER, ONE_SEPARATOR_NUMBER
from reticent.errors import UsageError, make_unknown_name_error

MAX_LISTED_OWNERS = 4
TOPIC_DESCRIPTIONS = {
    "task": "Each task accepts only some of these. See: reticent list",
    "training": "The schedule. A run's config.toml records the defaults that it used.",
    "PPO": "The hyperparameters of PPO.",
    "network": "The actor and the critic.",
    "channel": "For every method that sends messages.",
    "radio": "With --channel radio.",
    "message": "For the methods that learn their messages. See: reticent list",
    "method": "Each method accepts only some of these. See: reticent list",
    "evaluation": "How the trained policy is evaluated.",
    "logging": "Checkpoints and logs.",
}


@dataclasses.dataclass(frozen=True)
class Flag:
    """One command-line argument.

    Attributes:
        name: The keyword argument of the API function.
        help: Its description.
        metavar: The placeholder of its value, or None for a boolean flag.
        parse_value: Converts the value's text. The API validates the result, so that both give one message.
        positional: Whether it is given without its name.
        multiple: Whether it takes several NAME=VALUE items, which become one dictionary.
        topic: The heading under which `--help` lists it, or None for the command's own options.
        default: The description of its default value.
    """

    name: str
    help: str
    metavar: str | None = None
    parse_value: Callable[[str], object] = str
    positional: bool = False
    multiple: bool = False
    topic: str | None = None
    default: str = ""

    @property
    def option(self) -> str:
        """The name as it is typed, such as `--save-every`."""
        return "--" + self.name.replace("_", "-")


def make_setting_flags(names: Iterable[str], default: str | None = None) -> list[Flag]:
    """Return a flag for each setting in `names`. `default` replaces the descriptions of their defaults."""
    all_settings = get_all_settings()
    return [_make_setting_flag(all_settings[name], default) for name in names]


def parse_arguments(
    command: str, description: str, flags: Sequence[Flag], arguments: Sequence[str]
) -> dict[str, object]:
    """Return the values of the flags that occur in `arguments`, by name.

    Args:
        command: The command's name, for `--help` and error messages.
        description: The command's description in `--help`.
        flags: The flags that the command accepts.
        arguments: The command line after the command's name.
    """
    import tyro

    for flag in flags:
        if flag.multiple:
            arguments = _merge_repeated_flag(arguments, flag.option)
    parsed: object
    parsed, unknown_arguments = tyro.cli(
        _make_parser_class(flags),
        prog=f"reticent {command}",
        description=description,
        args=arguments,
        return_unknown_args=True,
        config=(tyro.conf.DisallowNone, tyro.conf.OmitArgPrefixes),
    )
    for argument in unknown_arguments:
        if argument.startswith("--"):
            options = [flag.option for flag in flags if not flag.positional]
            raise make_unknown_name_error("flag", argument.partition("=")[0], options)
    if unknown_arguments:
        raise UsageError(f"{unknown_arguments[0]!r} is one argument too many. See: reticent {command} --help")
    values = {}
    for flag in flags:
        group = getattr(parsed, f"{flag.topic}_group") if flag.topic else parsed
        if (value := getattr(group, flag.name)) is not None:
            values[flag.name] = dict(map(_parse_assignment, value)) if flag.multiple else value
    return values


def parse_number_or_string(text: str) -> float | str:
    """Return `text` as a number if it is a plain one, such as 5e6. A setting parses the other forms."""
    if ONE_SEPARATOR_NUMBER.fullmatch(text):
        return text
    try:
        number = float(text)
    except ValueError:
        return text
    return int(number) if number.is_integer() else number


def _make_setting_flag(declarations: list[Declaration], default: str | None) -> Flag:
    field, topic = declarations[0].field, declarations[0].topic
    description = field.metadata["help"]
    owners = [declaration.owner for declaration in declarations if declaration.owner]
    if 0 < len(owners) <= MAX_LISTED_OWNERS:
        description += f" For {', '.join(owners)}."
    flag = Flag(field.name, description, topic=topic, default=default or format_default(declarations))
    if field.type is bool:
        return flag
    if "metavar" in field.metadata:
        parse_value = str if field.type is str else _parse_literal
        return dataclasses.replace(
            flag, metavar=field.metadata["metavar"], parse_value=parse_value, multiple=field.type is dict
        )
    if (number_type := get_member_types(field)[0]) in (int, float):
        metavar = "N" if number_type is int else "X"
    else:
        choices = (choice for declaration in declarations for choice in get_choices(declaration.field))
        metavar = "|".join(dict.fromkeys(choices))
    return dataclasses.replace(flag, metavar=metavar, parse_value=parse_number_or_string)


def _make_parser_class(flags: Sequence[Flag]) -> type:
    """Return a dataclass with a nested dataclass for each topic, which tyro shows as a group."""
    import tyro

    fields = [_make_parser_field(flag) for flag in flags if flag.topic is None]
    for topic, description in TOPIC_DESCRIPTIONS.items():
        if topic_fields := [_make_parser_field(flag) for flag in flags if flag.topic == topic]:
            group = dataclasses.make_dataclass(topic, topic_fields, frozen=True)
            fields.append(
                (f"{topic}_group", Annotated[group, tyro.conf.arg(name=topic, help=description)], group())
            )
    return dataclasses.make_dataclass("Arguments", fields, frozen=True)


def _make_parser_field(flag: Flag) -> tuple[str, object, object]:
    """Return the name, annotated type and default of a dataclass field. None means that it was not given."""
    import tyro

    hint = f"(default: {flag.default})" if flag.default else ""
    markers: list[object] = [tyro.conf.arg(help=flag.help, metavar=flag.metavar, help_behavior_hint=hint)]
    if flag.positional:
        markers.append(tyro.conf.Positional)
    value_type: object
    if flag.metavar is None:
        value_type = bool | None
    elif flag.multiple:
        value_type = list[str] | None
    else:
        value_type = object
        constructor = tyro.constructors.PrimitiveConstructorSpec[object](
            nargs=1,
            metavar=flag.metavar,
            instance_from_str=lambda texts: flag.parse_value(texts[0]),
            is_instance=lambda value: True,
            str_from_instance=lambda value: [str(value)],
        )
        markers.append(constructor)
    return flag.name, Annotated[value_type, *markers], None


def _merge_repeated_flag(arguments: Sequence[str], option: str) -> list[str]:
    """Move the NAME=VALUE items of every use of `option` to one use at the end, so that none is lost."""
    remaining, items = list(arguments), []
    other_arguments = []
    while remaining:
        argument = remaining.pop(0)
        if argument.startswith(f"{option}="):
            items.append(argument.removeprefix(f"{option}="))
        elif argument == option:
            values = list(itertools.takewhile(lambda text: not text.startswith("-"), remaining))
            # The first value is always an item. A later one without "=" is a positional argument.
            item_count = len(values[:1]) + len(
                list(itertools.takewhile(lambda text: "=" in text, values[1:]))
            )
            items += remaining[:item_count]
            del remaining[:item_count]
        else:
            other_arguments.append(argument)
    return [*other_arguments, option, *items] if items else other_arguments


def _parse_assignment(text: str) -> tuple[str, object]:
    name, separator, value = text.partition("=")
    if not (separator and name.isidentifier()) or re.search(r",\s*\w+=", text):
        raise UsageError(
            f"--args and --method-args take items such as N=3, with spaces between them, not {text!r}."
        )
    if GROUPED_NUMBER.fullmatch(value) or re.fullmatch(r"[+-]?\d+,\d+", value):
        raise UsageError(
            f"--args {text} is ambiguous. Write a number as in 0.5 or 1000, and a list as in [0,5]."
        )
    return name, _parse_literal(value)


def _parse_literal(text: str) -> object:
    """Parse a Python literal, `true` or `false`. Any other text is a string."""
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError):
        return text
