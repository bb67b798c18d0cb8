"""The second pass over the text: each document goes to the training stream, the held-out one, or both."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

from distgpt.data.holdout import ByHash, Spread, hash_lines, held_out_size, split_tail
from distgpt.data.matching import Ranges, pieces, total
from distgpt.data.options import TextOptions
from distgpt.data.reading import read_lines, read_text
from distgpt.data.repeats import find_repeats
from distgpt.data.sources import Source
from distgpt.data.stream import StreamWriter
from distgpt.data.survey import Survey
from distgpt.errors import InputError

LONGEST_SHORT_MEDIAN = 2000  # characters. A text with such a median document is one of short documents.
LONGEST_SHORT = 20_000  # In such a text, documents up to this length are held out whole, and sampled whole.
MIN_HELD_WHOLE = 20  # With fewer documents, whole ones cannot make up a tenth.


def are_short(sources: Sequence[Source]) -> bool:
    return bool(sources) and median(source.length for source in sources) <= LONGEST_SHORT_MEDIAN


@dataclass(frozen=True)
class Document:
    source: Source
    options: TextOptions
    repeats: Ranges  # which are left out

    @property
    def length(self) -> int:
        return self.source.length - total(self.repeats)

    def chunks(self) -> Iterator[str]:
        text = read_text(self.source.path, self.options)
        return (piece for is_repeat, piece in pieces(text, self.repeats) if piece and not is_repeat)


def write_streams(
    train: StreamWriter,
    held_out: StreamWriter,
    training: Sequence[Source],
    validation: Sequence[Source],
    survey: Survey,
    options: TextOptions,
    folder: Path,
) -> int:
    """Returns how many characters were left out as repeats. `folder` is for temporary files."""
    if options.lines and validation:
        for writer, sources in ((train, training), (held_out, validation)):
            for source in sources:
                for lines in read_lines(source.path, options):
                    writer.write_documents(lines)
        return 0
    if options.lines:
        _split_lines(train, held_out, training, survey, options)
        return 0

    documents = _without_repeats(training, validation, options, folder)
    if validation:
        for document in documents:
            train.write_document(document.chunks())
        for source in validation:
            held_out.write_document(read_text(source.path, options))
    elif options.holdout == "tail":
        for document in documents:
            _write_pieces(train, held_out, split_tail(document.chunks(), document.length))
    else:
        holds_whole = are_short(training) and not options.old_split
        _split_spread(train, held_out, documents, survey, holds_whole)
    return sum(source.length for source in training) - sum(document.length for document in documents)


def _without_repeats(
    training: Sequence[Source], validation: Sequence[Source], options: TextOptions, folder: Path
) -> list[Document]:
    """The training documents. --val-data is searched first, so that its copies count as the repeats."""
    if options.old_split or not training or (options.holdout == "tail" and not validation):
        return [Document(source, options, []) for source in training]
    readers = [partial(read_text, source.path, options) for source in (*validation, *training)]
    repeats = find_repeats(readers, folder)[len(validation) :]
    documents = [Document(source, options, own) for source, own in zip(training, repeats, strict=True)]
    if are_short(training):  # The model learns how these begin and end, so each stays or goes as a whole.
        documents = [
            Document(d.source, options, []) if d.length > 0 and d.source.length <= LONGEST_SHORT else d
            for d in documents
        ]
    return [document for document in documents if document.length]


def _split_lines(
    train: StreamWriter,
    held_out: StreamWriter,
    sources: Sequence[Source],
    survey: Survey,
    options: TextOptions,
) -> None:
    if survey.lowest_hash == survey.highest_hash:
        raise InputError(
            "--lines needs at least two different lines, to train on one and validate on another. "
            "Add lines, or leave --lines out."
        )
    by_hash = ByHash(sum(survey.lengths), survey.lowest_hash, survey.highest_hash)
    for source in sources:
        for lines in read_lines(source.path, options):
            for writer, side in zip((train, held_out), by_hash.split(lines), strict=True):
                writer.write_documents(side)


def _split_spread(
    train: StreamWriter, held_out: StreamWriter, documents: list[Document], survey: Survey, holds_whole: bool
) -> None:
    """Blocks of long documents are held out. With `holds_whole`, short ones are held out like lines."""
    length = sum(document.length for document in documents)
    short = [document for document in documents if holds_whole and document.length <= LONGEST_SHORT]
    hashes = set(hash_lines("".join(document.chunks()) for document in short))
    by_hash = ByHash(length, min(hashes), max(hashes)) if len(hashes) >= MIN_HELD_WHOLE else None

    to_cut = length - (sum(document.length for document in short) if by_hash else 0)
    line_length = sum(survey.lengths) // survey.newlines
    spread = Spread(to_cut, held_out_size(length) * to_cut // length, line_length)
    for document in documents:
        if by_hash and document.length <= LONGEST_SHORT:
            for writer, side in zip(
                (train, held_out), by_hash.split(["".join(document.chunks())]), strict=True
            ):
                writer.write_documents(side)
        else:
            _write_pieces(train, held_out, spread.split(document.chunks()))


def _write_pieces(train: StreamWriter, held_out: StreamWriter, parts: Iterator[tuple[bool, str]]) -> None:
    for is_held, piece in parts:
        (held_out if is_held else train).write(piece)
    train.end_document()
    held_out.end_document()
