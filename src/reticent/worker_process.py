"""A Python subprocess that exchanges pickled messages with its parent, and exits when its parent does.

Simulator pools and studies both use it. `multiprocessing.Process` imports the user's `__main__` again and
takes no environment variables. loky's helper processes import modules from the working directory, and its
executor restarts a worker whose memory has grown by 300 MB, which discards compiled code.
"""

import contextlib
import multiprocessing
import os
import pkgutil
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection


class WorkerProcess:
    """Starts a subprocess that calls `serve` with its end of `connection`.

    Args:
        serve: A module-level function that handles messages until the connection closes.
        variables: Environment variables to add to those of this process.

    Attributes:
        connection: The parent's end of the pipe. It raises `EOFError` or `OSError` once the worker has died.
    """

    def __init__(self, serve: Callable[[Connection], None], variables: Mapping[str, str]) -> None:
        self.connection, child_end = multiprocessing.Pipe()
        # Never written to: the worker detects the parent's exit as EOF. It is not stdin, because a thread
        # that blocks on stdin can deadlock the import of a native library (numpy#24290).
        sentinel_reader, self._sentinel_writer = multiprocessing.Pipe(duplex=False)
        descriptors = child_end.fileno(), sentinel_reader.fileno()
        serve_reference = f"{serve.__module__}:{serve.__qualname__}"
        with child_end, sentinel_reader:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, serve_reference, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=2,  # What a task prints goes to stderr, because stdout may be reserved for JSON.
                pass_fds=descriptors,
                env={**os.environ, **variables},
                start_new_session=True,  # Ctrl-C reaches only the parent, which then stops its workers.
            )

    def wait_for_exit(self) -> int:
        """Return the exit code, which is the negated signal number if a signal killed the worker."""
        return self._process.wait()

    def interrupt(self, timeout: float) -> None:
        """Send SIGINT, and wait up to `timeout` seconds for the exit. Only a training loop handles it."""
        self._process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout)

    def kill(self) -> None:
        """Kill the worker with its process group, because a simulator may have subprocesses."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def _run_worker(serve_reference: str, connection_descriptor: int, sentinel_descriptor: int) -> None:
    threading.Thread(target=_exit_with_parent, args=[sentinel_descriptor], daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])  # A parent that is a Ray actor blocks it.
    # Slurm sends SIGTERM to every process of a job, and the parent needs its workers until it has saved.
    # Unlike SIG_IGN, a handler is not inherited by the programs that a simulator starts.
    signal.signal(signal.SIGTERM, lambda signal_number, frame: None)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    os.set_inheritable(connection_descriptor, False)  # A subprocess must not keep a dead worker's pipe open.
    connection = Connection(connection_descriptor)
    try:
        with contextlib.suppress(EOFError, ConnectionError):
            pkgutil.resolve_name(serve_reference)(connection)
    except KeyboardInterrupt:
        os.killpg(0, signal.SIGKILL)
    _exit_with_parent(sentinel_descriptor)


def _exit_with_parent(sentinel_descriptor: int) -> None:
    """Block until the parent's end of the sentinel pipe closes, then kill this worker's process group."""
    os.read(sentinel_descriptor, 1)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    _run_worker(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
