"""Validation of the traffic signal tasks' settings. It needs neither SUMO nor any file."""

import pytest

import reticent
from reticent.config.run import RunConfig


@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        ("signals-grid", {"agents": 30}, "a square, such as 25 or 36"),
        ("signals-newyork", {"agents": 200}, "436 or 167"),
        ("signals", {"net": "city.net.xml"}, "--routes"),
        ("signals", {"net": 3}, "net must be a path"),
        ("signals", {"net": "a.sumocfg", "yellow": 10}, r"yellow \(10\) must be shorter"),
        ("vote", {"simulator": "sumo"}, "vote has no setting 'simulator'"),
    ],
)
def test_train_rejects_invalid_settings_before_reading_files(task, settings, message):
    with pytest.raises(reticent.UsageError, match=message):
        reticent.train(task, **settings)


def test_config_stores_absolute_file_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = RunConfig.for_task("signals", {"net": "a.net.xml", "routes": "b.xml, c.xml"}).task_settings
    assert settings.net == f"{tmp_path}/a.net.xml"
    assert settings.routes == f"{tmp_path}/b.xml,{tmp_path}/c.xml"
