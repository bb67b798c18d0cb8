"""The workers as the server sees them: it posts tasks, and replaces a worker that dies or freezes.

Workers share no lock, so the death of one at any moment blocks nobody. At worst a ticket goes with it. The
server then waits until the others are idle, and posts the parts that are incomplete again.
"""

import contextlib
import multiprocessing
import os
import signal
import sys
import types
from collections.abc import Callable, Iterator
from multiprocessing import resource_tracker
from multiprocessing.connection import wait

import cloudpickle

from distgpt.errors import DistgptError
from distgpt.system.signals import StopRequest, signals_blocked
from distgpt.training.board import CHANGES, COMPLETED, MAX_PARTS, Board
from distgpt.training.job import Job
from distgpt.training.shared import SharedBytes
from distgpt.training.tasks import Task
from distgpt.training.watchdog import Clock, Watchdog
from distgpt.training.worker import work

TRIES = 5  # workers that may fail one after another, in one place or on one task
SETTLED_SECONDS = 30  # An idle worker that has lived this long resets the count of its place.
LOOK_SECONDS = 0.25  # between looks at the workers, while a task has taken that long
QUIET_SECONDS = 1.0  # between them otherwise, and between readings of a worker's CPU time
IDLE_SECONDS = 0.02  # for which all must be idle, to show that no ticket is on its way

Meanwhile = Callable[[int], float]
"""(the stages of the backward pass that all shards have done) -> the seconds until the next call"""


class WorkersFailedError(DistgptError):
    """Replacing workers does not help."""


class Worker:
    def __init__(self, pool: Pool, number: int, now: float, failures: int = 0) -> None:
        self.line = pool.board.worker_line(number)
        self.line[CHANGES] = self.line[COMPLETED] = 0
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        arguments = theirs, pool.job, pool.memory, pool.board, number
        self.process = context.Process(target=work, args=arguments, daemon=True)
        with signals_blocked(), _main_module_hidden():
            self.process.start()
        theirs.close()
        self.born, self.failures, self.is_ready = now, failures, False
        self.watch(now)

    @property
    def is_busy(self) -> bool:
        return self.line[CHANGES] % 2 == 1

    def watch(self, now: float) -> None:
        self.changes, self.watchdog = self.line[CHANGES], Watchdog(self.process.pid or 0, now)
        self.asked = now

    def end(self) -> int:
        """Returns its exit code, once it is surely dead and can write no more."""
        self.process.kill()
        self.process.join()
        self.pipe.close()
        return self.process.exitcode or 0


@contextlib.contextmanager
def _main_module_hidden() -> Iterator[None]:
    """`spawn` would run the user's script again in each worker. cloudpickle makes that needless."""
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


