"""Deduplication. A model that has trained on a copy of its held-out text is rewarded for memorising.

Before the split, a long passage that repeats an earlier one is left out, so two copies of a book train as
one. After the split, shorter passages that the two sides still share are taken out of one of them.
"""

import bisect
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from distgpt.data.matching import IGNORED, Ranges, letters_of, matches, merged, total
from distgpt.data.stream import Stream
from distgpt.data.vocabulary import BOS, EOS, Vocabulary

# Lengths are in letters: characters other than white space and quotes.
SHORTEST_REPEAT = 1000  # Shorter ones, such as a refrain or a template, are part of what there is to learn.
SHORTEST_OVERLAP = 80
MIN_LEFT = 2000  # A text with fewer letters beside its repeats is a toy pattern, and stays as it is.
MAX_EDITIONS = 4  # A held-out passage with more copies than this in training is boilerplate.

type Reader = Callable[[], Iterable[str]]
"""Reads a document from its start."""


def find_repeats(documents: Sequence[Reader], folder: Path) -> list[Ranges]:
    """For each document, the characters that repeat earlier text."""
    with letters_of((), folder, IGNORED) as letters:
        starts = [0]
        for read in documents:
            letters.append_text(read())
            starts.append(letters.length)
        repeats = merged((start, stop) for start, stop, _ in matches(letters, letters, SHORTEST_REPEAT))

        found: list[Ranges] = [[] for _ in documents]
        for start, stop in repeats if letters.length - total(repeats) >= MIN_LEFT else ():
            for number in range(bisect.bisect(starts, start) - 1, bisect.bisect_left(starts, stop)):
                first, length = starts[number], starts[number + 1] - starts[number]
                own = max(0, start - first), min(length, stop - first)
                # A repeat may run on into the next document by chance, for a few letters.
                if own[1] - own[0] >= min(length, SHORTEST_OVERLAP):
                    found[number].append(own)
        return [
            letters.in_characters(ranges, read()) if ranges else []
            for ranges, read in zip(found, documents, strict=True)
        ]


class Overlap(NamedTuple):
    """The passages that are on both sides, as ranges of tokens."""

    held_out: Ranges
    training: Ranges | None  # None if they are boilerplate


def find_overlap(training: Stream, held_out: Stream, vocabulary: Vocabulary, folder: Path) -> Overlap:
    ignored = [chr(vocabulary.ids[token]) for token in (*IGNORED, BOS, EOS) if token in vocabulary.ids]
    with (
        letters_of(training.chunks(), folder, ignored) as trained,
        letters_of(held_out.chunks(), folder, ignored) as held,
        letters_of((), folder, ignored) as shared,
    ):
        copies, sources, copied = list[tuple[int, int]](), set[tuple[int, int]](), 0
        for start, stop, source in matches(trained, held, SHORTEST_OVERLAP):
            sources.add((source, source + stop - start))
            copied += stop - start
            if copied <= MAX_EDITIONS * held.length:  # The rest would only take memory.
                copies.append((start, stop))

        # That has found each passage's first place in the held-out text. Now find its other places there.
        first_places = merged(sources)
        for start, stop in first_places:
            shared.append(held.read(start, stop))
        other_places = ((start, stop) for start, stop, _ in matches(held, shared, SHORTEST_OVERLAP))
        in_held_out = merged([*first_places, *other_places])

        is_boilerplate = copied > MAX_EDITIONS * total(in_held_out)
        return Overlap(
            held.in_characters(in_held_out, held_out.chunks()),
            None if is_boilerplate else trained.in_characters(merged(copies), training.chunks()),
        )


def find_shared_lines(training: Stream, held_out: Stream, vocabulary: Vocabulary) -> Ranges:
    """The held-out documents that the training stream has too, as ranges of tokens."""
    shared = set(held_out.documents(vocabulary)).intersection(training.documents(vocabulary))
    ranges, start = [], 0
    for document in held_out.documents(vocabulary):
        if document in shared:
            ranges.append((start, start + len(document) + 1))
        start += len(document) + 1
    return merged(ranges)
