"""Who is training a run. Keeps a second launch out, and lets `status` tell training from crashed.

The system's file lock settles it on one machine, and ends with its process. Network filesystems may
ignore such a lock, or keep it after its host has died. So the owner also rewrites a small file every
second, and another host believes that heartbeat instead.
"""

__lazy_modules__ = ["filelock"]

import contextlib
import json
import os
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock
import psutil

from distgpt.errors import DistgptError, InputError, Logger
from distgpt.runs.folder import RunFolder, numbered
from distgpt.runs.held_files import HeldFiles
from distgpt.runs.orphans import end_workers, mark_workers, stop_marking
from distgpt.system.files import NO_FILE_LOCKS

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
        return bool(process.status() != psutil.STATUS_ZOMBIE and _start_time(process) == owner["birth"])
    except psutil.Error, LookupError, TypeError, ValueError:
        return False


def _start_time(process: psutil.Process) -> int:
    """Tells a process from a later one with its id, also after the system's clock has been set."""
    # Linux records a start as the time since boot. Other systems record the date, which then stays fixed,
    # while their boot time is an estimate that differs from one call to the next.
    return round(1000 * (process.create_time() - (psutil.boot_time() if psutil.LINUX else 0)))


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


def _is_in_use(folder: RunFolder) -> bool:
    return folder.holds_a_run() or folder.heartbeat.exists()


def _lock_of(folder: RunFolder) -> filelock.BaseFileLock:
    return filelock.FileLock(folder.lock, timeout=0.3, thread_local=False)


def _try_lock(lock: filelock.BaseFileLock) -> bool:
    try:
        lock.acquire()
    except TimeoutError:
        return False
    except OSError as error:
        if error.errno not in NO_FILE_LOCKS:  # Without locks, the heartbeat must do alone.
            raise
    return True


class _Directory:
    """One folder, whatever its path becomes. While it is open, no new folder gets its inode number."""

    def __init__(self, path: Path) -> None:
        # Windows cannot open a folder, but neither does it move or delete one whose lock file is open.
        self.descriptor = os.open(path, os.O_RDONLY) if os.name == "posix" else None
        self._identity = path.stat()

    def is_at(self, path: Path) -> bool:
        try:
            found = path.stat()
        except OSError:
            return False
        return os.path.samestat(found, self._identity) and found.st_nlink > 0  # "." outlives its deletion.

    def close(self) -> None:
        if self.descriptor is not None:
            os.close(self.descriptor)
            self.descriptor = None


