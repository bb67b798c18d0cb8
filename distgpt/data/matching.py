"""Finding the long passages that two texts share, or that one text repeats, in bounded memory.

One text is indexed at every p-th letter, and the other is looked up at every q-th. If p and q have no
common factor, the two meet within any shared passage of p * q letters. Each hit is then extended letter by
letter, so a passage's ends are exact.
"""

import math
import struct
import tempfile
import zlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from pathlib import Path
from typing import Literal, NamedTuple

# Copies of a text often differ in these: in where their lines end, for one.
IGNORED = " \t\n\xa0\u3000\"'‘’“”«»"

MAX_INDEXED = 250_000  # Entries. A longer text is indexed more sparsely, so shorter passages may be missed.
LONGEST_SEED = 126  # letters that are hashed together
BLOCK = 1 << 16
_SCRAMBLED = bytes(167 * byte % 256 for byte in range(256))

type Ranges = list[tuple[int, int]]
"""(start, stop) pairs, in order and apart."""


class Letters:
    """A text in a temporary file: a one-byte hash of each character, without the ignored ones."""

    def __init__(self, folder: Path, ignored: Iterable[str]) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._ignored = _hashed("".join(ignored))
        self.length = 0

    def close(self) -> None:
        self._file.close()

    def append(self, letters: bytes) -> None:
        self._file.seek(self.length)
        self.length += self._file.write(letters)

    def append_text(self, chunks: Iterable[str]) -> None:
        for chunk in chunks:
            self.append(_hashed(chunk).translate(None, self._ignored))

    def read(self, start: int, stop: int) -> bytes:
        self._file.seek(start)
        return self._file.read(stop - start)

    def sizes(self, chunks: Iterable[str], ending: str) -> Iterator[tuple[int, int]]:
        """The characters and the letters of each part of a text. Each part is followed by `ending`."""
        characters = letters = 0
        for chunk in chunks:
            hashed, start = _hashed(chunk), 0
            for length in map(len, chunk.split(ending)):
                characters += length
                letters += len(hashed[start : start + length].translate(None, self._ignored))
                start += length + 1
                if start <= len(chunk):
                    yield characters, letters
                    characters = letters = 0

    def in_characters(self, ranges: Ranges, chunks: Iterable[str]) -> Ranges:
        """Where ranges of a text's letters lie in the text itself."""
        is_letter = bytes(byte not in self._ignored for byte in range(256))
        wanted, found = [end for pair in ranges for end in pair], list[int]()
        letters = characters = 0
        for chunk in chunks:
            if len(found) == len(wanted):
                break
            flags = _hashed(chunk).translate(is_letter)
            count = flags.count(1)
            if wanted[len(found)] < letters + count:
                places = array("q", compress(range(characters, characters + len(chunk)), flags))
                while len(found) < len(wanted) and (letter := wanted[len(found)]) < letters + count:
                    found.append(places[letter - letters] if letter else 0)
            letters, characters = letters + count, characters + len(chunk)
        found += [characters] * (len(wanted) - len(found))
        return list(zip(found[::2], found[1::2], strict=True))


@contextmanager
def letters_of(chunks: Iterable[str], folder: Path, ignored: Iterable[str]) -> Iterator[Letters]:
    letters = Letters(folder, ignored)
    try:
        letters.append_text(chunks)
        yield letters
    finally:
        letters.close()


def _hashed(text: str) -> bytes:
    """One byte for each character: its code point's lowest, XOR a scrambled form of the next."""
    if text.isascii():
        return text.encode()
    code_points = text.encode("utf-32-le", "surrogatepass")
    low, high = code_points[::4], code_points[1::4].translate(_SCRAMBLED)
    return (int.from_bytes(low) ^ int.from_bytes(high)).to_bytes(len(text))


class Match(NamedTuple):
    start: int  # in the text that was searched
    stop: int
    source: int  # where the same letters start in the indexed text


