"""A file as documents, whatever its format.

Documents travel as chunks of normalised text, in which each ends with a newline and END. So one document can
be larger than memory, and a million small ones cost few calls.
"""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import IO

from distgpt.data.foreign import refuse_foreign
from distgpt.data.formats import record_format
from distgpt.data.options import TextOptions
from distgpt.data.reading import (
    END,
    LONGEST_RECORD,
    LongLineError,
    UndecodableError,
    encoding_error,
    read_text,
    split_lines,
)
from distgpt.data.records import read_records
from distgpt.data.separators import mark_separators, separator_of, without_blank_documents
from distgpt.data.sources import NotTextError, Source, find_sources
from distgpt.errors import InputError, Logger

LONGEST_LINE = 1_000_000  # With --lines a whole line is in memory at once.


class DocumentReader:
    """Reads sources as often as needed. Records are parsed once, and then kept in a temporary file."""

    def __init__(self, options: TextOptions, folder: Path) -> None:
        self.options, self._folder, self._cleanup = options, folder, ExitStack()
        self.notes: dict[Path, list[str]] = {}  # how each file was read, once it has been read to its end
        self._file: IO[bytes] | None = None
        self._parsed: dict[Path, list[tuple[int, int]]] = {}  # the offset and size of each chunk

    def close(self) -> None:
        self._cleanup.close()

    def chunks(self, sources: Iterable[Source]) -> Iterator[str]:
        return chain.from_iterable(map(self._chunks_of, sources))

    def lines(self, source: Source) -> Iterator[list[str]]:
        """Batches of the lines that are not blank, without their newlines."""
        batches = _lines((chunk.replace(END, "") for chunk in self._chunks_of(source)), source.path)
        return filter(None, (list(filter(str.strip, lines)) for lines in batches))

    def _chunks_of(self, source: Source) -> Iterator[str]:
        if self._file and source.path in self._parsed:
            for offset, size in self._parsed[source.path]:
                self._file.seek(offset)
                yield self._file.read(size).decode()
        elif format := _format_of(source, self.options):
            yield from self._parse(source, format)
        else:
            count = 0
            for chunk in without_blank_documents(_marked_text(source, self.options)):
                count += chunk.count(END)
                yield chunk
            if count > 1:
                self.notes[source.path] = [f"{count:,} documents, separated by {self.options.separator}"]

    def _parse(self, source: Source, format: str) -> Iterator[str]:
        self._file = self._file or self._cleanup.enter_context(tempfile.TemporaryFile(dir=self._folder))  # noqa: SIM115
        places, notes = [], list[str]()
        for texts in read_records(source, format, self.options, notes):
            if any(texts):
                chunk = END.join(filter(None, texts)) + END
                places.append((self._file.seek(0, 2), self._file.write(chunk.encode())))
                yield chunk
        self._parsed[source.path], self.notes[source.path] = places, notes


def _format_of(source: Source, options: TextOptions) -> str | None:
    if not options.old_split:
        refuse_foreign(source.path, options)
    return record_format(source.path, options)


def _marked_text(source: Source, options: TextOptions) -> Iterator[str]:
    return mark_separators(read_text(source.path, options), separator_of(options))


def _lines(chunks: Iterable[str], path: Path) -> Iterator[list[str]]:
    try:
        yield from split_lines(chunks, LONGEST_LINE)
    except LongLineError:
        raise InputError(
            f"{path} has a line of over {LONGEST_LINE:,} characters. "
            "--lines and score are for short documents, one a line."
        ) from None


def grouped(chunks: Iterable[str], longest: int) -> Iterator[list[str] | Iterator[str]]:
    """Lists of whole documents of up to `longest` characters, and an iterator of chunks for each longer one.

    None has its END. An iterator must be used up before the next item is taken.
    """
    chunks, rest = iter(chunks), ""

    def long_document() -> Iterator[str]:
        nonlocal rest
        while END not in rest:
            yield rest
            rest = next(chunks)
        last, rest = rest.split(END, 1)
        yield last

    for chunk in chunks:
        rest += chunk
        while END in rest or len(rest) > longest:
            *documents, rest = rest.split(END)
            start = 0
            for index in [index for index, text in enumerate(documents) if len(text) > longest]:
                yield documents[start:index]
                yield iter([documents[index]])
                start = index + 1
            yield documents[start:]
            if len(rest) > longest:
                yield long_document()


def texts_to_score(paths: Sequence[Path], options: TextOptions, log: Logger) -> Iterator[str]:
    """Each line, story or record, in order, normalised and without its closing newline. Blank ones are ""."""
    for source in find_sources(paths):
        skip, notes = source.skip, list[str]()
        try:
            yield from () if skip else _texts_in(source, options, notes)
        except UndecodableError as error:
            raise encoding_error([error], options.encoding, others_decode=False) from None
        except NotTextError as error:
            if source.named:
                raise
            skip = error.reason
        if skip:
            log(f"Skipped {source.path} ({skip})")
        elif notes:
            log(f"Read {source.path} ({'; '.join(notes)})")


def _texts_in(source: Source, options: TextOptions, notes: list[str]) -> Iterator[str]:
    if format := _format_of(source, options):
        for texts in read_records(source, format, options, notes):
            yield from (text[:-1] for text in texts)
        return
    # Reading to the end first also finds a binary file before any of it is scored.
    separators = sum(chunk.count(END) for chunk in _marked_text(source, options))
    chunks = _marked_text(source, options)
    if separators and not options.lines:
        yield from _stories(chunks, source.path)
        notes.append(f"documents separated by {options.separator}")
        return
    for lines in _lines((chunk.replace(END, "\n") for chunk in chunks), source.path):
        yield from (line if line.strip() else "" for line in lines)


def _stories(chunks: Iterable[str], path: Path) -> Iterator[str]:
    try:
        for stories in split_lines(without_blank_documents(chunks), LONGEST_RECORD, END):
            yield from (story[:-1] for story in stories)
    except LongLineError:
        raise InputError(f"{path} has a document of over {LONGEST_RECORD:,} characters.") from None
