"""Printing that never stops a run, even if the terminal closes or the pipe is not read."""

import contextlib
import ctypes
import errno
import io
import json
import os
import queue
import re
import signal
import sys
import threading
from typing import Any, TextIO

from distgpt.errors import DistgptError, InputError, StoppedError, describe_model_fault
from distgpt.system.formatting import printable

if sys.platform == "win32":
    import msvcrt

MAX_WAITING = 10_000
ENABLE_PROCESSED_OUTPUT, ENABLE_VIRTUAL_TERMINAL_PROCESSING = 1, 4  # modes of a Windows console


class Background(io.TextIOBase):
    """Writes to a stream from a thread, and drops what that stream will not take."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._is_terminal = stream, is_escape_terminal(stream)
        self._waiting: queue.Queue[str | None] = queue.Queue()
        self._writer = threading.Thread(target=self._keep_writing, daemon=True)
        self._writer.start()

    def write(self, text: str) -> int:
        if self._waiting.qsize() < MAX_WAITING:
            self._waiting.put(text)
        return len(text)

    def isatty(self) -> bool:
        return self._is_terminal

    def _keep_writing(self) -> None:
        while (text := self._waiting.get()) is not None:
            write(self._stream, text)

    def finish(self, timeout: float | None = None) -> bool:
        """Wait for all that has been written. False if the stream is still blocked after `timeout`."""
        self._waiting.put(None)
        self._writer.join(timeout)
        return not self._writer.is_alive()


def is_escape_terminal(stream: TextIO) -> bool:
    """Whether it is a terminal that obeys escape sequences. A Windows console is switched to that mode."""
    if sys.platform == "win32" and stream.isatty():  # There, NUL passes `isatty` too.
        kernel32, mode = ctypes.windll.kernel32, ctypes.c_ulong()
        try:
            console = ctypes.c_void_p(msvcrt.get_osfhandle(stream.fileno()))
        except OSError:  # An editor's stand-in for a terminal has no descriptor.
            return False
        wanted = ENABLE_PROCESSED_OUTPUT | ENABLE_VIRTUAL_TERMINAL_PROCESSING
        return bool(
            kernel32.GetConsoleMode(console, ctypes.byref(mode))
            and kernel32.SetConsoleMode(console, mode.value | wanted)
        )
    return stream.isatty()


def write(stream: TextIO, text: str) -> None:
    try:
        stream.write(text)
        stream.flush()
    except OSError:
        discard(stream)


def discard(stream: TextIO) -> None:
    """Send the rest nowhere. Otherwise Python would try again as it exits, and change the exit status."""
    with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def use_utf8() -> None:
    """Whatever the locale, and also if a stream was closed before we started."""
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:  # Or the run's files would get these numbers.
        os.set_inheritable(spare, True)
    os.close(spare)
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
        if isinstance(stream := getattr(sys, name), io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8")


def log(text: str) -> None:
    """Progress and errors."""
    write(sys.stderr, printable(text) + "\n")


def show(text: str, end: str = "\n") -> None:
    """Results. Raises BrokenPipeError once their reader has gone."""
    try:
        sys.stdout.write(printable(text) + end)
        sys.stdout.flush()
    except OSError as error:
        if sys.platform == "win32" and error.errno == errno.EINVAL:  # Windows reports a closed pipe so.
            raise BrokenPipeError from None
        raise


def show_json(value: Any, indent: int | None = 2) -> None:
    show(escaped(json.dumps(value, ensure_ascii=False, indent=indent)))


def escaped(json_text: str) -> str:
    """With a JSON escape for each character that cannot be seen, or that a terminal would obey."""
    return re.sub(r"[^\n -~]", lambda c: c[0] if c[0].isprintable() else json.dumps(c[0])[1:-1], json_text)


def explain(error: BaseException) -> tuple[str, int]:
    """The message and the exit status for a failure. Raises it again if it is a fault of ours."""
    notes = "".join(f"\n{note}" for note in getattr(error, "__notes__", ()))
    match error:
        case StoppedError():
            return str(error), 130 if error.by == signal.SIGINT else 75
        case KeyboardInterrupt():
            return "Interrupted.", 130
        case DistgptError():
            return f"error: {error}", 2 if isinstance(error, InputError) else 1
        case MemoryError():
            return f"error: Out of memory.{notes}", 1
        case OSError(filename=None):
            return f"error: {error.strerror or error}{notes}", 1
        case OSError():
            return f"error: {error.filename}: {error.strerror}{notes}", 2
    if fault := describe_model_fault(error):
        return f"error: {fault}{notes}", 1
    raise error
