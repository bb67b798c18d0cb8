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

from distgpt.cluster.pulse import Pulse
from distgpt.errors import RankLostError
from distgpt.model.matrix import Floats

ENVELOPE = 512  # Bytes that hold most messages whole, so that they need no second trip.
LENGTH = struct.Struct("<Q")
# MPI moves bytes only while it is being asked, so we ask in bursts. Between them we nap instead of
# yielding, which on a busy machine would give away a whole time slice.
BURST_SECONDS = 0.0001
TRANSFER_BURST_SECONDS = 0.002
SHORTEST_NAP, LONGEST_NAP = 0.00002, 0.001
NAP_SHARE = 0.01  # of the wait so far. A long wait is for a slower rank, and need not keep a CPU busy.
LAST_WORDS_SECONDS = 10.0


class Link:
    """There is one for the life of the process, as MPI can start only once."""

    def __init__(self, mpi: Any, patience: float) -> None:
        self.mpi, self.patience = mpi, patience
        self.world = mpi.COMM_WORLD.Dup()  # Apart from any messages of a Python caller's own.
        self.rank, self.size = self.world.Get_rank(), self.world.Get_size()
        self.hosts: list[str] = []
        self._lock = threading.Lock()  # Not every MPI lets two threads call it at once.
        self._pulse = Pulse(mpi, mpi.COMM_WORLD.Dup(), self._lock, patience)
        self._loss: str | None = None
        self._given_up = threading.Event()
        self._in_flight: Any = None  # MPI may write to these buffers even after we have given up.
        threading.Thread(target=self._watch, daemon=True).start()
        atexit.register(self._leave)

    def name(self, rank: int) -> str:
        return f"Rank {rank} on {self.hosts[rank]}" if self.hosts else f"Rank {rank}"

    def all_gather(self, message: bytes) -> list[bytes]:
        sealed = LENGTH.pack(len(message)) + message
        envelopes = self._all_gather(sealed, ENVELOPE)
        ends = [LENGTH.size + LENGTH.unpack_from(envelope)[0] for envelope in envelopes]
        if max(ends) > ENVELOPE:
            envelopes = self._all_gather(sealed, max(ends))
        return [envelope[LENGTH.size : end] for envelope, end in zip(envelopes, ends, strict=True)]

    def _all_gather(self, message: bytes, size: int) -> list[bytes]:
        ours, everyone = message[:size].ljust(size), bytearray(size * self.size)
        self._complete(lambda: [self.world.Iallgather(ours, everyone)], BURST_SECONDS)
        return [bytes(everyone[start : start + size]) for start in range(0, len(everyone), size)]

    def transfer(self, sends: dict[int, Floats], receives: dict[int, Floats]) -> None:
        """Both are by rank. Each rank begins with its successor, so that not all send to one at once."""
        order = [(self.rank + distance) % self.size for distance in range(1, self.size + 1)]

        def start() -> list[Any]:
            incoming = [self.world.Irecv(buffer, rank) for rank, buffer in receives.items() if len(buffer)]
            return incoming + [self.world.Isend(sends[rank], rank) for rank in order if sends.get(rank)]

        self._complete(start, TRANSFER_BURST_SECONDS)

    def _complete(self, start: Callable[[], list[Any]], burst: float) -> None:
        began, deserted = time.perf_counter(), 0.0
        try:
            self._check()
            with self._lock:
                requests = start()
            self._in_flight = start, requests
            while not self._poll(requests, burst):
                self._check()
                nap = min(max(SHORTEST_NAP, NAP_SHARE * (time.perf_counter() - began)), LONGEST_NAP)
                time.sleep(nap)
                deserted += nap * bool(self._pulse.left)  # What it sent before it left may yet arrive.
                if deserted > min(self.patience, LAST_WORDS_SECONDS):
                    self.give_up(f"{self.name(min(self._pulse.left))} has exited.")
        except self.mpi.Exception as error:
            self._lose_contact(error)
            self._check()
        self._in_flight = None

    def _poll(self, requests: list[Any], seconds: float) -> bool:
        until = time.perf_counter() + seconds
        with self._lock:
            while not self.mpi.Request.Testall(requests):
                if time.perf_counter() > until:
                    return False
        return True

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

    def _feel_pulse(self, seconds: float) -> None:
        try:
            if (silent := self._pulse.beat(seconds)) is not None:
                self.give_up(f"{self.name(silent)} has not answered rank {self.rank} for {self.patience:g}s.")
        except self.mpi.Exception as error:
            self._lose_contact(error)

    def _watch(self) -> None:
        pause = min(1.0, self.patience / 10)
        while not self._given_up.wait(pause):
            if self._pulse.is_over():
                return
            self._feel_pulse(pause)
        time.sleep(LAST_WORDS_SECONDS)  # for the main thread to raise, unless it is stuck
        self._abort()

    def _leave(self) -> None:
        """MPI's own ending waits for every rank without a limit, so first see that they all have come."""
        self._pulse.leaving = True
        while not (self._loss or self._pulse.is_over()):
            self._feel_pulse(0)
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