class Ownership:
    """Held for as long as a run is trained. A heartbeat that outlives its owner marks a crash."""

    def __init__(self, folder: RunFolder, log: Logger) -> None:
        self.folder = folder
        self.heartbeat_fields: Callable[[], dict[str, Any]] = dict  # what each heartbeat says of the run
        self._me = {"host": socket.gethostname(), "pid": os.getpid(), "birth": _start_time(psutil.Process())}
        self.held = HeldFiles(folder)
        self._first_path = self._path_now = Path(os.path.abspath(folder.path))
        self._lock = _lock_of(folder)
        self._moving = threading.Lock()  # keeps the heartbeat's thread out while the folder changes
        self._leaving = threading.Event()

        owner = read_owner(folder)
        self.crashed = owner is not None  # how `close` will leave the run
        if owner and "pid" in owner and owner.get("host") != self._me["host"]:
            self._wait_for_silence(owner, log)
        else:
            refuse_if_owned(folder)
            if owner:
                end_workers(owner)
        if not _try_lock(self._lock):  # Its holder is just starting, or in a container, or died in a reboot.
            self._wait_for_silence(owner, log)
            if not _try_lock(self._lock):
                raise _refusal(folder)
        try:
            self._beat()
            self._directory = _Directory(folder.path)
        except BaseException:
            self._leave()
            raise
        mark_workers(self._me)
        self._heartbeat_thread = threading.Thread(target=self._heartbeat_loop, daemon=True)
        self._heartbeat_thread.start()

    def _wait_for_silence(self, owner: dict[str, Any] | None, log: Logger) -> None:
        """Watchdog the heartbeat instead of reading its time, as two hosts' clocks may differ."""
        if read_owner(self.folder) == owner:
            log(f"Checking that {_name(owner)} no longer trains this run.")
        deadline = time.monotonic() + SILENCE_SECONDS
        while (latest := read_owner(self.folder)) == owner and time.monotonic() < deadline:
            time.sleep(BEAT_SECONDS / 4)
        if latest == owner:
            with contextlib.suppress(PermissionError):  # Windows refuses while its holder has it open.
                self.folder.lock.unlink(missing_ok=True)
        elif latest and "pid" in latest:
            raise _refusal(self.folder)

    def _is_me(self, owner: dict[str, Any] | None) -> bool:
        return owner is not None and self._me.items() <= owner.items()

    def is_displaced(self) -> bool:
        """Whether the folder was deleted or moved, so that its path now leads nowhere or to another one."""
        is_same = self._directory.is_at(self.folder.path)
        if is_same and self.held.is_in_place(self.folder.log):
            return False
        # Either the folder or its log is not the one that we opened. It may have been emptied for a new run.
        # Some filesystems renumber their files, so our own heartbeat counts for more than any inode number.
        if not os.path.isdir(self.folder.path):
            return True
        owner = read_owner(self.folder)
        is_only_emptied = is_same and owner is None and not self.folder.log.exists()
        return not (is_only_emptied or self._is_me(owner))

    def check(self) -> bool:
        """Comes before each write to the metrics or the checkpoints. False while the run is displaced."""
        owner = read_owner(self.folder) if os.path.isdir(self.folder.path) else None
        if self.is_displaced():
            return False
        if owner is None:  # Either a successor has come and gone, or someone has deleted the file.
            is_lost = time.time() - self._last_beat > SILENCE_SECONDS and bool(self.folder.checkpoints())
        else:
            is_lost = bool(owner) and not self._is_me(owner)
        if is_lost:
            raise TakenOverError(f"{self.folder.path} has been taken over by {_name(owner)}.")
        if owner is None:
            with contextlib.suppress(OSError):
                self._beat()
        return True

    def replace_folder(self) -> bool:
        """For a displaced run: make and lock a new folder. Raises OSError.

        Returns whether that has the old path. If another run is there, it has the next free number.
        """
        with self._moving:
            self._lock.release()
            for path in numbered(self._first_path):
                folder = RunFolder(path)
                if path.is_file() or _is_in_use(folder):
                    continue
                path.resolve().mkdir(parents=True, exist_ok=True)  # It may be a link to what was deleted.
                if _try_lock(lock := _lock_of(folder)):
                    if not _is_in_use(folder):
                        break
                    lock.release()
            directory = _Directory(path)
            self._leave_moved_folder()
            has_old_path = self._path_now == path
            self._lock, self._directory, self.folder.path, self._path_now = lock, directory, path, path
            self._beat()
        return has_old_path

    def relock(self) -> None:
        """If the lock file has been deleted, its lock keeps nobody out."""
        if not (self._lock.is_locked and self.folder.lock.exists()):
            self._lock.release()
            _try_lock(self._lock)

    def _leave_moved_folder(self) -> None:
        """Remove our heartbeat from it, or `status` would say that it is training, and no resume could."""
        if (descriptor := self._directory.descriptor) is not None:
            heartbeat, lock = self.folder.heartbeat.name, self.folder.lock.name
            with contextlib.suppress(OSError, ValueError, TypeError):
                with open(os.open(heartbeat, os.O_RDONLY, dir_fd=descriptor), "rb") as file:
                    owner = dict(json.load(file))
                for name in (heartbeat, lock) if self._is_me(owner) else ():
                    os.unlink(name, dir_fd=descriptor)
        self._directory.close()

    def _beat(self) -> None:
        # In place and padded, so that it needs no new block when the disk is full.
        beat = json.dumps(self._me | self.heartbeat_fields() | {"beat": time.time()}).encode().ljust(512)
        with open(os.open(self.folder.heartbeat, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.write(beat)
            file.truncate()
        self._last_beat: float = time.time()

    def _heartbeat_loop(self) -> None:
        while not self._leaving.wait(BEAT_SECONDS):
            with self._moving, contextlib.suppress(OSError, TakenOverError):
                if self.check():
                    self._beat()

    def close(self) -> None:
        stop_marking()
        self._leaving.set()
        self._heartbeat_thread.join()
        with contextlib.suppress(TakenOverError):
            if self.check():
                self._leave()
            else:
                self._leave_moved_folder()
        self._lock.release()
        self._directory.close()
        self.held.close()

    def _leave(self) -> None:
        with contextlib.suppress(OSError):
            if self.crashed:
                self._me = {"host": self._me["host"]}  # No pid: a Python caller's process lives on.
                self._beat()
            else:
                self.folder.heartbeat.unlink()
        if os.name == "nt":  # It cannot delete an open file. Elsewhere, holding on keeps a rival out.
            self._lock.release()
        with contextlib.suppress(OSError):
            self.folder.lock.unlink()
        self._lock.release()
