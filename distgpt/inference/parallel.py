"""Running the model on every core. Compiled code releases the GIL, so threads are enough."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from distgpt.engine.engines import Engine
from distgpt.system.machine import usable_cores

TASKS_AHEAD = 8  # for each thread. It bounds the memory of results that the caller has not taken yet.


def thread_count(engine: Engine) -> int:
    return usable_cores() if engine.name == "compiled" else 1


@contextmanager
def in_parallel[Worker, Task, Result](
    engine: Engine,
    new_worker: Callable[[], Worker],
    work: Callable[[Worker, Task, threading.Event], Result],
    tasks: Iterable[Task],
) -> Iterator[Iterator[Result]]:
    """The results of `work(worker, task, abandoned)`, in order. Each thread makes one worker.

    `abandoned` is set when the caller leaves the block, as on Ctrl-C. A long task should then return.
    """
    threads, local, abandoned = thread_count(engine), threading.local(), threading.Event()

    def run(task: Task) -> Result:
        if not hasattr(local, "worker"):
            local.worker = new_worker()
        return work(local.worker, task, abandoned)

    with ThreadPoolExecutor(threads) as pool:
        try:
            yield pool.map(run, tasks, buffersize=TASKS_AHEAD * threads)
        finally:
            abandoned.set()
            pool.shutdown(cancel_futures=True)
