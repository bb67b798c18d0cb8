"""Who is training a run. Keeps a second launch out, and lets `status` tell training from crashed.

The system's file lock settles it on one machine, and ends with its process. Network filesystems may
ignore such a lock, or keep it after its host has died. So the owner also rewrites a small file every
second, and another host believes that heartbeat instead.
"""

__lazy_modules__ = ["filelock"]

import contextlib
import errno
import json
import os
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

import filelock
import psutil

from distgpt.errors import DistgptError, InputError
from distgpt.runs.folder import RunFolder, Tell
from distgpt.runs.strays import end_workers, mark_workers, stop_marking

BEAT_SECONDS = 1.0
SILENCE_SECONDS = 10.0  # after which an owner on another host counts as dead
CLOCK_SKEW_SECONDS = 20.0


class OccupiedError(InputError):
    """The folder holds a run, or another process is training in it."""


class TakenOverError(DistgptError):
    """This process was suspended for so long that another one has resumed its run."""


def read_owner(folder: RunFolder) -> dict[str, Any] | None:
    """The latest heartbeat, or None if the run's last owner left in good order."""
    for _ in range(3):  # It is rewritten in place, so a read may catch it half way.
        try:
            return dict(json.loads(folder.heartbeat.read_bytes()))
        except FileNotFoundError:
            return None
        except OSError, ValueError, TypeError:
            time.sleep(0.01)
    return {}


def seems_alive(owner: dict[str, Any]) -> bool:
    """An answer at once, for `status`."""
    try:
        if owner["host"] != socket.gethostname():
            return bool(time.time() - owner["beat"] < SILENCE_SECONDS + CLOCK_SKEW_SECONDS)
        process = psutil.Process(owner["pid"])
        return bool(process.status() != psutil.STATUS_ZOMBIE and _birth(process) == owner["birth"])
    except psutil.Error, LookupError, TypeError, ValueError:
        return False


def _birth(process: psutil.Process) -> int:
    """Tells a process from a later one with its id, also after the system's clock has been set."""
    return round(1000 * (process.create_time() - psutil.boot_time()))


def refuse_if_owned(folder: RunFolder) -> None:
    if seems_alive(read_owner(folder) or {}):
        raise _refusal(folder)


def _refusal(folder: RunFolder) -> OccupiedError:
    who = _name(read_owner(folder))
    return OccupiedError(
        f"{folder.path} is already being trained by {who}. Stop that one, or use another --run."
    )


def _name(owner: dict[str, Any] | None) -> str:
    return f"process {owner['pid']} on {owner.get('host')}" if owner and "pid" in owner else "another process"


class Ownership:
    """Held for as long as a run is trained. A heartbeat that outlives its owner marks a crash."""

    def __init__(self, folder: RunFolder, tell: Tell) -> None:
        self.folder = folder
        self.news: Callable[[], dict[str, Any]] = dict  # what each heartbeat says of the run
        self._me = {"host": socket.gethostname(), "pid": os.getpid(), "birth": _birth(psutil.Process())}
        self._lock = filelock.FileLock(folder.lock, timeout=0.3)
        self._leaving = threading.Event()

        owner = read_owner(folder)
        self.crashed = owner is not None  # how `close` will leave the run
        if owner and "pid" in owner and owner.get("host") != self._me["host"]:
            self._outwait(owner, tell)
        else:
            refuse_if_owned(folder)
            if owner:
                end_workers(owner)
        if not self._try_lock():  # Its holder is just starting, or in a container, or died in a reboot.
            self._outwait(owner, tell)
            if not self._try_lock():
                raise _refusal(folder)
        try:
            self._beat()
        except BaseException:
            self._leave()
            raise
        mark_workers(self._me)
        self._heart = threading.Thread(target=self._keep_beating, daemon=True)
        self._heart.start()

    def _try_lock(self) -> bool:
        try:
            self._lock.acquire()
        except TimeoutError:
            return False
        except (NotImplementedError, OSError) as error:  # Without locks, the heartbeat must do alone.
            if isinstance(error, OSError) and error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):
                raise
        return True

    def _outwait(self, owner: dict[str, Any] | None, tell: Tell) -> None:
        """Watch the heartbeat instead of reading its time, as two hosts' clocks may differ."""
        if read_owner(self.folder) == owner:
            tell(f"Checking that {_name(owner)} no longer trains this run.")
        deadline = time.monotonic() + SILENCE_SECONDS
        while (latest := read_owner(self.folder)) == owner and time.monotonic() < deadline:
            time.sleep(BEAT_SECONDS / 4)
        if latest == owner:
            self.folder.lock.unlink(missing_ok=True)
        elif latest and "pid" in latest:
            raise _refusal(self.folder)

    def check(self) -> None:
        """Comes before each write to the metrics or the checkpoints."""
        owner = read_owner(self.folder)
        if owner is None:  # Either a successor has come and gone, or someone has deleted the file.
            is_lost = time.time() - self._beaten > SILENCE_SECONDS and bool(self.folder.checkpoints())
        else:
            is_lost = bool(owner) and any(owner.get(name) != value for name, value in self._me.items())
        if is_lost:
            raise TakenOverError(f"{self.folder.path} has been taken over by {_name(owner)}.")
        if owner is None:
            with contextlib.suppress(OSError):
                self._beat()

    def _beat(self) -> None:
        # In place and padded, so that it needs no new block when the disk is full.
        beat = json.dumps(self._me | self.news() | {"beat": time.time()}).encode().ljust(512)
        with open(os.open(self.folder.heartbeat, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.write(beat)
            file.truncate()
        self._beaten: float = time.time()

    def _keep_beating(self) -> None:
        while not self._leaving.wait(BEAT_SECONDS):
            with contextlib.suppress(OSError, TakenOverError):
                self.check()
                self._beat()

    def close(self) -> None:
        stop_marking()
        self._leaving.set()
        self._heart.join()
        try:
            self.check()
        except TakenOverError:
            self._lock.release()
        else:
            self._leave()

    def _leave(self) -> None:
        with contextlib.suppress(OSError):
            if self.crashed:
                self._me = {"host": self._me["host"]}  # Nobody, though a Python caller's process lives on.
                self._beat()
            else:
                self.folder.heartbeat.unlink()
        if os.name == "nt":  # It cannot delete an open file. Elsewhere, holding on keeps a rival out.
            self._lock.release()
        with contextlib.suppress(OSError):
            self.folder.lock.unlink()
        self._lock.release()
