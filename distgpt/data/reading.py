"""One file as normalised text, a chunk at a time, so that its size does not matter."""

import codecs
from collections.abc import Iterator
from pathlib import Path

import webencodings

from distgpt.data.normalize import normalize_chunks
from distgpt.data.options import TextOptions, find_encoding
from distgpt.data.sources import unreadable
from distgpt.errors import InputError

CHUNK_BYTES = 1 << 16
LONGEST_LINE = 1_000_000  # With --lines a whole line is in memory at once.


class BinaryFileError(InputError):
    """The file holds a NUL character, which no text does."""


class UndecodableError(InputError):
    """The file is text in another encoding. The message is the place that shows it."""

    is_mostly_utf8 = False  # If so, another --encoding would garble the accents that it has.


def read_bytes(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            while chunk := file.read(CHUNK_BYTES):
                yield chunk
    except OSError as error:
        raise unreadable(path, error) from None


def read_text(path: Path, options: TextOptions) -> Iterator[str]:
    """Chunks of the file's text. A missing last newline is added."""
    chunk = "\n"
    for chunk in normalize_chunks(_decode(path, options.encoding), options.clean):
        yield chunk
    if not chunk.endswith("\n"):
        yield "\n"


def read_lines(path: Path, options: TextOptions) -> Iterator[list[str]]:
    """Batches of the lines that are not blank, without their newlines."""
    return filter(None, (list(filter(str.strip, lines)) for lines in read_every_line(path, options)))


def read_every_line(path: Path, options: TextOptions) -> Iterator[list[str]]:
    unfinished = ""
    for chunk in read_text(path, options):
        lines = (unfinished + chunk).split("\n")
        if len(lines[0]) > LONGEST_LINE:  # The others fit in one chunk.
            raise InputError(
                f"{path} has a line of over {LONGEST_LINE:,} characters. "
                "--lines is for short documents, one a line: leave it out."
            )
        unfinished = lines.pop()
        yield lines


def _decode(path: Path, encoding: str) -> Iterator[str]:
    name, line, column = find_encoding(encoding).name, 1, 1
    try:
        for chunk in _decode_unless_binary(path, encoding, _AS_BROWSERS_DO):
            line, column = _advanced(line, column, chunk)
            yield chunk
    except UnicodeDecodeError as error:
        # Most binary files fail to decode before their first NUL, and no --encoding would cure them.
        bad = accented = 0
        for chunk in _decode_unless_binary(path, encoding, "replace"):
            bad += chunk.count("\ufffd")
            accented += len(chunk) - len(chunk.encode("ascii", "ignore")) - chunk.count("\ufffd")
        line, column = _advanced(line, column, error.object[: error.start].decode(error.encoding, "ignore"))
        place = f"{path}, line {line:,}: byte 0x{error.object[error.start]:02X} in column {column:,}"
        undecodable = UndecodableError(place)
        undecodable.is_mostly_utf8 = name == "utf-8" and 2 * accented >= bad
        raise undecodable from None


def _advanced(line: int, column: int, text: str) -> tuple[int, int]:
    return line + text.count("\n"), len(text) - text.rfind("\n") + (0 if "\n" in text else column - 1)


def _as_control_character(error: UnicodeError) -> tuple[str, int]:
    """Python's Windows code pages leave a few bytes undefined. Browsers and Latin-1 read them as controls."""
    if isinstance(error, UnicodeDecodeError) and error.encoding == "charmap":
        byte = error.object[error.start]
        if 0x80 <= byte < 0xA0:
            return chr(byte), error.start + 1
    raise error


_AS_BROWSERS_DO = "distgpt.controls"
codecs.register_error(_AS_BROWSERS_DO, _as_control_character)


def _decode_unless_binary(path: Path, encoding: str, errors: str) -> Iterator[str]:
    chunks, _ = webencodings.iter_decode(read_bytes(path), find_encoding(encoding), errors)
    for chunk in chunks:
        if "\0" in chunk:
            raise BinaryFileError(
                f"{path} is binary: it holds a NUL character. Save it as plain text in UTF-8, "
                "or if it is UTF-16 without a byte order mark, add --encoding utf-16le or utf-16be."
            )
        yield chunk
