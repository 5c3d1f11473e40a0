"""Input files on Ray nodes. The nodes' answers are mocked, so no cluster starts."""

import pytest

import reticent
from reticent.config.run import RunConfig

ray_inputs = pytest.importorskip("reticent.studies.ray_inputs", exc_type=ModuleNotFoundError)


@pytest.mark.parametrize("setting_name", ["net", "routes", "start_from"])
@pytest.mark.parametrize("problem", ["missing", "different"])
def test_missing_or_different_input_is_refused_with_its_node(setting_name, problem, tmp_path, monkeypatch):
    paths = {"net": "a.net.xml", "routes": "a.rou.xml", "start_from": "checkpoint.safetensors"}
    for file_name in paths.values():
        (tmp_path / file_name).write_text("<a/>")
    settings = {name: tmp_path / file_name for name, file_name in paths.items()} | {"start_from": tmp_path}
    config = RunConfig.resolve({"task": "signals", **settings})

    def compute_digests_on_nodes(inputs):
        complete_digests = ray_inputs.compute_digests(inputs)
        path = tmp_path / paths[setting_name]
        path.unlink()
        if problem == "different":
            path.write_text("<b/>")
        return [("first", complete_digests), ("second", ray_inputs.compute_digests(inputs))]

    monkeypatch.setattr(ray_inputs, "_compute_digests_on_nodes", compute_digests_on_nodes)
    with pytest.raises(reticent.UsageError, match=f"{setting_name}=.* {problem} on the Ray node second"):
        ray_inputs.require_inputs_on_nodes([config])
