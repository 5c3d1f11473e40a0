"""The published scenarios. Expected values come from the public files, and from standalone SUMO 1.28.0."""

import gzip
import json
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from fixtures.sumo_networks import make_env, needs_sumo, run_episode

import reticent
from reticent.tasks.signals.controllers import make_scripted_policies
from reticent.tasks.signals.grid import GridNetwork
from reticent.tasks.signals.task import SensorData, SignalState

pytestmark = needs_sumo
FLOW_PERIOD_COUNT = 12


def read_network_elements(file):
    """Return the tag and attributes of each element of the network in `file`, sorted."""
    root = ElementTree.parse(file).getroot()
    ignored_attributes = "contPos", "type"
    return sorted(
        (tag, sorted((name, value) for name, value in element.items() if name not in ignored_attributes))
        for tag in ("edge", "lane", "junction", "request", "connection")
        for element in root.iter(tag)
    )


def test_generated_grid_equals_published_grid(networks):
    grid = GridNetwork(5)
    expected = json.loads((networks / "grid.json").read_text())
    with gzip.open(networks / "grid.net.xml.gz") as published_file:
        assert read_network_elements(grid.write_net_file()) == read_network_elements(published_file)
    assert [(signal.id, list(signal.phases), signal.neighbors) for signal in grid.make_signals()] == [
        (agent["id"], agent["phases"], agent["neighbours"]) for agent in expected["agents"]
    ]
    padded_flows = [
        (edge_ids, list(rates) + [0] * (FLOW_PERIOD_COUNT - len(rates)))
        for edge_ids, rates in grid.make_flows()
    ]
    assert padded_flows == [
        ([flow["origin"], flow["destination"]], flow["veh_per_hour"]) for flow in expected["flows"]
    ]


@pytest.mark.parametrize(
    ("task_name", "controller", "expected_score", "expected_loaded_count"),
    [
        ("signals-grid", "max-pressure", -479, 3726),
        pytest.param("signals-monaco", "greedy", -438, 2464, marks=pytest.mark.slow),
    ],
)
def test_sumo_reproduces_reference_episode(
    task_name, controller, expected_score, expected_loaded_count, request
):
    files = {}
    if task_name == "signals-monaco":
        files["net"] = request.getfixturevalue("networks") / "monaco.net.xml.gz"
    env = make_env(task_name, simulator="sumo", **files)
    task = env.task
    policy = make_scripted_policies(task)[controller]
    step_count = 720
    total_reward = 0
    sensor_fields = env.pool.call("reset", {0: 10_000})[0]
    for _ in range(step_count):
        del sensor_fields["mean_delay"]
        states = SignalState(SensorData(**{name: np.array([value]) for name, value in sensor_fields.items()}))
        sensor_fields = env.pool.call("step", {0: policy(states)[0]})[0]
        halted_count = np.array(sensor_fields["halted_count"])[task.network.incoming_lanes]
        total_reward -= np.minimum(halted_count, task.control.max_halted_per_link).sum()
    env.close()
    assert round(total_reward / step_count) == expected_score
    assert sensor_fields["loaded_count"] == expected_loaded_count


def test_fast_simulator_matches_sumo_and_only_published_reward_favors_blockade(careful_compiler):
    results = reticent.scripts("signals-grid", episodes=4)["scripts"]
    fixed_time, blockade = results["fixed-time"], results["blockade"]
    assert (fixed_time["trips"], fixed_time["time_in_system"]) == pytest.approx((2381, 1188), rel=0.15)
    assert (blockade["published_reward"], blockade["time_in_system"]) == pytest.approx((-230, 2191), rel=0.02)
    assert max(results, key=lambda name: results[name]["published_reward"]) == "blockade"
    assert min(results, key=lambda name: results[name]["reward"]) == "blockade"


def test_monaco_graph_is_directed_as_published(networks):
    task = make_env("signals-monaco", net=networks / "monaco.net.xml.gz").task
    graph = task.graph
    receiver = task.signal_ids.index("10026")
    senders = graph.peer[receiver, graph.incoming_hops[receiver] == 1]
    assert {task.signal_ids[sender] for sender in senders} == {"9431", "9561", "cluster_9563_9597", "9531"}
    assert (graph.hops == 1).sum() == 61
    pair_count, unreachable_count = 756, 248
    assert (graph.expand_to_hops(30).hops > 0).sum() == pair_count - unreachable_count
    assert task.link_mask.sum() == 264
    assert task.phase_counts.max() == 6


@pytest.mark.parametrize("simulator", ["fast", "sumo"])
def test_new_york_has_published_dimensions_and_reward(networks, simulator):
    files = {"net": networks / "newyork167.net.xml.gz", "routes": networks / "newyork167.rou.xml.gz"}
    env = make_env("signals-newyork", simulator=simulator, reward="published", **files)
    task = env.task
    assert len(task.signal_ids) == 167
    assert task.link_mask.sum() == 1419
    assert (task.phase_counts == 4).sum() == 139
    assert task.horizon == 500
    states, outcomes = run_episode(env, make_scripted_policies(task)["fixed-time"], steps=10)
    halted_count = states.sensor_data.halted_count[-1, 0][task.network.incoming_lanes].sum()
    assert halted_count > 100
    assert outcomes.reward[-1].sum() == pytest.approx(-halted_count / 10_000)


def test_monaco_rejects_network_with_different_signals(networks, tmp_path):
    net_xml = gzip.decompress((networks / "monaco.net.xml.gz").read_bytes())
    net_path = tmp_path / "renamed.net.xml"
    net_path.write_bytes(re.sub(rb'(Logic id|tl)="10026"', rb'\1="x"', net_xml))
    with pytest.raises(reticent.UsageError, match="junction 10026 should have a signal with 14 links"):
        reticent.check("signals-monaco", net=net_path)
