"""A worker process: take a ticket from the board, do that part of the task, and again."""

import os
import pickle
import threading
import time
from multiprocessing import parent_process
from multiprocessing.connection import Connection
from typing import Any

from distgpt.errors import describe_model_fault
from distgpt.system import linux
from distgpt.system.signals import leave_to_server
from distgpt.training.board import CHANGES, COMPLETED, SECONDS, Board
from distgpt.training.shared import SharedBytes
from distgpt.training.tasks import TaskContext

AWAKE_SECONDS = 0.003


def work(
    pipe: Connection[Any, Any], job: SharedBytes, memory: SharedBytes, board: Board, number: int
) -> None:
    """The pipe carries None when the worker is ready, and the cause if it fails."""
    linux.die_with_parent()
    leave_to_server()
    threading.Thread(target=_follow_parent, daemon=True).start()
    try:
        context, line = TaskContext(pickle.loads(job.view()), memory), board.worker_line(number)
        pipe.send(None)
        while True:
            _wait_for_tickets(board)
            line[CHANGES] += 1
            _work_off_tickets(board, context, line)
            line[CHANGES] += 1
    except Exception as error:
        try:
            fault = describe_model_fault(error)
            pipe.send((f"an error in {fault}" if fault else f"{type(error).__name__}: {error}")[:500])
        finally:  # Also if the server has gone, which is then what the error was about.
            os._exit(1)


def _work_off_tickets(board: Board, context: TaskContext, line: memoryview) -> None:
    """A long part is done in turns. Parts that wait get the next turn, so that all of them end together."""
    ticket = board.take()
    while ticket is not None:
        task, part, report = board.read(ticket)
        began = time.perf_counter()
        is_complete = task.run(context, part, report)
        report.floats[SECONDS] = max(report.floats[SECONDS], time.perf_counter() - began)
        line[CHANGES] += 2
        if is_complete:
            line[COMPLETED] += 1
            board.complete(report)
        ticket = board.take() if is_complete else board.exchange(ticket)


def _wait_for_tickets(board: Board) -> None:
    """The next are usually moments away, and waking a sleeping CPU takes longer than a small step."""
    until = time.perf_counter() + AWAKE_SECONDS
    while hasattr(os, "sched_yield") and time.perf_counter() < until:
        if board.has_tickets():
            return
        os.sched_yield()  # Anyone with real work goes first.
    board.has_tickets(timeout=None)


def _follow_parent() -> None:
    """Leave when the server has gone, also in the middle of a long task."""
    if parent := parent_process():
        parent.join()
        os._exit(1)
