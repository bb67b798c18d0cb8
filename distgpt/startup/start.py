"""Getting a run ready: a new one, or one from a checkpoint. Refusals come before anything is written."""

import os
from copy import replace
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from distgpt.cluster.agreement import PER_RANK, Hardware, own_cores
from distgpt.cluster.launcher import launcher
from distgpt.cluster.ranks import Ranks
from distgpt.data.corpus import Corpus
from distgpt.data.formats import BY_SUFFIX, record_format
from distgpt.data.pipe import PIPED, has_pipe, saved_pipe
from distgpt.data.sources import NEW
from distgpt.engine.engines import load_engine
from distgpt.engine.probe import probe
from distgpt.errors import InputError
from distgpt.model.parameters import parameter_count
from distgpt.optim.adam import State
from distgpt.optim.schedule import Progress
from distgpt.options import flag
from distgpt.runs.checkpoint import Checkpoint, Description, read_description, require_same_model
from distgpt.runs.folder import RunFolder, find_checkpoint
from distgpt.runs.text import (
    MAX_LISTED,
    built_in_text,
    corpus_of,
    describe_files,
    fine_tuning,
    kept_pipe,
    reads_pipe,
    same_corpus,
    settings_here,
    stored_corpus,
    text_options,
    with_implied,
)
from distgpt.settings import without_auto_tokens
from distgpt.startup.choosing import choose
from distgpt.startup.inherit import corpus_for_child, inherited_settings
from distgpt.startup.resume import continued
from distgpt.startup.speed import Stopwatch
from distgpt.startup.tokens import with_tokens
from distgpt.system.machine import require_memory, usable_cpus
from distgpt.training.job import Job, Sampler, place_in, require_room
from distgpt.training.listener import Recorder

MAX_WORKERS_ON_WINDOWS = 60  # It waits on no more pipes at once.


@dataclass
class Start:
    job: Job
    description: Description
    state: State | None  # None for first weights that are yet to be drawn
    parent: Checkpoint | None = None  # whose weights then replace the drawn ones
    piped: Path | None = None  # the text of --data -, which the run's folder must keep


def new_run(
    typed: dict[str, Any],
    init_from: Path | None,
    hardware: Hardware,
    sampler: Sampler | None,
    recorder: Recorder,
) -> Start:
    parent = find_checkpoint(init_from, "best", recorder.note, ("weights",)) if init_from else None
    given = inherited_settings(parent.description, typed) if parent else with_implied(typed)
    _refuse_pipe_in_cluster(typed, recorder.ranks)
    if "data" not in typed:
        given = given | {"data": built_in_text(recorder.note), "lines": typed.get("lines", True)}
    corpus, lineage = corpus_for_child(given, parent, recorder.note) if parent else (corpus_of(given), None)
    _require_records(typed, given, corpus)
    names = (*sorted(typed), *(["sampler"] if sampler else []))
    given = {"workers": own_cores(recorder.ranks)} | ({"first_context": 0} if sampler else {}) | given
    stopwatch_for = partial(Stopwatch, hardware=hardware, log=recorder.note)
    given = without_auto_tokens(given)
    tokens: str | int = "chars"  # also for the built-in corpus, and for a sampler, which counts characters
    if not parent and ("tokens" in given or ("data" in typed and not sampler)):
        corpus, tokens = with_tokens(given, corpus, stopwatch_for(corpus), recorder.note)
    settings, choice = choose(given, corpus, stopwatch_for(corpus), parent is not None, tokens)
    description = Description(
        settings,
        names,
        corpus.vocabulary,
        corpus.fingerprint,
        Progress(),
        choice,
        short_documents=corpus.short_documents,
        parent=lineage,
        token_length=corpus.token_length,
    )
    start = _on_this_machine(description, corpus, None, sampler, recorder)
    return replace(start, parent=parent, piped=saved_pipe() if reads_pipe(typed) else None)


def _require_records(typed: dict[str, Any], given: dict[str, Any], corpus: Corpus) -> None:
    """Otherwise a mistyped field would train on a folder's README, and a wrong suffix on the braces."""
    for name in typed.keys() & {"field", "template"}:
        if not any(record_format(path, text_options(given)) for path in corpus.read):
            skipped = [f"  skipped {path} ({reason})" for path, reason in corpus.skipped[:MAX_LISTED]]
            cause = (
                f"No file has records that fit {flag(name)}. Files of records end in {', '.join(BY_SUFFIX)}."
            )
            raise InputError("\n".join([cause, *skipped]))


def _refuse_pipe_in_cluster(settings: dict[str, Any], ranks: Ranks) -> None:
    if reads_pipe(settings) and ranks.place.ranks > 1:
        raise InputError(
            "Only one rank could read a pipe, so give a file in place of -. "
            f"A run that began with a pipe has its text in its folder, as {PIPED}."
        )


