"""Who is training a run. Keeps a second launch out, and lets `status` tell training from crashed.

The system's file lock settles it on one machine, and ends with its process. Network filesystems may
ignore such a lock, or keep it after its host has died. So the owner also rewrites a small file every
second, and another host believes that heartbeat instead.
"""

import contextlib
import json
import os
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from distgpt.errors import DistgptError, InputError

OWNER, LOCK = ".owner", ".lock"
BEAT_SECONDS = 1.0
SILENCE_SECONDS = 10.0  # after which an owner on another host counts as dead
CLOCK_SKEW_SECONDS = 20.0


class TakenOverError(DistgptError):
    """This process was suspended for so long that another one has resumed its run."""


def read_owner(folder: Path) -> dict[str, Any] | None:
    """The latest heartbeat, or None if the run's last owner left in good order."""
    for _ in range(3):  # It is rewritten in place, so a read may catch it half way.
        try:
            return dict(json.loads((folder / OWNER).read_bytes()))
        except FileNotFoundError:
            return None
        except (OSError, ValueError, TypeError):
            time.sleep(0.01)
    return {}


def seems_alive(owner: dict[str, Any]) -> bool:
    """An answer at once, for `status`."""
    try:
        if owner["host"] != socket.gethostname():
            return bool(time.time() - owner["beat"] < SILENCE_SECONDS + CLOCK_SKEW_SECONDS)
        process = psutil.Process(owner["pid"])
        return bool(process.status() != psutil.STATUS_ZOMBIE and _birth(process) == owner["birth"])
    except (psutil.Error, LookupError, TypeError, ValueError):
        return False


def _birth(process: psutil.Process) -> int:
    """Tells a process from a later one with its id, also after the system's clock has been set."""
    return round(1000 * (process.create_time() - psutil.boot_time()))


def refuse_if_owned(folder: Path) -> None:
    if seems_alive(read_owner(folder) or {}):
        raise _refusal(folder)


def _refusal(folder: Path) -> InputError:
    owner = read_owner(folder)
    who = f"process {owner.get('pid')} on {owner.get('host')}" if owner else "another process"
    return InputError(f"{folder} is already being trained by {who}. Stop that one, or use another --run.")


class Ownership:
    """Held for as long as a run is trained. A heartbeat that outlives its owner marks a crash."""

    def __init__(self, folder: Path, tell: Callable[[str], None]) -> None:
        import filelock

        self.folder = folder
        self.news: Callable[[], dict[str, Any]] = dict  # what each heartbeat says of the run
        self._me = {"host": socket.gethostname(), "pid": os.getpid(), "birth": _birth(psutil.Process())}
        self._leaving = threading.Event()

        owner = read_owner(folder)
        self.crashed = owner is not None  # how `close` will leave the run
        if owner and "pid" in owner and owner.get("host") != self._me["host"]:
            self._outwait(owner, tell)
        self._lock = filelock.FileLock(folder / LOCK, timeout=0.3)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise _refusal(folder) from None
        (folder / OWNER).touch()
        self._beat()
        self._heart = threading.Thread(target=self._keep_beating, daemon=True)
        self._heart.start()

    def _outwait(self, owner: dict[str, Any], tell: Callable[[str], None]) -> None:
        """Watch the heartbeat instead of reading its time, as two hosts' clocks may differ."""
        tell(f"Checking that the run is no longer training on {owner.get('host')}.")
        deadline = time.monotonic() + SILENCE_SECONDS
        while time.monotonic() < deadline:
            time.sleep(BEAT_SECONDS / 4)
            if read_owner(self.folder) not in (owner, None):
                raise _refusal(self.folder)
        (self.folder / LOCK).unlink(missing_ok=True)

    def check(self) -> None:
        """Comes before each write to the folder."""
        owner = read_owner(self.folder)
        if owner and any(owner.get(name) != value for name, value in self._me.items()):
            raise TakenOverError(
                f"Process {owner.get('pid')} on {owner.get('host')} has taken over {self.folder}."
            )

    def _beat(self) -> None:
        # In place and padded, so that it needs no new block when the disk is full.
        beat = json.dumps(self._me | self.news() | {"beat": time.time()}).encode().ljust(512)
        with (self.folder / OWNER).open("rb+") as file:
            file.write(beat)
            file.truncate()

    def _keep_beating(self) -> None:
        while not self._leaving.wait(BEAT_SECONDS):
            with contextlib.suppress(OSError, TakenOverError):
                self.check()
                self._beat()

    def close(self) -> None:
        self._leaving.set()
        self._heart.join()
        with contextlib.suppress(OSError, TakenOverError):
            self.check()
            if self.crashed:
                self._me = {"host": self._me["host"]}  # Nobody, though a Python caller's process lives on.
                self._beat()
            else:
                (self.folder / OWNER).unlink()
            (self.folder / LOCK).unlink(missing_ok=True)
        self._lock.release()
