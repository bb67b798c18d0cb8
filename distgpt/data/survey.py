"""The first pass over the text: all that must be known before a token can be written."""

import hashlib
from bisect import bisect
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from distgpt.data.documents import DocumentReader
from distgpt.data.holdout import HASH_RANGE, hash_lines
from distgpt.data.reading import BINARY, END, UndecodableError, encoding_error
from distgpt.data.sources import NotTextError, Source

LONGEST_SHORT_MEDIAN = 2000  # characters. A text with such a median document is one of short documents.

_ASCII = frozenset(map(chr, range(128)))


@dataclass
class Survey:
    """What a list of files holds. It is cached as JSON, hence the plain types."""

    lengths: list[int] = field(default_factory=list)
    """For each file, its characters."""
    skips: list[str] = field(default_factory=list)
    """For each file, why it is not used, or "" if it is."""
    documents: list[int] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """For each file, how it was read, or "" if as one plain text."""
    refusal: str = ""
    """The error that the first file skipped for its content would have been, had the user named it."""
    short_documents: bool = False
    """Of the training files."""
    characters: str = ""
    newlines: int = 0
    lowest_hash: int = HASH_RANGE
    highest_hash: int = 0
    """With --lines, the least and the greatest hash of a line."""

    def add(self, content: _Content, note: str) -> None:
        self.documents.append(content.document_lengths.total())
        self.notes.append(note)
        self.lengths.append(content.length)
        self.skips.append("")
        self.characters += "".join(sorted(c for c in content.characters if c not in self.characters))
        self.newlines += content.newlines
        self.lowest_hash = min([self.lowest_hash, *content.hashes])
        self.highest_hash = max([self.highest_hash, *content.hashes])

    def add_skipped(self, reason: str) -> None:
        self.documents.append(0)
        self.notes.append("")
        self.lengths.append(0)
        self.skips.append(reason)


@dataclass
class _Content:
    """What one file holds."""

    length: int = 0
    newlines: int = 0
    characters: set[str] = field(default_factory=set)
    hashes: tuple[int, ...] = ()
    digest: bytes = b""
    document_lengths: Counter[int] = field(default_factory=Counter)


def take_survey(training: Sequence[Source], validation: Sequence[Source], reader: DocumentReader) -> Survey:
    """Survey the validation files and then the others, and list them in that order."""
    survey = Survey()
    validation_digests = set()
    undecodable = []
    training_lengths = Counter[int]()
    for index, source in enumerate([*validation, *training]):
        try:
            content = _measure(source, reader)
        except UndecodableError as error:
            undecodable.append(error)
            continue
        except NotTextError as error:
            if source.named:
                raise
            survey.add_skipped(error.reason)
            survey.refusal = survey.refusal or ("" if error.reason == BINARY else str(error))
            continue
        notes = reader.notes.get(source.path, [])
        if not any(map(str.strip, content.characters)):
            survey.add_skipped("; ".join(["empty", *notes]))
        elif index >= len(validation) and content.digest in validation_digests:
            survey.add_skipped("not trained on: its text is also in --val-data")
        else:
            survey.add(content, "; ".join(notes))
            if index < len(validation):
                validation_digests.add(content.digest)
            else:
                training_lengths.update(content.document_lengths)
    if undecodable:
        raise encoding_error(undecodable, reader.options.encoding, others_decode="" in survey.skips)
    survey.short_documents = bool(training_lengths) and _median(training_lengths) <= LONGEST_SHORT_MEDIAN
    return survey


def _measure(source: Source, reader: DocumentReader) -> _Content:
    content = _Content()
    digest = hashlib.sha256()

    def add(text: str) -> None:
        content.length += len(text)
        content.newlines += text.count("\n")
        encoded, known = text.encode(), "".join(content.characters & _ASCII).encode()
        content.characters.update(encoded.translate(None, known).decode())  # Far quicker than all of `text`.
        digest.update(encoded)

    if reader.options.lines:
        for lines in reader.lines(source):
            add("\n".join(lines) + "\n")
            hashes = [*content.hashes, *hash_lines(lines)]
            content.hashes = (min(hashes), max(hashes))
        content.characters.discard("\n")  # <EOS> stands for it.
    else:
        unfinished = 0
        for chunk in reader.chunks([source]):
            add(chunk)
            lengths = list(map(len, chunk.split(END)))
            lengths[0] += unfinished
            unfinished = lengths.pop()
            content.document_lengths.update(lengths)
        content.length -= content.document_lengths.total()
        content.characters.discard(END)
    content.digest = digest.digest()
    return content


def _median(counts: Counter[int]) -> float:
    values = sorted(counts)
    ends = list(accumulate(counts[value] for value in values))
    return sum(values[bisect(ends, middle)] for middle in ((ends[-1] - 1) // 2, ends[-1] // 2)) / 2
