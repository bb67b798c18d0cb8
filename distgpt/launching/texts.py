"""The text of a run: the user's files, or the built-in corpus."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from distgpt.files import cache_folder, home
from distgpt.runs.folder import Tell
from distgpt.text.corpus import Corpus, TextOptions, prepare
from distgpt.text.portuguese import BUILT_IN_NAME, write_corpus
from distgpt.text.vocabulary import Vocabulary

MOST_LISTED = 8


def built_in_path() -> Path:
    return home() / "data" / BUILT_IN_NAME


def built_in_text(tell: Tell) -> dict[str, Any]:
    """The settings that name the built-in corpus, which is written on first use."""
    if not (path := built_in_path()).exists():
        tell(f"Writing the built-in corpus to {path}.")
        path.parent.mkdir(parents=True, exist_ok=True)
        write_corpus(path)
    return {"data": (str(path),), "lines": True}


def token_cache() -> Path:
    return cache_folder("tokens", home() / "data" / ".cache")


def text_options(settings: Mapping[str, Any]) -> TextOptions:
    return TextOptions(
        **{field.name: settings[field.name] for field in fields(TextOptions) if field.name in settings}
    )


def corpus_of(settings: Mapping[str, Any], vocabulary: Vocabulary | None = None) -> Corpus:
    data, val_data = ([Path(path) for path in settings.get(name, ())] for name in ("data", "val_data"))
    return prepare(data, text_options(settings), token_cache(), val_data, vocabulary)


def describe_files(corpus: Corpus, tell: Tell, write_down: Tell) -> None:
    """The first few of each kind are told, and the rest only written down."""
    read = [f"Read {path}" for path in corpus.read]
    skipped = [f"Skipped {path} ({reason})" for path, reason in corpus.skipped]
    for lines in (read, skipped):
        for number, line in enumerate(lines):
            (tell if number < MOST_LISTED else write_down)(line)
        if len(lines) > MOST_LISTED:
            tell(f"... and {len(lines) - MOST_LISTED:,} more, which the run's log lists.")
