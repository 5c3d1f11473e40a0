"""Packs and unpacks the payload of a frame. It needs only the standard library, and is part of every export.

A `layout` is the `wire` entry of a call in `manifest.json`. The values are in order, each in
`bits_per_value` bits with the most significant first, and zero bits fill the last byte. 32 bits are an IEEE
754 float. Fewer are the index of one of 2^bits evenly spaced levels from -1 to 1. "variable" is an
integer in the signed exponential Golomb code of H.264, and such a layout has no `bytes`.
"""

import struct
from collections.abc import Mapping, Sequence
from typing import Any

FLOAT_BITS = 32


def pack_payload(values: Sequence[float], layout: Mapping[str, Any]) -> bytes:
    """Return the bytes of one row of a message."""
    value_count, bits = layout["values"], layout["bits_per_value"]
    if len(values) != value_count:
        raise ValueError(f"Expected {value_count} values, got {len(values)}.")
    if bits == "variable":
        return _pack_integers(values)
    if bits == FLOAT_BITS:
        return struct.pack(f">{value_count}f", *values)
    packed = 0
    for value in values:
        if not -1 <= value <= 1:
            raise ValueError(f"A quantised value must be from -1 to 1, not {value}.")
        packed = packed << bits | round((float(value) + 1) * (2**bits - 1) / 2)
    return (packed << (8 * layout["bytes"] - value_count * bits)).to_bytes(layout["bytes"])


def unpack_payload(payload: bytes, layout: Mapping[str, Any]) -> list[float]:
    """Return the values that `pack_payload` put in `payload`."""
    value_count, bits = layout["values"], layout["bits_per_value"]
    if bits == "variable":
        return _unpack_integers(payload, value_count)
    if len(payload) != layout["bytes"]:
        raise ValueError(f"Expected {layout['bytes']} bytes, got {len(payload)}.")
    if bits == FLOAT_BITS:
        return list(struct.unpack(f">{value_count}f", payload))
    packed, max_index = int.from_bytes(payload), 2**bits - 1
    shifts = (8 * len(payload) - bits * (index + 1) for index in range(value_count))
    return [2 * (packed >> shift & max_index) / max_index - 1 for shift in shifts]


def _pack_integers(values: Sequence[float]) -> bytes:
    code = ""
    for value in values:
        if value != round(value):
            raise ValueError(f"A value of variable length must be an integer, not {value}.")
        digits = f"{2 * abs(int(value)) + int(value <= 0):b}"
        code += "0" * (len(digits) - 1) + digits
    return (int(code, 2) << -len(code) % 8).to_bytes((len(code) + 7) // 8)


def _unpack_integers(payload: bytes, value_count: int) -> list[float]:
    code = "".join(f"{byte:08b}" for byte in payload)
    values = []
    for index in range(value_count):
        length = 2 * code.find("1") + 1
        if not 0 < length <= len(code):
            raise ValueError(f"Expected {value_count} values, but the payload ends after {index}.")
        magnitude, is_negative = divmod(int(code[:length], 2), 2)
        values.append(float(-magnitude if is_negative else magnitude))
        code = code[length:]
    if len(code) >= 8 or "1" in code:
        raise ValueError(f"Expected {value_count} values, but the payload has {len(code)} more bits.")
    return values
