"""A stream is a file of 16-bit token ids: `<BOS> text <EOS>`, document after document."""

import codecs
import mmap
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Self

from distgpt.data.matching import IGNORED, pieces
from distgpt.data.vocabulary import BOS, EOS, Vocabulary
from distgpt.errors import DistgptError

_TOKEN_BYTES = 2
CHUNK_TOKENS = 1 << 16

# Text is tokenised without a loop in Python: `str.translate` turns each character into the one whose
# code is its id, and UTF-16 writes those codes as 16-bit numbers.
_NATIVE_UTF16 = "utf-16-le" if sys.byteorder == "little" else "utf-16-be"
# Two characters that text cannot hold once it is read stand in for the markers.
BOS_SIGN, EOS_SIGN = "\0", "\r"


@dataclass(frozen=True)
class Stream:
    path: Path
    length: int
    """In tokens."""

    @classmethod
    def at(cls, path: Path) -> Self:
        return cls(path, path.stat().st_size // _TOKEN_BYTES)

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

    def chunks(self, size: int = CHUNK_TOKENS, spacing: int = 0) -> Iterator[str]:
        """The ids, `ids_as_str`, a chunk at a time. With a `spacing`, chunks begin that far apart."""
        with self.path.open("rb") as file:
            while chunk := file.read(size * _TOKEN_BYTES):
                yield ids_as_str(memoryview(chunk).cast("H"))
                if spacing:
                    file.seek((spacing - size) * _TOKEN_BYTES, os.SEEK_CUR)

    def text(self, characters: Vocabulary, size: int = CHUNK_TOKENS, spacing: int = 0) -> Iterator[str]:
        """The `chunks` of a stream of characters as text, with `BOS_SIGN` and `EOS_SIGN` for the markers."""
        table = "".join({BOS: BOS_SIGN, EOS: EOS_SIGN}.get(token, token) for token in characters.tokens)
        # A decoding table is many times quicker. It has 256 places, and U+FFFE marks an empty one.
        can_decode = len(table) <= 256 and "\ufffe" not in table
        for chunk in self.chunks(size, spacing):
            if can_decode:
                yield codecs.charmap_decode(chunk.encode("latin-1"), "strict", table)[0]
            else:
                yield chunk.translate(table)

    def documents(self, vocabulary: Vocabulary) -> Iterator[str]:
        """Each one `ids_as_str`, with its <BOS> and without its <EOS>. For streams of short documents."""
        unfinished = ""
        for chunk in self.chunks():
            *documents, unfinished = (unfinished + chunk).split(chr(vocabulary.eos))
            yield from documents

    def copy_without(self, ranges: Sequence[tuple[int, int]], file: BinaryIO, vocabulary: Vocabulary) -> None:
        """The markers within the ranges stay, unless that leaves a blank document."""
        bos, eos = (re.escape(chr(marker)) for marker in (vocabulary.bos, vocabulary.eos))
        blanks = re.escape(
            ids_as_str([vocabulary.ids[c] for c in IGNORED if c.isspace() and c in vocabulary.ids])
        )
        blank_start = f"{bos}[{blanks}]*" if blanks else bos
        waiting = ""  # The start of a document that may yet turn out blank.
        for is_cut, piece in pieces(self.chunks(), ranges):
            kept = "".join(re.findall(f"{bos}|{eos}", piece)) if is_cut else piece
            kept = re.sub(blank_start + eos, "", waiting + kept)
            waiting = found[0] if (found := re.search(blank_start + r"\Z", kept)) else ""
            file.write(kept.removesuffix(waiting).encode(_NATIVE_UTF16, "surrogatepass"))


def ids_as_str(ids: Sequence[int]) -> str:
    """Token ids as a `str` whose code points are those ids, so that Python's fast string methods apply."""
    if isinstance(ids, memoryview):
        text = str(ids, _NATIVE_UTF16, "surrogatepass")
        if len(text) == len(ids):  # Otherwise the vocabulary is so large that two ids passed for a pair.
            return text
    return "".join(map(chr, ids))


class StreamWriter:
    """Writes documents made of `characters`. Those that the vocabulary lacks are left out and counted."""

    def __init__(self, file: BinaryIO, vocabulary: Vocabulary, characters: str) -> None:
        self.left_out = 0
        self._file = file
        self._ids = {ord(character): vocabulary.ids.get(character) for character in characters}
        self._ids |= {ord(BOS_SIGN): vocabulary.bos, ord(EOS_SIGN): vocabulary.eos}
        self._in_document = False

    def write(self, text: str) -> None:
        """Add to the current document, or begin one."""
        if text:
            self.write_marked(text if self._in_document else BOS_SIGN + text)
            self._in_document = True

    def end_document(self) -> None:
        if self._in_document:
            self.write_marked(EOS_SIGN)
            self._in_document = False

    def write_document(self, chunks: Iterable[str]) -> None:
        for chunk in chunks:
            self.write(chunk)
        self.end_document()

    def write_documents(self, documents: Sequence[str]) -> None:
        if documents:
            self.write_marked(BOS_SIGN + (EOS_SIGN + BOS_SIGN).join(documents) + EOS_SIGN)

    def write_marked(self, text: str) -> None:
        """Text in which `BOS_SIGN` and `EOS_SIGN` already stand for the markers."""
        ids = text.translate(self._ids)
        self.left_out += len(text) - len(ids)
        self._file.write(ids.encode(_NATIVE_UTF16, "surrogatepass"))
