"""Signals that ask a run to stop."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

from distgpt.errors import StoppedError

NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1")
ECHO_SECONDS = 0.05  # Wrappers such as `timeout` deliver one Ctrl-C twice: to us, and to our group.


def stop_signals() -> list[signal.Signals]:
    return [getattr(signal, name) for name in NAMES if hasattr(signal, name)]


class StopRequest:
    """Until there is work to lose, a signal stops at once. From `defer` on it waits for the next `check`."""

    def __init__(self) -> None:
        self.by: signal.Signals | None = None
        self._deferred = False
        self._interrupted = math.inf  # when the first Ctrl-C came

    @contextlib.contextmanager
    def listening(self) -> Iterator[StopRequest]:
        before = {}
        for number in stop_signals() if threading.current_thread() is threading.main_thread() else []:
            under_nohup = number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
            if not under_nohup and signal.getsignal(number) is not None:
                before[number] = signal.signal(number, self._receive)
        try:
            yield self
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _receive(self, number: int, _: Any) -> None:
        if number == signal.SIGINT:
            self._interrupted = min(self._interrupted, time.monotonic())
            if time.monotonic() - self._interrupted > ECHO_SECONDS:
                raise KeyboardInterrupt
        is_first, self.by = self.by is None, self.by or signal.Signals(number)
        if is_first and not self._deferred:
            self.check()

    def defer(self) -> None:
        self._deferred = True

    def check(self) -> None:
        if self.by:
            raise StoppedError(self.by)


@contextlib.contextmanager
def signals_blocked() -> Iterator[None]:
    """A child that starts meanwhile inherits the mask, so Ctrl-C cannot hit its half-started interpreter."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def leave_to_server() -> None:
    """For a worker: signals to the whole group are the server's to answer. SIGTERM still ends it."""
    for number in stop_signals():
        signal.signal(number, signal.SIG_DFL if number == signal.SIGTERM else signal.SIG_IGN)
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, stop_signals())
