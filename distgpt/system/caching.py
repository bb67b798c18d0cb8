"""What the caches of compiled code and of tokens share: one writer at a time, and checksummed files."""

__lazy_modules__ = ["filelock"]

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import filelock

from distgpt.system.files import CACHE_LOCK, NO_FILE_LOCKS, staged

LEASE_SECONDS = 30.0  # filelock refuses a lease of another length, so a change needs a new file name too.


@contextmanager
def locked(cache: Path) -> Iterator[None]:
    """Wait until no other process is writing in this cache. A holder that has died blocks nobody for good."""
    cache.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        try:
            # filelock's own fallback is a marker file that never expires if its host dies.
            held.enter_context(filelock.FileLock(cache / CACHE_LOCK, fallback_to_soft=False))
        except OSError as error:
            if error.errno not in NO_FILE_LOCKS:
                raise
            # A lease is a marker file that its holder keeps renewing, and that expires otherwise.
            held.enter_context(filelock.SoftFileLease(cache / "lease", lease_duration=LEASE_SECONDS))
        yield


def write_checksummed(path: Path, content: bytes) -> None:
    """The file's first line is the SHA-256 of the rest."""
    with staged(path) as written:
        written.write_bytes(_checksum(content) + b"\n" + content)


def read_checksummed(path: Path) -> bytes | None:
    """What `write_checksummed` wrote, or None if that is missing, unreadable or damaged."""
    try:
        checksum, _, content = path.read_bytes().partition(b"\n")
    except OSError:
        return None
    return content if checksum == _checksum(content) else None


def _checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


def source_digest(sources: Iterable[Path], *facts: object) -> str:
    """A hash of some files' contents, and of the `repr` of some facts."""
    return hashlib.sha256(b"".join([repr(facts).encode(), *map(Path.read_bytes, sources)])).hexdigest()
