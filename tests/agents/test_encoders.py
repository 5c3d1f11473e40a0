import equinox as eqx
import jax
import numpy as np
import pytest

from reticent.agents.encoders import convolve


@pytest.mark.parametrize("stride", [1, 2])
def test_convolution_equals_that_of_equinox(stride, rng):
    layer = eqx.nn.Conv2d(3, 4, 3, stride, 1, key=jax.random.key(0))
    image = rng.normal(size=(7, 6, 3)).astype(np.float32)
    expected = layer(image.transpose(2, 0, 1)).transpose(1, 2, 0)
    np.testing.assert_allclose(jax.jit(convolve)(layer, image), expected, atol=1e-5)
