"""A new built-in method takes one module and one registry entry."""

import reticent
from reticent.config.method_settings import ReaderChoice
from reticent.config.methods import METHODS, MethodSpec

MODULE_SOURCE = '''
import jax.numpy as jnp

from reticent.agents.routers import AbstractRouter, Route
from reticent.learning.recipe import Recipe


class FirstPeerRouter(AbstractRouter):
    """Opens each agent's first active edge."""

    def route(self, features, ports, cue, noise, draw):
        edge_mask = (ports.live & (jnp.cumsum(ports.live, -1) == 1)).astype(float)
        return Route(edge_mask, edge_mask)


def build_first_peer(kit, settings):
    return Recipe(kit.networks(kit.policy(kit.exchange(FirstPeerRouter(), settings, settings.reader))))
'''


def test_new_method_is_listed_trained_and_evaluated(tmp_path, monkeypatch):
    (tmp_path / "first_peer.py").write_text(MODULE_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    spec = MethodSpec("Each agent sends to one peer.", "first_peer:build_first_peer", ReaderChoice)
    monkeypatch.setitem(METHODS, "first-peer", spec)

    assert reticent.list()["methods"]["first-peer"]["summary"] == spec.summary

    settings = {"agents": 5, "envs": 4, "rollout": 2, "steps": 8, "minibatches": 1, "episodes": 4}
    run = reticent.train("vote", "first-peer", out=tmp_path / "run", progress=False, **settings)
    assert run.summary["usage"] == 1 / 4
    assert reticent.evaluate(run.path)["usage"] == 1 / 4
