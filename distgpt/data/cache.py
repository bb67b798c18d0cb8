"""Keeps tokenised text between starts. Nothing in it is trusted until its checksum has been checked.

An entry is a folder named `<origin>-<version>`. The origin is a hash of what the user asked for, and the
version a hash of the bytes that the files held then, and of their formats.
"""

import hashlib
import json
import os
import shutil
import sys
import time
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from distgpt.data.decompress import read_bytes
from distgpt.errors import InputError
from distgpt.system.caching import locked, read_checksummed, write_checksummed
from distgpt.system.files import CACHE_VARIABLE, remove_staging, staged

FORMAT = 2  # Raise it whenever the same files would give other tokens.
VERSIONS_KEPT = 3  # More than one, because a run may still be training on an earlier version.
UNUSED_SECONDS = 30 * 24 * 3600
_NAME_DIGITS = 16
_ENTRIES = "-".join(["[0-9a-f]" * _NAME_DIGITS] * 2)  # Nothing else in the folder is ever deleted.


def digest_of(value: object) -> str:
    """A hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def name_for(value: object) -> str:
    return digest_of(value)[:_NAME_DIGITS]


def _version_of(files: Sequence[Path]) -> str:
    """The bytes decide, because a file can change and keep its size and its date."""
    digest = hashlib.sha256(f"{FORMAT} {unicodedata.unidata_version} {sys.byteorder}".encode())
    for path in files:
        content = hashlib.sha256()
        for chunk in read_bytes(path, 1 << 16):
            content.update(chunk)
        digest.update(content.digest())
    return digest.hexdigest()[:_NAME_DIGITS]


@dataclass(frozen=True)
class Entry:
    """What has been worked out from one version of some files."""

    folder: Path
    files: Sequence[Path]
    version: str

    @contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        """Write a file that appears whole or not at all."""
        with staged(self.folder / name) as written, written.open("wb") as file:
            yield file

    def checksum(self, name: str) -> str | None:
        try:
            with (self.folder / name).open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        except FileNotFoundError:
            return None

    def store(self, name: str, value: object) -> None:
        """Record a result. It must not be filed under a version that it did not come from."""
        if _version_of(self.files) != self.version:
            raise InputError("The text changed while it was being read. Start again once it is complete.")
        write_checksummed(self.folder / name, json.dumps(value).encode())

    def load(self, name: str) -> Any:
        """What `store` wrote, or None if that is missing or damaged."""
        content = read_checksummed(self.folder / name)
        return None if content is None else json.loads(content)


@contextmanager
def open_entry(cache: Path, request: object, files: Sequence[Path], formats: object) -> Iterator[Entry]:
    """Lock the cache, so that of several processes that start together one writes and the rest reuse."""
    origin, version = name_for(request), _version_of(files)
    folder = cache.absolute() / f"{origin}-{name_for([version, formats])}"
    with _writing_in(cache):
        folder.mkdir(exist_ok=True)
        os.utime(folder)
        _tidy(folder, origin)
        try:
            yield Entry(folder, files, version)
        finally:
            with suppress(OSError):
                folder.rmdir()  # Succeeds only if the text was refused and nothing was written.


@contextmanager
def reopen_entry(folder: Path) -> Iterator[Entry]:
    """To add what follows from the entry's own files, whatever has become of the user's since."""
    with _writing_in(folder.parent):
        yield Entry(folder, (), _version_of(()))


@contextmanager
def _writing_in(cache: Path) -> Iterator[None]:
    try:
        with locked(cache):
            yield
    except OSError as error:
        raise InputError(
            f"Cannot write the token cache in {cache}: {error.strerror or error}. "
            f"Set {CACHE_VARIABLE} to a folder that is writable and has room."
        ) from None


def _tidy(current: Path, origin: str) -> None:
    """Delete old entries, and temporary files: we hold the lock, so their writers are dead."""
    for entry in current.parent.glob(_ENTRIES):
        remove_staging(entry)
    last_used = {entry: entry.stat().st_mtime for entry in current.parent.glob(_ENTRIES) if entry != current}
    versions = sorted(
        (entry for entry in last_used if entry.name.startswith(origin)), key=last_used.__getitem__
    )
    superseded = versions[: 1 - VERSIONS_KEPT]
    for entry, used in last_used.items():
        if entry in superseded or time.time() - used > UNUSED_SECONDS:
            shutil.rmtree(entry, ignore_errors=True)  # Windows refuses while a run has it open.
