"""The watchdog, which tells a frozen worker from a slow one, and its clock, which ignores suspension."""

import threading
import time

import psutil

STILL_SECONDS = 3.0  # the least time without any progress that counts as a freeze
UNTIMED_SECONDS = 3.0  # stands in for the longest turn at a kind of task, until one has been timed
TASK_TIMES = 10  # and it must be this many times the longest turn at its kind of task
LONGEST_GAP = 1.8  # The pool and the heartbeat read the clock more often than this.


class Clock:
    """Leaves out Ctrl-Z and a laptop's sleep, which count neither against --time nor as a freeze."""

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


class Watchdog:
    """Follows one worker through one turn, by its CPU time. That keeps growing on a slow or busy machine."""

    def __init__(self, pid: int, now: float) -> None:
        self._pid, self._moved = pid, now
        self._first: float | None = None
        self._latest = -1.0

    def is_frozen(
        self, now: float, longest: float | None, timeout_factor: float, has_work: bool = True
    ) -> bool:
        """Whether it has stood still, or spun, for far longer than the `longest` such turn has taken."""
        try:
            process = psutil.Process(self._pid)
            used, status = sum(process.cpu_times()[:2]), process.status()
        except psutil.Error:
            return False  # It is dead, which the pool is about to see.
        waits_for_cpu = (
            psutil.LINUX and status == psutil.STATUS_RUNNING
        )  # Elsewhere nearly all are "running".
        may_rest = not has_work and status != psutil.STATUS_STOPPED
        if used != self._latest or waits_for_cpu or may_rest:
            self._moved, self._latest = now, used
        if self._first is None or may_rest:
            self._first = used
        usual = UNTIMED_SECONDS if longest is None else longest
        if status == psutil.STATUS_DISK_SLEEP:  # Swap or a network filesystem may stall any task.
            usual = max(usual, UNTIMED_SECONDS)
        if status == psutil.STATUS_STOPPED:  # A stopped process will not go on, however long tasks take.
            usual = 0
        limit = timeout_factor * max(STILL_SECONDS, TASK_TIMES * usual)
        spins = longest is not None and status != psutil.STATUS_STOPPED and used - self._first > 2 * limit
        return spins or now - self._moved > limit
