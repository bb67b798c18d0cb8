"""Which text is held out for validation: the model is scored on it and never trained on it."""

import math
import zlib
from collections.abc import Iterable, Iterator

HELD_OUT_CAP = 200_000  # Characters. More would make validation slower, and hardly more exact.
HASH_RANGE = 1 << 32
_LONGEST_WAIT = 10_000  # Characters that a cut waits for the end of a line.

Piece = tuple[bool, str]
"""Whether a stretch of text is held out, and the text."""


def held_out_size(total: int) -> int:
    return min(total // 10, HELD_OUT_CAP)


def split_tail(chunks: Iterable[str], length: int) -> Iterator[Piece]:
    """Hold out the last tenth of a file. It has no cap, to match published results."""
    to_train = length * 9 // 10
    for chunk in chunks:
        yield False, chunk[:to_train]
        yield True, chunk[to_train:]
        to_train = max(0, to_train - len(chunk))


class Spread:
    """Holds out evenly spaced blocks. Positions run on through all files, so tiny files count too.

    The text is divided into equal periods, and a block is due in the middle of each. Each cut then waits
    for the end of a line, and what a block takes too much comes off the next.
    """

    def __init__(self, total: int, wanted: int, line_length: int) -> None:
        self._total = total
        self._wanted = wanted
        self._blocks = max(1, math.isqrt(self._wanted) // 4)  # More text gives more blocks, and longer ones.
        max_wait = min(total // self._blocks // 4, _LONGEST_WAIT)
        self._max_wait = max_wait if line_length <= max_wait else 0  # Lines too long to wait for.
        self._place = 0
        self._held = 0
        self._holding = False
        self._block = 0
        self._due = self._start_of(0)

    def split(self, chunks: Iterable[str]) -> Iterator[Piece]:
        """Split the next file."""
        for chunk in chunks:
            while (cut := self._find_cut(chunk)) is not None:
                yield self._take(chunk[:cut])
                chunk = chunk[cut:]
                self._switch_sides()
            yield self._take(chunk)

    def _find_cut(self, text: str) -> int | None:
        earliest = self._due - self._place
        latest = earliest + self._max_wait
        newline = text.find("\n", max(0, earliest - 1), latest)
        if newline >= 0:
            return newline + 1
        return latest if latest <= len(text) else None

    def _take(self, text: str) -> Piece:
        self._place += len(text)
        self._held += len(text) if self._holding else 0
        return self._holding, text

    def _switch_sides(self) -> None:
        owed = self._wanted * (self._block + 1) // self._blocks - self._held
        self._holding = not self._holding and owed > 0
        if self._holding:
            self._due = self._place + owed
        else:
            self._block += 1
            self._due = max(self._start_of(self._block), self._place + 1)

    def _start_of(self, block: int) -> int:
        return (self._total * (2 * block + 1) - self._wanted) // (2 * self._blocks)


def hash_lines(lines: Iterable[str]) -> Iterator[int]:
    """Unlike `hash`, CRC-32 is the same in every process."""
    return map(zlib.crc32, map(str.encode, lines))


class ByHash:
    """Holds out the lines whose hash is under a limit, so that equal lines are never on both sides."""

    def __init__(self, total: int, lowest_hash: int, highest_hash: int) -> None:
        limit = HASH_RANGE * min(total, 10 * HELD_OUT_CAP) // (10 * total)
        self._limit = min(max(limit, lowest_hash + 1), highest_hash)  # Each side gets at least one line.
        self._room = 2 * HELD_OUT_CAP

    def split(self, lines: list[str]) -> tuple[list[str], list[str]]:
        """The lines to train on, and the lines held out."""
        training, held = [], []
        for line, value in zip(lines, hash_lines(lines), strict=True):
            if value >= self._limit:
                training.append(line)
            elif self._room > 0:  # Or else one line with a million copies would swamp the validation.
                held.append(line)
                self._room -= len(line) + 1
        return training, held
