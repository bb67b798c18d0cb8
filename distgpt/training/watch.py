"""Telling a frozen worker from a slow one."""

import psutil

STILL_SECONDS = 3.0  # the least time without any progress that counts as a freeze
TASK_TIMES = 10  # and it must be this many times the longest task of its kind


class Watch:
    """Follows one worker through one task, by its CPU time. That keeps growing on a slow or busy machine."""

    def __init__(self, pid: int, now: float) -> None:
        self._pid, self._moved = pid, now
        self._first: float | None = None
        self._latest = -1.0

    def is_frozen(self, now: float, longest: float | None, leniency: float) -> bool:
        """Whether it has stood still, or spun, for far longer than the `longest` such task has taken."""
        try:
            process = psutil.Process(self._pid)
            used, is_running = sum(process.cpu_times()[:2]), process.status() == psutil.STATUS_RUNNING
        except psutil.Error:
            return False  # It is dead, which the pool is about to see.
        if used != self._latest or (
            is_running and psutil.LINUX
        ):  # Only there does it mean "waits for a CPU".
            self._moved, self._latest = now, used
        if self._first is None:
            self._first = used
        limit = leniency * max(STILL_SECONDS, TASK_TIMES * (longest or 0))
        return now - self._moved > limit or (longest is not None and used - self._first > 2 * limit)
