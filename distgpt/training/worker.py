"""A worker process: take a task from the pipe, do it, answer, and again."""

import os
import pickle
import select
import threading
import time
from multiprocessing import parent_process
from multiprocessing.connection import Connection
from typing import Any

from distgpt.errors import describe_model_fault
from distgpt.system import linux
from distgpt.system.signals import leave_to_server
from distgpt.training.shared import SharedBytes
from distgpt.training.tasks import Task, TaskContext

AWAKE_SECONDS = 0.003


def work(pipe: Connection[Any, Any], job: SharedBytes, memory: SharedBytes) -> None:
    """Answers with (True, result) or (False, cause). The first answer says that the worker is ready."""
    linux.die_with_parent()
    leave_to_server()
    threading.Thread(target=_follow_parent, daemon=True).start()
    try:
        context = TaskContext(pickle.loads(job.view()), memory)
        result = None
        while True:
            pipe.send_bytes(pickle.dumps((True, result)))
            _spin_briefly(pipe)
            task: Task[object] = pickle.loads(pipe.recv_bytes())
            result = task.run(context)
    except Exception as error:
        try:
            fault = describe_model_fault(error)
            pipe.send(
                (False, (f"an error in {fault}" if fault else f"{type(error).__name__}: {error}")[:500])
            )
        finally:  # Also if the server has gone, which is then what the error was about.
            os._exit(1)


def _spin_briefly(pipe: Connection[Any, Any]) -> None:
    """The next task is usually moments away, and waking a sleeping CPU takes longer than a small step."""
    if hasattr(select, "poll") and hasattr(os, "sched_yield"):
        poll, until = select.poll(), time.perf_counter() + AWAKE_SECONDS
        poll.register(pipe.fileno(), select.POLLIN)
        while not poll.poll(0) and time.perf_counter() < until:
            os.sched_yield()  # Anyone with real work goes first.


def _follow_parent() -> None:
    """Leave when the server has gone, also in the middle of a long task."""
    if parent := parent_process():
        parent.join()
        os._exit(1)
