"""A pool of simulators in worker processes. A worker imports no JAX, and exits when its parent does."""

import contextlib
import pkgutil
import sys
import time
import weakref
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from reticent.errors import ReticentError, TaskError
from reticent.user_code import format_timeout, wrap_user_errors
from reticent.worker_process import WorkerProcess

StepData = dict[str, ArrayLike]
"""The arrays that a simulator returns from `reset` or `step`, by field name."""

CONSTRUCTOR = "__init__"
"""The `Request.method` that creates simulators."""

GRACE_SECONDS = 3
"""How much longer than the timeout the pool waits, so that the worker can report the line that timed out.

Only code that a Python signal handler cannot interrupt takes this long.
"""

CLOSE_SECONDS = 3
"""How long the workers may take to close their simulators, before they are killed."""

WORKER_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "JAX_PLATFORMS": "cpu"}


class Simulator(Protocol):
    """One environment that steps in a worker process. Its `close()`, if any, is called before it exits."""

    def reset(self, seed: int, /) -> StepData:
        """Start an episode that is determined by `seed`."""

    def step(self, action: np.ndarray, /) -> StepData:
        """Apply the joint `action`, which has one row per agent."""


class WorkerConfig(NamedTuple):
    """The first message to a worker: the parent's `sys.path`, and arguments of `SimulatorPool`."""

    import_paths: list[str]
    simulator_reference: str
    init_args: tuple[object, ...]
    timeout: float


class Request(NamedTuple):
    """A message to a worker: call `method` of each simulator whose index is a key of `arguments`."""

    method: str
    arguments: Mapping[int, object]


class Response(NamedTuple):
    """A worker's reply to a `Request`: the return values by simulator index, or an error message."""

    results: dict[int, object]
    error: str | None = None


class SimulatorPool:
    """Simulators in subprocesses. Simulator `k` runs in worker `k % worker_count`; both start on first use.

    Args:
        name: The prefix of error messages.
        simulator_reference: The `module:class` of the simulators. A vector environment needs a `Simulator`;
            otherwise the class needs only the methods that are passed to `call`.
        init_args: The constructor's arguments, which must be picklable.
        worker_count: The maximum number of worker processes.
        timeout: The time limit of one request to a worker, in seconds.
    """

    def __init__(
        self,
        name: str,
        simulator_reference: str,
        init_args: tuple[object, ...],
        worker_count: int,
        timeout: float,
    ) -> None:
        self.name = name
        self.worker_count = worker_count
        self._config = WorkerConfig(sys.path, simulator_reference, init_args, timeout)
        self._workers: dict[int, WorkerProcess] = {}
        self._created_indices: set[int] = set()
        weakref.finalize(self, _stop_workers, self._workers)

    def call(self, method: str, arguments: Mapping[int, object]) -> dict[int, Any]:
        """Call a method of several simulators in parallel. Any failure stops all workers.

        Args:
            method: The name of the method.
            arguments: The method's argument by simulator index. None calls it without an argument.

        Returns:
            The return values by simulator index.
        """
        try:
            self._create_simulators(sorted(arguments.keys() - self._created_indices))
            return self._dispatch(method, arguments)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Close all simulators and stop their workers. The next call starts new ones."""
        self._created_indices.clear()
        _stop_workers(self._workers)

    def _create_simulators(self, indices: list[int]) -> None:
        # One simulator per worker and request, so that the timeout applies to a single constructor call.
        for start in range(0, len(indices), self.worker_count):
            self._dispatch(CONSTRUCTOR, dict.fromkeys(indices[start : start + self.worker_count]))
        self._created_indices.update(indices)

    def _dispatch(self, method: str, arguments: Mapping[int, object]) -> dict[int, object]:
        """Send each worker its part of `arguments`, then collect all the results."""
        worker_arguments: dict[int, dict[int, object]] = {}
        for index, argument in arguments.items():
            worker_arguments.setdefault(index % self.worker_count, {})[index] = argument
        for worker_index, batch in worker_arguments.items():
            # `_receive_results` reports a dead worker, with its exit code.
            with contextlib.suppress(ConnectionError):
                self._get_connection(worker_index).send(Request(method, batch))
        results: dict[int, object] = {}
        for worker_index in worker_arguments:
            results |= self._receive_results(worker_index, method)
        return results

    def _receive_results(self, worker_index: int, method: str) -> dict[int, object]:
        worker = self._workers[worker_index]
        timeout = self._config.timeout
        if not worker.connection.poll(timeout + GRACE_SECONDS):
            _kill_worker(self._workers.pop(worker_index))  # It would not reply to a request to close.
            raise TaskError(f"{self.name}: {format_timeout(method, timeout)}")
        try:
            response: Response = worker.connection.recv()
        except (EOFError, ConnectionError):
            raise TaskError(
                f"{self.name}: its process died in {method}, with code {worker.wait_for_exit()}."
            ) from None
        if response.error is not None:
            raise TaskError(f"{self.name}: {response.error}")
        return response.results

    def _get_connection(self, worker_index: int) -> Connection:
        """Return the connection to a worker, which is started if it is not running."""
        if worker_index not in self._workers:
            self._workers[worker_index] = WorkerProcess(_serve_requests, WORKER_ENVIRONMENT)
            self._workers[worker_index].connection.send(self._config)
        return self._workers[worker_index].connection


def _stop_workers(workers: dict[int, WorkerProcess]) -> None:
    """Let all `workers` close their simulators within `CLOSE_SECONDS`, then kill and remove them."""
    try:
        for worker in workers.values():
            with contextlib.suppress(OSError):
                worker.connection.send(None)
        deadline = time.monotonic() + CLOSE_SECONDS
        for worker in workers.values():
            # Discard any pending response, until the worker closes its end.
            with contextlib.suppress(EOFError, OSError):
                while worker.connection.poll(max(deadline - time.monotonic(), 0)):
                    worker.connection.recv_bytes()
    finally:
        while workers:
            _kill_worker(workers.popitem()[1])


def _kill_worker(worker: WorkerProcess) -> None:
    worker.kill()
    worker.connection.close()


def _serve_requests(connection: Connection) -> None:
    """The worker's entry point: receive a `WorkerConfig`, then reply to each `Request` until None."""
    config: WorkerConfig = connection.recv()
    sys.path[:] = config.import_paths
    simulators: dict[int, Simulator] = {}
    while (request := connection.recv()) is not None:
        connection.send(_handle_request(request, simulators, config))
    for simulator in simulators.values():
        if hasattr(simulator, "close"):
            # A failure to release resources must not hide the result, or the error that led here.
            with contextlib.suppress(Exception):
                simulator.close()
    connection.close()


def _handle_request(request: Request, simulators: dict[int, Simulator], config: WorkerConfig) -> Response:
    """Execute `request` under the timeout. New simulators are added to `simulators`."""
    is_constructor = request.method == CONSTRUCTOR
    results: dict[int, object] = {}
    try:
        with wrap_user_errors("Its constructor" if is_constructor else request.method, config.timeout):
            for index, argument in request.arguments.items():
                if is_constructor:
                    simulators[index] = pkgutil.resolve_name(config.simulator_reference)(*config.init_args)
                else:
                    method = getattr(simulators[index], request.method)
                    results[index] = method() if argument is None else method(argument)
    except ReticentError as error:
        return Response({}, str(error))
    return Response(results)
