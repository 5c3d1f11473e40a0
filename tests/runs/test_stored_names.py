"""The translation of field names into the checkpoint keys of format 1."""

import equinox as eqx
import jax
import numpy as np

from reticent.agents import normalization
from reticent.runs.stored_names import get_stored_key


class RunningMeanStd(eqx.Module):
    """A user's class with the name, and a field name, of a built-in class."""

    count: np.ndarray
    nested: normalization.RunningMeanStd | None = None


class CustomRunningMeanStd(normalization.RunningMeanStd):
    """A user's subclass of a built-in class."""


def list_keys(tree):
    return [get_stored_key(tree, path) for path, _ in jax.tree.leaves_with_path(tree)]


def make_stats(stats_class):
    return stats_class(mean=np.zeros(1), variance=np.ones(1), count=np.zeros(()))


def test_built_in_fields_are_translated_inside_containers():
    tree = {"count": [make_stats(normalization.RunningMeanStd)]}
    assert set(list_keys(tree)) == {"count.0.mean", "count.0.variance", "count.0.weight"}


def test_user_class_with_a_built_in_name_keeps_its_field_names():
    assert list_keys(RunningMeanStd(np.zeros(()))) == ["count"]


def test_built_in_class_inside_a_user_class_is_translated():
    keys = list_keys(RunningMeanStd(np.zeros(()), make_stats(normalization.RunningMeanStd)))
    assert set(keys) == {"count", "nested.mean", "nested.variance", "nested.weight"}


def test_user_subclass_inherits_the_stored_names():
    assert set(list_keys(make_stats(CustomRunningMeanStd))) == {"mean", "variance", "weight"}
