"""The text of a run: the user's files, or the built-in corpus."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from copy import replace
from dataclasses import fields
from pathlib import Path
from typing import Any

from distgpt.data.corpus import Corpus, prepare
from distgpt.data.options import TextOptions
from distgpt.data.pipe import PIPED, saved_pipe
from distgpt.data.portuguese import BUILT_IN_NAME, write_corpus
from distgpt.data.sources import NEW, Selection, every_file, only_listed, without_logs
from distgpt.data.vocabulary import Vocabulary
from distgpt.errors import InputError, Logger
from distgpt.options import STDIN, accepted, command
from distgpt.runs.checkpoint import Description
from distgpt.settings import Settings
from distgpt.system.files import cache_folder, can_write_in, home

MAX_LISTED = 8


def built_in_path() -> Path:
    return home() / "data" / BUILT_IN_NAME


def built_in_text(log: Logger) -> tuple[str]:
    """The `data` that names the built-in corpus, which is written on first use."""
    if not (path := built_in_path()).exists() and not can_write_in(path.parent):
        path = token_cache() / BUILT_IN_NAME
    if not path.exists():
        log(f"Writing the built-in corpus to {path}.")
        path.parent.mkdir(parents=True, exist_ok=True)
        write_corpus(path)
    return (str(path),)


def token_cache() -> Path:
    return cache_folder("tokens", home() / "data" / ".cache")


def text_options(settings: Mapping[str, Any]) -> TextOptions:
    return TextOptions(
        **{field.name: settings[field.name] for field in fields(TextOptions) if field.name in settings}
    )


def with_implied(given: Mapping[str, Any]) -> dict[str, Any]:
    """The text options that the user gave, and those that follow from them, in place of stored ones."""
    implied: dict[str, Any] = {}
    if given.keys() & {"field", "template"}:
        implied = {"field": None, "template": None, "raw": False}
    if given.get("raw"):
        implied = {"field": None, "template": None, "separator": ""}
    return implied | dict(given)


def options_for_other_text(description: Description, paths: Sequence[Path], **overrides: Any) -> TextOptions:
    """How `eval` and `score` read --data: as the run read its own text. An override of None was not given.

    Only the run's own files share its encoding.
    """
    settings = description.settings
    given = accepted(Settings, {name: value for name, value in overrides.items() if value is not None})
    own = [Path(path) for path in settings.data + settings.val_data if path != STDIN]
    is_own = all(any(map(path.is_relative_to, own)) for path in paths)
    is_old = (
        description.first_format < 3
        and given.keys() <= {"encoding", "lines", "raw"}
        and given.get("raw", True)
    )
    stored = vars(settings) | {"old_split": is_old} | ({} if is_own else {"encoding": "utf-8"})
    if settings.raw and given.get("raw") is False:
        stored["separator"] = settings.separator or TextOptions.separator
    return text_options(stored | with_implied(given))


def reads_pipe(settings: Mapping[str, Any]) -> bool:
    return STDIN in (*settings.get("data", ()), *settings.get("val_data", ()))


def kept_pipe(run: Path) -> Path:
    """Where a run keeps the text of --data -. `run` is its folder, or a checkpoint in that."""
    return (run if run.is_dir() else run.parent) / PIPED


def reading_from(piped: Path, settings: Settings) -> Settings:
    data, val_data = (
        tuple(str(piped) if path == STDIN else path for path in paths)
        for paths in (settings.data, settings.val_data)
    )
    return replace(settings, data=data, val_data=val_data)


def corpus_of(
    settings: Mapping[str, Any],
    vocabulary: Vocabulary | None = None,
    selection: Selection = without_logs,
    unscored: Sequence[tuple[int, int]] = (),
) -> Corpus:
    data, val_data = (
        [saved_pipe() if path == STDIN else Path(path) for path in settings.get(name, ())]
        for name in ("data", "val_data")
    )
    return prepare(data, text_options(settings), token_cache(), val_data, vocabulary, selection, unscored)


def settings_here(description: Description, log: Logger) -> Settings:
    """The built-in corpus is wherever this copy of distgpt keeps it."""
    settings = description.settings
    return settings if "data" in description.typed else replace(settings, data=built_in_text(log))


def stored_corpus(description: Description) -> Corpus | None:
    """The text that the run began with, or None if its paths now hold another."""
    settings = vars(description.settings) | {"old_split": description.first_format < 3}
    unscored = description.parent.unscored if description.parent else ()

    def matching(selection: Selection) -> Corpus | None:
        corpus = corpus_of(settings, description.vocabulary, selection, unscored)
        return corpus if corpus.fingerprint == description.fingerprint else None

    with suppress(InputError):
        if corpus := matching(every_file if description.files is None else only_listed(description.files)):
            return corpus
    return matching(without_logs)  # Its files may have been renamed, or an old run may not list them.


def same_corpus(description: Description, run: Path, piped: Path | None = None) -> Corpus:
    """The run's text, which must not have changed. `piped` replaces the copy of a pipe that the run keeps."""
    original = settings_here(description, lambda _: None)
    settings = reading_from(piped or kept_pipe(run), original)
    for name, paths in (("--data", settings.data), ("--val-data", settings.val_data)):
        if missing := [path for path in paths if not os.path.exists(path)]:
            raise InputError(f"The text of {run} is not at {missing[0]}. Say where it is now with {name}.")
    if corpus := stored_corpus(replace(description, settings=settings)):
        return corpus
    raise InputError(
        f"The text in {', '.join(original.data + original.val_data)} has changed since {run} began.\n"
        f"Point --data at the old text, or go on from this model in a new run: {fine_tuning(original, run)}"
    )


def fine_tuning(settings: Settings, run: Path) -> str:
    return command("--init-from", run, data=settings.data, val_data=settings.val_data)


def describe_files(corpus: Corpus, log: Logger, log_only: Logger) -> None:
    """The first few of each kind are printed, and the rest go only to the run's log."""
    read = [
        f"Read {'standard input' if path.name == PIPED else path}{note and f' ({note})'}"
        for path, note in zip(corpus.read, corpus.notes, strict=True)
    ]
    skipped = [f"Skipped {path} ({reason})" for path, reason in corpus.skipped if reason != NEW]
    new = [f"Left out {path} ({reason})" for path, reason in corpus.skipped if reason == NEW]
    for lines in (read, skipped, new):
        for number, line in enumerate(lines):
            (log if number < MAX_LISTED else log_only)(line)
        if len(lines) > MAX_LISTED:
            log(f"... and {len(lines) - MAX_LISTED:,} more, which the run's log lists.")
    for line in _about_repetition(corpus.characters):
        log(line)


def _about_repetition(corpus: Corpus) -> Iterator[str]:
    repeats, from_training, from_held_out, on_both_sides = corpus.repetition
    if repeats:
        share = repeats / (
            repeats + from_training + from_held_out + corpus.train.length + corpus.validation.length
        )
        yield f"Repeats: {repeats:,} characters ({share:.1%}) repeat long passages, and are left out."
    if from_training:
        yield f"Repeats: {from_training:,} characters are not trained on, as the held-out text has them too."
    if from_held_out:
        yield f"Repeats: {from_held_out:,} held-out characters are not scored, as they are also in training."
    if on_both_sides:
        share = on_both_sides / corpus.validation.length
        yield f"Repeats: {share:.1%} of the held-out text is also in training, which lowers its loss."
