"""The third pass: from streams of characters to streams of sub-words, which spell the very same text."""

import math
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from threading import Lock
from typing import BinaryIO, NamedTuple

from distgpt.data.bpe import PIECE
from distgpt.data.cache import Entry, name_for
from distgpt.data.stream import BOS_SIGN, EOS_SIGN, Stream
from distgpt.data.subwords import learn_subwords
from distgpt.data.vocabulary import Vocabulary
from distgpt.data.word_cache import WordCache
from distgpt.system.machine import usable_cores

SAMPLE = 4_000_000  # characters that tokens are learnt from
MEASURED = 250_000  # characters of that sample, on which `Learnt.saving` is measured
BLOCK = 1 << 17  # characters that a thread encodes at once
BLOCKS_AHEAD = 8  # for each thread, so that the quick one need not wait for the others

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

    Looking words up is the quicker way by far, but it often holds the GIL. So one thread at a time does that,
    and the others run sentencepiece, which releases it.
    """
    encode_each = partial(_encode_each, subwords=subwords)
    words, has_words, threads = WordCache(subwords, encode_each), Lock(), usable_cores()

    def encode(block: str) -> bytes:
        if not has_words.acquire(blocking=False):
            return b"".join(encode_each(_MARKER.split(block)))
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
