"""The `train` command."""

import argparse
import math
import os
import sys
from collections.abc import Callable
from typing import TextIO, cast

from distgpt import api
from distgpt.cli.display import Bar, Lines
from distgpt.cli.output import Background, explain, log, show, write
from distgpt.cli.parser import typed_options
from distgpt.cli.wrapping import wrap_note, wrap_sample
from distgpt.errors import DistgptError, StoppedError
from distgpt.options import command
from distgpt.runs.folder import RunFolder
from distgpt.runs.journal import log_note
from distgpt.settings import Settings
from distgpt.startup.pace import closing_samples
from distgpt.system.formatting import display_path, format_duration, printable

BLOCKED_SECONDS = 3


def train(arguments: argparse.Namespace) -> int:
    options = typed_options(arguments, Settings)
    options |= {name: getattr(arguments, name) for name in ("run", "resume", "init_from", "config")}
    if arguments.dry_run:
        forecast = api.dry_run(**options, listener=Lines(sys.stderr))
        if forecast.rank == 0:
            show(wrap_note(printable(str(forecast))))
        return 0
    stream = Background(sys.stderr)
    display = (Bar if stream.isatty() else Lines)(cast(TextIO, stream))
    finished, status = None, 0
    try:
        try:
            finished = api.train(**options, tensorboard=arguments.tensorboard, listener=display)
        finally:
            display.close()
    except BaseException as error:
        message, status = explain(error)
        if not (isinstance(error, DistgptError) and error.is_duplicate):
            (display.note if isinstance(error, StoppedError) else display.write)(message)
    if not stream.finish(None if finished else BLOCKED_SECONDS):
        os._exit(status)  # A normal exit would wait for the reader, and a signal asked us to go.
    if finished and finished.trained and finished.rank == 0:
        conclude(finished)
    return status


def conclude(finished: api.Run) -> None:
    settings, progress = finished.description.settings, finished.description.progress

    def report(text: str, wrap: Callable[[str], str] = wrap_note) -> None:
        log_note(RunFolder(finished.path), text)
        write(sys.stdout, wrap(printable(text)) + "\n")

    def advise(text: str) -> None:
        log(wrap_note(text))

    loss = progress.best_loss or 0.0
    report(
        f"Finished {progress.step:,} steps in {format_duration(progress.seconds)}. "
        f"Best validation loss {loss:.4f} ({loss / math.log(2):.3f} bits), at step {progress.best_step}."
    )
    if progress.best_step == 0:
        advise("Training never beat the parent, so that is still the best checkpoint. More text would help.")
    if settings.time and progress.step == settings.steps and "steps" not in finished.description.typed:
        advise("That was early, as more time cannot help with so little text. More text would.")
    if settings.windows == "prefix":
        advise("Validation scores whole lines, and --windows prefix has trained only on their openings.")
    elif loss > 1.1 * finished.description.guessing_loss:
        advise(f"That is worse than guessing. Try a lower --lr than {settings.lr:g}.")
    how = closing_samples(settings)
    if settings.samples:
        model = api.load(finished, engine=settings.engine, tell=advise)
        samples = model.sample(**how, count=settings.samples, seed=settings.seed)
        report("\n" + ("\n" if settings.lines else "\n\n").join(samples) + "\n", wrap_sample)
    engine = settings.engine if settings.engine != "compiled" else None
    report(f"To sample more: {command('sample', display_path(finished.path), **how, engine=engine)}")
