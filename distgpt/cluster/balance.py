"""Which windows of a batch each rank computes."""

import heapq
import statistics
from collections.abc import Sequence

from distgpt.cluster.ranks import Place
from distgpt.settings import Settings

OBSERVED_STEPS = 15


class Balance:
    """The split orders a sum. So a run that is measured in steps, and must repeat exactly, splits evenly.

    A run that is measured only in time follows the clock anyway. There a faster rank gets more windows.
    """

    def __init__(self, place: Place, settings: Settings, workers: Sequence[int]) -> None:
        self.rank, self.batch, self.workers = place.rank, settings.batch, workers[: place.ranks]
        self.adapts = settings.steps is None and place.ranks > 1
        self.counts = [len(rank.part(settings.batch)) for rank in place.everyone()]
        self._paces: list[list[float]] = []

    @property
    def windows(self) -> range:
        """This rank's."""
        return range(sum(self.counts[: self.rank]), sum(self.counts[: self.rank + 1]))

    def observe(self, seconds: Sequence[float]) -> None:
        """What each rank took for its windows of a step."""
        if self.adapts:
            self._paces.append([seconds[rank] / self._rounds(rank, n) for rank, n in enumerate(self.counts)])
            if len(self._paces) == OBSERVED_STEPS:
                self._split([statistics.median(paces) for paces in zip(*self._paces, strict=True)])
                self._paces.clear()

    def _rounds(self, rank: int, windows: int) -> int:
        """The windows that its busiest worker has."""
        return -(-windows // self.workers[rank])

    def _split(self, paces: list[float]) -> None:
        """Each window goes to the rank that would finish it first. Each keeps one, to show its pace."""
        self.counts = [1] * len(paces)
        ends = [(self._rounds(rank, 2) * pace, rank) for rank, pace in enumerate(paces)]
        heapq.heapify(ends)
        for _ in range(self.batch - len(paces)):
            rank = ends[0][1]
            self.counts[rank] += 1
            heapq.heapreplace(ends, (self._rounds(rank, self.counts[rank] + 1) * paces[rank], rank))
