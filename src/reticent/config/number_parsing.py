"""Numbers as people type them: 1,000,000, 1M, 5e6 and 20%."""

import re
from decimal import Decimal

SUFFIX_FACTORS: dict[str, int | Decimal] = {
    "k": 10**3,
    "K": 10**3,
    "M": 10**6,
    "G": 10**9,
    "%": Decimal("0.01"),
}
"""There is no "m", which could mean a million, a thousandth or minutes."""
SUFFIXED_NUMBER = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+))\s?([kKMG%])")
GROUPED_NUMBER = re.compile(r"[+-]?[1-9]\d{0,2}([,\s])\d{3}(\1\d{3})*(\.\d+)?")
ONE_SEPARATOR_NUMBER = re.compile(r"[+-]?[1-9]\d{0,2}([,.])\d{3}")
"""Such as 1,500 or 1.500. Whether the separator marks thousands or decimals depends on the locale."""


def parse_number(text: str, is_integer: bool, allow_percent: bool) -> float | None:
    """Return the number that `text` spells, or None if it spells none or is ambiguous.

    Args:
        text: A Python number, one with thousands separators, or one with a suffix of `SUFFIX_FACTORS`.
        is_integer: Whether an integer is expected. Then "1,500" is 1500 and "1.500" is ambiguous.
            Otherwise "1.500" is 1.5 and "1,500" is ambiguous.
        allow_percent: Whether "20%" is 0.2.
    """
    text = text.strip()
    ambiguous_separator = "." if is_integer else ","
    if (match := ONE_SEPARATOR_NUMBER.fullmatch(text)) and match[1] == ambiguous_separator:
        return None
    if match := SUFFIXED_NUMBER.fullmatch(text):
        digits, suffix = match.groups()
        return float(Decimal(digits) * SUFFIX_FACTORS[suffix]) if allow_percent or suffix != "%" else None
    if match := GROUPED_NUMBER.fullmatch(text):
        text = text.replace(match[1], "")
    try:
        return float(text)
    except ValueError:
        return None
