"""The third pass: from streams of characters to streams of sub-words, which spell the very same text."""

import re
from array import array
from collections.abc import Iterator
from itertools import pairwise
from typing import BinaryIO, NamedTuple

from distgpt.data.bpe import FIRST_LEARNT, PIECE
from distgpt.data.cache import Entry, name_for
from distgpt.data.stream import BOS_SIGN, EOS_SIGN, Stream
from distgpt.data.subwords import learn_subwords
from distgpt.data.vocabulary import Vocabulary

SAMPLE = 4_000_000  # characters that tokens are learnt from
MEASURED_SHARE = 16  # One passage of the sample in so many is encoded, to see how long the tokens are.
BLOCK = 1 << 18  # characters that are encoded at once
MAX_REMEMBERED = 1 << 21  # characters of the words whose tokens are remembered


class Learnt(NamedTuple):
    vocabulary: Vocabulary
    token_length: float  # the mean, in characters, on the sample


def learn(entry: Entry, train: Stream, characters: Vocabulary, size: int, fingerprint: str) -> Learnt:
    """Sub-words for a training stream, unless the cache has them."""
    name = f"{name_for([fingerprint, size])}.json"
    if stored := entry.load(name):
        return Learnt(Vocabulary.from_stored(stored["vocabulary"]), stored["token_length"])
    passages = list(_sample(train, characters))
    vocabulary = learn_subwords(passages, size)
    measured = passages[::MEASURED_SHARE]
    token_length = sum(map(len, measured)) / sum(map(len, vocabulary.encode_many(measured)))
    entry.store(name, {"vocabulary": vocabulary.stored(), "token_length": token_length})
    return Learnt(vocabulary, token_length)


def _sample(stream: Stream, characters: Vocabulary) -> Iterator[str]:
    """Evenly spaced passages, none of which spans two documents. Of a short stream, all of it."""
    spacing = max(PIECE, stream.length * PIECE // SAMPLE)
    for passage in stream.text(characters, PIECE, spacing):
        yield from filter(None, passage.replace(BOS_SIGN, "").split(EOS_SIGN))


def encode_stream(stream: Stream, characters: Vocabulary, subwords: Vocabulary, file: BinaryIO) -> None:
    """Most words of a text have occurred before, so only new ones go to the encoder, which uses all cores."""
    markers = {BOS_SIGN: array("H", [subwords.bos]).tobytes(), EOS_SIGN: array("H", [subwords.eos]).tobytes()}
    word, known, remembered = _word_pattern(subwords), dict(markers), 0
    for block in subwords.pieces(stream.text(characters), BLOCK):
        if remembered > MAX_REMEMBERED:
            known, remembered = dict(markers), 0
        words = word.findall(block)
        new = list(set(words).difference(known))
        known.update(zip(new, map(bytes, subwords.encode_many(new)), strict=True))
        remembered += sum(map(len, new))
        file.write(b"".join(map(known.__getitem__, words)))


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
