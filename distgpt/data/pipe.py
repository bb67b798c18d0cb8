"""`--data -`. Text is read more than once, so standard input is first saved to a file."""

__lazy_modules__ = ["tempfile"]

import shutil
import sys
import tempfile
from pathlib import Path
from typing import TextIO

from distgpt.errors import InputError

PIPED = "stdin.piped"
"""The name of that file, also in a run's folder. Its content decides its format."""

_saved: dict[TextIO, tempfile.TemporaryDirectory[str]] = {}  # Each is deleted at exit, if not before.


def has_pipe() -> bool:
    return sys.stdin is not None and not sys.stdin.isatty()


def saved_pipe() -> Path:
    """A temporary file with all of standard input. Only the first call reads it."""
    if not has_pipe():
        raise InputError("- stands for a pipe, and there is none. Try: cat FILE | distgpt ... --data -")
    if sys.stdin not in _saved:
        try:
            folder = tempfile.TemporaryDirectory(prefix="distgpt-")
            with Path(folder.name, PIPED).open("wb") as file:
                if hasattr(sys.stdin, "buffer"):
                    shutil.copyfileobj(sys.stdin.buffer, file)
                else:  # A Python caller has put a StringIO there.
                    file.writelines(map(str.encode, sys.stdin))
        except OSError as error:
            raise InputError(
                f"Cannot save standard input to a temporary file: {error.strerror or error}. "
                "If the disk is full, set TMPDIR to a folder with room."
            ) from None
        _saved[sys.stdin] = folder
    return Path(_saved[sys.stdin].name, PIPED)


def discard_saved_pipe() -> None:
    while _saved:
        _saved.popitem()[1].cleanup()
