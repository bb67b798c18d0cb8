"""Keeps a run's logs and its best checkpoint open, so that they survive the deletion of its folder.

An open file can still be read after it has been deleted or moved, and Windows refuses to do either.
"""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from distgpt.optim.schedule import Progress
from distgpt.runs.folder import SAVING, RunFolder
from distgpt.system.files import staged


class HeldFiles:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._logs = [path.name for path in (folder.metrics, folder.log, folder.events, folder.history)]
        self._files: dict[str, tuple[BinaryIO, os.stat_result]] = {}

    def is_in_place(self, path: Path) -> bool:
        """False if a file of that name is held, and `path` no longer leads to it."""
        held = self._files.get(path.name)
        try:
            return held is None or os.path.samestat(held[1], path.stat())
        except OSError:
            return False

    def hold_logs(self) -> None:
        """Comes after writes, which may have made one."""
        for name in self._logs:
            self._hold(self.folder.path / name)

    def missing_logs(self) -> list[str]:
        """Appending to one of these would make a new file, without the earlier lines."""
        return [name for name in self._logs if self._is_missing(name)]

    @contextmanager
    def saving(self, progress: Progress) -> Iterator[None]:
        """Around a save. Afterwards the best checkpoint is the only one that is held."""
        self._release(self.folder.file_of(progress.step).name)  # Windows cannot replace an open file.
        try:
            yield
        finally:
            if progress.best_step is not None and self._hold(best := self.folder.file_of(progress.best_step)):
                for name in self._files.keys() - {*self._logs, best.name}:
                    self._release(name)

    def restore(self) -> tuple[list[str], list[str]]:
        """Copy back the files that are missing. Returns the names of those restored, and of those lost."""
        restored, lost = [], []
        for name in [name for name in sorted(self._files) if self._is_missing(name)]:
            source, path = self._files[name][0], self.folder.path / name
            try:
                with staged(path, SAVING) as written, written.open("wb") as copy:
                    source.seek(0)
                    shutil.copyfileobj(source, copy)
            except OSError as error:
                if error.errno not in (errno.ESTALE, errno.ENOENT) or not self.folder.path.is_dir():
                    raise
                self._release(name)  # A network filesystem does not keep what another host has deleted.
                lost.append(name)
            else:
                self._hold(path)
                restored.append(name)
        return restored, lost

    def close(self) -> None:
        for name in list(self._files):
            self._release(name)

    def _is_missing(self, name: str) -> bool:
        return name in self._files and not os.path.exists(self.folder.path / name)

    def _hold(self, path: Path) -> bool:
        if path.name not in self._files or not self.is_in_place(path):
            try:
                file = path.open("rb")
            except OSError:
                return False
            self._release(path.name)
            self._files[path.name] = file, os.fstat(file.fileno())
        return True

    def _release(self, name: str) -> None:
        if held := self._files.pop(name, None):
            with suppress(OSError):
                held[0].close()
