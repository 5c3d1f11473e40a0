import os
import signal

from reticent.worker_process import WorkerProcess

WORKER_SOURCE = """
import os, sys

def serve(connection):
    connection.send((os.getpid(), sys.stdin.read()))
    while True:
        connection.send(connection.recv())
"""


def test_worker_has_an_empty_stdin_survives_sigterm_and_exits_on_interrupt(tmp_path, monkeypatch):
    (tmp_path / "echo_worker.py").write_text(WORKER_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    from echo_worker import serve

    python_path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", str(tmp_path))])
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # As in a Ray actor.
    worker = WorkerProcess(serve, {"PYTHONPATH": python_path})
    signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
    try:
        assert worker.connection.poll(60)
        pid, stdin_text = worker.connection.recv()
        assert stdin_text == ""
        os.kill(pid, signal.SIGTERM)
        worker.connection.send("alive")
        assert worker.connection.recv() == "alive"
        worker.interrupt(timeout=60)
        assert worker.wait_for_exit() == -signal.SIGINT
    finally:
        worker.kill()
