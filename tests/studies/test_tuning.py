import subprocess
import sys
import time

import pytest

import reticent
from reticent.cli.main import main
from reticent.files import read_toml

optuna = pytest.importorskip("optuna")

SMALL = {
    "envs": 4,
    "minibatches": 1,
    "hidden": 4,
    "critic_hidden": 4,
    "steps": 400,
    "episodes": 8,
    "agents": 2,
}


def list_finished_trials(path):
    if not (path / "trials.jsonl").exists():
        return {}
    backend = optuna.storages.journal.JournalFileBackend(str(path / "trials.jsonl"))
    storage = optuna.storages.JournalStorage(backend)
    trials = [
        trial for study in storage.get_all_studies() for trial in storage.get_all_trials(study._study_id)
    ]
    return {trial.number: (trial.params, trial.value) for trial in trials if trial.value is not None}


def test_killed_search_keeps_its_trials_and_confirms_the_best(tmp_path):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
    command = [sys.executable, "-m", "reticent", "tune", "vote", "--method=silent", "--discount=0.1", *flags]
    with subprocess.Popen([*command, f"--out={tmp_path}", "--workers=1"]) as process:
        while not (finished := list_finished_trials(tmp_path)) and process.poll() is None:
            time.sleep(0.1)
        process.kill()

    settings = SMALL | {"discount": 0.1, "out": tmp_path, "workers": 1, "progress": False}
    result = reticent.tune("vote", "silent", trials=2, **settings)
    trials = list_finished_trials(tmp_path)
    assert (
        len(trials) == 2
        and finished.items()
        and all(trials[number] == finished[number] for number in finished)
    )
    best_settings, _ = max(trials.values(), key=lambda trial: trial[1])
    config = read_toml(tmp_path / "config.toml")
    assert {name: config[name] for name in best_settings} == result["best_settings"] == best_settings
    assert config["discount"] == 0.1
    assert [(row["method"], row["seeds"]) for row in result["rows"]] == [("tuned", 3), ("default", 3)]
    with pytest.raises(reticent.UsageError, match="is a search with hidden = 4, not 8"):
        reticent.tune("vote", "silent", **settings | {"hidden": 8})


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["vot"], "Did you mean 'vote'"),
        (["vote", "--trials", "0"], "trials must be an integer from 1"),
        (["vote", "--time-limit", "soon"], "time_limit must be a positive number"),
        (["vote", "--learning-rate=0.1", "--entropy=0", "--discount=0", "--gae-lambda=1"], "Nothing is left"),
    ],
)
def test_wrong_call_gives_one_message_and_writes_nothing(arguments, expected, tmp_path, capsys):
    assert main(["tune", *arguments, "--out", str(tmp_path / "search")]) == 2
    assert expected in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
