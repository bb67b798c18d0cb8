"""A stream is a file of 16-bit token ids: `<BOS> text <EOS>`, document after document."""

import mmap
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from distgpt.errors import DistgptError
from distgpt.text.vocabulary import Vocabulary

_TOKEN_BYTES = 2

# Text is tokenised without a loop in Python: `str.translate` turns each character into the one whose
# code is its id, and UTF-16 writes those codes as 16-bit numbers.
_NATIVE_UTF16 = "utf-16-le" if sys.byteorder == "little" else "utf-16-be"
# Two characters that text cannot hold once it is read stand in for the markers.
_BOS, _EOS = "\0", "\r"


@dataclass(frozen=True)
class Stream:
    path: Path
    length: int
    """In tokens."""

    def open(self) -> memoryview:
        """The ids, mapped read-only: all processes share one copy, and it need not fit in memory."""
        try:
            with self.path.open("rb") as file:
                mapped = mmap.mmap(file.fileno(), self.length * _TOKEN_BYTES, access=mmap.ACCESS_READ)
        except (OSError, ValueError) as error:
            raise DistgptError(
                f"Cannot open the cached tokens in {self.path} ({error}). The next start makes them again."
            ) from None
        return memoryview(mapped).cast("H")


class StreamWriter:
    """Writes documents made of `characters`. Those that the vocabulary lacks are left out and counted."""

    def __init__(self, file: BinaryIO, vocabulary: Vocabulary, characters: str) -> None:
        self.length = 0
        self.left_out = 0
        self._file = file
        self._ids = {ord(character): vocabulary.ids.get(character) for character in characters}
        self._ids |= {ord(_BOS): vocabulary.bos, ord(_EOS): vocabulary.eos}
        self._in_document = False

    def write(self, text: str) -> None:
        """Add to the current document, or begin one."""
        if text:
            self._write(text if self._in_document else _BOS + text)
            self._in_document = True

    def end_document(self) -> None:
        if self._in_document:
            self._write(_EOS)
            self._in_document = False

    def write_documents(self, documents: Sequence[str]) -> None:
        if documents:
            self._write(_BOS + (_EOS + _BOS).join(documents) + _EOS)

    def _write(self, text: str) -> None:
        ids = text.translate(self._ids)
        self.length += len(ids)
        self.left_out += len(text) - len(ids)
        self._file.write(ids.encode(_NATIVE_UTF16, "surrogatepass"))
