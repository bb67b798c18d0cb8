"""Adding up the ranks' gradients, while the workers are still computing them.

Each tile has an owner. As soon as the backward pass has finished a tile, every other rank sends its part
there. The owner adds the parts in rank order, and sends the sum to all. It then takes that rounded copy as
its own sum too, so that all ranks hold the same bits.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from distgpt.cluster.ranks import Place, Ranks
from distgpt.cluster.tiles import Codec, Message, Tile, tiles_of
from distgpt.errors import RankLostError
from distgpt.model.parameters import Shape

PART, SUM = 1, 2  # MPI's tags. Messages with one tag arrive in the order in which they were sent.
POLL_SECONDS = 0.001  # MPI makes progress only while it is polled.


class Transfer:
    """One tile's messages, and the receives that it waits for in this step."""

    def __init__(self, tile: Tile, owner: int, place: Place, bits: int) -> None:
        self.tile, self.owner, self.is_ours = tile, owner, owner == place.rank
        others = [rank for rank in range(place.ranks) if rank != place.rank]
        self.outgoing = Message(tile, bits)
        self.incoming = {rank: Message(tile, bits) for rank in (others if self.is_ours else [owner])}
        self.receives: list[Any] = []
        self.is_begun = False


class AllReduce:
    def __init__(self, ranks: Ranks, place: Place, shape: Shape, codec: Codec, threads: int) -> None:
        self.ranks, self.rank, self.codec = ranks, place.rank, codec
        self.transfers = [
            Transfer(tile, number % place.ranks, place, codec.bits)
            for number, tile in enumerate(tiles_of(shape))
        ]
        self._threads = ThreadPoolExecutor(threads) if threads > 1 else None
        self._first_seconds = 0.0  # after which the step before had its first tile

    @contextmanager
    def during(self, step: int) -> Iterator[None]:
        """The body computes the gradient, and calls `advance` meanwhile. Afterwards the total is the sum.

        If the body fails, this rank still sends what it has, because the others wait for that. They hear of
        the failure next, and so never use the result.
        """
        self._step, self._began, self._sends = step, time.perf_counter(), list[Any]()
        self._unfinished = deque(self.transfers)
        self._ours, self._theirs = (
            deque(t for t in self.transfers if t.is_ours == ours) for ours in (True, False)
        )
        for transfer in self.transfers:
            tag, transfer.is_begun = PART if transfer.is_ours else SUM, False
            transfer.receives = [
                self.ranks.receive(m.room, rank, tag) for rank, m in transfer.incoming.items()
            ]
        try:
            yield
        except RankLostError:
            raise
        except Exception:
            self.ranks.wait_until(self._is_done)
            raise
        self.ranks.wait_until(self._is_done)

    def advance(self, stages_done: float) -> float:
        """Do all that is possible now. Returns the seconds after which there may be more to do."""
        finished = _leading(self._unfinished, lambda transfer: transfer.tile.stage <= stages_done)
        if len(self._unfinished) + len(finished) == len(self.transfers):
            elapsed = time.perf_counter() - self._began
            if not finished:
                return max(POLL_SECONDS, (self._first_seconds - elapsed) / 2)
            self._first_seconds = elapsed

        for transfer in self._each(self._contribute, finished):
            if not transfer.is_ours:
                self._sends.append(self.ranks.send(transfer.outgoing.used, transfer.owner, PART))
        for transfer in self._each(self._reduce, _leading(self._ours, self._has_arrived)):
            self._sends += [self.ranks.send(transfer.outgoing.used, rank, SUM) for rank in transfer.incoming]
        list(self._each(self._take_sum, _leading(self._theirs, self._has_arrived)))
        return POLL_SECONDS

    def _is_done(self) -> bool:
        self.advance(math.inf)
        return not (self._ours or self._theirs) and self.ranks.have_completed(self._sends)

    def _has_arrived(self, transfer: Transfer) -> bool:
        return self.ranks.have_completed(transfer.receives) and transfer.is_begun

    def _each(self, work: Callable[[Transfer], Transfer], transfers: list[Transfer]) -> Iterator[Transfer]:
        return (self._threads.map if self._threads and len(transfers) > 1 else map)(work, transfers)

    def _contribute(self, transfer: Transfer) -> Transfer:
        self.codec.sum_slots(transfer.tile)
        if not transfer.is_ours:
            self.codec.write(transfer.outgoing, transfer.tile, self._step, self.rank)
        transfer.is_begun = True
        return transfer

    def _reduce(self, transfer: Transfer) -> Transfer:
        for part in transfer.incoming.values():
            self.codec.read(part, transfer.tile, accumulate=True)
        self.codec.write(transfer.outgoing, transfer.tile, self._step, self.rank)
        self.codec.read(transfer.outgoing, transfer.tile, accumulate=False)
        return transfer

    def _take_sum(self, transfer: Transfer) -> Transfer:
        self.codec.read(transfer.incoming[transfer.owner], transfer.tile, accumulate=False)
        return transfer


def _leading(queue: deque[Transfer], is_ready: Callable[[Transfer], bool]) -> list[Transfer]:
    """Take transfers from the front for as long as they are ready."""
    ready = []
    while queue and is_ready(queue[0]):
        ready.append(queue.popleft())
    return ready
