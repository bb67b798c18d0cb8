"""The third pass: from streams of characters to streams of sub-words, which spell the very same text."""

import math
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, count, islice, pairwise
from threading import Lock
from typing import BinaryIO, NamedTuple

from distgpt.data.bpe import FIRST_LEARNT, PIECE
from distgpt.data.cache import Entry, name_for
from distgpt.data.stream import BOS_SIGN, EOS_SIGN, Stream
from distgpt.data.subwords import learn_subwords
from distgpt.data.vocabulary import Vocabulary
from distgpt.system.machine import usable_cores

SAMPLE = 4_000_000  # characters that tokens are learnt from
MEASURED = 250_000  # characters of that sample, on which `Learnt.saving` is measured
BLOCK = 1 << 17  # characters that a thread encodes at once
BLOCKS_AHEAD = 8  # for each thread, so that the quick one need not wait for the others
MAX_CACHED = 1 << 21  # characters of words

_MARKER = re.compile(f"([{BOS_SIGN}{EOS_SIGN}])")


class Learnt(NamedTuple):
    vocabulary: Vocabulary
    saving: float
    """The share of a text's entropy that the tokens remove, if they and characters go by frequency alone.

    It is near 0 for a text without recurring words, such as DNA, however long its tokens are.
    """


def learn(entry: Entry, train: Stream, characters: Vocabulary, size: int, fingerprint: str) -> Learnt:
    """Sub-words for a training stream, unless the cache has them."""
    name = f"{name_for([fingerprint, size])}.json"
    if stored := entry.load(name):
        return Learnt(Vocabulary.from_stored(stored["vocabulary"]), stored["saving"])
    passages = list(_sample(train, characters))
    vocabulary = learn_subwords(passages, size)
    measured = passages[:: math.ceil(sum(map(len, passages)) / MEASURED)]
    saving = 1 - _entropy(vocabulary.encode_many(measured)) / max(1, _entropy(measured))
    entry.store(name, {"vocabulary": vocabulary.stored(), "saving": saving})
    return Learnt(vocabulary, saving)


def _entropy(texts: Iterable[Iterable[object]]) -> float:
    """Of all their symbols together, in nats."""
    counts = Counter(chain.from_iterable(texts))
    total = counts.total()
    return math.fsum(times * math.log(total / times) for times in counts.values())


def _sample(stream: Stream, characters: Vocabulary) -> Iterator[str]:
    """Evenly spaced passages, none of which spans two documents. Of a short stream, all of it."""
    spacing = max(PIECE, stream.length * PIECE // SAMPLE)
    for passage in stream.text(characters, PIECE, spacing):
        yield from filter(None, passage.replace(BOS_SIGN, "").split(EOS_SIGN))


def encode_stream(stream: Stream, characters: Vocabulary, subwords: Vocabulary, file: BinaryIO) -> None:
    """On all cores. Both ways of encoding a block give the same ids, so it does not matter which it gets.

    Looking words up is the quicker way by far, but it holds the GIL. So one thread at a time does that, and
    the others run sentencepiece, which releases it.
    """
    words, has_words, threads = WordCache(subwords), Lock(), usable_cores()

    def encode(block: str) -> bytes:
        if not has_words.acquire(blocking=False):
            return b"".join(_encode_each(_MARKER.split(block), subwords))
        try:
            return words.encode(block)
        finally:
            has_words.release()

    with ThreadPoolExecutor(threads) as pool:
        blocks = subwords.pieces(stream.text(characters), BLOCK)
        file.writelines(pool.map(encode, blocks, buffersize=BLOCKS_AHEAD * threads))


def _encode_each(texts: list[str], subwords: Vocabulary) -> list[bytes]:
    """The ids of each, as a stream stores them. A text is the sign of a marker, or has no such sign."""
    markers = {BOS_SIGN: array("H", [subwords.bos]), EOS_SIGN: array("H", [subwords.eos])}
    encoded = iter(subwords.encode_many([text for text in texts if text not in markers], threads=1))
    return [(markers.get(text) or next(encoded)).tobytes() for text in texts]


class WordCache:
    """Encodes each word only once, as most words of a text have occurred before."""

    def __init__(self, subwords: Vocabulary) -> None:
        self._subwords, self._word = subwords, _word_pattern(subwords)
        self._clear()

    def _clear(self) -> None:
        self._numbers = defaultdict[str, int](count().__next__)  # A new word gets the next number.
        self._encoded: list[str] = []  # by number. In Latin-1, because `str` joins faster than `bytes`.
        self._size = 0

    def encode(self, text: str) -> bytes:
        if self._size > MAX_CACHED:
            self._clear()
        numbers = list(map(self._numbers.__getitem__, self._word.findall(text)))
        new = list(islice(reversed(self._numbers), len(self._numbers) - len(self._encoded)))[::-1]
        self._encoded += (ids.decode("latin-1") for ids in _encode_each(new, self._subwords))
        self._size += sum(map(len, new))
        return "".join(map(self._encoded.__getitem__, numbers)).encode("latin-1")


def _word_pattern(subwords: Vocabulary) -> re.Pattern[str]:
    """Matches a marker, or some letters with all that stands before them. No token spans two matches.

    That holds because whatever follows a letter within some token counts as a letter too.
    """
    learnt = subwords.tokens[FIRST_LEARNT:]
    neighbours = {pair for token in learnt for pair in pairwise(token)}
    letters = {"a", *filter(str.isalpha, "".join(learnt))}
    while more := {second for first, second in neighbours if first in letters} - letters:
        letters |= more
    markers = BOS_SIGN + EOS_SIGN
    listed = re.escape("".join(sorted(letters.difference(markers))))
    return re.compile(f"[^{listed}{markers}]++[{listed}]*+|[{listed}]++|[{markers}]")
