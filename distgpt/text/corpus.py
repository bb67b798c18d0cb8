"""From a user's files to two streams of tokens, one to train on and one to validate on.

    sources -> reading -> survey              first pass: which characters, and how many?
               reading -> holdout -> stream   second pass: split, and write the ids

The cache keeps the result of each pass.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, astuple, dataclass
from pathlib import Path

from distgpt.errors import InputError
from distgpt.text.cache import Entry, digest_of, name_for, open_entry
from distgpt.text.holdout import ByHash, Spread, split_tail
from distgpt.text.options import TextOptions
from distgpt.text.reading import read_lines, read_text
from distgpt.text.sources import Source, find_sources
from distgpt.text.stream import Stream, StreamWriter
from distgpt.text.survey import Survey, take_survey
from distgpt.text.vocabulary import Vocabulary

__all__ = ["Corpus", "Stream", "TextOptions", "prepare", "prepare_for_scoring"]

MIN_CHARACTERS = 100


@dataclass(frozen=True)
class Corpus:
    vocabulary: Vocabulary
    train: Stream
    validation: Stream
    fingerprint: str
    """A hash of the vocabulary and both streams: where and how the text was saved does not change it."""
    read: tuple[Path, ...]
    skipped: tuple[tuple[Path, str], ...]
    """Each with its reason."""


@dataclass(frozen=True)
class _Text:
    """What is known after the first pass."""

    training: list[Source]
    validation: list[Source]
    survey: Survey
    options: TextOptions
    entry: Entry


def prepare(
    paths: Sequence[Path],
    options: TextOptions,
    cache: Path,
    validation_paths: Sequence[Path] = (),
    vocabulary: Vocabulary | None = None,
) -> Corpus:
    """Tokenise text for training. A given `vocabulary` keeps its ids, and gains the new characters."""
    with _surveyed(paths, validation_paths, options, cache) as text:
        _require(text.training, MIN_CHARACTERS, f"Training needs at least {MIN_CHARACTERS} characters")
        if validation_paths:
            _require(text.validation, 1, "--val-data needs some text")
        characters = text.survey.characters
        vocabulary = Vocabulary.of(characters) if vocabulary is None else vocabulary.extended(characters)
        (train, validation), fingerprint, _ = _tokenise(text, vocabulary)
    sources = text.training + text.validation
    read = tuple(source.path for source in sources if not source.skip)
    skipped = tuple((source.path, source.skip) for source in sources if source.skip)
    return Corpus(vocabulary, train, validation, fingerprint, read, skipped)


def prepare_for_scoring(
    paths: Sequence[Path], options: TextOptions, cache: Path, vocabulary: Vocabulary
) -> tuple[Stream, int]:
    """Tokenise whole files for a trained model. Also count the characters left out as unknown to it."""
    with _surveyed((), paths, options, cache) as text:
        _require(text.validation, 1, "Scoring needs some text")
        if vocabulary.ids.keys().isdisjoint(text.survey.characters.replace("\n", "")):
            raise InputError("Nothing to score: the model's vocabulary has none of this text's characters.")
        (_, stream), _, left_out = _tokenise(text, vocabulary)
    return stream, left_out


@contextmanager
def _surveyed(
    paths: Sequence[Path], validation_paths: Sequence[Path], options: TextOptions, cache: Path
) -> Iterator[_Text]:
    """The first pass, unless the cache has it."""
    training, validation = find_sources(paths), find_sources(validation_paths)
    files = [source.path for source in _used(validation + training)]
    places = [[str(path.resolve()) for path in side] for side in (paths, validation_paths)]
    with open_entry(cache, [places, astuple(options)], files) as entry:
        if stored := entry.load("survey.json"):
            survey = Survey(**stored)
        else:
            survey = take_survey(_used(training), _used(validation), options)
            entry.store("survey.json", asdict(survey))
        findings = zip(survey.skips, survey.lengths, strict=True)
        validation, training = (
            [source if source.skip else Source(source.path, source.named, *next(findings)) for source in side]
            for side in (validation, training)
        )
        yield _Text(training, validation, survey, options, entry)


def _used(sources: Sequence[Source]) -> list[Source]:
    return [source for source in sources if not source.skip]


def _require(sources: Sequence[Source], characters: int, need: str, most_listed: int = 10) -> None:
    found = sum(source.length for source in sources)
    if found < characters:
        skipped = [f"  skipped {source.path} ({source.skip})" for source in sources if source.skip]
        raise InputError("\n".join([f"{need}, and found {found or 'none'}.", *skipped[:most_listed]]))


def _tokenise(text: _Text, vocabulary: Vocabulary) -> tuple[list[Stream], str, int]:
    """The second pass, unless the cache has it: both streams, their fingerprint, and what was left out."""
    entry, name = text.entry, name_for(vocabulary.tokens)
    files = [f"{name}.train", f"{name}.validation"]
    record = entry.load(f"{name}.json")
    if record is None or record["checksums"] != [entry.checksum(file) for file in files]:
        with entry.create(files[0]) as train_file, entry.create(files[1]) as validation_file:
            train = StreamWriter(train_file, vocabulary, text.survey.characters)
            validation = StreamWriter(validation_file, vocabulary, text.survey.characters)
            _write_streams(train, validation, text)
        record = {
            "checksums": [entry.checksum(file) for file in files],
            "lengths": [train.length, validation.length],
            "left_out": validation.left_out,
        }
        entry.store(f"{name}.json", record)
    streams = [
        Stream(entry.folder / file, length) for file, length in zip(files, record["lengths"], strict=True)
    ]
    return streams, digest_of([vocabulary.tokens, record["checksums"]]), record["left_out"]


def _write_streams(train: StreamWriter, validation: StreamWriter, text: _Text) -> None:
    if text.validation:
        _write_whole(train, _used(text.training), text.options)
        _write_whole(validation, _used(text.validation), text.options)
    elif text.options.lines:
        _split_lines(train, validation, text)
    else:
        _split_files(train, validation, text)


def _write_whole(writer: StreamWriter, sources: Sequence[Source], options: TextOptions) -> None:
    for source in sources:
        if options.lines:
            for lines in read_lines(source.path, options):
                writer.write_documents(lines)
        else:
            for chunk in read_text(source.path, options):
                writer.write(chunk)
            writer.end_document()


def _split_lines(train: StreamWriter, validation: StreamWriter, text: _Text) -> None:
    survey = text.survey
    if survey.lowest_hash == survey.highest_hash:
        raise InputError(
            "--lines needs at least two different lines, to train on one and validate on another. "
            "Add lines, or leave --lines out."
        )
    by_hash = ByHash(sum(survey.lengths), survey.lowest_hash, survey.highest_hash)
    for source in _used(text.training):
        for lines in read_lines(source.path, text.options):
            training, held = by_hash.split(lines)
            train.write_documents(training)
            validation.write_documents(held)


def _split_files(train: StreamWriter, validation: StreamWriter, text: _Text) -> None:
    spread = Spread(sum(text.survey.lengths), text.survey.newlines)
    for source in _used(text.training):
        chunks = read_text(source.path, text.options)
        pieces = split_tail(chunks, source.length) if text.options.holdout == "tail" else spread.split(chunks)
        for held, piece in pieces:
            (validation if held else train).write(piece)
        train.end_document()
        validation.end_document()
