"""A resume keeps its model. If it gets far more time than that was chosen for, a new run would do better."""

from pathlib import Path

from distgpt.cluster.agreement import Hardware
from distgpt.errors import silent
from distgpt.model.parameters import parameter_count
from distgpt.options import command, options_of
from distgpt.runs.checkpoint import Description
from distgpt.runs.text import kept_pipe, reading_from
from distgpt.settings import Settings
from distgpt.startup.choosing import Chooser
from distgpt.startup.sizes import Size
from distgpt.startup.speed import Stopwatch
from distgpt.startup.start import Start
from distgpt.system.formatting import format_duration

LEAST_EXTENSION = 4  # times the earlier --time. With less, the training so far is worth more than a new size.
LEAST_GROWTH = 3  # times the blocks' parameters. The next size, of twice as many, does about as well.
CARRIED_OVER = ("tokens", "arch", "engine", "workers")  # to the new run, with the options for the text


def outgrown_notice(before: Description, start: Start, run: Path, hardware: Hardware) -> tuple[str, ...]:
    """Lines that advise a new run, or none. `before` is the run as it was stored."""
    settings, typed = start.description.settings, set(start.description.typed)
    earlier = before.settings.time or before.progress.seconds
    is_users_own = before.parent or typed & {"preset", "layers", "width", "sampler"}
    if is_users_own or "data" not in typed or (settings.time or 0) <= LEAST_EXTENSION * earlier:
        return ()
    assert settings.time

    stored = vars(reading_from(kept_pipe(run), settings))
    options = {
        name: stored[name]
        for name, option in options_of(Settings).items()
        if name in typed and (option.group == "data" or name in CARRIED_OVER)
    }
    given = {"workers": hardware.workers, "time": settings.time} | options
    corpus = start.job.corpus
    larger = Chooser(given, corpus, Stopwatch(corpus, hardware, silent), has_parent=False).largest_size()
    if Size.of(larger).parameters < LEAST_GROWTH * Size.of(settings).parameters:
        return ()
    time = format_duration(settings.time)
    return (
        f"This model of {parameter_count(start.job.shape):,} parameters is too small to make good use of "
        f"{time}, and a resume cannot enlarge it.",
        f"A new run would train a larger one: {command(**options, time=time)}",
    )
