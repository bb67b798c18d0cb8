"""The collective operations, for a single rank. `group.py` implements them for several.

Every rank must make the same calls in the same order. Rank 0, the leader, prints, logs and saves.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from distgpt.model.matrix import Floats


class Place(NamedTuple):
    """A rank, and how many there are. A rank beyond that number stands by: it has no part in the work."""

    rank: int
    ranks: int

    def everyone(self) -> list[Place]:
        return [Place(rank, self.ranks) for rank in range(self.ranks)]

    def part(self, count: int) -> range:
        """This rank's even share of so many things. The first ranks have one more, if any are left over."""
        each, rest = divmod(count, self.ranks)
        return range(*(min(count, each * rank + min(rank, rest)) for rank in (self.rank, self.rank + 1)))


class Network(NamedTuple):
    """What each rank can send while all send, and the seconds of a small all-gather."""

    bytes_per_second: float = math.inf
    latency: float = 0.0


ALONE = Place(0, 1)


class Ranks:
    place = ALONE
    neighbours = 1  # the ranks that run on this one's CPUs, counting itself
    network_seconds = 0.0  # so far, without the waits for a slower rank

    @property
    def is_leader(self) -> bool:
        return self.place.rank == 0

    def name(self, rank: int) -> str:
        return f"Rank {rank}"

    def all_gather[T](self, value: T) -> list[T]:
        """Every rank's value, in rank order."""
        return [value]

    def barrier(self) -> None:
        """Wait for all ranks. Raises if one of them has failed."""
        self.all_gather(None)

    def joined[T](self, values: list[T]) -> list[T]:
        """Every rank's values, one rank after another."""
        return values

    def broadcast(self, vector: Floats) -> None:
        """Overwrite it with the leader's."""

    def measure_network(self) -> Network:
        return Network()

    def send(self, message: memoryview, rank: int, tag: int) -> Any:
        """Start sending to another rank. Returns a request, for `have_completed`."""

    def receive(self, room: memoryview, rank: int, tag: int) -> Any:
        """Start receiving from another rank. Returns a request."""

    def have_completed(self, requests: list[Any]) -> bool:
        return True

    def wait_until(self, is_done: Callable[[], bool]) -> None:
        """Call `is_done` until it is, by when all requests must have completed."""

    def together(self) -> contextlib.AbstractContextManager[None]:
        """If the body raises on one rank, it raises on all."""
        return contextlib.nullcontext()

    def common_time(self, now: Callable[[], float]) -> Callable[[], float]:
        """A clock that reads the same on all ranks, so that they all decide alike by it."""
        return now

    def post(self, kind: str, text: str) -> None:
        """Pass a note on to the leader."""

    def deliver_to(self, receive: Callable[[str, str], None]) -> None:
        """Where the leader puts the notes that the others `post`."""
