"""A new built-in task needs only its own module and one entry in `TASKS`."""

import sys

import pytest
from PIL import Image

import reticent
from reticent.config.run import RunConfig
from reticent.config.task_settings import AgentCountSettings
from reticent.config.tasks import TASKS, TaskSpec
from reticent.studies.estimate import estimate_run_seconds

TASK_SOURCE = '''
import jax
import jax.numpy as jnp

from reticent.graph import Graph
from reticent.tasks.base import AbstractTask, Discrete, Outcome, View
from reticent.tasks.render_layouts import make_graph_layout


class CopyNeighbor(AbstractTask):
    """Each agent on a ring predicts the bit of the previous agent."""

    actions = Discrete(2)
    horizon = 4

    def __init__(self, settings):
        self.graph = Graph.line(settings.agents, closed=True)

    def reset(self, key):
        return jax.random.bernoulli(key, shape=(self.graph.agent_count,))

    def observe(self, state):
        return View(state[:, None].astype(float))

    def step(self, state, action, key):
        return self.reset(key), Outcome((action == jnp.roll(state, 1)).astype(float))

    def make_render_layout(self, states):
        return make_graph_layout(self.graph, "red: bit 1", states)
'''
ONE_UPDATE = {"envs": 18, "rollout": 4, "steps": 72, "epochs": 1, "minibatches": 1}
SMALL_NETWORKS = {"hidden": 8, "critic_hidden": 8}


@pytest.fixture
def task_name(tmp_path, monkeypatch):
    """Register a network task that has no preset, and yield its name."""
    (tmp_path / "copy_neighbor.py").write_text(TASK_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    spec = TaskSpec("Copy a neighbor's bit.", "copy_neighbor:CopyNeighbor", AgentCountSettings, network=True)
    monkeypatch.setitem(TASKS, "copy-neighbor", spec)
    yield "copy-neighbor"
    sys.modules.pop("copy_neighbor", None)


def test_new_task_is_listed_checked_and_estimated(task_name):
    assert reticent.list()["tasks"][task_name]["summary"] == "Copy a neighbor's bit."
    assert reticent.check(task_name, agents=5)["agents"] == 5
    assert estimate_run_seconds(RunConfig.resolve({"task": task_name})) > 0


def test_new_task_trains_and_renders_with_default_method(task_name, tmp_path):
    settings = ONE_UPDATE | SMALL_NETWORKS | {"agents": 5, "episodes": 8}
    run = reticent.train(task_name, out=tmp_path / "run", progress=False, **settings)
    assert run.config.method == "dial-range"
    assert 0 <= run.summary["reward"] <= 5
    with Image.open(reticent.watch(run.path)["gif"]) as animation:
        assert animation.n_frames == 4