def _piped_text(typed: dict[str, Any], run: Path) -> Path:
    """For a resume: the copy that the run keeps, unless the text is piped in again."""
    is_given = reads_pipe(typed) and has_pipe() and saved_pipe().stat().st_size
    return saved_pipe() if is_given else kept_pipe(run)


def require_room_to_load(source: Path) -> None:
    """Goes by the header, as reading the tensors of too large a model would already exhaust the memory."""
    seen = RunFolder(source).peek() if source.is_dir() else (read_description(source),)
    if seen:
        require_memory(4 * len(State._fields) * parameter_count(seen[0].shape), "Use a larger machine.")


def resumed_run(
    checkpoint: Checkpoint, run: Path, typed: dict[str, Any], sampler: Sampler | None, recorder: Recorder
) -> Start:
    description = continued(checkpoint.description, typed, run)
    if "sampler" in description.typed and sampler is None:
        raise InputError(
            f"{run} draws its windows with a sampler, which is never stored. Pass it again, from Python."
        )
    settings, ranks = settings_here(description, recorder.note), recorder.ranks.place.ranks
    settings = replace(settings, workers=_workers_here(description, recorder.ranks))
    description = replace(description, settings=settings)
    _refuse_pipe_in_cluster(vars(settings), recorder.ranks)
    piped = _piped_text(typed, run) if reads_pipe(vars(settings)) else None
    corpus = same_corpus(description, run, piped)
    most = min(min(ranks, settings.ranks or ranks) * settings.workers, settings.batch)
    if ("workers" in typed or ranks > 1) and most > settings.shards:
        recorder.note(
            f"Some workers will idle. --shards {most} would use them, and changes only the rounding."
        )
    start = _on_this_machine(description, corpus, checkpoint.state, sampler, recorder)
    require_same_model(checkpoint, start.job.engine)
    if any(reason == NEW for _, reason in corpus.skipped):
        recorder.note(f"To train on the new files too, start a new run: {fine_tuning(settings, run)}")
    return replace(start, piped=piped)


def followed_run(
    description: Description, typed: dict[str, Any], sampler: Sampler | None, recorder: Recorder
) -> Start:
    """The run that the leader has described. It has read the text and compiled, so the caches are ready."""
    own = {name: typed[name] for name in PER_RANK if name in typed}
    own.setdefault("workers", _workers_here(description, recorder.ranks))
    settings = replace(description.settings, **own)
    corpus = stored_corpus(replace(description, settings=settings))
    if corpus is None:
        raise InputError(
            f"Its text in {', '.join(settings.data + settings.val_data)} differs from rank 0's. "
            "All ranks must read the same text."
        )
    job = _job(replace(description, settings=settings), corpus, sampler, recorder)
    return Start(job, description, None)


def _workers_here(description: Description, ranks: Ranks) -> int:
    """A count that the user did not type may have been chosen for another machine."""
    settings = description.settings
    wanted = max(settings.workers, len(place_in(ranks.place, settings).part(settings.shards)))
    return settings.workers if "workers" in description.typed else min(own_cores(ranks), wanted)


def _on_this_machine(
    description: Description, corpus: Corpus, state: State | None, sampler: Sampler | None, recorder: Recorder
) -> Start:
    describe_files(corpus, recorder.note, recorder.log_only)
    job = _job(description, corpus, sampler, recorder)
    description = replace(description, files=corpus.files, probe=probe(job.settings.arch, job.engine))
    if description.settings.precision == "auto":  # Any other is kept, also while a CPU lacks it.
        description = replace(description, settings=job.settings)
    return Start(job, description, state)


def _job(description: Description, corpus: Corpus, sampler: Sampler | None, recorder: Recorder) -> Job:
    """With this machine's own engine: the ranks of a cluster may have different CPUs."""
    settings, log = description.settings, partial(recorder.own, "note")
    place = place_in(recorder.ranks.place, settings)
    if (started := launcher()) and (cpus := usable_cpus()) < settings.workers:
        log(
            f"{settings.workers} workers are bound to {cpus} CPU{'s' * (cpus > 1)}. "
            f"Launch with {started.more_cpus.format(cpus=settings.workers)}, or lower --workers."
        )
    if os.name == "nt" and settings.workers > MAX_WORKERS_ON_WINDOWS:
        raise InputError(f"On Windows, --workers must be at most {MAX_WORKERS_ON_WINDOWS}.")
    require_room(settings, description.shape, place)

    engine = load_engine(settings.engine, log)
    precision = engine.resolve_precision(settings.precision, settings.width, log)
    return Job(
        replace(settings, precision=precision), corpus, engine, sampler, place, description.first_format
    )
