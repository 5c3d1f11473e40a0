"""Handlers that make SIGTERM, which job schedulers and `kill` send, stop a command as Ctrl-C does."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

SignalHandler = Callable[[int, FrameType | None], None]


@contextlib.contextmanager
def interrupt_on_sigterm() -> Iterator[None]:
    """Raise `KeyboardInterrupt` at the first SIGTERM. Later ones are ignored, so that cleanup completes."""
    is_interrupted = False

    def raise_once(signal_number: int, frame: FrameType | None) -> None:
        nonlocal is_interrupted
        if not is_interrupted:
            is_interrupted = True
            raise KeyboardInterrupt

    with _handle_signal(signal.SIGTERM, raise_once):
        yield


@contextlib.contextmanager
def defer_interrupt() -> Iterator[threading.Event]:
    """Yield an event that Ctrl-C and SIGTERM set, and raise `KeyboardInterrupt` on exit if it is set.

    A second Ctrl-C raises at once. A second SIGTERM does not: `timeout` signals both the process and its
    process group.
    """
    interrupt_event = threading.Event()
    received_signals: set[int] = set()

    def set_event(signal_number: int, frame: FrameType | None) -> None:
        if signal_number == signal.SIGINT and signal.SIGINT in received_signals:
            raise KeyboardInterrupt
        received_signals.add(signal_number)
        interrupt_event.set()

    with _handle_signal(signal.SIGINT, set_event), _handle_signal(signal.SIGTERM, set_event):
        yield interrupt_event
    if interrupt_event.is_set():
        raise KeyboardInterrupt


@contextlib.contextmanager
def _handle_signal(signal_number: int, handler: SignalHandler) -> Iterator[None]:
    """Install `handler` temporarily. Only the main thread can, so in another thread this does nothing."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal_number, handler)
    try:
        yield
    finally:
        signal.signal(signal_number, previous_handler)
