"""The calls to MPI. None of them blocks: that would spin a core, hold off signals and wait for ever."""

import atexit
import contextlib
import faulthandler
import os
import struct
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

from distgpt.cluster.heartbeat import STUCK_TIMEOUTS, Heartbeat
from distgpt.errors import RankLostError
from distgpt.model.matrix import Floats
from distgpt.system.formatting import format_duration

FIRST_MESSAGE_BYTES = 512  # Most messages fit, and so need no second all-gather.
LENGTH = struct.Struct("<Q")
# MPI makes progress only while it is polled, so we poll in bursts. Between them we sleep instead of
# yielding, which on a busy machine would give away a whole time slice.
BURST_SECONDS = 0.0001
TRANSFER_BURST_SECONDS = 0.002
MIN_SLEEP, MAX_SLEEP = 0.00002, 0.001
SLEEP_FRACTION = 0.01  # of the wait so far. A long wait is for a slower rank, and need not keep a CPU busy.
GRACE_SECONDS = 10.0


class Link:
    """There is one for the life of the process, as MPI can start only once."""

    def __init__(self, mpi: Any, timeout: float) -> None:
        self.mpi, self.timeout = mpi, timeout
        self.world = mpi.COMM_WORLD.Dup()  # Apart from any messages of a Python caller's own.
        self.rank, self.size = self.world.Get_rank(), self.world.Get_size()
        self.hosts: list[str] = []
        self._lock = threading.Lock()  # Not every MPI lets two threads call it at once.
        self._heartbeat = Heartbeat(mpi, mpi.COMM_WORLD.Dup(), self._lock, timeout)
        self._loss: str | None = None
        self._given_up = threading.Event()
        self._in_flight: list[Any] = []  # MPI may write to these buffers even after we have given up.
        threading.Thread(target=self._watch, daemon=True).start()
        atexit.register(self._leave)

    def watch_this_thread(self) -> None:
        self._heartbeat.watch_this_thread()

    def name(self, rank: int) -> str:
        return f"Rank {rank} on {self.hosts[rank]}" if self.hosts else f"Rank {rank}"

    def all_gather(self, message: bytes) -> list[bytes]:
        with_length = LENGTH.pack(len(message)) + message
        padded = self._all_gather(with_length, FIRST_MESSAGE_BYTES)
        ends = [LENGTH.size + LENGTH.unpack_from(message)[0] for message in padded]
        if max(ends) > FIRST_MESSAGE_BYTES:
            padded = self._all_gather(with_length, max(ends))
        return [message[LENGTH.size : end] for message, end in zip(padded, ends, strict=True)]

    def _all_gather(self, message: bytes, size: int) -> list[bytes]:
        ours, everyone = message[:size].ljust(size), bytearray(size * self.size)
        self._complete(self.start(self.world.Iallgather, ours, everyone), BURST_SECONDS)
        return [bytes(everyone[start : start + size]) for start in range(0, len(everyone), size)]

    def broadcast(self, vector: Floats) -> None:
        self._complete(self.start(self.world.Ibcast, vector), TRANSFER_BURST_SECONDS)

    def _complete(self, request: Any, burst: float) -> None:
        self.wait_until(lambda: self.have_completed([request]), burst)

    def start(self, call: Callable[..., Any], *arguments: Any) -> Any:
        """Returns the request that one of MPI's nonblocking calls makes."""
        request = self._call(call, *arguments)
        self._in_flight.append((request, arguments))
        return request

    def have_completed(self, requests: list[Any]) -> bool:
        return bool(self._call(self.mpi.Request.Testall, requests))

    def wait_until(self, is_done: Callable[[], bool], burst: float = TRANSFER_BURST_SECONDS) -> None:
        """`is_done` must poll, and by then all requests must have completed."""
        began, since_exit = time.perf_counter(), 0.0
        until = began + burst
        while not is_done():
            if time.perf_counter() > until:
                sleep = min(max(MIN_SLEEP, SLEEP_FRACTION * (time.perf_counter() - began)), MAX_SLEEP)
                time.sleep(sleep)
                since_exit += sleep * bool(self._heartbeat.left)  # What it sent may yet arrive.
                if since_exit > min(self.timeout, GRACE_SECONDS):
                    self.give_up(f"{self.name(min(self._heartbeat.left))} has exited.")
                if stuck := self._heartbeat.stuck:
                    blocked = format_duration(STUCK_TIMEOUTS * self.timeout)
                    self.give_up(
                        f"{self.name(min(stuck))} has been blocked for {blocked}, as when a disk hangs."
                    )
                until = time.perf_counter() + burst
        self._in_flight.clear()

    def _call(self, call: Callable[..., Any], *arguments: Any) -> Any:
        self._check()
        try:
            with self._lock:
                return call(*arguments)
        except self.mpi.Exception as error:
            self._lose_contact(error)
            self._check()

    def _check(self) -> None:
        if self._loss:
            raise RankLostError(self._loss) from None

    def give_up(self, cause: str = "The job was interrupted.") -> None:
        """Nothing more can be done together. The job ends as this process does, or shortly if it does not."""
        self._loss = self._loss or cause
        self._given_up.set()

    def _lose_contact(self, error: Exception) -> None:
        cause = str(error).partition("\n")[0].removesuffix(", error stack:")
        self.give_up(f"{self.name(self.rank)} has lost contact with another rank ({cause}).")

    def _check_heartbeats(self, seconds: float) -> None:
        try:
            if (silent := self._heartbeat.beat(seconds)) is not None:
                self.give_up(f"{self.name(silent)} has not answered rank {self.rank} for {self.timeout:g}s.")
        except self.mpi.Exception as error:
            self._lose_contact(error)

    def _watch(self) -> None:
        pause = min(1.0, self.timeout / 10)
        while not self._given_up.wait(pause):
            if self._heartbeat.is_over():
                return
            self._check_heartbeats(pause)
        time.sleep(GRACE_SECONDS)  # for the main thread to raise, unless it is stuck
        self._abort()

    def _leave(self) -> None:
        """MPI's own ending waits for every rank without a limit, so first see that they all have come."""
        self._heartbeat.leaving = True
        while not (self._loss or self._heartbeat.is_over()):
            self._check_heartbeats(0)
            time.sleep(0.01)
        if self._loss:
            self._abort()

    def _abort(self) -> NoReturn:
        # The launcher, which would end us, may be out of reach too. This timer needs no GIL.
        faulthandler.dump_traceback_later(3, exit=True, file=os.open(os.devnull, os.O_WRONLY))
        time.sleep(0.2)  # Launchers drop the output that they have not yet passed on.
        with contextlib.suppress(self.mpi.Exception):
            self.mpi.COMM_WORLD.Abort(1)
        os._exit(1)