def matches(searched: Letters, indexed: Letters, shortest: int) -> Iterator[Match]:
    """The passages of `searched` that `indexed` has too. If they are one text: that it has earlier."""
    seed = min(shortest // 2, LONGEST_SEED)
    lookup_step = seed + 1
    index_step = max(1, (shortest - seed + 1) // lookup_step, math.ceil(indexed.length / MAX_INDEXED))
    while math.gcd(index_step, lookup_step) > 1:
        index_step += 1
    index: dict[int, int] = {}  # from a seed's hash to its first place
    for first, block in _blocks(indexed, seed, index_step):
        for place in range(0, len(block) - seed + 1, index_step):
            index.setdefault(zlib.crc32(block[place : place + seed]), first + place)

    covered = 0
    for place, source in _hits(searched, index, seed):
        if place < covered or (searched is indexed and source >= place):
            continue
        after = _equal_letters(searched, place, indexed, source, searched.length - place, "big")
        before = _equal_letters(searched, place, indexed, source, place - covered + shortest, "little")
        if after and before + after >= shortest:
            before, covered = min(before, place - covered), place + after
            yield Match(place - before, covered, source - before)


def _blocks(text: Letters, seed: int, step: int) -> Iterator[tuple[int, bytes]]:
    """Each with its place. They overlap, so that a seed at any multiple of `step` is whole in one."""
    span = max(1, BLOCK // step) * step
    return ((first, text.read(first, first + span + seed - 1)) for first in range(0, text.length, span))


def _hits(text: Letters, index: dict[int, int], seed: int) -> Iterator[tuple[int, int]]:
    """The places, `seed` + 1 apart, whose seed is in the index, and what the index has for each."""
    for first, block in _blocks(text, seed, seed + 1):
        seeds = struct.unpack_from("x".join([f"{seed}s"] * ((len(block) + 1) // (seed + 1))), block)
        keys = list(map(zlib.crc32, seeds))  # This and the next line keep Python's own loop to the hits.
        for number in compress(range(len(keys)), map(index.__contains__, keys)):
            yield first + number * (seed + 1), index[keys[number]]


def _equal_letters(
    a: Letters, in_a: int, b: Letters, in_b: int, most: int, order: Literal["big", "little"]
) -> int:
    """How many letters are equal, from two places forwards ("big") or backwards ("little").

    Read as numbers in that byte order, two blocks have their first difference in their XOR's highest byte.
    """
    forwards = order == "big"
    most = min(most, b.length - in_b) if forwards else min(most, in_a, in_b)
    equal = 0
    while size := min(most - equal, max(256, min(equal, BLOCK))):
        offset = equal if forwards else -equal - size
        x = int.from_bytes(a.read(in_a + offset, in_a + offset + size), order)
        y = int.from_bytes(b.read(in_b + offset, in_b + offset + size), order)
        if x != y:
            return equal + size - ((x ^ y).bit_length() + 7) // 8
        equal += size
    return equal


def merged(ranges: Iterable[tuple[int, int]]) -> Ranges:
    result: Ranges = []
    for start, stop in sorted(ranges):
        if result and start <= result[-1][1]:
            result[-1] = result[-1][0], max(stop, result[-1][1])
        else:
            result.append((start, stop))
    return result


def total(ranges: Sequence[tuple[int, int]]) -> int:
    return sum(stop - start for start, stop in ranges)


def pieces(chunks: Iterable[str], ranges: Sequence[tuple[int, int]]) -> Iterator[tuple[bool, str]]:
    """The text, cut at the ends of the ranges. With each piece, whether it lies inside one."""
    ends, passed, place = [end for pair in ranges for end in pair], 0, 0
    for chunk in chunks:
        start = 0
        while passed < len(ends) and (end := ends[passed] - place) <= len(chunk):
            yield passed % 2 == 1, chunk[start:end]
            start, passed = end, passed + 1
        yield passed % 2 == 1, chunk[start:]
        place += len(chunk)
