import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.spatial.distance import cdist

from reticent import UsageError
from reticent.config.run import RunConfig
from reticent.config.task_settings import SwarmSettings
from reticent.neighbors import MovingGraph, NeighborTable
from reticent.runs.experiment import Experiment
from reticent.tasks.swarm import Swarm

AGENT_COUNT, EXTENT = 40, 10.0


def follow_random_walk(rng, slot_count, step_count=6):
    """Yield the previous table, the new one and the positions, at each step."""
    update = jax.jit(lambda table, positions: table.update(positions, 2.0, EXTENT))
    table, positions = NeighborTable.create(AGENT_COUNT, slot_count), rng.uniform(0, EXTENT, (AGENT_COUNT, 2))
    for _ in range(step_count):
        positions = (positions + rng.normal(0, 0.4, positions.shape)).clip(0, EXTENT)
        previous, table = table, jax.device_get(update(table, positions))
        yield jax.device_get(previous), table, positions


def to_adjacency(table):
    adjacency = np.zeros((AGENT_COUNT, AGENT_COUNT), int)
    np.add.at(adjacency, (np.arange(AGENT_COUNT)[:, None], table.peer), table.is_occupied)
    return adjacency


def test_table_has_exactly_the_pairs_in_range_and_peers_keep_their_slots(rng):
    for previous, table, positions in follow_random_walk(rng, slot_count=16):
        distances = cdist(positions, positions)
        assert_array_equal(to_adjacency(table), (distances <= 2) & ~np.eye(AGENT_COUNT, dtype=bool))
        is_kept = previous.is_occupied & (np.take_along_axis(distances, previous.peer, 1) <= 2)
        assert_array_equal(table.peer[is_kept], previous.peer[is_kept])
        assert_array_equal(table.is_new, ~is_kept)


def test_overfull_table_stays_symmetric_and_gathers_the_reverse_edges(rng):
    for _, table, _ in follow_random_walk(rng, slot_count=3):
        adjacency = to_adjacency(table)
        assert_array_equal(adjacency, adjacency.T)
        assert adjacency.max() == 1
        graph = MovingGraph.create(AGENT_COUNT, 3).with_neighbors(
            jax.tree.map(lambda leaf: leaf[None], table)
        )
        agent = np.arange(AGENT_COUNT)[:, None]
        edge_ids = jnp.asarray(100 * agent + table.peer)[None]
        assert_array_equal(graph.gather_reverse_edges(edge_ids)[0], 100 * table.peer + agent)


def test_swarm_rewards_match_the_optima_with_and_without_messages(careful_compiler):
    task = Swarm(SwarmSettings(64))

    def play_step(key):
        state = task.reset(key)
        measured = task.observe(state).observation
        heard = (measured[state.neighbors.peer] * state.neighbors.is_occupied[..., None]).sum(1)
        return [
            task.step(state, inputs.argmax(-1), key)[1].measures for inputs in (measured, measured + heard)
        ]

    silent, informed = jax.tree.map(
        lambda values: float(values.mean()),
        jax.jit(jax.vmap(play_step))(jax.random.split(jax.random.key(0), 1000)),
    )
    assert silent["accuracy"] == pytest.approx(0.4, abs=0.03)
    assert informed["accuracy"] == pytest.approx(0.25 + 0.75 * informed["informed"], abs=0.01)
    assert informed["accuracy"] > 0.75


@pytest.mark.parametrize(
    "settings", [{"method": "acr"}, {"method": "commformer"}, {"method": "i2c"}, {"credit": "neighbourhood"}]
)
def test_parts_that_need_fixed_neighbors_are_refused(settings):
    with pytest.raises(UsageError, match="change"):
        Experiment(RunConfig.resolve({"task": "swarm"} | settings))
