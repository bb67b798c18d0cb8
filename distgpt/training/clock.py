"""Time during which the run was awake."""

import threading
import time

LONGEST_GAP = 1.8  # The pool and the heartbeat read the clock more often than this.


class Clock:
    """Stands still through Ctrl-Z and a laptop's sleep, which use up no --time and freeze no worker."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last = time.perf_counter()
        self._awake = 0.0

    def now(self) -> float:
        with self._lock:
            before, self._last = self._last, time.perf_counter()
            if self._last - before < LONGEST_GAP:
                self._awake += self._last - before
            return self._awake
