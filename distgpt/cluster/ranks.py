"""The collective operations, for a single rank. `group.py` implements them for several.

Every rank must make the same calls in the same order. Rank 0, the leader, prints, logs and saves.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

from distgpt.model.matrix import Floats
from distgpt.optim.adam import CHUNK


class Place(NamedTuple):
    """A rank, and how many there are. Its part of the work depends on nothing else, as that orders sums."""

    rank: int
    ranks: int

    def everyone(self) -> list[Place]:
        return [Place(rank, self.ranks) for rank in range(self.ranks)]

    def part(self, count: int) -> range:
        """This rank's even share of so many things. If there are too few, the first ranks have one each."""
        each, rest = divmod(count, self.ranks)
        return range(*(each * rank + min(rank, rest) for rank in (self.rank, self.rank + 1)))

    def owned(self, parameters: int) -> slice:
        """The parameters that this rank updates: whole chunks."""
        chunks = self.part(-(-parameters // CHUNK))
        return slice(min(parameters, chunks.start * CHUNK), min(parameters, chunks.stop * CHUNK))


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

    def exchange(self, vector: Floats | None, inbox: Sequence[Floats]) -> None:
        """All-to-all: overwrite inbox[r] with this rank's range of rank r's vector. Idle ranks pass None."""

    def publish(self, vector: Floats) -> None:
        """All-gather: overwrite each other rank's range with what that rank holds there."""

    def collect(self, vector: Floats) -> None:
        """Gather: like `publish`, but only the leader receives."""

    def broadcast(self, vector: Floats) -> None:
        """Overwrite it with the leader's."""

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
