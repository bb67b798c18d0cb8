"""What training looks like: a progress bar in a terminal, and plain lines anywhere else."""

__lazy_modules__ = ["rich"]

import math
import time
from typing import Any, TextIO

from rich import console, progress

from distgpt.cli.wrapping import columns, wrap_note
from distgpt.optim.schedule import Progress
from distgpt.runs.journal import Record, step_line
from distgpt.runs.status import seconds_left
from distgpt.system.formatting import format_duration, printable
from distgpt.training.listener import Listener, Running

REDRAW_SECONDS = 0.25


class Lines(Listener):
    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def note(self, text: str) -> None:
        self.write(wrap_note(printable(text)))

    def write(self, text: str) -> None:
        """As it is, with no wrapping."""
        self.stream.write(printable(text) + "\n")

    def began(self, run: Running) -> None:
        self.settings = run.description.settings

    def logged(self, record: Record) -> None:
        self.write(step_line(record, self.settings.steps, columns()))

    def close(self) -> None:
        pass


class Bar(Lines):
    """Only validations leave a line behind."""

    _bar: Any = None

    def write(self, text: str) -> None:
        if self._bar:
            self._bar.console.out(printable(text), highlight=False)
        else:
            super().write(text)

    def began(self, run: Running) -> None:
        super().began(run)
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=None),
            progress.TextColumn("{task.description}", markup=False),
            # rich would judge a Windows console by stdout, which may be a file.
            console=console.Console(file=self.stream, legacy_windows=False),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task, self._drawn, self._loss = self._bar.add_task("", total=1), 0.0, math.nan
        self._bar.start()
        self._bar.console.show_cursor()  # Ctrl-Z or SIGKILL would leave it hidden.

    def logged(self, record: Record) -> None:
        if "val_loss" in record or not self._bar.console.is_interactive:  # A dumb terminal shows no bar.
            super().logged(record)

    def stepped(self, progress: Progress, loss: float) -> None:
        self._loss = 0.9 * self._loss + 0.1 * loss if math.isfinite(self._loss) else loss
        if time.monotonic() - self._drawn < REDRAW_SECONDS:
            return
        self._drawn = time.monotonic()
        settings, seconds = self.settings, max(progress.seconds, 1e-9)
        left = seconds_left(settings, progress.step, seconds) or 0
        step = f"step {progress.step}" + (f"/{settings.steps}" if settings.steps else "")
        speed = f"{progress.tokens / seconds:,.0f} tokens/s"
        text = f"{step} | loss {self._loss:.3f} | {speed} | {format_duration(left)} left"
        self._bar.update(self._task, completed=seconds / (seconds + left), description=text, refresh=True)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None
