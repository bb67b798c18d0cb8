"""One file as normalised text, a chunk at a time, so that its size does not matter."""

import codecs
import io
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import webencodings

from distgpt.data.decompress import read_bytes
from distgpt.data.normalize import normalize_chunks
from distgpt.data.options import TextOptions, find_encoding
from distgpt.data.sources import NotTextError
from distgpt.errors import InputError

CHUNK_BYTES = 1 << 16
SAMPLE_CHARACTERS = 1 << 18
LONGEST_RECORD = 50_000_000  # characters. A whole record is in memory at once.
END = "\0"  # Marks the end of a document. No text holds it: a file that does is binary.
BINARY = "binary"


class LongLineError(Exception):
    """From `split_lines`, whose caller knows what to tell the user."""


class UndecodableError(InputError):
    """The file is text in another encoding. The message is the place that shows it."""

    is_mostly_utf8 = False  # If so, another --encoding would garble the accents that it has.


def read_text(path: Path, options: TextOptions) -> Iterator[str]:
    """Chunks of the file's text. A missing last newline is added."""
    chunk = "\n"
    for chunk in normalize_chunks(_decode(path, options), options.clean):
        yield chunk
    if not chunk.endswith("\n"):
        yield "\n"


def read_decoded(path: Path, options: TextOptions, errors: str | None = None) -> Iterator[str]:
    """For a parser: only the line endings are normalised. `errors` names a codec's error handler."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    yield from map(
        newlines.decode, _decode_unless_binary(path, options, errors) if errors else _decode(path, options)
    )
    yield newlines.decode("", final=True)


def read_sample(path: Path, options: TextOptions, errors: str | None) -> str:
    """The start of `read_decoded`."""
    sample = ""
    for chunk in read_decoded(path, options, errors):
        if len(sample := sample + chunk) >= SAMPLE_CHARACTERS:
            break
    return sample[:SAMPLE_CHARACTERS]


def split_lines(chunks: Iterable[str], longest: int, ending: str = "\n") -> Iterator[list[str]]:
    """Batches of lines, without their endings. Raises LongLineError for one that spans too many chunks."""
    unfinished, length = list[str](), 0
    for chunk in chunks:
        lines = chunk.split(ending)
        unfinished.append(lines[0])
        if (length := length + len(lines[0])) > longest:
            raise LongLineError
        if len(lines) > 1:
            lines[0] = "".join(unfinished)
            unfinished, length = [lines[-1]], len(lines[-1])
            yield lines[:-1]
    if length:
        yield ["".join(unfinished)]


def _decode(path: Path, options: TextOptions) -> Iterator[str]:
    name, line, column = find_encoding(options.encoding).name, 1, 1
    try:
        for chunk in _decode_unless_binary(path, options, _AS_BROWSERS_DO):
            line, column = _advanced(line, column, chunk)
            yield chunk
    except UnicodeDecodeError as error:
        # Most binary files fail to decode before their first NUL, and no --encoding would cure them.
        bad = accented = 0
        for chunk in _decode_unless_binary(path, options, "replace"):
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


def _decode_unless_binary(path: Path, options: TextOptions, errors: str) -> Iterator[str]:
    content = read_bytes(path, CHUNK_BYTES, decompress=not options.old_split)
    chunks, _ = webencodings.iter_decode(content, find_encoding(options.encoding), errors)
    for chunk in chunks:
        if "\0" in chunk:
            raise NotTextError(
                f"{path} is binary: it holds a NUL character. Save it as plain text in UTF-8, "
                "or if it is UTF-16 without a byte order mark, add --encoding utf-16le or utf-16be.",
                BINARY,
            )
        yield chunk


def encoding_error(places: Sequence[UndecodableError], encoding: str, others_decode: bool) -> InputError:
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
