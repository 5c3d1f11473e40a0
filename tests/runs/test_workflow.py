"""Tasks that are Python objects, callbacks, trajectories, task variants, and extending a run."""

import runpy
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fixtures.docs import ROOT
from PIL import Image

import reticent
from reticent import UsageError, objects
from reticent.cli.main import main
from reticent.config.array_args import decode_arrays
from reticent.config.run import RunConfig
from reticent.runs.detection import detect_task_settings
from reticent.runs.experiment import Experiment

SMALL = {
    "envs": 16,
    "rollout": 5,
    "minibatches": 1,
    "hidden": 8,
    "critic_hidden": 8,
    "episodes": 8,
    "progress": False,
}
Treasure = runpy.run_path(str(ROOT / "examples" / "treasure.py"))["Treasure"]


def list_files(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file() and file.name != ".lock"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run of a class that no file defines, which a callback has stopped once."""
    rows, path = [], tmp_path_factory.mktemp("runs") / "treasure"

    def stop_after_two_updates(run, metrics):
        rows.append(metrics)
        return len(rows) != 2

    settings = SMALL | {"args": {"value": np.float32([1, 3])}, "steps": 240, "max_steps": 240, "loss": 0.3}
    stopped = reticent.train(Treasure, "random", out=path, callbacks=stop_after_two_updates, **settings)
    assert stopped.read_snapshot().status.trained_steps == 160 and not stopped.directory.summary.exists()
    finished = reticent.resume(path, callbacks=[stop_after_two_updates], progress=False)
    assert [row["steps"] for row in rows] == [80, 160, 240]
    return finished


def test_trajectories_sum_to_the_evaluation(run, tmp_path):
    reticent.trajectories(run.path, episodes=8, out=tmp_path / "episodes.npz")
    arrays = np.load(tmp_path / "episodes.npz")
    assert arrays["observations/map"].shape == (8, 5, 2, 5, 5, 2)
    assert arrays["rewards"].sum() / 8 == run.summary["return"]
    assert arrays["links_0"].sum() / 8 == run.summary["sent"] > 0
    assert set(arrays["rewards"][..., 1].ravel()) <= {0, 3}
    assert arrays["truncated"][:, -1].all() and arrays["valid"].all()


def test_run_opens_in_another_process_only_with_its_task(run, monkeypatch):
    monkeypatch.setattr(objects, "_entries", {})
    with pytest.raises(UsageError, match=r"Treasure was a Python object.*load\(directory, task="):
        reticent.load(run.path).evaluate()
    reopened = reticent.load(run.path, task=Treasure)
    assert reopened.evaluate()["return"] == run.summary["return"]
    assert reopened._repr_png_().startswith(b"\x89PNG")


def test_other_arguments_and_graph_are_evaluated(run):
    result = run.evaluate(args={"value": 0}, graph=[[0.0, 1.0], [0.0, 0.0]], budget=1, episodes=64)
    assert (result["return"], result["sent"]) == (0, 5) and result["success"] > 0
    assert list(result["task_variant"]) == ["args", "graph"]


def test_render_hook_draws_the_animation(run, tmp_path):
    reticent.watch(run.path, out=tmp_path / "episode.gif")
    frame = Image.open(tmp_path / "episode.gif").convert("RGB")
    assert frame.size == (480, 540)
    np.testing.assert_allclose(frame.getpixel((216, 270)), (31, 95, 168), atol=12)  # Agent 0, in the center.


def test_onnx_export_of_a_cnn_acts_as_the_policy(run, tmp_path, rng):
    onnxruntime = pytest.importorskip("onnxruntime")
    manifest, agent = reticent.export(run.path, out=tmp_path), run.agent(0)
    assert manifest["values"]["observation"]["parts"][0] == {"name": "map", "shape": [5, 5, 2]}
    values = {
        name: rng.random(value["shape"]).astype(value["dtype"]) for name, value in manifest["values"].items()
    }
    for call in manifest["calls"]:
        session = onnxruntime.InferenceSession(tmp_path / call["file"])
        actual = session.run(call["outputs"], {name: values[name] for name in call["inputs"]})
        np.testing.assert_allclose(
            np.hstack([*map(np.ravel, actual)]),
            np.hstack([*map(np.ravel, agent(call["name"], values).values())]),
            atol=1e-5,
        )


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["resume", "--steps", "100"], "steps must be above the 240"),
        (["resume", "--steps", "many"], "steps must be an integer"),
        (["trajectories", "--episodes", "0"], "episodes must be an integer"),
        (["trajectories", "--episodes", "1e6"], "the limit is 2 GiB"),
        (["trajectories", "--out", "/no/such/file.npz"], "there is no directory /no/such"),
        (["evaluate", "--agents", "3"], "has no setting 'agents'"),
        (["evaluate", "--args", "size=3"], "unexpected keyword argument 'size'"),
    ],
)
def test_wrong_call_gives_one_message_and_changes_nothing(run, arguments, expected, capsys):
    files = list_files(run.path)
    assert main([arguments[0], str(run.path), *arguments[1:]]) == 2
    assert expected in capsys.readouterr().err
    assert list_files(run.path) == files


def test_extension_keeps_the_curves_and_the_earlier_result(run, tmp_path):
    run.path.copy(path := tmp_path / "run")
    extended = reticent.resume(path, steps=400, progress=False)
    assert extended.metrics["steps"].tolist() == [80, 160, 240, 320, 400]
    np.testing.assert_array_equal(extended.metrics["kl"][:3], run.metrics["kl"])
    assert extended.summary["steps"] == 400
    assert list_files(path / "steps-240") == {
        path / "steps-240" / file.name: content for file, content in list_files(run.path).items()
    }


def test_instance_and_factory_are_accepted_and_arrays_survive_the_config():
    array = np.arange(6, dtype=np.int16).reshape(2, 3)
    assert reticent.check(Treasure(np.ones(2)))["observations"] == 51
    config = RunConfig.for_task(lambda value: Treasure(), {"args": {"value": array}})
    decoded = decode_arrays(config.task_settings.args)["value"]
    assert decoded.dtype == array.dtype and (decoded == array).all()
    with pytest.raises(UsageError, match="the task is an instance"):
        reticent.check(Treasure(), args={"value": 2})


def test_pettingzoo_factory_with_images_runs_in_workers():
    pursuit = pytest.importorskip("pettingzoo.sisl.pursuit.pursuit")
    config = RunConfig.resolve(
        {"task": lambda: pursuit.parallel_env(max_cycles=3, n_pursuers=2, n_evaders=2)}
    )
    with Experiment(detect_task_settings(config)) as experiment:
        assert [part.shape for part in experiment.recipe.networks.policy.encoder.layout.parts] == [(7, 7, 3)]


class MapEncoder(eqx.Module):
    network: eqx.nn.MLP

    def __init__(self, shapes, key):
        self.network = eqx.nn.MLP(shapes["map"][-1], 3, 4, 1, key=key)

    def __call__(self, observation):
        return self.network(observation["map"][0, 0])


def test_own_encoder_receives_the_parts(monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "MapEncoder", MapEncoder, raising=False)
    config = RunConfig.resolve({"task": Treasure, "method": "silent", "encoder": "__main__:MapEncoder"})
    encoder = Experiment(config).recipe.networks.policy.encoder
    is_used = jax.jit(jax.jacobian(encoder))(jnp.ones(51)).any(0)
    assert np.flatnonzero(is_used).tolist() == [0, 1]


def test_own_method_gets_settings_a_frontier_and_a_log_in_wandb(tmp_path, monkeypatch):
    pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    method = f"{ROOT}/examples/loudest.py:loudest"
    with pytest.raises(UsageError, match="Did you mean 'sharpness'"):
        RunConfig.resolve({"task": "vote", "method": method, "method_args": {"sharpnes": 1}})
    with pytest.raises(UsageError, match=r"declare_method\(range="):
        RunConfig.resolve({"task": "vote", "method": method, "range": 2})
    settings = SMALL | {"method_args": {"sharpness": 3}, "steps": 160, "wandb": True, "agents": 3}
    run = reticent.train("vote", method, out=tmp_path / "run", **settings)
    assert run.policy.exchanges[0].router.sharpness == 3
    for point in run.saved_frontier["points"]:
        assert point["usage"] == pytest.approx(point["budget"], abs=0.05)
    [log] = (run.path / "wandb").glob("offline-run-*/*.wandb")
    assert b"evaluation/usage" in log.read_bytes() and b"actor_loss" in log.read_bytes()
    assert str(ROOT).encode() not in log.read_bytes()
    with pytest.raises(UsageError, match="do not fit this variant"):
        reticent.evaluate(run.path, agents=5)


def test_own_method_can_declare_a_range(monkeypatch):
    from reticent import parts
    from reticent.methods.range_baselines import FixedRangeRouter

    @parts.declare_method(range=3)
    def listen(kit, settings):
        exchange = kit.make_range_exchange(FixedRangeRouter(settings.range), settings.range, settings)
        return parts.Recipe(kit.networks(kit.policy(exchange)))

    monkeypatch.setattr(sys.modules["__main__"], "listen", listen, raising=False)
    experiment = Experiment(RunConfig.resolve({"task": "ring", "method": "__main__:listen", "range": 2}))
    assert experiment.recipe.networks.policy.exchanges[0].channel.graph.slot_count == 4


@pytest.mark.slow
def test_notebook_runs(tmp_path):
    nbclient = pytest.importorskip("nbclient")
    notebook = pytest.importorskip("nbformat").read(ROOT / "examples" / "tour.ipynb", 4)
    nbclient.execute(notebook, cwd=tmp_path)
    assert any(
        "image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])
    )
