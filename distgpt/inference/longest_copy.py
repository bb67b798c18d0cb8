"""The longest run of tokens that some samples share with a long text, by Rabin and Karp's rolling hash."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

BLOCK = 1 << 16  # tokens; the hashes of one block stay in the CPU's cache
BASE = 0x9E3779B97F4A7C15  # odd, so it has an inverse modulo 2**64
FILTER_BITS = 20
APART = 0xFFFF  # No token has this id, so no match spans two samples.

Ids = NDArray[np.uint16]


class Hasher:
    def __init__(self, most_tokens: int) -> None:
        self._powers, self._inverses = (
            np.full(most_tokens, base, np.uint64).cumprod() for base in (BASE, pow(BASE, -1, 2**64))
        )

    def windows(self, ids: Ids, length: int) -> NDArray[np.uint64]:
        """A hash for each window of `length` tokens, which does not depend on where that window is."""
        sums = np.zeros(len(ids) + 1, np.uint64)
        np.cumsum(ids * self._powers[1 : len(ids) + 1], out=sums[1:])
        differences = sums[length:] - sums[:-length]
        return differences * self._inverses[: len(differences)]


class Wanted:
    """The samples' windows of one length."""

    def __init__(self, samples: Ids, length: int, hasher: Hasher) -> None:
        self.samples, self.length, self.hasher = samples, length, hasher
        self.hashes, self.places = np.unique(hasher.windows(samples, length), return_index=True)
        self.filter = np.zeros(1 << FILTER_BITS, bool)
        self.filter[self._top_bits(self.hashes)] = True

    def _top_bits(self, hashes: NDArray[np.uint64]) -> NDArray[np.int64]:
        return (hashes >> np.uint64(64 - FILTER_BITS)).view(np.int64)

    def match(self, text: Ids, start: int) -> Ids | None:
        """One that begins in the block at `start`, with all that follows it in both places."""
        hashes = self.hasher.windows(text[start : start + BLOCK + self.length - 1], self.length)
        likely = np.flatnonzero(self.filter[self._top_bits(hashes)])
        nearest = np.searchsorted(self.hashes, hashes[likely]).clip(max=len(self.hashes) - 1)
        equal = self.hashes[nearest] == hashes[likely]
        for there, here in zip(start + likely[equal], self.places[nearest[equal]], strict=True):
            theirs = text[there : there + len(self.samples) - here]
            differs = np.append(theirs != self.samples[here : here + len(theirs)], True)
            if (length := int(differs.argmax())) >= self.length:  # Or else two hashes have collided.
                return theirs[:length]
        return None


def longest_common(samples: Sequence[Sequence[int]], tokens: memoryview) -> list[int]:
    """Each block of the text is asked only whether it has a longer match than the best so far."""
    text = np.frombuffer(tokens, np.uint16)
    joined = np.array([token for sample in samples for token in (*sample, APART)], np.uint16)
    hasher = Hasher(BLOCK + len(joined) + 1)
    best, wanted = joined[:0], Wanted(joined, 1, hasher)
    for start in range(0, len(text), BLOCK):
        while (longer := wanted.match(text, start)) is not None:
            best, wanted = longer, Wanted(joined, len(longer) + 1, hasher)
    return [int(token) for token in best]
