"""Records, grouping of runs, the report directory, and the table formats."""

import csv
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from PIL import Image

import reticent
from reticent.estimates import Estimate
from reticent.reports import tables
from reticent.reports.record import read_run_record

FINISHED_RUN = Path(__file__).parents[1] / "fixtures" / "format-1" / "finished" / "cobe"
PUBLISHED_RESULTS = Path(__file__).parents[2] / "results"
NAMES_WITH_MARKUP = "<script>alert(1)<", "=1+1", r"$\bad$ & _x|"


def copy_finished_run(path, seed, reward, **settings):
    """Copy the stored run to `path`, with another `seed`, `reward` and `settings`."""
    shutil.copytree(FINISHED_RUN, path)
    config_text = (path / "config.toml").read_text()
    for name, value in (settings | {"seed": seed}).items():
        config_text = re.sub(rf"(?m)^{name} = .*", f"{name} = {value}", config_text)
    (path / "config.toml").write_text(config_text)
    summary = json.loads((path / "summary.json").read_text())
    (path / "summary.json").write_text(json.dumps(summary | {"reward": reward}))


@pytest.fixture(scope="module")
def report_result(tmp_path_factory):
    """The result of `reticent.report` on two groups of three seeds, a duplicate and an unfinished run."""
    directory = tmp_path_factory.mktemp("runs")
    for seed, name in enumerate(NAMES_WITH_MARKUP):
        copy_finished_run(directory / name, seed, 1.0 + seed)
        copy_finished_run(directory / f"other {seed}", seed, 2.0, clip=0.5)
    copy_finished_run(directory / "duplicate", 0, 1.0)
    copy_finished_run(directory / "unfinished", 7, 1.0)
    (directory / "unfinished" / "summary.json").unlink()
    return reticent.report(directory)


@pytest.fixture(scope="module")
def report_directory(report_result):
    return Path(report_result["report"]).parent


def test_published_records_round_trip_to_identical_json():
    paths = sorted(PUBLISHED_RESULTS.glob("*/records/*.json"))
    assert paths
    for path in paths:
        assert json.dumps(read_run_record(path).to_dict()) == json.dumps(json.loads(path.read_text())), path


def test_report_groups_runs_by_settings_and_excludes_duplicate_seeds(report_result):
    rows = {
        row["method"].split()[-1]: (row["seeds"], row["reward"], row["reward_interval"])
        for row in report_result["rows"]
    }
    # The standard error is 1 / sqrt(3), and the t quantile for 2 degrees of freedom is 4.303.
    assert rows == {"clip=0.2": (3, 2, pytest.approx([-0.484, 4.484], abs=1e-3)), "clip=0.5": (3, 2, [2, 2])}
    assert report_result["improvement"][0]["probability"] == 0.5
    assert report_result["left_out"].keys() == {"duplicate", "unfinished"}


def test_report_page_is_self_contained_and_every_format_escapes_run_names(report_directory):
    page = (report_directory / "index.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;alert(1)" in page
    assert not re.search(r'(src|href)="(?!data:|#)', page)
    with (report_directory / "runs.csv").open(encoding="utf-8-sig") as file:
        run_names = {row["run"] for row in csv.DictReader(file)}
    assert run_names >= {"'=1+1", NAMES_WITH_MARKUP[0], NAMES_WITH_MARKUP[2]}
    assert r"\$\textbackslash{}bad\$ \& \_x\textbar{}" in (report_directory / "runs.tex").read_text()
    assert r"| \$\\bad\$ \& \_x\| |" in (report_directory / "runs.md").read_text()
    assert Image.open(report_directory / "1-vote-charts.png").width > 1000
    assert (report_directory / "1-vote-charts.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.skipif(not shutil.which("chromium"), reason="requires Chromium")
def test_browser_renders_run_names_as_text(report_directory, tmp_path):
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--dump-dom",
        f"--user-data-dir={tmp_path}",
    ]
    if os.geteuid() == 0:
        flags.append("--no-sandbox")
    command = ["chromium", *flags, (report_directory / "index.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    assert "<td>&lt;script&gt;alert(1)&lt;</td>" in dom
    assert "<td>=1+1</td>" in dom
    assert "<img" in dom


def test_report_writes_marl_eval_layout(report_directory):
    methods = json.loads((report_directory / "marl-eval.json").read_text())["reticent"]["vote"]
    run = next(iter(methods.values()))["run_3"]
    assert list(run) == [*(f"step_{number}" for number in range(1, 21)), "absolute_metrics"]
    assert run["step_20"]["step_count"] == reticent.load(FINISHED_RUN).summary["steps"]
    assert run["step_1"].keys() == {"step_count", "reward", "usage", "bits"}
    assert run["absolute_metrics"].keys() == {"reward", "usage", "bits"}


def test_report_replaces_only_files_of_the_previous_report(report_directory, tmp_path):
    (tmp_path / "index.html").write_text("user content")
    with pytest.raises(reticent.UsageError, match="not an empty directory"):
        reticent.report(FINISHED_RUN, out=tmp_path)
    output_directory = shutil.copytree(report_directory, tmp_path / "report")
    (output_directory / "notes.md").write_text("user content")
    assert reticent.report(FINISHED_RUN, out=output_directory)["rows"][0]["seeds"] == 1
    assert (output_directory / "notes.md").exists()
    assert not (output_directory / "improvement.md").exists()
    with pytest.raises(reticent.UsageError, match="not a run, a study, or a directory of runs"):
        reticent.report(output_directory)


def test_table_formats_handle_intervals_and_missing_cells():
    table = [{"method": "-a", "reward": Estimate(-12.345, -13, -11.5)}, {"method": "b", "range": 2.0}]
    assert tables.format_csv(table).split() == [
        "method,range,reward,reward_low,reward_high",
        "'-a,,-12.345,-13,-11.5",
        "b,2.0,,,",
    ]
    assert tables.format_markdown(table).splitlines()[2] == "| -a |  | -12.35 (-13.00 to -11.50) |"
    assert tables.format_latex(table).splitlines()[5] == r"b & 2.000 &  \\"


def test_interval_is_displayed_at_any_offset_and_scale():
    assert tables.format_cell(Estimate(1004.52, 1004.31, 1004.73)) == "1004.5 (1004.3 to 1004.7)"
    assert tables.format_cell(Estimate(0.00452, 0.00431, 0.00473)) == "0.0045 (0.0043 to 0.0047)"
    assert tables.format_cell(Estimate(1.0, 1 - 1e-9, 1 + 1e-9)) == "1.000"


def test_report_lists_the_settings_that_differ(report_result, report_directory):
    settings = {(row["setting"], row["value"]) for row in report_result["differing_settings"]}
    assert settings == {("clip", "0.2"), ("clip", "0.5")}
    assert "<td>clip</td><td>0.5</td>" in (report_directory / "index.html").read_text()
