"""The failures that users are told about in a sentence, without a traceback."""

__lazy_modules__ = ["traceback"]

import importlib
import signal
import traceback
from collections.abc import Callable
from pathlib import Path

type Logger = Callable[[str], None]
"""Takes a warning or a note for the user. The library itself prints nothing."""


def silent(text: str) -> None:
    """Where warnings go if nobody asks for them."""


class DistgptError(Exception):
    """The work cannot go on. The message gives the cause and, where there is one, the cure."""

    is_duplicate = False  # True on the other ranks of a cluster, when rank 0 raises it too


class InputError(DistgptError):
    """An option, a text or a checkpoint that the user supplied cannot be used."""


class NoRoomError(InputError):
    """The job does not fit in memory."""


class ModelChangedError(InputError):
    """The model's code is not the one that a checkpoint was trained with."""


class StoppedError(DistgptError):
    """A signal ended the run early. Whatever it had trained is saved."""

    def __init__(self, by: signal.Signals) -> None:
        super().__init__(f"Stopped by {by.name} before training began.")
        self.by = by

    def __reduce__(self) -> tuple[object, ...]:
        return StoppedError, (self.by,), vars(self) | {"args": self.args}


class RankLostError(DistgptError):
    """Another rank of a cluster is dead or out of reach. MPI cannot go on without it, so the job ends."""


def require_extra(extra: str, feature: str, *modules: str) -> None:
    for module in modules:
        try:
            importlib.import_module(module)
        except ImportError:
            raise DistgptError(
                f"{feature} needs the package {module.partition('.')[0]}. "
                f'In the distgpt checkout, run: pip install ".[{extra}]"'
            ) from None


def describe_model_fault(error: BaseException) -> str | None:
    """The file, the line and the cause, if the error was raised in `model/`, which users edit."""
    model = Path(__file__).parent / "model"
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename).parent == model
    ]
    if not frames:
        return None
    cause = next(traceback.TracebackException.from_exception(error).format_exception_only()).strip()
    return f"{frames[-1].filename}, line {frames[-1].lineno}: {cause}"
