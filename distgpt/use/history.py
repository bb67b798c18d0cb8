"""What a report needs and no checkpoint keeps: how each launch began, and samples through training."""

import bisect
import contextlib
import json
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path

from distgpt.inference.decoding import Decoder
from distgpt.model.choice import Choice
from distgpt.model.gpt import Model
from distgpt.model.noise import FOR_SAMPLES, mix
from distgpt.runs.checkpoint import Progress
from distgpt.runs.journal import Record, append_line
from distgpt.settings import Sampling
from distgpt.training.listener import Listener, Running
from distgpt.training.schedule import share_done
from distgpt.use.trained import opening_of

HISTORY = "history.jsonl"
CHANGEABLE = ("steps", "time", "shards", "precision", "engine")  # on resume, and the weights depend on them

MOMENTS = (0.01, 0.03, 0.1, 0.25, 0.5, 0.75)  # as shares of the run; its end is one more
LENGTH = 100
LEAST_TOKENS_BETWEEN = 50 * LENGTH  # Keeps the samples a small part of a very short run.
MOST_SECONDS = 1.0
MOST_OF_THE_RUN = 0.002  # The workers wait for a sample, so a short run of a large model gets short ones.


def append_entry(folder: Path, **entry: object) -> None:
    append_line(folder / HISTORY, entry)


def read_entries(path: Path) -> Iterator[Record]:
    """The whole entries of `history.jsonl` or `events.jsonl`."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError, LookupError, TypeError):
                entry = json.loads(line)
                if isinstance(entry["step"], int) and isinstance(entry["kind"], str):
                    yield entry


def read_history(folder: Path) -> list[Record]:
    """Without the entries of steps that were lost in a crash, and then taken again."""
    entries: list[Record] = []
    for entry in read_entries(folder / HISTORY):
        while entries and entries[-1]["step"] > entry["step"]:
            entries.pop()
        entries.append(entry)
    return entries


class Launches(Listener):
    def __init__(self, parent: Path | None) -> None:
        self.parent = parent and os.path.abspath(parent)

    def began(self, run: Running) -> None:
        append_entry(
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
            self._moments_passed(progress) > self._moments_passed(self._sampled)
        )
        if is_due or progress.finished:
            self._sampled = progress
            whole = math.inf if progress.finished else progress.seconds / self._share(progress)
            text = self._sample(min(MOST_SECONDS, MOST_OF_THE_RUN * whole))
            append_entry(self.run.folder.path, step=progress.step, kind="sample", text=text)

    def _moments_passed(self, progress: Progress) -> int:
        return bisect.bisect(MOMENTS, self._share(progress))

    def _share(self, progress: Progress) -> float:
        return share_done(self.run.description.settings, progress.step, progress.seconds)

    def _sample(self, seconds: float) -> str:
        description, engine = self.run.description, self.run.engine
        decoder = Decoder(
            engine, Model(description.shape, self.run.weights(), 0.0), description.vocabulary, 1
        )
        keys = [mix(description.settings.seed, FOR_SAMPLES)]
        choice = Choice(Sampling.temperature, Sampling.top_k, Sampling.top_p)
        tokens, deadline = [], time.monotonic() + seconds
        with engine.one_thread():
            for _, token in decoder.generate(opening_of(description, "")[1], keys, LENGTH, choice):
                tokens.append(token)
                if time.monotonic() > deadline:
                    break
        return description.vocabulary.decode(tokens)
