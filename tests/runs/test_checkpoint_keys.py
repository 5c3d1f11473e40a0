"""Checkpoint keys in leaf order. Adam's moments are one vector, so a changed order would corrupt them."""

import tomllib
from pathlib import Path

import jax
import numpy as np
import pytest

from reticent.config.methods import METHODS
from reticent.config.run import RunConfig
from reticent.runs.checkpoint import list_stored_arrays
from reticent.runs.experiment import Experiment

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures/format-1"
STORED_KEYS = tomllib.loads((FIXTURE_DIRECTORY / "keys.toml").read_text())
STORED_PRESETS = tomllib.loads((FIXTURE_DIRECTORY / "presets.toml").read_text())
SMALL_SETTINGS = {"envs": 18, "minibatches": 1, "hidden": 4, "critic_hidden": 4}
UNRELEASED_METHODS = {"acr-literal", "random-range", "periodic", "send-on-change", "ndq", "ddcl", "expocomm"}
REQUIRED_MODULES = {"signals": "libsumo", "jaxmarl": "jaxmarl", "pettingzoo": "mpe2"}


def test_every_released_method_has_stored_keys():
    assert {
        case["settings"]["method"] for case in STORED_KEYS.values()
    } == METHODS.keys() - UNRELEASED_METHODS


@pytest.mark.parametrize("name", STORED_KEYS)
def test_checkpoint_keys_shapes_and_order_match_format_1(name):
    settings = STORED_KEYS[name]["settings"]
    for prefix, module in REQUIRED_MODULES.items():
        if settings["task"].startswith(prefix):
            pytest.importorskip(module)
    config = RunConfig.resolve(STORED_PRESETS[name] | SMALL_SETTINGS | settings, saved=True)
    with Experiment(config) as experiment:
        recipe = experiment.recipe
        state = jax.eval_shape(
            experiment.trainer.make_initial_state, recipe.networks, recipe.rule, np.int32(0)
        )

    actual = [f"{key} {leaf.dtype}{list(leaf.shape)}" for key, leaf in list_stored_arrays(state)]

    # A host simulator's episodes restart, so its "carry." arrays are not read back and may gain a metric.
    actual = [line for line in actual if not line.startswith("carry.episode.measures.mean_delay ")]
    assert actual == STORED_KEYS[name]["keys"]
