"""Batches: windows cut from a stream of `<BOS> text <EOS>` documents."""

from typing import NamedTuple

from distgpt.model.activations import Batch
from distgpt.model.matrix import Integers, Tokens
from distgpt.model.rng import FOR_DROPOUT, FOR_STARTS, SPAN, fold_in, random_below, uniform

LONGEST_SEARCH = 4096  # for the start of a line, in tokens
GOLDEN_STEP = 0x61C88647  # SPAN, divided in the golden ratio


class Text(NamedTuple):
    tokens: Tokens
    length: int
    bos: int
    newline: int  # -1 if the text has none


class Sequences(NamedTuple):
    """Sequence i reads `lengths[i]` tokens from `starts[i]` on. Each token's target is the next one."""

    tokens: Tokens
    starts: Integers
    lengths: Integers
    total: int


def golden_ratio_starts(starts: Integers, count: int, text: Text, seed: int, first: int) -> None:
    """Where the run's windows `first` to `first + count` begin, if each goes into the widest gap so far.

    Steps of the golden ratio round a ring do that. Every part of the text is then seen equally often,
    where independent draws would repeat some parts and miss others. Only runs that began in checkpoint
    format 1 or 2 use this. Later ones use `data/windows.py`.
    """
    for i in range(count):
        place = (fold_in(seed, FOR_STARTS) + (first + i) % SPAN * GOLDEN_STEP) % SPAN
        starts[i] = int(uniform(place) * text.length)


def random_starts(
    starts: Integers, count: int, text: Text, seed: int, step: int, first: int, prefix: bool
) -> None:
    """Where windows `first` to `first + count` of a step begin: anywhere, or (`prefix`) at a line."""
    step_key = fold_in(fold_in(seed, FOR_STARTS), step)
    for i in range(count):
        start = random_below(fold_in(step_key, first + i), text.length)
        starts[i] = next_line(text, start) if prefix else start


def next_line(text: Text, place: int) -> int:
    for _ in range(LONGEST_SEARCH):
        if text.tokens[place] == text.bos:
            break
        passed = text.tokens[place]
        place = (place + 1) % text.length
        if passed == text.newline:
            break
    return place


def load_windows(
    batch: Batch, text: Text, starts: Integers, count: int, context: int, seed: int, step: int, first: int
) -> int:
    """Overwrite the batch with windows `first` to `first + count` of a step. Returns its rows."""
    step_key = fold_in(fold_in(seed, FOR_DROPOUT), step)
    rows = 0
    for i in range(count):
        rows = append_text(batch, rows, text, starts[i], context, context, fold_in(step_key, first + i))
    return rows


def append_text(batch: Batch, rows: int, text: Text, place: int, length: int, context: int, key: int) -> int:
    """Add `length` tokens from `place` on to a batch that has `rows` rows. Returns its rows after that.

    A new sequence begins with each document, and when one has filled the context. The step from a
    document's <EOS> to the next one's <BOS> teaches nothing and gets no row. The text is a ring, so
    that its last tokens are seen as often as any.
    """
    position = 0
    for offset in range(length):
        token = text.tokens[place]
        place = place + 1 if place + 1 < text.length else 0
        if text.tokens[place] == text.bos:
            position = 0
            continue
        batch.tokens[rows] = token
        batch.targets[rows] = text.tokens[place]
        batch.positions[rows] = position
        batch.sequences[rows] = rows - position
        batch.dropout_seeds[rows] = fold_in(key, offset)
        position = position + 1 if position + 1 < context else 0
        rows += 1
    return rows


def load_sequences(batch: Batch, most_rows: int, sequences: Sequences, first: int) -> int:
    """Overwrite the batch with as many whole sequences as fit, from `first` on. Returns its rows."""
    rows = 0
    for sequence in range(first, sequences.total):
        start, length = sequences.starts[sequence], sequences.lengths[sequence]
        if rows + length > most_rows:
            break
        for position in range(length):
            batch.tokens[rows] = sequences.tokens[start + position]
            batch.targets[rows] = sequences.tokens[start + position + 1]
            batch.positions[rows] = position
            batch.sequences[rows] = sequence
            rows += 1
    return rows


def next_boundary(text: Text, start: int, length: int, context: int) -> int:
    """The furthest place within `length` tokens of `start` at which `append_text` begins a sequence.

    Text that is scored in pieces between such cuts gets the same loss as in one piece.
    """
    if start + length >= text.length:
        return text.length
    document = start + length
    while document > start and text.tokens[document] != text.bos:
        document -= 1
    return document + (start + length - document) // context * context
