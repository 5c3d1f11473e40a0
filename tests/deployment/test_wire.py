import numpy as np
import pytest

from reticent.channel.messages import count_code_bits, quantize
from reticent.deployment.wire import pack_payload, unpack_payload


def test_bit_layout():
    layout = {"values": 3, "bits_per_value": 3, "bytes": 2}
    # The indices 7, 0 and 5, and seven bits of padding.
    assert pack_payload([1, -1, 3 / 7], layout) == bytes([0b111_000_10, 0b1_0000000])
    assert pack_payload([1.0], {"values": 1, "bits_per_value": 32, "bytes": 4}) == b"\x3f\x80\0\0"


@pytest.mark.parametrize("bits", [1, 2, 5, 8, 13, 32])
def test_quantised_values_survive_the_wire(bits, rng):
    values = np.asarray(quantize(rng.normal(size=7).astype(np.float32), bits))
    layout = {"values": 7, "bits_per_value": bits, "bytes": -(-7 * bits // 8)}
    payload = pack_payload(values, layout)
    np.testing.assert_allclose(unpack_payload(payload, layout), values, atol=1e-6)
    with pytest.raises(ValueError, match=f"Expected {len(payload)} bytes, got {len(payload) + 1}"):
        unpack_payload(payload + b"0", layout)


def test_integers_have_the_codes_of_h264():
    # Tables 9-2 and 9-3 of H.264: 0 is 1, 1 is 010, -1 is 011, 2 is 00100, and -3 is 00111.
    layout = {"values": 5, "bits_per_value": "variable"}
    assert pack_payload([0, 1, -1, 2, -3], layout) == bytes([0b1_010_011_0, 0b0100_0011, 0b1_0000000])
    with pytest.raises(ValueError, match=r"must be an integer, not 0\.5"):
        pack_payload([0.5] * 5, layout)


@pytest.mark.parametrize("scale", [0.1, 1, 30, 1e6])
def test_integers_survive_the_wire_in_their_metered_bits(scale, rng):
    layout = {"values": 7, "bits_per_value": "variable"}
    rows = np.asarray(quantize(rng.normal(0, scale, (20, 7)).astype(np.float32), "variable"))
    for values, bit_count in zip(rows, np.asarray(count_code_bits(rows)), strict=True):
        payload = pack_payload(values, layout)
        assert len(payload) == np.ceil(bit_count / 8)
        assert unpack_payload(payload, layout) == values.tolist()
        with pytest.raises(ValueError, match="the payload ends after"):
            unpack_payload(payload[:-1], layout)
        with pytest.raises(ValueError, match="more bits"):
            unpack_payload(payload + b"\0", layout)
