"""The first pass over the text: all that must be known before a token can be written."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from distgpt.data.holdout import HASH_RANGE, hash_lines
from distgpt.data.options import TextOptions
from distgpt.data.reading import BinaryFileError, UndecodableError, read_lines, read_text
from distgpt.data.sources import Source
from distgpt.errors import InputError

_ASCII = frozenset(map(chr, range(128)))


@dataclass
class Survey:
    """What a list of files holds. It is cached as JSON, hence the plain types."""

    lengths: list[int] = field(default_factory=list)
    """For each file, its characters."""
    skips: list[str] = field(default_factory=list)
    """For each file, why it is not used, or "" if it is."""
    characters: str = ""
    newlines: int = 0
    lowest_hash: int = HASH_RANGE
    highest_hash: int = 0
    """With --lines, the least and the greatest hash of a line."""

    def add(self, content: _Content) -> None:
        self.lengths.append(content.length)
        self.skips.append("")
        self.characters += "".join(sorted(c for c in content.characters if c not in self.characters))
        self.newlines += content.newlines
        self.lowest_hash = min([self.lowest_hash, *content.hashes])
        self.highest_hash = max([self.highest_hash, *content.hashes])

    def add_skipped(self, reason: str) -> None:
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


def take_survey(training: Sequence[Source], validation: Sequence[Source], options: TextOptions) -> Survey:
    """Survey the validation files and then the others, and list them in that order."""
    survey = Survey()
    validation_digests = set()
    undecodable = []
    for index, source in enumerate([*validation, *training]):
        try:
            content = _measure(source.path, options)
        except UndecodableError as error:
            undecodable.append(error)
            continue
        except BinaryFileError:
            if source.named:
                raise
            survey.add_skipped("binary")
            continue
        if not any(map(str.strip, content.characters)):
            survey.add_skipped("empty")
        elif index >= len(validation) and content.digest in validation_digests:
            survey.add_skipped("not trained on: its text is also in --val-data")
        else:
            survey.add(content)
            if index < len(validation):
                validation_digests.add(content.digest)
    if undecodable:
        raise _encoding_error(undecodable, options.encoding, others_decode="" in survey.skips)
    return survey


def _measure(path: Path, options: TextOptions) -> _Content:
    content = _Content()
    digest = hashlib.sha256()

    def add(text: str) -> None:
        content.length += len(text)
        content.newlines += text.count("\n")
        encoded, known = text.encode(), "".join(content.characters & _ASCII).encode()
        content.characters.update(encoded.translate(None, known).decode())  # Far quicker than all of `text`.
        digest.update(encoded)

    if options.lines:
        for lines in read_lines(path, options):
            add("\n".join(lines) + "\n")
            hashes = [*content.hashes, *hash_lines(lines)]
            content.hashes = (min(hashes), max(hashes))
        content.characters.discard("\n")  # <EOS> stands for it.
    else:
        for chunk in read_text(path, options):
            add(chunk)
    content.digest = digest.digest()
    return content


def _encoding_error(places: Sequence[UndecodableError], encoding: str, others_decode: bool) -> InputError:
    if any(place.is_mostly_utf8 for place in places):
        cure = (
            "Other accents there are valid UTF-8, so another encoding would garble them. "
            "Mend the stray bytes in an editor, or drop them: iconv -c -f utf-8 -t utf-8 FILE > NEW"
        )
    elif others_decode:  # Another --encoding would garble those.
        cure = "The other files can be read, so encodings are mixed. Convert all the files to UTF-8."
    else:
        cure = "Name the encoding with --encoding. Old Western European text is usually --encoding latin-1."
    return InputError("\n".join([f"This text is not {encoding}:", *(f"  {place}" for place in places), cure]))
