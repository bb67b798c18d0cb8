"""Where distgpt keeps its files, and how it replaces one so that a crash leaves the old or the new."""

__lazy_modules__ = ["platformdirs", "tempfile"]

import errno
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

from distgpt.errors import InputError

if sys.platform != "win32":
    import fcntl

CACHE_VARIABLE = "DISTGPT_CACHE"
CACHE_LOCK = "lock"
STAGING_PREFIX = ".writing"

# How a filesystem says that it lacks a feature. CIFS, VirtualBox shares and some FUSE mounts cannot sync
# a folder, and Lustre and NFS are often mounted without locks.
NO_SYNC = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY}
NO_FILE_LOCKS = {errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}


def home() -> Path:
    """The folder that holds `data/` and `checkpoints/`: the checkout, or else the current folder."""
    root = Path(__file__).resolve().parents[2]
    return root if (root / "launch.py").is_file() and (root / "pyproject.toml").is_file() else Path.cwd()


def preferred_cache_folder(name: str, default: Path) -> Path:
    """Where the cache called `name` belongs: under $DISTGPT_CACHE if that is set."""
    moved = os.environ.get(CACHE_VARIABLE)
    return Path(moved).absolute() / name if moved else default


def cache_folder(name: str, default: Path) -> Path:
    """The first writable place for the cache called `name`. If there is none, the preferred one."""
    preferred = preferred_cache_folder(name, default)

    def places() -> Iterator[Path]:
        yield preferred
        yield default
        yield platformdirs.user_cache_path("distgpt") / name
        with suppress(OSError):
            yield _private_temporary_folder() / name

    return next(filter(can_write_in, places()), preferred)


def can_write_in(folder: Path) -> bool:
    """Found by writing, because `os.access` is wrong on Windows and on many network filesystems."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        probe = folder / f".probe-{os.urandom(4).hex()}"
        probe.mkdir()
        probe.rmdir()
        with suppress(FileNotFoundError):  # In a shared folder the lock may be another user's.
            (folder / CACHE_LOCK).open("rb+").close()
    except OSError:
        return False
    return True


def _private_temporary_folder() -> Path:
    """Raises OSError if another user could write in it, since cached machine code is executed."""
    if sys.platform == "win32":  # There, each user has a temporary folder of their own.
        return Path(tempfile.gettempdir(), "distgpt")
    folder = Path(tempfile.gettempdir(), f"distgpt-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o022:
        raise PermissionError(errno.EACCES, "Other users can write in it", str(folder))
    return folder


@contextmanager
def staged(target: Path, prefix: str = STAGING_PREFIX) -> Iterator[Path]:
    """Where to write a file, or a folder of files, that then becomes `target`. Raises OSError.

    After a failure or a power cut, `target` is whole or as it was before. Writers may overlap: each has
    a staging folder of its own beside `target`, whose name begins with `prefix`.
    """
    staging = target.with_name(f"{prefix}-{os.urandom(4).hex()}")
    staging.mkdir()  # Not `mkdtemp`: on Windows, what is made in that stays private to its owner.
    try:
        written = staging / target.name
        yield written
        files = list(written.iterdir()) if written.is_dir() else [written]
        for path in files:
            with path.open("rb+") as file:
                sync_file(file.fileno())
        if written.is_dir() and target.is_dir():  # It may be a shell's current folder, so it must stay.
            for path in files:
                os.replace(path, target / path.name)
        else:
            os.replace(written, target)
        if target.is_dir():
            _sync_folder(target)
        _sync_folder(target.parent)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def remove_staging(folder: Path, prefix: str = STAGING_PREFIX) -> None:
    """Delete what killed writers have left in `folder`. The caller holds the lock that all writers take."""
    for staging in folder.glob(f"{prefix}*"):
        shutil.rmtree(staging, ignore_errors=True)


def sync_file(descriptor: int) -> None:
    """Return once what was written is on the drive, as far as the filesystem can promise that."""
    if sys.platform != "win32" and hasattr(fcntl, "F_FULLFSYNC"):
        # On macOS, `fsync` leaves the data in the drive's cache. Network drives have only `fsync`.
        with _unless_unsupported():
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    with _unless_unsupported():
        os.fsync(descriptor)


@contextmanager
def _unless_unsupported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in NO_SYNC:
            raise


def _sync_folder(folder: Path) -> None:
    """Makes a rename durable."""
    with suppress(PermissionError):  # Windows cannot open a folder, and elsewhere one may be write-only.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            sync_file(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def staged_output(target: Path) -> Iterator[Path]:
    """`staged` for an --out, with errors for the user. The caller checks what it replaces."""
    try:
        target = target.resolve()  # A link stays a link.
        target.parent.mkdir(parents=True, exist_ok=True)
        with staged(target) as written:
            yield written
    except OSError as error:
        cause = "a file is in its way" if isinstance(error, FileExistsError) else error.strerror or error
        raise InputError(f"Cannot write {target}: {cause}. Use another --out.") from None
