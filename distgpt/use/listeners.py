"""All who listen to a run that the API has started."""

from collections.abc import Callable
from pathlib import Path

from distgpt.errors import InputError
from distgpt.runs.checkpoint import Progress
from distgpt.runs.journal import Record
from distgpt.training.listener import Listener, Running
from distgpt.use.board import Board
from distgpt.use.history import Launches, Samples


class Everyone(Listener):
    """The caller, and the `keepers` of extra records, whose failures must never cost the run."""

    def __init__(
        self, caller: Listener, callback: Callable[[Record], object] | None, keepers: dict[str, Listener]
    ) -> None:
        self.caller, self.callback, self.keepers = caller, callback, keepers

    def note(self, text: str) -> None:
        self.caller.note(text)

    def began(self, run: Running) -> None:
        self.caller.began(run)
        self._tell_keepers(lambda keeper: keeper.began(run))

    def stepped(self, progress: Progress, loss: float) -> None:
        self.caller.stepped(progress, loss)
        self._tell_keepers(lambda keeper: keeper.stepped(progress, loss))

    def logged(self, record: Record) -> None:
        self.caller.logged(record)
        self._tell_keepers(lambda keeper: keeper.logged(record))
        if self.callback:
            self.callback(dict(record))

    def _tell_keepers(self, tell: Callable[[Listener], None]) -> None:
        for what, keeper in list(self.keepers.items()):
            try:
                tell(keeper)
            except Exception as error:
                del self.keepers[what]
                self.note(f"Training goes on without {what}: {error}")


def listeners_for(
    caller: Listener, callback: Callable[[Record], object] | None, tensorboard: bool, parent: Path | None
) -> Listener:
    if callback is not None and not callable(callback):
        raise InputError(f"callback must be a function, not {callback!r:.60}.")
    keepers = {
        "the record of its launches": Launches(parent),
        "samples for the report": Samples(),
        "TensorBoard events": Board(tensorboard),
    }
    return Everyone(caller, callback, keepers)
