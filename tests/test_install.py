"""The README's first command from a fresh install. These tests need a package index, and minutes."""

import json
import os
import subprocess
import sys

import pytest
from fixtures.docs import ROOT

pytestmark = pytest.mark.slow
OLDEST_JAX = "0.11.2"
CLEAN_ENVIRONMENT = {
    name: value for name, value in os.environ.items() if not name.startswith(("JAX", "XLA", "PYTHON"))
}


@pytest.mark.parametrize(("source", "jax"), [("wheel", f"jax=={OLDEST_JAX}"), ("git", "jax")])
def test_install_keeps_the_jax_version_and_runs_the_quick_start(source, jax, tmp_path):
    def run(program, *arguments, code=0):
        command = [tmp_path / "venv" / "bin" / program, *arguments]
        process = subprocess.run(command, cwd=tmp_path, env=CLEAN_ENVIRONMENT, capture_output=True, text=True)
        assert process.returncode == code, process.stderr
        return process

    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    run("pip", "install", jax)
    before = run("pip", "freeze").stdout.splitlines()
    if source == "wheel":
        run("pip", "wheel", "--no-deps", ROOT)
    run("pip", "install", *(tmp_path.glob("*.whl") if source == "wheel" else [f"git+{ROOT.as_uri()}"]))
    assert set(before) <= set(run("pip", "freeze").stdout.splitlines())
    assert list(tmp_path.glob("venv/lib/*/site-packages/reticent/py.typed"))

    assert " x cpu" in run("reticent", "train", "junction").stderr
    [run_directory] = (tmp_path / "runs").iterdir()
    # Random links give under 0.1.
    assert (
        json.loads(run("reticent", "evaluate", run_directory, "--budget=0.25", "--json").stdout)["success"]
        > 0.9
    )
    assert "onnx" in run("reticent", "export", run_directory, code=2).stderr
