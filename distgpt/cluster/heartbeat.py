"""Heartbeats tell a lost rank from a slow one: each rank, however busy, sends a byte to every other."""

import threading
from typing import Any

from distgpt.system import linux

ALIVE, STUCK, LEAVING = b"+", b"?", b"-"
STUCK_TIMEOUTS = 10  # A rank is stuck when its thread has not run for so many timeouts.


class Heartbeat:
    def __init__(self, mpi: Any, world: Any, lock: threading.Lock, timeout: float) -> None:
        self.mpi, self.world, self.lock, self.timeout = mpi, world, lock, timeout
        others = [rank for rank in range(world.Get_size()) if rank != world.Get_rank()]
        self.leaving = False
        self.left: frozenset[int] = frozenset()
        self.stuck: frozenset[int] = frozenset()
        self.watch_this_thread()
        self._silence = dict.fromkeys(others, 0.0)
        self._heard = {rank: bytearray(1) for rank in others}
        self._receiving = {rank: world.Irecv(self._heard[rank], rank) for rank in others}
        self._sending = dict.fromkeys(others, (mpi.REQUEST_NULL, ALIVE))  # until it knows that we leave

    def watch_this_thread(self) -> None:
        """Even while it waits for workers or for other ranks, it runs several times a second."""
        self._cpu_time, self._blocked = linux.thread_clock(), 0.0
        self._used = self._cpu_time()

    def is_over(self) -> bool:
        """Whether all have announced their exit, or a Python caller has ended MPI itself."""
        return not (self._receiving or self._sending) or bool(self.mpi.Is_finalized())

    def beat(self, seconds: float) -> int | None:
        """Returns a rank that has been silent for too long.

        Silence is summed from the `seconds` between beats, so suspending the whole job causes no timeout.
        """
        before, self._used = self._used, self._cpu_time()
        self._blocked = self._blocked + seconds if before is not None and before == self._used else 0.0
        if self.lock.acquire(timeout=1):  # Otherwise a call to MPI is stuck, and we hear nothing.
            try:
                self._send(again=seconds > 0)
                self._listen()
            finally:
                self.lock.release()
        for rank in self._silence.keys() - self.left:
            if self._silence[rank] >= self.timeout:
                return rank
            self._silence[rank] += seconds
        return None

    def _send(self, again: bool) -> None:
        for rank, (request, word) in list(self._sending.items()):
            if request and not request.Test():
                continue
            if word == LEAVING:
                del self._sending[rank]
            elif again or self.leaving:
                is_stuck = self._blocked >= STUCK_TIMEOUTS * self.timeout
                word = LEAVING if self.leaving else STUCK if is_stuck else ALIVE
                self._sending[rank] = self.world.Isend(word, rank), word

    def _listen(self) -> None:
        for rank in list(self._receiving):
            while self._receiving[rank].Test():
                self._silence[rank] = 0.0
                self.stuck = self.stuck | {rank} if self._heard[rank] == STUCK else self.stuck - {rank}
                if self._heard[rank] == LEAVING:
                    del self._receiving[rank]
                    self.left |= {rank}
                    break
                self._receiving[rank] = self.world.Irecv(self._heard[rank], rank)
