"""How much of what a model writes is not in its text. Each question takes one pass over that text.

The corpus is one of characters. A model of sub-words can also write characters that it lacks.
"""

__lazy_modules__ = ["distgpt.inference.longest_copy"]

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

from distgpt.data.corpus import Corpus
from distgpt.data.stream import Stream, ids_as_str
from distgpt.data.vocabulary import Vocabulary
from distgpt.inference.longest_copy import longest_common


@dataclass(frozen=True)
class NewLines:
    new_share: float  # of the samples, that are no line of the training text
    held_out_share: float  # that are new, and yet real: lines of the held-out text

    def __str__(self) -> str:
        return (
            f"{self.new_share:.0%} of these lines are not in the training text. "
            f"{self.held_out_share:.0%} are in the held-out text alone."
        )


@dataclass(frozen=True)
class CopiedPassage:
    longest_copy: str  # the longest piece of any sample that is also in the training text

    def __str__(self) -> str:
        return (
            f"The longest passage copied from the training text has {len(self.longest_copy):,} characters: "
            f"{self.longest_copy!r}"
        )


def lines_in(stream: Stream, vocabulary: Vocabulary, lines: Iterable[str]) -> set[str]:
    """Those of `lines` that are documents of the stream."""
    possible = (line for line in lines if not vocabulary.unknown_in(line))
    wanted = {ids_as_str([vocabulary.bos, *vocabulary.encode(line)]): line for line in possible}
    return {wanted[document] for document in stream.documents(vocabulary) if document in wanted}


def new_lines(corpus: Corpus, lines: Sequence[str]) -> NewLines:
    trained = lines_in(corpus.train, corpus.vocabulary, lines)
    new = [line for line in lines if line not in trained]
    held_out = lines_in(corpus.validation, corpus.vocabulary, new)
    return NewLines(len(new) / len(lines), sum(line in held_out for line in new) / len(lines))


def copied_passage(corpus: Corpus, passages: Sequence[str]) -> CopiedPassage:
    vocabulary = corpus.vocabulary
    runs = [
        [vocabulary.ids[character] for character in run]
        for passage in passages
        for is_known, run in groupby(passage, vocabulary.ids.__contains__)
        if is_known
    ]
    return CopiedPassage(vocabulary.decode(longest_common(runs, corpus.train.open())))
