"""Message aggregators and their gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fixtures.tasks import assert_trees_close
from pytest import approx

from reticent.agents.layers import Linear
from reticent.agents.messages import AttentionAggregator, MeanAggregator
from reticent.channel.messages import Messages

ATTENTION = AttentionAggregator(Linear(np.ones((1, 1)), np.zeros(1)))


def test_mean_and_attention_match_known_values():
    """The keys are ln 2, 0 and 9, and the values 4, 8 and 100. The third link is closed."""
    inbox = Messages(jnp.array([[np.log(2), 4], [0, 8], [9, 100]]), jnp.array([1.0, 1, 0]))
    assert MeanAggregator()(None, inbox)[1] == approx(6)
    assert ATTENTION(jnp.ones(1), inbox).item() == approx((2 * 4 + 8) / (2 + 1 + 1))


@pytest.mark.parametrize("mask_value", [0.0, 1.0])
@pytest.mark.parametrize("aggregator", [MeanAggregator(), ATTENTION])
def test_gradients_are_finite_for_empty_inboxes_and_large_logits(aggregator, mask_value):
    inbox = Messages(jnp.array([[500.0, 1], [-500, 2]]), jnp.full(2, mask_value))
    value, gradient = jax.value_and_grad(lambda inbox: aggregator(jnp.ones(1), inbox).sum())(inbox)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((value, gradient)))
    if mask_value == 0:
        assert value == 0


@pytest.mark.parametrize("receiver_count", [1, 3], ids=["broadcast", "addressed"])
def test_mean_aggregator_and_its_gradient_match_autodiff(receiver_count, rng):
    payload = jnp.array(rng.normal(size=(2, receiver_count, 3, 4)), float)
    mask = jnp.array(rng.uniform(0.5, 1, (2, 3, 3)), float)

    def compute_loss(payload, mask):
        return jnp.sin(MeanAggregator()(None, Messages(payload, mask))).sum()

    def compute_reference_loss(payload, mask):
        return jnp.sin((payload * mask[..., None]).sum(-2) / mask.sum(-1, keepdims=True)).sum()

    expected = jax.value_and_grad(compute_reference_loss, (0, 1))(payload, mask)
    assert_trees_close(jax.value_and_grad(compute_loss, (0, 1))(payload, mask), expected, 1e-5)
