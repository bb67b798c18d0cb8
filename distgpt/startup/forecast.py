"""The summary that is printed before the first step. A dry run adds the expected duration."""

from dataclasses import dataclass

from distgpt.cluster.agreement import Hardware
from distgpt.data.corpus import Corpus
from distgpt.errors import Logger
from distgpt.model.parameters import parameter_count
from distgpt.settings import Settings
from distgpt.startup.hyperparameters import two_digits
from distgpt.startup.speed import Stopwatch
from distgpt.startup.start import Start
from distgpt.system.formatting import format_duration


@dataclass(frozen=True)
class Forecast:
    settings: Settings
    seconds: float  # of training that is left, as estimated on this machine
    summary: tuple[str, ...]
    rank: int = 0  # of this process, in a cluster

    def __str__(self) -> str:
        return "\n".join([*self.summary, f"Expect:  about {format_duration(self.seconds)} of training"])


def forecast_of(start: Start, hardware: Hardware, log: Logger) -> Forecast:
    job = start.job
    seconds = Stopwatch(job.corpus, hardware, log).seconds_left(job.settings, start.description.progress)
    return Forecast(job.settings, seconds, summary_of(start))


def subword_notice(settings: Settings, corpus: Corpus) -> tuple[str, ...]:
    if not corpus.vocabulary.is_subword:
        return ()
    return (
        f"Tokens:  sub-words of {corpus.token_length:.2f} characters on average, so the context is about "
        f"{two_digits(settings.context * corpus.token_length):,.0f} characters. "
        "Losses are in nats a character.",
    )


def subset_notice(settings: Settings, held_out: int) -> tuple[str, ...]:
    if not 0 < settings.val_tokens < held_out:
        return ()
    return (
        f"Subset:  each validation scores the same {settings.val_tokens:,} or so of the held-out tokens, "
        "to save time. `eval` scores them all.",
    )


def summary_of(start: Start) -> tuple[str, ...]:
    job = start.job
    settings, corpus = job.settings, job.corpus
    limits = [f"{settings.steps:,} steps"] if settings.steps else []
    limits += [format_duration(settings.time)] if settings.time else []
    passes = (settings.steps or 1000) * settings.step_tokens / corpus.train.length
    ranks, wire = (
        (f"ranks {job.place.ranks}, ", f", wire {settings.wire}") if job.place.ranks > 1 else ("", "")
    )
    return (
        f"Text:    {corpus.train.length:,} tokens to train on, {corpus.validation.length:,} held out, "
        f"vocabulary {len(corpus.vocabulary):,}",
        *subword_notice(settings, corpus),
        *subset_notice(settings, corpus.validation.length),
        *(() if start.description.progress.step else start.description.choice),  # A resume may outdate it.
        f"Model:   {parameter_count(job.shape):,} parameters; {settings.arch}, layers {settings.layers}, "
        f"heads {settings.heads}, width {settings.width}, context {settings.context}",
        f"Plan:    {' or '.join(limits)}, batch {settings.batch}: {passes:,.3g} passes over the text"
        + ("" if settings.steps else " every 1,000 steps"),
        f"Machine: {ranks}workers {settings.workers}, shards {settings.shards}, "
        f"{job.engine.describe(settings.precision)}{wire}",
    )
