"""Expansion and validation of study files."""

import pytest

import reticent
from reticent.cli.main import main
from reticent.studies.plan import read_plan

MINIMAL_STUDY = 'tasks = ["vote"]\nmethods = ["silent", "random"]\n'


def make_plan(directory, text, quick=False):
    (directory / "study.toml").write_bytes(text.encode())
    return read_plan(str(directory / "study.toml"), quick)


def test_setting_is_swept_only_for_methods_that_declare_it(tmp_path):
    plan = make_plan(tmp_path, MINIMAL_STUDY + "budget = [0.1, 0.2]\nagents = [3, 4]\nseeds = [5, 6]")
    assert len(plan.groups) == 2 + 2 * 2
    assert len(plan.runs) == 12
    smaller_plan = make_plan(tmp_path, MINIMAL_STUDY + "budget = 0.1\nagents = 3.0\nseeds = 5")
    assert plan.runs.keys() > smaller_plan.runs.keys()


def test_products_inherit_top_level_deduplicate_runs_and_apply_quick_overrides(tmp_path):
    text = MINIMAL_STUDY + "steps = 9\nquick.seeds = [0]\n[[product]]\n"
    text += '[[product]]\nmethods = ["random", "tarmac"]\nquick.steps = 2'
    assert len(make_plan(tmp_path, text).runs) == 9
    quick_configs = make_plan(tmp_path, text, quick=True).runs.values()
    actual = [(config.method, config.training.steps) for config in quick_configs]
    assert actual == [("silent", 9), ("random", 9), ("random", 2), ("tarmac", 2)]


def test_read_plan_accepts_byte_order_mark_and_crlf(tmp_path):
    windows_text = "\ufeff" + MINIMAL_STUDY.replace("\n", "\r\n")
    assert make_plan(tmp_path, windows_text) == make_plan(tmp_path, MINIMAL_STUDY)


@pytest.mark.parametrize(
    ("name", "quick_run_count", "full_run_count"),
    [
        (name, 2 * (3 * reduced_rows + 5 * other_rows), 2 * 5 * (reduced_rows + other_rows))
        for name, reduced_rows, other_rows in (
            ("cobe", 2 * 8, 2 * 8 + 3 + 4),
            ("acr", 3 * 7 + 2 + 2 * 3 + 2 * 6, 3),
        )
    ],
)
def test_built_in_study_has_quick_and_full_scales(name, quick_run_count, full_run_count, tmp_path):
    result = reticent.study(name, out=tmp_path / "new", quick=True, dry_run=True, progress=False)
    assert result["runs"] == quick_run_count
    assert len(read_plan(name, quick=False).runs) == full_run_count
    assert name in reticent.list()["studies"]
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (MINIMAL_STUDY + "seeds = [0, 1, 0.0]", "seeds has 0.0 twice"),
        (MINIMAL_STUDY + "seeds = []", "seeds is empty"),
        (MINIMAL_STUDY + "seeds = [-1]", "seed must be an integer"),
        (MINIMAL_STUDY + "seed = 1", "Did you mean 'seeds'?"),
        (MINIMAL_STUDY + "stpes = 1", "Did you mean 'steps'?"),
        (MINIMAL_STUDY + "quick.stpes = 1", "Did you mean 'steps'?"),
        (MINIMAL_STUDY + "budget = [0.5, 2]", "budget must be a number from 0 to 1"),
        (MINIMAL_STUDY + "rounds = 2", "has the setting 'rounds'"),
        (MINIMAL_STUDY + "name = 3", "name must be a non-empty string"),
        (MINIMAL_STUDY + "[product]\nsteps = 1", "[[product]]"),
        (MINIMAL_STUDY + f"seeds = {list(range(5001))}", "10,002 runs"),
        ('tasks = ["vote"]', "methods is missing"),
        ('tasks = ["vot"]\nmethods = "silent"', "Did you mean 'vote'?"),
        ("tasks = [vote]", "line 1"),
    ],
    ids=lambda text: text[-20:],
)
def test_invalid_study_file_is_rejected_by_key_and_creates_no_output(
    text, expected_message, tmp_path, capsys
):
    (tmp_path / "study.toml").write_text(text)
    assert main(["study", str(tmp_path / "study.toml"), "--out", str(tmp_path / "out")]) == 2
    stderr = capsys.readouterr().err
    assert expected_message in stderr
    assert "study.toml" in stderr
    assert not (tmp_path / "out").exists()
