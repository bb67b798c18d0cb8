"""The workers as the server sees them: it hands out tasks, and replaces a worker that dies or freezes.

Each worker has one pipe, and shares no lock or queue, so its death at any moment blocks nobody.
"""

import contextlib
import multiprocessing
import os
import pickle
import signal
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from multiprocessing import resource_tracker
from multiprocessing.connection import wait
from typing import Any

import cloudpickle

from distgpt.errors import DistgptError
from distgpt.system.signals import StopRequest, signals_blocked
from distgpt.training.job import Job
from distgpt.training.shared import SharedBytes
from distgpt.training.tasks import Task
from distgpt.training.watchdog import Clock, Watchdog
from distgpt.training.worker import work

TRIES = 5  # workers that may fail in one place, one after another
SETTLED_SECONDS = 30  # An idle worker that has lived this long resets that count.
LOOK_SECONDS = 0.25
START = "start"


class WorkersFailedError(DistgptError):
    """Replacing workers does not help."""


class Worker:
    def __init__(self, job: SharedBytes, memory: SharedBytes, now: float, failures: int = 0) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=work, args=(theirs, job, memory), daemon=True)
        with signals_blocked(), _main_module_hidden():
            self.process.start()
        theirs.close()
        self.born, self.failures = now, failures
        self.begin(START, None, now)

    def begin(self, kind: str, task_index: int | None, now: float) -> None:
        self.kind: str | None = kind  # None while it is idle
        self.task_index, self.since = task_index, now
        self.watchdog = Watchdog(self.process.pid or 0, now)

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
        self.longest: dict[str, float] = {}  # for each kind of task
        self.workers: list[Worker] = []
        self._looked = clock.now()

    def start(self, count: int) -> None:
        if os.name == "posix":
            with signals_blocked():  # `spawn` starts this helper, which a signal to the group must not kill.
                resource_tracker.ensure_running()
        while len(self.workers) < count:
            self.stop.check()
            self.workers.append(Worker(self.job, self.memory, self.clock.now()))
        while all(worker.kind for worker in self.workers):
            self._listen(deque(), {})

    def close(self) -> None:
        for worker in self.workers:
            worker.process.kill()
        while self.workers:
            self.workers.pop().end()
        self.job.close()

    def run[Result](self, tasks: Sequence[Task[Result]]) -> list[Result]:
        """Each task's result, in order. A task whose worker is lost goes to another."""
        if not tasks:  # An idle rank of a cluster must answer a signal too.
            self.stop.check()
        waiting = deque(range(len(tasks)))
        results: dict[int, Any] = {}
        while len(results) < len(tasks):
            for worker in self.workers:
                if waiting and not worker.kind:
                    task_index = waiting.popleft()
                    worker.begin(type(tasks[task_index]).__name__, task_index, self.clock.now())
                    with contextlib.suppress(OSError):  # If it is dead, listening will show that.
                        worker.pipe.send_bytes(pickle.dumps(tasks[task_index]))
            self._listen(waiting, results)
        return [results[task_index] for task_index in range(len(tasks))]

    def _listen(self, waiting: deque[int], results: dict[int, Any]) -> None:
        ready = wait([worker.pipe for worker in self.workers], LOOK_SECONDS)
        self.stop.check()
        now = self.clock.now()
        looks = now - self._looked >= LOOK_SECONDS
        if looks:
            self._looked = now
        for number, worker in enumerate(self.workers):
            if worker.pipe in ready:
                cause = self._receive(worker, now, results)
            else:
                cause = "froze" if looks and self._is_frozen(worker, now) else None
            if cause:
                self._replace(number, cause, now)
                if worker.task_index is not None:
                    waiting.appendleft(worker.task_index)

    def _receive(self, worker: Worker, now: float, results: dict[int, Any]) -> str | None:
        """Take a worker's answer, or say what went wrong."""
        try:
            succeeded, answer = worker.pipe.recv()
        except EOFError, OSError:
            worker.process.join(1)
            code = worker.end()
            return f"died ({signal.strsignal(-code)})" if code < 0 else f"died (exit status {code})"
        if not succeeded:
            return f"raised {answer}"
        if worker.kind and worker.task_index is not None:
            results[worker.task_index], worker.failures = answer, 0
            self.longest[worker.kind] = max(self.longest.get(worker.kind, 0.0), now - worker.since)
        worker.kind = worker.task_index = None
        return None

    def _is_frozen(self, worker: Worker, now: float) -> bool:
        if not worker.kind or now - worker.since < LOOK_SECONDS:
            return False
        # If the workers that it replaced froze too, the fault may be a slow disk. Starting reads many files.
        timeout_factor = (1 + worker.failures) * (3 if worker.kind == START else 1)
        return worker.watchdog.is_frozen(now, self.longest.get(worker.kind), timeout_factor)

    def _replace(self, number: int, cause: str, now: float) -> None:
        lost = self.workers[number]
        lost.end()
        self.stop.check()  # A signal to the whole group may reach a worker first.
        failures = 1 + (0 if not lost.kind and now - lost.born > SETTLED_SECONDS else lost.failures)
        if failures >= TRIES:
            raise WorkersFailedError(
                f"Worker {number + 1} failed {TRIES} times in a row. The last time it {cause}."
            )
        again = " Its task runs again." if lost.task_index is not None else ""
        self.log(f"Worker {number + 1} (process {lost.process.pid}) {cause}, and is replaced.{again}")
        self.workers[number] = Worker(self.job, self.memory, now, failures)