class Pool:
    def __init__(
        self, job: Job, memory: SharedBytes, clock: Clock, stop: StopRequest, log: Callable[[str], None]
    ) -> None:
        self.memory, self.clock, self.stop, self.log = memory, clock, stop, log
        pickled = cloudpickle.dumps(job)
        self.job = SharedBytes(len(pickled))  # Too long for a pipe that a frozen worker does not read.
        self.job.view()[:] = pickled
        self.board = Board(job.settings.workers)
        self.longest: dict[type | None, float] = {}  # turn, for each kind of task
        self.workers: list[Worker] = []
        self._looked = clock.now()
        self._kind: type | None = None  # of the posted task
        self._loss: str | None = None  # how a worker failed that may have held one of its tickets

    def start(self, count: int) -> None:
        if os.name == "posix":
            with signals_blocked():  # `spawn` starts this helper, which a signal to the group must not kill.
                resource_tracker.ensure_running()
        while len(self.workers) < count:
            self.stop.check()
            self.workers.append(Worker(self, len(self.workers), self.clock.now()))
        while self.workers and not any(worker.is_ready for worker in self.workers):
            self._look(LOOK_SECONDS)

    def close(self) -> None:
        for worker in self.workers:
            worker.process.kill()
        while self.workers:
            self.workers.pop().end()
        self.job.close()
        self.board.close()

    def run(self, task: Task, parts: range, meanwhile: Meanwhile | None = None) -> list[list[float]]:
        """Each part's totals, in order."""
        self.stop.check()  # A rank that has no parts must answer a signal too.
        totals = []
        for first in range(0, len(parts), MAX_PARTS):
            began, self._kind, self._loss = self.clock.now(), type(task), None
            self.board.post(task, parts[first : first + MAX_PARTS])
            self._wait(meanwhile if first + MAX_PARTS >= len(parts) else None)
            totals += self.board.totals()
            turn = min(
                self.board.longest_turn(), self.clock.now() - began
            )  # Only this clock stops in Ctrl-Z.
            self.longest[self._kind] = max(self.longest.get(self._kind, 0.0), turn)
        return totals

    def _wait(self, meanwhile: Meanwhile | None) -> None:
        """Until every part is complete."""
        began, posted_again = self.clock.now(), list[int]()
        while not self.board.is_complete():
            timeout = meanwhile(self.board.stages_done()) if meanwhile else LOOK_SECONDS
            self.board.wait_for_bell(min(timeout, IDLE_SECONDS if self._loss else LOOK_SECONDS))
            self.stop.check()
            now = self.clock.now()
            if now - self._looked >= (LOOK_SECONDS if now - began >= LOOK_SECONDS else QUIET_SECONDS):
                self._look(0)
            if self._loss and self._all_are_idle():
                posted_again.append(self.board.post_again())
                if posted_again.count(posted_again[-1]) >= TRIES:
                    raise WorkersFailedError(
                        f"Workers failed {TRIES} times in a row on one task. The last one {self._loss}."
                    )
                self._loss = None

    def _all_are_idle(self) -> bool:
        """Whether no ticket is left, with a worker or on the board."""
        before = self.board.changes()
        if any(changes % 2 for changes in before):
            return False
        return not self.board.has_tickets(IDLE_SECONDS) and self.board.changes() == before

    def _look(self, timeout: float) -> None:
        """Replace the workers that have died or frozen."""
        ready = wait([worker.pipe for worker in self.workers], timeout)
        self.stop.check()
        now = self._looked = self.clock.now()
        for number, worker in enumerate(self.workers):
            if worker.pipe in ready:
                cause = self._receive(worker, now)
            else:
                cause = "froze" if self._is_frozen(worker, now) else None
            if cause:
                self._replace(number, cause, now)

    def _receive(self, worker: Worker, now: float) -> str | None:
        """Hear that a worker is ready, or say what went wrong."""
        try:
            cause = worker.pipe.recv()
        except EOFError, OSError:
            worker.process.join(1)
            code = worker.end()
            return f"died ({signal.strsignal(-code)})" if code < 0 else f"died (exit status {code})"
        worker.is_ready = True
        worker.watch(now)
        return cause and f"raised {cause}"

    def _is_frozen(self, worker: Worker, now: float) -> bool:
        if worker.changes != worker.line[CHANGES]:
            worker.watch(now)
            return False
        if now - worker.asked < QUIET_SECONDS:
            return False
        worker.asked = now
        # If the workers that it replaced froze too, the fault may be a slow disk. Starting reads many files.
        timeout_factor = (1 + worker.failures * (not worker.line[COMPLETED])) * (1 if worker.is_ready else 3)
        if not worker.is_ready:
            return worker.watchdog.is_frozen(now, None, timeout_factor)
        has_work = worker.is_busy or self.board.has_tickets()
        return worker.watchdog.is_frozen(now, self.longest.get(self._kind), timeout_factor, has_work)

    def _replace(self, number: int, cause: str, now: float) -> None:
        lost = self.workers[number]
        lost.end()
        self.stop.check()  # A signal to the whole group may reach a worker first.
        was_sound = lost.line[COMPLETED] or (not lost.is_busy and now - lost.born > SETTLED_SECONDS)
        failures = 1 + (0 if was_sound and lost.is_ready else lost.failures)
        if failures >= TRIES:
            raise WorkersFailedError(
                f"Worker {number + 1} failed {TRIES} times in a row. The last time it {cause}."
            )
        again = " Its task runs again." if lost.is_busy else ""
        self.log(f"Worker {number + 1} (process {lost.process.pid}) {cause}, and is replaced.{again}")
        self._loss = cause if lost.is_busy else self._loss
        self.workers[number] = Worker(self, number, now, failures)
