"""--tensorboard: the logged steps, as the event files that TensorBoard reads."""

import itertools
import time
from typing import Any

from distgpt.errors import require_extra
from distgpt.runs.journal import Record
from distgpt.training.listener import Listener, Running

SCALARS = ("loss", "val_loss", "lr", "grad_norm")


def require_tensorboard() -> None:
    require_extra("tensorboard", "--tensorboard", "tensorboard.summary.writer.record_writer")


class Board(Listener):
    """A run that has events keeps writing them when it resumes, whether or not it is `asked` again."""

    def __init__(self, asked: bool) -> None:
        if asked:
            require_tensorboard()
        self._asked = asked
        self._name: str | None = None

    def began(self, run: Running) -> None:
        folder, progress = run.folder.path / "tensorboard", run.description.progress
        if not (self._asked or any(folder.glob("events.out.tfevents.*.distgpt"))):
            return
        require_tensorboard()
        self._run = run.folder
        # TensorBoard reads the files in the order of their names.
        names = (folder / f"events.out.tfevents.{n}.distgpt" for n in itertools.count(int(time.time())))
        self._name = next(name for name in names if not name.exists()).name
        self._tokens, self._seconds = progress.tokens, progress.seconds
        self._write(self._name, file_version="brain.Event:2")
        # This makes it forget the steps that a crashed launch logged after its last checkpoint.
        self._write(self._name, step=progress.step + 1, session_log={"status": "START"})

    def logged(self, record: Record) -> None:
        if not self._name:
            return
        scalars = {name: record[name] for name in SCALARS if record.get(name) is not None}
        if (seconds := record["seconds"] - self._seconds) > 0:
            scalars["tokens_per_second"] = (record["tokens"] - self._tokens) / seconds
        self._tokens, self._seconds = record["tokens"], record["seconds"]
        values = [{"tag": name, "simple_value": value} for name, value in scalars.items()]
        self._write(self._name, step=record["step"], summary={"value": values})

    def _write(self, name: str, **fields: Any) -> None:
        """Without TensorBoard's writing thread, so there is nothing to flush or close when a run stops."""
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        if not self._run.path.is_dir():  # It was deleted, and the next save makes it again.
            return
        (folder := self._run.path / "tensorboard").mkdir(exist_ok=True)
        with (folder / name).open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())
