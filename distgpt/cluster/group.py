"""Several ranks. Each round is an all-gather of one small value from each rank, or of its failure.

A rank that fails says so in the next round, whatever that round is for, and all raise there. No tensor
moves except right after a round, so nobody is ever left waiting for a rank that has failed.
"""

import contextlib
import pickle
import socket
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from distgpt.cluster.link import Link
from distgpt.cluster.ranks import Network, Place, Ranks
from distgpt.errors import DistgptError, InputError, RankLostError, StoppedError
from distgpt.model.matrix import Floats
from distgpt.system import linux

PROBE_BYTES = (1 << 18, 1 << 20, 1 << 22, 1 << 24)
PROBE_SECONDS = 0.1  # A link may pass a shorter burst faster than it can go on.


class Message(NamedTuple):
    value: Any
    failure: DistgptError | None
    notes: list[tuple[str, str]]
    now: float
    waited: float  # for MPI, since the sender's last message


class Group(Ranks):
    def __init__(self, link: Link) -> None:
        self.link, self.place = link, Place(link.rank, link.size)
        link.watch_this_thread()
        self._failed = False  # whether all know of a failure
        self._notes: list[tuple[str, str]] = []
        self._receive: Callable[[str, str], None] = lambda kind, text: None
        self._own_time: Callable[[], float] = float
        self._leaders_time = self._waited = 0.0
        hosts_and_cpus = self.all_gather((socket.gethostname(), linux.allowed_cpus()))
        self.neighbours = hosts_and_cpus.count(hosts_and_cpus[link.rank])
        link.hosts = [host for host, _ in hosts_and_cpus]

    def name(self, rank: int) -> str:
        return self.link.name(rank)

    def all_gather[T](self, value: T) -> list[T]:
        self._deliver()
        messages = self._round(value, None)
        if failure := self._first_failure(messages):
            raise failure
        return [message.value for message in messages]

    def joined[T](self, values: list[T]) -> list[T]:
        return [value for some in self.all_gather(values) for value in some]

    def broadcast(self, vector: Floats) -> None:
        self.barrier()
        self.link.broadcast(vector)

    def measure_network(self) -> Network:
        """All send to all, as in a step, and ever more until that takes long enough to time."""
        others = [rank for rank in range(self.place.ranks) if rank != self.place.rank]
        for total in PROBE_BYTES:
            out, *rooms = (memoryview(bytearray(total // len(others))) for _ in range(self.place.ranks))
            self.barrier()
            began = time.perf_counter()
            requests = [self.receive(room, rank, 0) for room, rank in zip(rooms, others, strict=True)]
            requests += [self.send(out, rank, 0) for rank in others]
            self.link.wait_until(partial(self.have_completed, requests))
            if (
                seconds := max(self.all_gather(time.perf_counter() - began))
            ) > PROBE_SECONDS and total > PROBE_BYTES[0]:
                break
        ends = [self.all_gather(time.perf_counter())[0] for _ in range(10)]
        return Network(total / seconds, statistics.median(after - before for before, after in pairwise(ends)))

    def send(self, message: memoryview, rank: int, tag: int) -> Any:
        return self.link.start(self.link.world.Isend, message, rank, tag)

    def receive(self, room: memoryview, rank: int, tag: int) -> Any:
        return self.link.start(self.link.world.Irecv, room, rank, tag)

    def have_completed(self, requests: list[Any]) -> bool:
        return self.link.have_completed(requests)

    def wait_until(self, is_done: Callable[[], bool]) -> None:
        began = time.perf_counter()
        self.link.wait_until(is_done)
        self._waited += time.perf_counter() - began

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        try:
            try:
                yield
                self.barrier()
                self._deliver()
            except Exception as error:
                if not (self._failed or isinstance(error, RankLostError)):
                    messages = self._round(None, self._portable(error))
                    failure = self._first_failure(messages)
                    if failure and not (self.is_leader and failure is messages[0].failure):
                        raise failure from error
                self._deliver()
                raise
        except DistgptError as error:
            error.is_duplicate = not (self.is_leader or isinstance(error, RankLostError))
            raise
        except BaseException as error:
            if not isinstance(error, Exception):  # A second Ctrl-C may have come in the middle of a round.
                self.link.give_up()
            raise

    def common_time(self, now: Callable[[], float]) -> Callable[[], float]:
        """The leader's, as of the latest round."""
        self._own_time = now
        self.barrier()

        def leaders() -> float:
            now()  # The clock counts a long gap between two readings as suspension.
            return self._leaders_time

        return leaders

    def post(self, kind: str, text: str) -> None:
        self._notes.append((kind, f"{self.name(self.place.rank)}: {text}"))

    def deliver_to(self, receive: Callable[[str, str], None]) -> None:
        self._receive = receive

    def _deliver(self) -> None:
        """Never between a round and its transfer, as a listener may raise."""
        while self.is_leader and self._notes:
            self._receive(*self._notes.pop(0))

    def _round(self, value: Any, failure: DistgptError | None) -> list[Message]:
        began = time.perf_counter()
        notes = [] if self.is_leader else self._notes
        ours = pickle.dumps((value, failure, notes, self._own_time(), self._waited))
        messages = [Message(*pickle.loads(theirs)) for theirs in self.link.all_gather(ours)]
        notes.clear()
        if self.is_leader:
            self._notes += [note for message in messages for note in message.notes]
        self._leaders_time = messages[0].now
        # The last rank to arrive has waited for nothing but the network.
        self.network_seconds += min(message.waited for message in messages)
        self._waited = time.perf_counter() - began
        return messages

    def _first_failure(self, messages: list[Message]) -> DistgptError | None:
        """The same for all. A fault comes before a mere request to stop."""
        failures = [message.failure for message in messages if message.failure]
        self._failed |= bool(failures)
        return min(failures, key=lambda failure: isinstance(failure, StoppedError), default=None)

    def _portable(self, error: Exception) -> DistgptError:
        """As the other ranks will raise it: with the same exit status, and saying whose it is."""
        if isinstance(error, StoppedError):
            return StoppedError(error.by)
        is_input = isinstance(error, InputError) or (isinstance(error, OSError) and error.filename)
        cause = str(error) if isinstance(error, DistgptError) else f"{type(error).__name__}: {error}"
        return (InputError if is_input else DistgptError)(f"{self.name(self.place.rank)}: {cause}")
