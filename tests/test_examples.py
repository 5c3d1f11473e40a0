import json
import subprocess
import sys
from pathlib import Path

import pytest

import reticent

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(scope="module")
def junction(tmp_path_factory):
    small = {"envs": 16, "minibatches": 2, "hidden": 8, "steps": 1, "episodes": 200, "budget": 0.5}
    return reticent.train("junction", "random", out=tmp_path_factory.mktemp("run"), progress=False, **small)


def test_fleet_of_exported_agents_matches_the_batched_policy(junction):
    pytest.importorskip("jax2onnx")
    pytest.importorskip("pettingzoo")
    result = json.loads(subprocess.check_output([sys.executable, EXAMPLES / "fleet.py", junction.path]))
    assert result["same_actions"] == result["actions"] > 1000
    assert result["sent"] == result["metered"] > 1000
    assert result["payload_bytes"] == result["metered_bytes"]


@pytest.mark.slow
def test_fleet_carries_the_metered_bytes_of_a_radio(tmp_path):
    pytest.importorskip("jax2onnx")
    pytest.importorskip("pettingzoo")
    settings = {
        "envs": 16,
        "minibatches": 2,
        "hidden": 8,
        "steps": 1,
        "episodes": 8,
        "message": 5,
        "precision": 3,
    }
    reticent.train("junction", "random", out=tmp_path, progress=False, channel="radio", **settings)
    result = json.loads(subprocess.check_output([sys.executable, EXAMPLES / "fleet.py", tmp_path]))
    assert result["same_actions"] == result["actions"] > 1000
    assert result["payload_bytes"] == 2 * result["frames"] > 1000
    assert result["metered_bytes"] == result["payload_bytes"] + 80 * result["frames"]


def test_message_counts_are_consistent_under_loss_and_a_cap(junction):
    lossy = junction.evaluate(loss=0.25, burst=3, cap=2)
    assert lossy["dropped"] == pytest.approx(0.25 * lossy["sent"], rel=0.05)
    assert lossy["bits"] <= 2 * 32 * 32 < junction.summary["bits"]
    assert lossy["withheld"] > 0 == junction.summary["withheld"] == junction.summary["dropped"]


def test_heatmap_sums_to_the_crash_count_and_random_links_are_uniform(junction):
    behavior = json.loads(junction.directory.behavior.read_bytes())
    assert sum(map(sum, behavior["marks"])) == pytest.approx(40 * junction.summary["crashes"], rel=0.01)
    assert behavior["usage_by_hops"] == pytest.approx([0.5] * 7, abs=0.03)
    assert behavior["usage_by_pair"][0] == [None, *[pytest.approx(0.5, abs=0.03)] * 9]


def test_example_study_plans_twelve_runs(tmp_path):
    assert reticent.study(EXAMPLES / "study.toml", out=tmp_path, dry_run=True, progress=False)["runs"] == 12
