import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from reticent.config.task_settings import PredatorPreySettings
from reticent.tasks.predator_prey import PredatorPrey, PredatorPreyState

UP, RIGHT, DOWN, LEFT, STAY = range(5)


def make_state(positions, prey):
    return PredatorPreyState(jnp.array(positions), jnp.array(prey), jnp.int32(0))


@pytest.mark.parametrize(("difficulty", "floor"), [("easy", 4.67), ("medium", 10.36), ("hard", 23.11)])
def test_starts_are_distinct_and_uniform_and_give_the_known_floor(difficulty, floor):
    task = PredatorPrey(PredatorPreySettings(difficulty))
    states = jax.jit(jax.vmap(task.reset))(jax.random.split(jax.random.key(0), 20_000))
    cells = np.hstack([states.position, states.prey[:, None]]) @ [task.side, 1]
    assert np.diff(np.sort(cells)).min() > 0
    assert (cells.min(), cells.max()) == (0, task.side**2 - 1)
    assert_allclose(cells.mean(0), (task.side**2 - 1) / 2, rtol=0.015)
    distances = abs(states.position - states.prey[:, None]).sum(-1)
    assert distances.max(-1).mean() == pytest.approx(floor, rel=0.01)


def test_walls_stop_hunters_and_the_prey_freezes_them():
    task = PredatorPrey(PredatorPreySettings("easy"))
    state = make_state([[0, 0], [0, 1], [1, 1]], prey=[0, 1])
    state, outcome = task.step(state, jnp.array([LEFT, DOWN, UP]), None)
    assert_array_equal(state.position, [[0, 0], [0, 1], [0, 1]])
    assert_allclose(outcome.reward, [-0.05, 0, 0])
    assert not outcome.ended
    _, outcome = task.step(state, jnp.array([RIGHT, STAY, STAY]), None)
    assert outcome.ended and outcome.measures == {"success": True, "steps_taken": 2}


def test_hunter_observes_only_the_adjacent_cells():
    task = PredatorPrey(PredatorPreySettings("medium"))
    view = task.observe(make_state([[0, 3], [1, 4], [1, 4], [9, 9], [2, 3]], prey=[1, 2]))
    rows, columns, prey, hunters = np.split(view.observation[0], [10, 20, 29])
    assert (rows.argmax(), columns.argmax()) == (0, 3)
    assert_array_equal(prey.reshape(3, 3), [[0, 0, 0], [0, 0, 0], [1, 0, 0]])
    assert_array_equal(hunters.reshape(3, 3), [[0, 0, 0], [0, 1, 0], [0, 0, 2]])
    assert not view.observation[3, 20:29].any()
