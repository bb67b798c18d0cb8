"""Which files a list of files and folders stands for."""

import base64
import contextlib
import os
import re
import stat
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import NamedTuple

from distgpt.data.pipe import saved_pipe
from distgpt.data.portuguese import BUILT_IN_NAME
from distgpt.errors import InputError
from distgpt.options import STDIN
from distgpt.system.files import home

_RUN_FILES = ("*.safetensors", "metrics.jsonl", "events.jsonl", "history.jsonl", "train.log", "report.html")
_OWN = "distgpt's own"
_JOB_LOG = re.compile(r"nohup\.out|.+-\d+(_\d+)?\.out")  # Slurm's have the job's number.
NEW = "new since the run began"
MAX_LISTED_FILES = 2_000_000  # Their list must fit a checkpoint's header.


class NotTextError(InputError):
    """A file has no text to read. In a folder it is skipped, for this `reason`."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason


class Source(NamedTuple):
    path: Path
    named: bool = False
    """The user typed this very file, so a fault in it is an error and no reason to skip it."""
    skip: str = ""
    """Why it is not read, if it is not."""
    length: int = 0
    """In characters, once it has been surveyed."""
    documents: int = 0
    note: str = ""
    """How it was read, if not as one plain text."""
    key: int = 0
    """A hash of its path below the folder that the user named, which moving that folder does not change."""


type Selection = Callable[[Source], str]
"""Why a file that was found in a folder is left out, or "" if it is not."""


def every_file(source: Source) -> str:
    return ""


def without_logs(source: Source) -> str:
    """A job's output grows while it runs, and is no text of the user's."""
    for stream in (1, 2):
        with contextlib.suppress(OSError):
            if os.path.samestat(ours := os.fstat(stream), source.path.stat()) and ours.st_ino:
                return "this program's output"
    return "a job's log" if _JOB_LOG.fullmatch(source.path.name) else ""


def file_list(sources: Sequence[Source]) -> str:
    """For a checkpoint: the sources' keys, as base64."""
    keys = sorted({source.key for source in sources if not source.named})
    return base64.b64encode(b"".join(key.to_bytes(4) for key in keys[:MAX_LISTED_FILES])).decode()


def only_listed(files: str) -> Selection:
    keys = set(map(int.from_bytes, batched(base64.b64decode(files), 4, strict=False)))
    return lambda source: "" if source.key in keys else NEW


def find_sources(paths: Sequence[Path], selection: Selection = without_logs) -> list[Source]:
    """Files in the order given, with each folder's content in sorted order."""
    seen: set[Path] = set()
    return [source for path in paths for source in _selected(_visit(_named(path), seen), path, selection)]


def _selected(sources: Iterable[Source], root: Path, selection: Selection) -> Iterator[Source]:
    for source in sources:
        if not (source.named or source.skip):
            below = unicodedata.normalize("NFC", "/".join(source.path.parts[len(root.parts) :]))
            source = source._replace(key=zlib.crc32(below.encode(errors="surrogatepass")))
            source = source._replace(skip=selection(source))
        yield source


def _named(path: Path) -> Source:
    if path == Path(STDIN):
        return Source(saved_pipe(), named=True)
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        raise InputError(f"{path} does not exist.") from None
    except OSError as error:
        raise unreadable(path, error) from None
    if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
        raise InputError(f"{path} is a pipe or a device. Save its text to a file, or pipe it to --data -.")
    return Source(path, named=True)


def unreadable(path: Path, error: OSError) -> InputError:
    return InputError(f"Cannot read {path}: {error.strerror or error}.")


def _visit(source: Source, seen: set[Path]) -> Iterator[Source]:
    if source.skip:
        yield source
        return
    real = source.path.resolve()
    if real in seen:  # This also ends a loop of symbolic links.
        yield source._replace(skip="already read")
        return
    seen.add(real)
    if real.is_file():
        yield source
        return
    try:
        entries = sorted(source.path.iterdir(), key=_sort_key)
    except OSError as error:
        raise unreadable(source.path, error) from None
    in_run = _is_run(entries)
    if in_run and not source.named:
        yield source._replace(skip=_OWN)
        return
    own = _own_names(real)
    for entry in entries:
        is_own = entry.name in own or (in_run and any(map(entry.match, _RUN_FILES)))
        yield from _visit(Source(entry, skip=_OWN if is_own else _reason_to_skip(entry)), seen)


def _sort_key(path: Path) -> tuple[str, str]:
    """The same order everywhere: Windows paths compare without case, and macOS may decompose accents."""
    return unicodedata.normalize("NFC", path.name), path.name


def _reason_to_skip(path: Path) -> str:
    if path.name.startswith("."):
        return "hidden"
    if not os.access(path, os.R_OK):
        return "broken link" if os.path.islink(path) and not os.path.exists(path) else "unreadable"
    return "" if path.is_file() or path.is_dir() else "not a regular file"


def _is_run(entries: Sequence[Path]) -> bool:
    """One familiar name among other files may be chance. Two, or one alone, mark a run's folder."""
    visible = [entry for entry in entries if not entry.name.startswith(".")]
    marks = sum(any(entry.match(pattern) for entry in visible) for pattern in _RUN_FILES)
    return marks >= 2 or marks == len(visible) == 1


def _own_names(folder: Path) -> set[str]:
    """What distgpt itself put in this folder, apart from runs."""
    names = set()
    in_checkout = all(os.path.exists(folder.parent / name) for name in ("launch.py", "distgpt"))
    if in_checkout and folder.name in ("data", "checkpoints"):
        names.add("README.md")
    if folder.name == "data" and (in_checkout or folder.parent == home().resolve()):
        names.add(BUILT_IN_NAME)
    return names
