"""Numbers as people type them, in flags and in TOML strings."""

import pytest

import reticent
from reticent.cli.commands import COMMANDS
from reticent.cli.flags import parse_arguments
from reticent.config.run import RunConfig


def resolve_flag(name, text, method):
    """Resolve `text` as the flag's parser passes it on."""
    [flag] = [flag for flag in COMMANDS["train"].flags if flag.name == name]
    return resolve_string(name, flag.parse_value(text), method)


def resolve_string(name, text, method):
    return RunConfig.resolve({"task": "junction", "method": method, name: text}).to_dict()[name]


@pytest.mark.parametrize("resolve", [resolve_flag, resolve_string])
def test_unambiguous_numbers_are_accepted(resolve):
    for name, text, expected in [
        ("steps", "1,000,000", 1_000_000),
        ("steps", "1 000 000", 1_000_000),
        ("steps", "1_000", 1000),
        ("steps", "50,000", 50_000),
        ("steps", "1M", 1_000_000),
        ("steps", "4.1M", 4_100_000),
        ("steps", "300k", 300_000),
        ("steps", " 5e6 ", 5_000_000),
        ("loss", "20%", 0.2),
        ("loss", "7 %", 0.07),
        ("loss", "0.125", 0.125),
        ("budget", "35%", 0.35),
        ("burst", "1.500", 1.5),
        ("burst", "1,500.5", 1500.5),
    ]:
        value = resolve(name, text, "dial")
        assert (value, type(value)) == (expected, type(expected)), text


@pytest.mark.parametrize("resolve", [resolve_flag, resolve_string])
def test_ambiguous_numbers_are_refused(resolve):
    for name, text, method in [
        ("loss", "0,5", "dial"),
        ("loss", "0,001", "dial"),
        ("loss", "120%", "dial"),
        ("burst", "1,500", "dial"),
        ("steps", "100.000", "dial"),
        ("steps", "1.000.000", "dial"),
        ("steps", "1,00", "dial"),
        ("steps", "1,5M", "dial"),
        ("steps", "1,500k", "dial"),
        ("steps", "100%", "dial"),
        ("steps", "1m", "dial"),
        ("percentile", "150%", "i2c"),
        ("budget", "20%", "acr"),
    ]:
        with pytest.raises(reticent.UsageError, match=f"{name} must be .* not '{text}'"):
            resolve(name, text, method)


@pytest.mark.parametrize("item", ["rate=0,5", "size=1,000,000"])
def test_number_with_commas_in_args_is_not_read_as_a_tuple(item):
    flags = [flag for flag in COMMANDS["train"].flags if flag.name == "args"]
    with pytest.raises(reticent.UsageError, match="is ambiguous"):
        parse_arguments("train", "", flags, ["--args", item])
