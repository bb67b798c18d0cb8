"""The second pass over the text: each document goes to the training stream, the held-out one, or both."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, filterfalse, islice
from pathlib import Path

from distgpt.data.documents import DocumentReader, grouped
from distgpt.data.holdout import (
    HASH_RANGE,
    ByHash,
    Piece,
    Spread,
    hash_lines,
    held_out_size,
    split_tail,
)
from distgpt.data.matching import Ranges, pieces
from distgpt.data.repeats import find_repeats
from distgpt.data.sources import Source
from distgpt.data.stream import StreamWriter
from distgpt.data.survey import Survey
from distgpt.errors import InputError

LONGEST_SHORT = 20_000  # characters. Documents up to this length are held out whole, and sampled whole.
MIN_FILES_HELD_WHOLE = 20  # With fewer, whole ones cannot make up a tenth.
MAX_COMPARED = 1_000_000  # documents of --val-data whose copies are looked for in --data

type Groups = Iterator[list[str] | Iterator[str]]
"""Documents, as `documents.grouped` gives them."""


def write_streams(
    train: StreamWriter,
    held_out: StreamWriter,
    training: Sequence[Source],
    validation: Sequence[Source],
    survey: Survey,
    reader: DocumentReader,
    folder: Path,
) -> int:
    """Returns how many characters were left out as repeats. `folder` is for temporary files."""
    options = reader.options
    if options.lines and validation:
        for writer, sources in ((train, training), (held_out, validation)):
            for lines in chain.from_iterable(map(reader.lines, sources)):
                writer.write_documents(lines)
        return 0
    if options.lines:
        _split_lines(train, held_out, training, survey, reader)
        return 0

    repeats = _repeats(training, validation, survey, reader, folder)

    def documents() -> Groups:
        kept = (piece for is_repeat, piece in pieces(reader.chunks(training), repeats) if not is_repeat)
        return grouped(kept, LONGEST_SHORT)

    if validation:
        _write_whole(held_out, grouped(reader.chunks(validation), LONGEST_SHORT))
        copied = () if options.old_split or not training else reader.chunks(validation)
        length = _write_whole(train, _without_copies(documents(), grouped(copied, LONGEST_SHORT)))
    else:
        has_records = any(source.documents > 1 for source in training)
        length = _split(train, held_out, documents, survey, reader, has_records)
    return sum(source.length for source in training) - length


def _repeats(
    training: Sequence[Source],
    validation: Sequence[Source],
    survey: Survey,
    reader: DocumentReader,
    folder: Path,
) -> Ranges:
    """In the training documents. --val-data is searched first, so that its copies count as the repeats."""
    if reader.options.old_split or not training or (reader.options.holdout == "tail" and not validation):
        return []
    # The model learns how short documents begin and end, so each stays or goes as a whole.
    longest_whole = LONGEST_SHORT if survey.short_documents else 0
    found = find_repeats(partial(reader.chunks, [*validation, *training]), longest_whole, folder)
    first = sum(source.length + source.documents for source in validation)
    return [(max(0, start - first), stop - first) for start, stop in found if stop > first]


def _without_copies(documents: Groups, held_out: Groups) -> Groups:
    """Leave out the short documents that are also held out."""
    short = chain.from_iterable(group if isinstance(group, list) else _skip(group) for group in held_out)
    hashes = set(map(hash, islice(short, MAX_COMPARED)))
    for group in documents:
        yield (
            list(filterfalse(lambda text: hash(text) in hashes, group)) if isinstance(group, list) else group
        )


def _skip(chunks: Iterator[str]) -> list[str]:
    for _ in chunks:
        pass
    return []


def _write_whole(writer: StreamWriter, documents: Groups) -> int:
    """Returns the characters written."""
    length = 0
    for group in documents:
        if isinstance(group, list):
            writer.write_documents(group)
            length += sum(map(len, group))
        else:
            for chunk in group:
                writer.write(chunk)
                length += len(chunk)
            writer.end_document()
    return length


def _split_lines(
    train: StreamWriter,
    held_out: StreamWriter,
    sources: Sequence[Source],
    survey: Survey,
    reader: DocumentReader,
) -> None:
    if survey.lowest_hash == survey.highest_hash:
        raise InputError(
            "--lines needs at least two different lines, to train on one and validate on another. "
            "Add lines, or leave --lines out."
        )
    by_hash = ByHash(sum(survey.lengths), survey.lowest_hash, survey.highest_hash)
    for lines in chain.from_iterable(map(reader.lines, sources)):
        for writer, side in zip((train, held_out), by_hash.split(lines), strict=True):
            writer.write_documents(side)


@dataclass
class _Tally:
    """Of the documents that are left after deduplication."""

    long: list[int] = field(default_factory=list)  # the length of each
    short_length: int = 0  # of all the others
    some_hashes: set[int] = field(default_factory=set)  # enough to know if there are many different ones
    lowest_hash: int = HASH_RANGE
    highest_hash: int = 0

    def add(self, group: list[str] | Iterator[str]) -> None:
        if not isinstance(group, list):
            self.long.append(sum(map(len, group)))
        elif hashes := list(hash_lines(group)):
            self.short_length += sum(map(len, group))
            self.lowest_hash = min(self.lowest_hash, min(hashes))
            self.highest_hash = max(self.highest_hash, max(hashes))
            if len(self.some_hashes) < MIN_FILES_HELD_WHOLE:
                self.some_hashes.update(hashes)


def _split(
    train: StreamWriter,
    held_out: StreamWriter,
    documents: Callable[[], Groups],
    survey: Survey,
    reader: DocumentReader,
    has_records: bool,
) -> int:
    """Short documents are held out whole, like lines, and parts of the others. Returns the characters."""
    tally, options = _Tally(), reader.options
    for group in documents():
        tally.add(group)
    length, is_tail = tally.short_length + sum(tally.long), options.holdout == "tail"
    if has_records:
        holds_whole = len(tally.some_hashes) > 1
    else:
        holds_whole = len(tally.some_hashes) >= MIN_FILES_HELD_WHOLE and not (is_tail or options.old_split)
    by_hash = ByHash(length, tally.lowest_hash, tally.highest_hash) if holds_whole else None

    to_cut = length - (tally.short_length if by_hash else 0)
    line_length = sum(survey.lengths) // survey.newlines
    spread = Spread(to_cut, held_out_size(length) * to_cut // length, line_length)

    def cut(chunks: Iterable[str], length: int) -> None:
        _write_pieces(train, held_out, split_tail(chunks, length) if is_tail else spread.split(chunks))

    long_lengths = iter(tally.long)
    for group in documents():
        if not isinstance(group, list):
            cut(group, next(long_lengths))
        elif by_hash:
            for writer, side in zip((train, held_out), by_hash.split(group), strict=True):
                writer.write_documents(side)
        else:
            for text in group:
                cut([text], len(text))
    return length


def _write_pieces(train: StreamWriter, held_out: StreamWriter, parts: Iterator[Piece]) -> None:
    for is_held, piece in parts:
        (held_out if is_held else train).write(piece)
    train.end_document()
    held_out.end_document()
