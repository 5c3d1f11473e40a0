"""Retries and worker failures, with workers that only replay events."""

import pytest

from reticent.studies.jobs import RunEnded, RunProgress, WorkerLostError
from reticent.studies.scheduler import JobScheduler
from reticent.studies.worker import LocalWorker


class ScriptedWorker:
    """Dies once at each of `lost_fractions`, and then finishes every job."""

    def __init__(self, lost_fractions=(), ready_error=None):
        self.lost_fractions = list(lost_fractions)
        self.ready_error = ready_error

    def is_ready(self):
        if self.ready_error:
            raise self.ready_error
        return True

    def run_job(self, job, worker_count):
        [run_name] = job
        if self.lost_fractions:
            yield RunProgress(run_name, self.lost_fractions.pop(0))
            raise WorkerLostError("killed")
        yield RunEnded(run_name)

    def close(self):
        pass


def get_run_errors(workers, run_names=("first",)):
    scheduler = JobScheduler([{name: {} for name in run_names}], batch_seeds=False)
    return [event.error for event in scheduler.run_jobs(workers) if isinstance(event, RunEnded)]


@pytest.mark.parametrize(
    ("lost_fractions", "expected_error"),
    [
        ([0.1, 0.2, 0.3, 0.4, 0.5], None),
        ([0.5, 0.5, 0.6, 0.6], None),
        ([0.5, 0.4, 0.5], "Failed after 3 attempts: killed."),
    ],
)
def test_only_attempts_without_progress_count_toward_the_limit(lost_fractions, expected_error):
    assert get_run_errors([ScriptedWorker(lost_fractions)]) == [expected_error]


def test_exception_in_is_ready_fails_the_runs_only_if_no_worker_remains():
    failing_worker = ScriptedWorker(ready_error=ConnectionError("lost"))
    run_names = "first", "second"
    assert get_run_errors([failing_worker, ScriptedWorker()], run_names) == [None, None]
    expected_error = "No worker is available: ConnectionError: lost"
    assert get_run_errors([failing_worker, failing_worker], run_names) == [expected_error] * 2


def test_cpu_worker_takes_no_gpu_and_knows_the_worker_count(monkeypatch, tmp_path):
    def raise_variables(serve, variables):
        raise RuntimeError(variables)

    monkeypatch.setattr("reticent.studies.worker.WorkerProcess", raise_variables)
    with pytest.raises(RuntimeError) as error:
        next(LocalWorker(tmp_path).run_job({}, 4))
    [variables] = error.value.args
    assert (variables["JAX_PLATFORMS"], variables["RETICENT_WORKER_COUNT"]) == ("cpu", "4")
