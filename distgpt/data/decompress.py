"""A file's bytes, decompressed if it begins as gzip, bzip2, xz or zstd does."""

__lazy_modules__ = ["bz2", "compression", "gzip", "lzma"]

import bz2
import gzip
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from compression import zstd
from pathlib import Path
from typing import Any, BinaryIO

from distgpt.data.sources import unreadable
from distgpt.errors import InputError

SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")
MAX_RATIO = 500  # Prose shrinks about 3 times, and logs up to about 100 times.
RATIO_APPLIES_FROM = 64 << 20  # bytes of output

_SIGNATURES = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)|(?P<bzip2>BZh[1-9](1AY&SY|\x17rE8P\x90))|(?P<xz>\xfd7zXZ\0)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
)
_OPENERS: dict[str, Callable[[BinaryIO], Any]] = {
    "gzip": lambda file: gzip.GzipFile(fileobj=file),
    "bzip2": lambda file: bz2.BZ2File(file),
    "xz": lambda file: lzma.LZMAFile(file),  # noqa: SIM115
    "zstd": lambda file: zstd.ZstdFile(file),
}


def without_compression_suffix(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in SUFFIXES else path


def read_bytes(path: Path, size: int, decompress: bool = False) -> Iterator[bytes]:
    """Chunks of at most `size` bytes."""
    try:
        with path.open("rb") as file:
            signature = _SIGNATURES.match(file.peek(16)) if decompress else None
            if signature:
                yield from _decompressed(file, str(signature.lastgroup), path, size)
            else:
                yield from iter(lambda: file.read(size), b"")
    except OSError as error:
        raise unreadable(path, error) from None


def _decompressed(file: BinaryIO, method: str, path: Path, size: int) -> Iterator[bytes]:
    written = 0
    try:
        with _OPENERS[method](file) as content:
            while chunk := content.read(size):
                written += len(chunk)
                require_plausible_ratio(path, file.tell(), written)
                yield chunk
    except EOFError:
        raise InputError(f"{path} is cut short: its {method} data ends early. Copy it again.") from None
    except (OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        raise InputError(f"{path} is damaged: its {method} data cannot be read ({error}).") from None


def require_plausible_ratio(path: Path, compressed: int, decompressed: int) -> None:
    if decompressed > max(RATIO_APPLIES_FROM, MAX_RATIO * compressed):
        raise InputError(
            f"{path} expands to over {MAX_RATIO} times its size, which is the limit. "
            "If it is real text, decompress it first."
        )
