import json
import re
import runpy
import subprocess
import sys

import pytest
from fixtures.docs import PAGES, ROOT, get_code_blocks

from reticent.config.tasks import TASKS
from reticent.studies.plan import read_plan


def test_learning_tables_match_the_stored_results():
    for table in runpy.run_path(str(ROOT / "benchmarks" / "learning.py"))["format_tables"]():
        assert table in (ROOT / "docs" / "benchmarks.md").read_text()


def test_headlines_match_the_stored_results():
    for table in runpy.run_path(str(ROOT / "benchmarks" / "headlines.py"))["format_tables"]():
        assert table in (ROOT / "README.md").read_text()


def test_diagnostic_tables_match_the_stored_results():
    tables = runpy.run_path(str(ROOT / "benchmarks" / "diagnostics.py"))["format_tables"]()
    assert len(tables) == 2
    for table in tables.values():
        assert table in (ROOT / "docs" / "tasks" / "diagnostics.md").read_text()


def test_study_tables_match_the_stored_records():
    assert subprocess.run([sys.executable, ROOT / "benchmarks" / "papers", "--check"]).returncode == 0


def test_peer_tables_match_the_stored_results():
    command = [sys.executable, ROOT / "benchmarks" / "peer", "table"]
    tables = subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip().split("\n\n")
    assert len(tables) == 2
    for table in tables:
        assert table in (ROOT / "docs" / "benchmarks.md").read_text()


def test_timings_match_the_stored_results():
    for case, columns in json.loads((ROOT / "results" / "everything.json").read_text()).items():
        assert " | ".join([case, *columns.values()]) in (ROOT / "docs" / "timings.md").read_text()


def test_reference_matches_the_declarations():
    assert (
        runpy.run_path(str(ROOT / "docs" / "reference.py"))["format_page"]()
        == (ROOT / "docs/reference.md").read_text()
    )


def test_parts_page_matches_the_declarations():
    format_page = runpy.run_path(str(ROOT / "docs" / "parts.py"))["format_page"]
    assert format_page() == (ROOT / "docs" / "parts.md").read_text()


def test_signal_tables_match_the_stored_results():
    for table in runpy.run_path(str(ROOT / "benchmarks" / "signals.py"))["format_tables"]():
        assert table in (ROOT / "docs" / "benchmarks.md").read_text()


@pytest.mark.parametrize("code", get_code_blocks("python"), ids=lambda code: code.splitlines()[2][:30])
def test_python_blocks_of_the_docs_run(code, tmp_path, monkeypatch):
    if "parallel_env" in code:
        pytest.importorskip("pettingzoo")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(TASKS["vote"].method_presets, "dial", {"steps": 5000, "episodes": 16})
    monkeypatch.setattr("reticent.runs.experiment.get_default_episode_count", lambda env: 8)
    exec(code, names := {})
    if "parallel_env" in code:
        assert len(names["observations"]) == 5
    else:
        assert names["values"]["action"] in (0, 1, 2) if "values" in names else names["run"].summary["steps"]


def test_study_file_of_the_docs_plans_the_expected_runs(tmp_path):
    [text] = re.findall(r"```toml\n(.*?)```", (ROOT / "docs" / "studies.md").read_text(), re.DOTALL)
    (tmp_path / "study.toml").write_text(text)
    assert len(read_plan(str(tmp_path / "study.toml"), quick=True).runs) == 5 * 3


def test_links_between_pages_resolve():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name} links to {target}"
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", path.read_text().lower())
                slugs = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
                assert anchor in slugs, f"{page.name} links to {target}#{anchor}"
