"""`metrics.csv` and the progress line."""

from reticent.runs.directory import RunDirectory
from reticent.runs.loggers import TrainingProgress


def test_append_metrics_writes_the_header_once(tmp_path):
    directory = RunDirectory(tmp_path)

    directory.append_metrics([{"steps": 10_000_000, "reward": 1 / 3, "success": None}])
    directory.append_metrics([{"steps": 20_000_000, "reward": 2.0, "success": 0.5}])

    assert directory.metrics.read_text() == "steps,reward,success\n10000000,0.33333333,\n20000000,2,0.5\n"


def test_append_metrics_follows_the_existing_header(tmp_path):
    directory = RunDirectory(tmp_path)
    existing_content = "steps,usage,removed,reward\n1,0.1,7,10\n"
    directory.metrics.write_text(existing_content)

    directory.append_metrics([{"steps": 2, "added": 9.0, "reward": 20.0, "usage": 0.2}])

    assert directory.metrics.read_text() == existing_content + "2,0.2,,20\n"


def test_append_metrics_writes_a_new_header_after_truncation_to_zero(tmp_path):
    directory = RunDirectory(tmp_path)
    directory.metrics.write_text("steps,rew")

    directory.truncate_metrics(0)
    directory.append_metrics([{"steps": 1, "reward": 2.0}])

    assert directory.read_metrics() == {"steps": [1], "reward": [2]}


def test_progress_line_shows_the_means_of_the_given_task_metrics():
    rows = [
        {"reward": 1.0, "arrived": None, "success": 1.0, "usage": 0.1},
        {"reward": 2.0, "arrived": 0.5, "success": 1.0, "usage": 0.3},
    ]
    progress = TrainingProgress(steps=1000, total_steps=7500, steps_per_second=100, rows=rows)

    assert (
        progress.format_status(["arrived"]) == "reward 1.50  arrived 0.50  usage 0.20  100 steps/s  ETA 1:05"
    )
