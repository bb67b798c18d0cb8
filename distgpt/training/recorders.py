"""The listeners that record a run beside its metrics: its launches, and samples through training."""

import bisect
import contextlib
import math
import os
import time
from collections.abc import Callable
from pathlib import Path

from distgpt.errors import InputError
from distgpt.inference.samples import SampleWriter
from distgpt.model.gpt import Model
from distgpt.model.parameters import weights_in
from distgpt.optim.schedule import Progress, fraction_done
from distgpt.runs.journal import CHANGEABLE, Record, append_history
from distgpt.settings import Sampling
from distgpt.training.listener import Listener, Running
from distgpt.training.tensorboard import Board

SAMPLED_AT = (0.01, 0.03, 0.1, 0.25, 0.5, 0.75)  # as shares of the run; its end is one more
LENGTH = 100  # characters
LEAST_TOKENS_BETWEEN = 50 * LENGTH  # Keeps the samples a small part of a very short run.
MAX_SECONDS = 1.0
MAX_FRACTION_OF_RUN = 0.002  # The workers wait for a sample, so a short run of a large model gets short ones.


class Launches(Listener):
    def __init__(self, parent: Path | None) -> None:
        self.parent = parent and os.path.abspath(parent)

    def began(self, run: Running) -> None:
        append_history(
            run.folder.path,
            step=run.description.progress.step,
            kind="launch",
            init_from=self.parent,
            **{name: getattr(run.description.settings, name) for name in CHANGEABLE},
        )


class Samples(Listener):
    """All from the same random numbers, so that they differ only by what the model has learnt."""

    def began(self, run: Running) -> None:
        self.run = run
        self._sampled = run.description.progress

    def stepped(self, progress: Progress, loss: float) -> None:
        is_due = progress.tokens - self._sampled.tokens >= LEAST_TOKENS_BETWEEN and (
            self._samples_due(progress) > self._samples_due(self._sampled)
        )
        if is_due or progress.finished:
            self._sampled = progress
            whole = math.inf if progress.finished else progress.seconds / self._share(progress)
            text = self._sample(min(MAX_SECONDS, MAX_FRACTION_OF_RUN * whole))
            append_history(self.run.folder.path, step=progress.step, kind="sample", text=text)

    def _samples_due(self, progress: Progress) -> int:
        return bisect.bisect(SAMPLED_AT, self._share(progress))

    def _share(self, progress: Progress) -> float:
        return fraction_done(self.run.description.settings, progress.step, progress.seconds)

    def _sample(self, seconds: float) -> str:
        description = self.run.description
        model = Model(description.shape, weights_in(self.run.weights(), description.shape), 0.0)
        sampling = Sampling(length=LENGTH, seed=description.settings.seed)
        writer = SampleWriter(self.run.engine, model, description, sampling)
        text, deadline = "", time.monotonic() + seconds
        with contextlib.closing(writer.pieces(range(1))) as pieces:
            for piece in pieces:
                text += piece or ""
                if time.monotonic() > deadline:
                    break
        return text


class Listeners(Listener):
    """The caller, and the `recorders` of extra records, whose failures must never stop the run."""

    def __init__(
        self, caller: Listener, callback: Callable[[Record], object] | None, recorders: dict[str, Listener]
    ) -> None:
        self.caller, self.callback, self.recorders = caller, callback, recorders

    def note(self, text: str) -> None:
        self.caller.note(text)

    def began(self, run: Running) -> None:
        self.caller.began(run)
        self._notify_recorders(lambda recorder: recorder.began(run))

    def stepped(self, progress: Progress, loss: float) -> None:
        self.caller.stepped(progress, loss)
        self._notify_recorders(lambda recorder: recorder.stepped(progress, loss))

    def logged(self, record: Record) -> None:
        self.caller.logged(record)
        self._notify_recorders(lambda recorder: recorder.logged(record))
        if self.callback:
            self.callback(dict(record))

    def _notify_recorders(self, log: Callable[[Listener], None]) -> None:
        for what, recorder in list(self.recorders.items()):
            try:
                log(recorder)
            except Exception as error:
                del self.recorders[what]
                self.note(f"Training goes on without {what}: {error}")


def listeners_for(
    caller: Listener, callback: Callable[[Record], object] | None, tensorboard: bool, parent: Path | None
) -> Listener:
    if callback is not None and not callable(callback):
        raise InputError(f"callback must be a function, not {callback!r:.60}.")
    recorders = {
        "the record of its launches": Launches(parent),
        "samples for the report": Samples(),
        "TensorBoard events": Board(tensorboard),
    }
    return Listeners(caller, callback, recorders)
