"""Encoding a long text into sub-words quickly: most of its words have occurred before, and are looked up."""

__lazy_modules__ = ["numpy"]

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from distgpt.data.stream import BOS_SIGN, EOS_SIGN
from distgpt.data.vocabulary import Vocabulary

SLOT_BITS = 19  # A slot takes 32 bytes.
KEY_BYTES = 16  # A key is a word's bytes, padded with zeros, and then its length.
SLOT_IDS = 8
PADDING = 0xFFFF  # is no token's id
MULTIPLIERS = 0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F  # odd, with well-mixed bits


class WordCache:
    """A direct-mapped cache: a word's hash names its one slot, and a new word replaces the one there.

    A slot holds the whole word, so a hit is exact. Words that are too long for a slot are always encoded.
    """

    def __init__(self, subwords: Vocabulary, encode_each: Callable[[list[str]], list[bytes]]) -> None:
        self._encode_each, self._begins_word = encode_each, _word_beginnings(subwords)
        self._slots = np.zeros((1 << SLOT_BITS, KEY_BYTES + 2 * SLOT_IDS), np.uint8)

    def encode(self, text: str) -> bytes:
        """Its ids, as a stream stores them."""
        data = text.encode()
        codes = np.frombuffer(data, np.uint8)
        pairs = codes[:-1].astype(np.uint16) << 8 | codes[1:]
        starts = np.append(0, np.flatnonzero(self._begins_word.take(pairs)) + 1)
        stops = np.append(starts[1:], len(data))
        keys = _keys(data, starts, stops - starts)
        places = (keys[:, 0] * MULTIPLIERS[0] + keys[:, 1] * MULTIPLIERS[1]) >> 64 - SLOT_BITS

        found = self._slots.take(places, axis=0)
        known = found.view(np.uint64)
        missed = np.flatnonzero((known[:, 0] != keys[:, 0]) | (known[:, 1] != keys[:, 1]))
        spans = zip(starts[missed].tolist(), stops[missed].tolist(), strict=True)
        encoded = self._encode_each([data[start:stop].decode() for start, stop in spans])
        new = np.frombuffer(b"".join(encoded), np.uint16)
        counts = np.fromiter(map(len, encoded), np.int64, len(encoded)) // 2

        rows = np.ascontiguousarray(found[:, KEY_BYTES:]).view(np.uint16)
        rows[missed] = PADDING
        filled = np.flatnonzero(rows != PADDING)
        ids = np.insert(rows.take(filled), np.searchsorted(filled, missed * SLOT_IDS).repeat(counts), new)

        fits = (counts <= SLOT_IDS) & (stops[missed] - starts[missed] < KEY_BYTES)
        self._store(places[missed[fits]], keys[missed[fits]], new[fits.repeat(counts)], counts[fits])
        return ids.tobytes()

    def _store(self, places: np.ndarray, keys: np.ndarray, ids: np.ndarray, counts: np.ndarray) -> None:
        """Each word has the next `counts` of the `ids`."""
        rows = np.full((len(places), SLOT_IDS), PADDING, np.uint16)
        rows[np.arange(SLOT_IDS) < counts[:, None]] = ids
        places, first = np.unique(places, return_index=True)  # Two new words may share a slot.
        self._slots[places] = np.hstack([keys.view(np.uint8), rows.view(np.uint8)])[first]


def _word_beginnings(subwords: Vocabulary) -> np.ndarray:
    """For each pair of bytes, whether a word begins at the second.

    One begins at any ASCII character but a letter, unless a token could span the pair. A marker is a word.
    """
    begins = np.zeros((256, 256), bool)
    begins[:, [code for code in range(128) if not chr(code).isalpha()]] = True
    for pair in {pair for spelling in subwords.spellings for pair in pairwise(spelling)}:
        begins[pair] = False
    for marker in map(ord, (BOS_SIGN, EOS_SIGN)):
        begins[marker, :] = begins[:, marker] = True
    return begins.ravel()


def _keys(data: bytes, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Two 64-bit numbers for each word. A longer word than a key can hold gets a length that no slot has."""
    lengths = np.minimum(lengths, KEY_BYTES)
    windows = np.ndarray(len(data), f"V{KEY_BYTES}", data + bytes(KEY_BYTES), strides=(1,))
    masks = 0xFF * np.tri(KEY_BYTES + 1, KEY_BYTES, -1, np.uint8)  # Row n keeps the first n bytes.
    keys = windows[starts].view(np.uint8).reshape(-1, KEY_BYTES) & masks.take(lengths, axis=0)
    keys[:, -1] = lengths
    return keys.view(np.uint64)
