"""The render layouts of the built-in tasks, and the GIF of an episode."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from fixtures.sumo_networks import SELF_CONTAINED_TASKS
from PIL import Image

import reticent
from reticent.config.tasks import TASKS
from reticent.tasks.render_layouts import make_graph_layout

FINISHED_RUN = Path(__file__).parents[1] / "fixtures" / "format-1" / "finished" / "cobe"


@pytest.mark.parametrize("task_name", SELF_CONTAINED_TASKS)
def test_render_layout_gives_each_agent_a_distinct_position_inside_the_frame(task_name):
    task = TASKS[task_name].import_builder()(TASKS[task_name].settings())
    states = jax.device_get(jax.jit(jax.vmap(task.reset))(jax.random.split(jax.random.key(0), 2)))
    layout = task.make_render_layout(states) or make_graph_layout(task.graph)
    positions = layout.positions[0]
    if "junction" in task_name:
        positions = positions[states.alive[0]]
    assert layout.positions.shape[1:] == (task.graph.agent_count, 2)
    assert ((positions > 0) & (positions < [1, layout.height])).all()
    assert len(np.unique(positions.round(3), axis=0)) == len(positions)


def test_watch_writes_one_frame_per_step_and_rejects_an_existing_output_file(tmp_path):
    run_path = shutil.copytree(FINISHED_RUN, tmp_path / "run")
    result = reticent.watch(run_path, seed=3)
    assert result["gif"] == str(run_path / "episode-seed-3.gif")
    assert Image.open(result["gif"]).n_frames == 10
    with pytest.raises(reticent.UsageError, match=r"exists already|already exists"):
        reticent.watch(run_path, out=run_path / "curves.png")
