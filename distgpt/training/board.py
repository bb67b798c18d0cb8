"""The board on which the server posts a task, and from which the workers take its parts.

The task lies in shared memory. Each of its parts has a ticket of two bytes, and all tickets go into one
socket in a single call. The kernel gives each to exactly one of the workers that read there. So the server's
work hardly grows with the workers, a fast worker takes more tickets than a slow one, and there is no lock
that a dead worker could hold. Whoever completes the last part wakes the server.
"""

import pickle
import selectors
import socket
import sys
import threading
from array import array
from contextlib import suppress
from functools import cached_property
from typing import Any

from distgpt.training.shared import SharedBytes

MAX_PARTS = 1024  # at a time, so that their tickets fit in any system's socket
TASK_BYTES = 4096
LINE = 8  # numbers in a cache line. Each part and each worker has a line of its own.
TOTALS, SECONDS, IS_COMPLETE, WINDOWS, STAGES = slice(3), 3, 4, 5, 6  # in a part's line
CHANGES, COMPLETED = 0, 1  # in a worker's line. The changes are odd while it may hold a ticket.

_FENCE = threading.Lock()


def fence() -> None:
    """Keep this process's accesses to memory in order, as others see them. A lock's instructions do that."""
    with _FENCE:
        pass


class Report:
    """What has been done of one part. It starts as zeros."""

    def __init__(self, line: memoryview | None = None) -> None:
        line = line or memoryview(bytearray(8 * LINE))
        self.floats, self.integers = line.cast("d"), line.cast("q")
        self.totals: Any = self.floats[TOTALS]  # the part's result


class Board:
    """A worker gets it as a start argument."""

    def __init__(self, workers: int) -> None:
        self._memory = SharedBytes(TASK_BYTES + 8 * LINE * (MAX_PARTS + workers))
        self._servers_end, self._workers_end = socket.socketpair()
        self._open()

    def _open(self) -> None:
        view = self._memory.view()
        self._posts, self._task = view[:8].cast("q"), view[8:TASK_BYTES]
        self._parts = view[TASK_BYTES:][: 8 * LINE * MAX_PARTS]
        self._workers = view[TASK_BYTES + len(self._parts) :].cast("q")
        self._floats, self._integers = self._parts.cast("d"), self._parts.cast("q")
        self._reports: dict[int, Report] = {}
        self._known: tuple[int, Any, range] = (0, None, range(0))
        for end in (self._servers_end, self._workers_end):
            end.setblocking(False)
            if end.family == socket.AF_INET:  # as on Windows
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)

    def __getstate__(self) -> tuple[Any, ...]:
        return self._memory, self._servers_end, self._workers_end

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._memory, self._servers_end, self._workers_end = state
        self._open()

    def close(self) -> None:
        for resource in (self._memory, self._servers_end, self._workers_end):
            resource.close()

    @cached_property
    def _tickets(self) -> selectors.BaseSelector:
        return _selector(self._workers_end)

    @cached_property
    def _bell(self) -> selectors.BaseSelector:
        return _selector(self._servers_end)

    def has_tickets(self, timeout: float | None = 0) -> bool:
        return bool(self._tickets.select(timeout))

    def _column(self, numbers: Any, place: int) -> list[Any]:
        return list(numbers[place : LINE * len(self._known[2]) : LINE])

    def is_complete(self) -> bool:
        return all(self._column(self._integers, IS_COMPLETE))

    # For the server

    def post(self, task: Any, parts: range) -> None:
        """Every part of the task before must be complete."""
        pickled = pickle.dumps((task, parts))
        self._task[: len(pickled)] = pickled
        self._parts[: 8 * LINE * len(parts)] = bytes(8 * LINE * len(parts))
        self._posts[0] += 1
        self._known = self._posts[0], task, parts
        self._servers_end.send(array("H", range(len(parts))))

    def post_again(self) -> int:
        """Start the incomplete parts afresh, and count them. Nobody may hold a ticket."""
        tickets = [
            ticket for ticket, done in enumerate(self._column(self._integers, IS_COMPLETE)) if not done
        ]
        for ticket in tickets:
            self._parts[8 * LINE * ticket : 8 * LINE * (ticket + 1)] = bytes(8 * LINE)
        self._servers_end.send(array("H", tickets))
        return len(tickets)

    def wait_for_bell(self, timeout: float) -> None:
        if self._bell.select(timeout):
            with suppress(BlockingIOError):
                self._servers_end.recv(4096)

    def totals(self) -> list[list[float]]:
        """Each complete part's result."""
        fence()
        numbers: list[Any] = self._floats[: LINE * len(self._known[2])].tolist()
        return [numbers[start : start + TOTALS.stop] for start in range(0, len(numbers), LINE)]

    def longest_turn(self) -> float:
        """The most seconds that a worker has spent on this task in one go."""
        return float(max(self._column(self._floats, SECONDS)))

    def stages_done(self) -> int:
        """The stages of the backward pass that every part has behind it."""
        stages = min(self._column(self._integers, STAGES))
        fence()
        return int(stages)

    def worker_line(self, number: int) -> memoryview:
        return self._workers[LINE * number : LINE * (number + 1)]

    def changes(self) -> list[int]:
        """Each worker's count of them."""
        fence()
        return self._workers[CHANGES::LINE].tolist()

    # For the workers

    def take(self) -> int | None:
        try:
            return memoryview(self._workers_end.recv(2)).cast("H")[0]
        except BlockingIOError:
            return None

    def exchange(self, ticket: int) -> int | None:
        """Give an incomplete part up for the one that has waited longest, if any is waiting."""
        if not self.has_tickets():
            return ticket
        try:
            self._servers_end.send(array("H", [ticket]))
        except BlockingIOError:
            return ticket
        return self.take()

    def read(self, ticket: int) -> tuple[Any, int, Report]:
        """The task, the part of it that this ticket is for, and that part's report."""
        if self._known[0] != self._posts[0]:
            task, parts = pickle.loads(self._task)
            self._known = self._posts[0], task, parts
        if ticket not in self._reports:
            self._reports[ticket] = Report(self._parts[8 * LINE * ticket : 8 * LINE * (ticket + 1)])
        return self._known[1], self._known[2][ticket], self._reports[ticket]

    def complete(self, report: Report) -> None:
        """Of two workers that do this at once, at least one sees that the other has."""
        fence()
        report.integers[STAGES], report.integers[IS_COMPLETE] = sys.maxsize, True
        fence()
        if self.is_complete():
            with suppress(BlockingIOError):  # Then the bell is ringing already.
                self._workers_end.send(b"!")


def _selector(end: socket.socket) -> selectors.BaseSelector:
    """Not epoll, with which sending would call on each worker, also on those that are busy."""
    selector = getattr(selectors, "PollSelector", selectors.SelectSelector)()
    selector.register(end, selectors.EVENT_READ)
    return selector
