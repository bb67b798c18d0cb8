"""What a run writes as it goes: `metrics.jsonl` and `events.jsonl` for programs, `train.log` for people."""

import contextlib
import json
import math
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from distgpt.errors import Logger
from distgpt.runs.folder import RunFolder
from distgpt.runs.owner import Ownership
from distgpt.system.files import sync_file
from distgpt.system.formatting import display_path, printable

Record = dict[str, Any]

# The settings that the history records at each launch: a resume may change them, and they change the weights.
CHANGEABLE = ("steps", "time", "shards", "precision", "engine")


def _read_jsonl(path: Path) -> Iterator[tuple[Record | None, int]]:
    """Each line of a JSONL file as a record, or None if a crash tore it, with the file's length so far."""
    length = 0
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            length, record = length + len(line), None
            with contextlib.suppress(ValueError, RecursionError):
                record = json.loads(line)
            is_whole = (
                line.endswith(b"\n") and isinstance(record, dict) and isinstance(record.get("step"), int)
            )
            yield record if is_whole else None, length


def whole_records(path: Path) -> Iterator[tuple[Record, int]]:
    """Of `metrics.jsonl`: those before the first torn line."""
    for record, length in _read_jsonl(path):
        if record is None:
            return
        yield record, length


def read_entries(path: Path) -> Iterator[Record]:
    """Of `history.jsonl` or `events.jsonl`: all that are whole."""
    return (entry for entry, _ in _read_jsonl(path) if entry and isinstance(entry.get("kind"), str))


def read_history(folder: Path) -> list[Record]:
    """The launches and samples, without those of steps that were lost in a crash and then taken again."""
    entries: list[Record] = []
    for entry in read_entries(RunFolder(folder).history):
        while entries and entries[-1]["step"] > entry["step"]:
            entries.pop()
        entries.append(entry)
    return entries


def append_history(folder: Path, **entry: object) -> None:
    append_line(RunFolder(folder).history, entry)


def step_line(record: Record, steps: int | None, columns: float = math.inf) -> str:
    """To fit in `columns`, it leaves out the least important figures."""

    def number(name: str) -> float:
        return math.nan if record[name] is None else float(record[name])

    parts = {
        "step": f"step {record['step']}" + (f"/{steps}" if steps else ""),
        "loss": f"loss {number('loss'):.4f}",
        "lr": f"lr {record['lr']:.6f}",
        "norm": f"norm {number('grad_norm'):.2f}",
        "speed": f"{record['tokens'] / max(record['seconds'], 1e-9):,.0f} tokens/s",
    }
    if "network" in record:
        parts["network"] = f"network {record['network']:.0%}"
    if "val_loss" in record:
        parts["val"] = f"val {number('val_loss'):.4f}"
    for name in ("speed", "norm", "lr") if "val" in parts else ("norm", "lr"):
        if len(" | ".join(parts.values())) > columns:
            del parts[name]
    return " | ".join(parts.values())


class Journal:
    """Neither a full disk nor a deleted folder stops it: records wait in memory until they can be written."""

    def __init__(self, owner: Ownership, step: int) -> None:
        """Drops the records after `step`, as those steps will be taken again."""
        self.owner, folder = owner, owner.folder
        self.folder = folder
        self._waiting = bytearray()
        self._waiting_notes: list[Callable[[], None]] = []
        self._length = max(
            (end for record, end in whole_records(folder.metrics) if record["step"] <= step), default=0
        )
        if folder.metrics.exists():
            os.truncate(folder.metrics, self._length)

    def record(self, record: Record) -> None:
        self._waiting += json.dumps(record, allow_nan=False).encode() + b"\n"
        if self.owner.check() and not self.owner.held.missing_logs():
            with contextlib.suppress(OSError):
                self._write(durably=False)
            self.owner.held.hold_logs()

    def note(self, text: str) -> None:
        """For `train.log`."""
        self._waiting_notes.append(partial(log_note, self.folder, text, time.time()))
        self._write_notes()

    def event(self, step: int, kind: str, text: str) -> None:
        """For `events.jsonl`."""
        self._waiting_notes.append(partial(log_event, self.folder, step, kind, text))
        self._write_notes()

    def _write_notes(self) -> None:
        if not (self.owner.is_displaced() or self.owner.held.missing_logs()):
            while self._waiting_notes:
                self._waiting_notes.pop(0)()
            self.owner.held.hold_logs()

    def restore_folder(self, log: Logger) -> None:
        """Comes before each save: make the folder again if it is gone, and put its files back.

        Raises OSError, and then a later call does what is left.
        """
        old = display_path(self.folder.path)
        if self.owner.check():
            self.owner.relock()
        elif self.owner.replace_folder():
            log(f"{old} was deleted or moved during training. Made it again, and took its lock.")
        else:
            log(
                f"{old} was deleted or moved during training, and its path is now in use. "
                f"This run goes on in {display_path(self.folder.path)}."
            )
        restored, lost = self.owner.held.restore()
        if restored:
            log(f"Restored {', '.join(restored)} in {display_path(self.folder.path)}.")
        if lost:
            log(f"Warning: could not restore {', '.join(lost)}.")

    def sync(self) -> None:
        """Comes before each checkpoint, which must never be ahead of the metrics. Raises OSError."""
        if self._waiting or self._length:
            self._write(durably=True)
        self.owner.held.hold_logs()

    def _write(self, durably: bool) -> None:
        with self.folder.metrics.open("ab") as file:
            if file.tell() > self._length:  # A write failed half way.
                file.truncate(self._length)
            file.write(self._waiting)
            file.flush()
            self._length, self._waiting = os.fstat(file.fileno()).st_size, bytearray()
            if durably:
                sync_file(file.fileno())


def log_note(folder: RunFolder, text: str, when: float | None = None) -> None:
    with contextlib.suppress(OSError), folder.log.open("a", encoding="utf-8") as file:
        file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(when))} {printable(text)}\n")


def log_event(folder: RunFolder, step: int, kind: str, text: str) -> None:
    with contextlib.suppress(OSError):
        append_line(folder.events, {"step": step, "kind": kind, "text": text})


def append_line(path: Path, entry: Record) -> None:
    """A crash may tear a line, so this begins its own, and readers skip those that are not JSON."""
    # A deleted folder is no error, because the next save makes it again.
    with contextlib.suppress(FileNotFoundError), path.open("ab+") as file:
        file.seek(max(0, file.tell() - 1))
        mend = b"" if file.read(1) in (b"", b"\n") else b"\n"
        file.write(mend + json.dumps(entry).encode() + b"\n")
