import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from reticent.observations import ObservationLayout, ObservationPart


@pytest.mark.parametrize(
    ("raw_shape", "expected"),
    [
        ((280, 480, 3), (35, 60, 3)),
        ((3, 84, 84), (42, 42, 3)),
        ((4, 5, 26), (4, 5, 26)),
        ((40, 40), (40, 40, 1)),
        ((6, 9), None),
        ((7,), None),
    ],
)
def test_image_shapes(raw_shape, expected):
    part = ObservationPart("part", raw_shape)
    assert (part.shape if part.image_shape else None) == expected


def test_pooling_averages_blocks_and_keeps_other_parts(rng):
    image, vector = rng.random((2, 67, 70)), rng.random(3)
    layout = ObservationLayout.from_shapes({"image": image.shape, "vector": vector.shape})
    parts = layout.unflatten(layout.pool_pixels(np.concatenate([image.ravel(), vector])))
    assert parts["image"].shape == (33, 35, 2)
    assert_allclose(parts["image"][4, 9], image[:, 8:10, 18:20].mean((1, 2)))
    assert_array_equal(parts["vector"], vector)
