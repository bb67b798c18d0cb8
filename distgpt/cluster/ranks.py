"""What the ranks do together, and how little of that there is to do for one. `group.py` has it for several.

Every rank must make the same calls in the same order. Rank 0, the leader, prints, logs and saves.
"""

import contextlib
from collections.abc import Callable, Sequence

from distgpt.cluster.place import ALONE
from distgpt.model.matrix import Floats


class Ranks:
    place = ALONE
    neighbours = 1  # the ranks that run on this one's CPUs, counting itself
    network_seconds = 0.0  # so far, without the waits for a slower rank

    @property
    def leads(self) -> bool:
        return self.place.rank == 0

    def name(self, rank: int) -> str:
        return f"Rank {rank}"

    def share[T](self, value: T) -> list[T]:
        """Every rank's value, in rank order."""
        return [value]

    def joined[T](self, values: list[T]) -> list[T]:
        """Every rank's values, one rank after another."""
        return values

    def exchange(self, vector: Floats | None, inbox: Sequence[Floats]) -> None:
        """Overwrite inbox[r] with this rank's range of rank r's vector. Ranks beyond the inbox pass None."""

    def publish(self, vector: Floats) -> None:
        """Overwrite each other rank's range with what that rank holds there."""

    def collect(self, vector: Floats) -> None:
        """Like `publish`, but only the leader receives."""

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
