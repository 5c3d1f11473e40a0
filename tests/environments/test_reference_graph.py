"""Credit weights and the denominator of usage depend on the task alone, not on the method's routing table."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from reticent.config.run import RunConfig
from reticent.runs.experiment import Experiment


def make_experiment(task, method, **settings):
    sizes = {"envs": 16, "minibatches": 1, "hidden": 2, "critic_hidden": 2}
    return Experiment(RunConfig.resolve({"task": task, "method": method} | sizes | settings))


def get_credit_hops(experiment):
    """Return the matrix of distances that credit is discounted by. It is 0 where there is no credit."""
    graph = experiment.trainer.credit_graph
    hops = np.zeros((graph.agent_count, graph.agent_count))
    np.add.at(hops, (np.arange(graph.agent_count)[:, None], graph.peer), graph.hops)
    return hops


@pytest.mark.parametrize(
    ("method", "settings"), [("silent", {}), ("dppo", {}), ("dppo", {"range": 0}), ("acr", {"range": 2})]
)
def test_credit_on_a_platoon_reaches_every_car_at_its_distance(method, settings):
    car_index = np.arange(5)
    hops = get_credit_hops(make_experiment("catchup", method, agents=5, **settings))
    assert_allclose(hops, abs(car_index[:, None] - car_index))


@pytest.mark.parametrize("method", ["silent", "cppo"])
def test_credit_among_moving_agents_follows_the_complete_graph(method):
    hops = get_credit_hops(make_experiment("navigation", method, credit="neighbourhood"))
    assert_allclose(hops, 1 - np.eye(len(hops)))


def test_learner_version_1_keeps_credit_on_the_routing_table():
    hops = get_credit_hops(make_experiment("catchup", "silent", agents=3, learner_version=1))
    assert_allclose(hops, [[0, 1, 0], [1, 0, 1], [0, 1, 0]])


@pytest.mark.parametrize(
    ("method", "settings", "expected_messages"),
    [("broadcast", {}, 8), ("fixed-range", {"range": 1}, 8), ("cppo", {"range": 2}, 14)],
)
def test_usage_divides_by_the_edges_of_the_task(method, settings, expected_messages):
    """A line of 5 cars has 8 directed edges, and 6 more ordered pairs that are 2 hops apart."""
    trainer = make_experiment("catchup", method, agents=5, rollout=1, **settings).trainer
    step_stats = jax.jit(lambda state: trainer.collect_rollout(state, 1.0)[1].step_stats)(trainer.init())
    messages, edge_count = step_stats.usage_ratio
    assert_allclose(messages, expected_messages)
    assert_allclose(edge_count, 8)
