"""Deduplication. A model that has trained on a copy of its held-out text is rewarded for memorising.

Before the split, a long passage that repeats an earlier one is left out, so two copies of a book train as
one. After the split, shorter passages that the two sides still share are taken out of one of them.
"""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from distgpt.data.matching import IGNORED, Ranges, letters_of, matches, merged, total
from distgpt.data.reading import END
from distgpt.data.stream import Stream
from distgpt.data.vocabulary import BOS, EOS, Vocabulary

# Lengths are in letters: characters other than white space and quotes.
SHORTEST_REPEAT = 1000  # Shorter ones, such as a refrain or a template, are part of what there is to learn.
SHORTEST_OVERLAP = 80
MIN_LEFT = 2000  # A text with fewer letters beside its repeats is a toy pattern, and stays as it is.
MAX_EDITIONS = 4  # A held-out passage with more copies than this in training is boilerplate.


def find_repeats(read: Callable[[], Iterable[str]], longest_whole: int, folder: Path) -> Ranges:
    """The characters that repeat earlier text, in the documents that `read` gives from their start.

    A document that is all repeat goes with its END. Of one up to `longest_whole` long, no part goes alone.
    """
    with letters_of(read(), folder, IGNORED + END) as letters:
        repeats = merged((start, stop) for start, stop, _ in matches(letters, letters, SHORTEST_REPEAT))
        if not repeats or letters.length - total(repeats) < MIN_LEFT:
            return []

        whole: Ranges = []
        parts: list[tuple[tuple[int, int], _Document]] = []
        for document, own in _by_document(repeats, letters.sizes(read(), END)):
            if own == [(document.first_letter, document.stop_letter)]:
                start = whole.pop()[0] if whole and whole[-1][1] == document.start else document.start
                whole.append((start, document.stop + len(END)))
            elif document.stop - document.start > longest_whole:
                # A repeat may run on into the next document by chance, for a few letters.
                parts += [(part, document) for part in own if part[1] - part[0] >= SHORTEST_OVERLAP]

        found = letters.in_characters([part for part, _ in parts], read())
        clipped = (
            (document.start if part[0] == document.first_letter else start, min(stop, document.stop))
            for (start, stop), (part, document) in zip(found, parts, strict=True)
        )
        return merged([*whole, *clipped])


class _Document(NamedTuple):
    start: int  # in characters
    stop: int
    first_letter: int
    stop_letter: int


def _by_document(repeats: Ranges, sizes: Iterable[tuple[int, int]]) -> Iterator[tuple[_Document, Ranges]]:
    """Each document that has repeated letters, with its share of them."""
    start = first = passed = 0
    for characters, letters in sizes:
        stop, own = first + letters, []
        while letters and passed < len(repeats) and repeats[passed][0] < stop:
            own.append((max(first, repeats[passed][0]), min(stop, repeats[passed][1])))
            if repeats[passed][1] > stop:
                break
            passed += 1
        if own:
            yield _Document(start, start + characters, first, stop), own
        if passed == len(repeats):
            return
        start, first = start + characters + len(END), stop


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
