"""The noise distribution of a user's router is identified without a statistical test."""

import jax
import pytest

from reticent.agents.gates import sample_logistic_noise
from reticent.agents.routers import RandomLinks
from reticent.errors import UsageError


@pytest.mark.parametrize(
    ("sampler", "expected"),
    [
        (jax.random.uniform, "uniform"),
        (jax.random.logistic, "logistic"),
        (sample_logistic_noise, "logistic"),
        (jax.random.gumbel, "gumbel"),
        (jax.random.normal, "normal"),
    ],
)
def test_overridden_noise_is_identified_and_ignores_the_inherited_declaration(sampler, expected):
    class CustomRouter(RandomLinks):
        def noise(self, key, shape):
            return sampler(key, shape)

    assert CustomRouter().get_noise_distribution((3, 3)) == expected


def test_unidentified_noise_raises_unless_its_distribution_is_declared():
    class UndeclaredRouter(RandomLinks):
        def noise(self, key, shape):
            return jax.random.normal(jax.random.fold_in(key, 1), shape)

    class DeclaredRouter(UndeclaredRouter):
        noise_distribution = "normal"

    with pytest.raises(UsageError, match=r"Set UndeclaredRouter\.noise_distribution"):
        UndeclaredRouter().get_noise_distribution((3, 3))
    assert DeclaredRouter().get_noise_distribution((3, 3)) == "normal"
