"""From a user's files to two streams of tokens, one to train on and one to validate on.

    sources -> documents -> survey                       first pass: which characters, and how many?
               documents -> repeats -> split -> stream   second pass: deduplicate, split, and write the ids
                            stream -> subword_pass       third pass, for sub-words: learn them, and encode

The cache keeps the result of each pass.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from copy import replace
from dataclasses import asdict, astuple, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from distgpt.data.cache import Entry, digest_of, name_for, open_entry, reopen_entry
from distgpt.data.documents import DocumentReader
from distgpt.data.formats import record_format
from distgpt.data.matching import total
from distgpt.data.options import TextOptions
from distgpt.data.pipe import PIPED
from distgpt.data.repeats import find_overlap
from distgpt.data.sources import Selection, Source, file_list, find_sources, without_logs
from distgpt.data.split import write_streams
from distgpt.data.stream import Stream, StreamWriter
from distgpt.data.subword_pass import Learnt, encode_stream, learn
from distgpt.data.survey import Survey, take_survey
from distgpt.data.vocabulary import Vocabulary
from distgpt.errors import InputError, Logger, silent

__all__ = ["Corpus", "Stream", "TextOptions", "in_subwords", "learn_tokens", "prepare", "prepare_for_scoring"]

MIN_CHARACTERS = 100


class Repetition(NamedTuple):
    """What deduplication found, in characters."""

    repeats: int = 0  # of long passages, left out before the split
    cut_from_training: int = 0  # because the held-out text has them
    cut_from_held_out: int = 0  # because the training text has them many times
    on_both_sides: int = 0  # of the held-out text, after all that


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
    files: str = ""
    """Which files of its folders were read, for `sources.only_listed`."""
    short_documents: bool = False
    repetition: Repetition = field(default_factory=Repetition)
    notes: tuple[str, ...] = ()
    """For each file that was read, how: "" if as one plain text."""
    spelled: Corpus | None = None
    """For a corpus of sub-words, the corpus of characters that it was encoded from."""

    @property
    def characters(self) -> Corpus:
        """The same text with a token for each character, in a vocabulary of its own."""
        return self.spelled or self

    @property
    def token_length(self) -> float:
        """The mean, in characters."""
        return self.characters.train.length / self.train.length


@dataclass(frozen=True)
class _Text:
    """What is known after the first pass."""

    training: list[Source]
    validation: list[Source]
    survey: Survey
    options: TextOptions
    entry: Entry
    reader: DocumentReader


def prepare(
    paths: Sequence[Path],
    options: TextOptions,
    cache: Path,
    validation_paths: Sequence[Path] = (),
    vocabulary: Vocabulary | None = None,
    selection: Selection = without_logs,
    unscored: Sequence[tuple[int, int]] = (),
) -> Corpus:
    """Tokenise text for training. A given `vocabulary` keeps its ids, and gains any characters it needs.

    The `unscored` ranges of characters are cut from the held-out stream, after the fingerprint is taken.
    """
    if vocabulary and vocabulary.is_subword:
        spelled = prepare(paths, options, cache, validation_paths, None, selection, unscored)
        return in_subwords(spelled, vocabulary)
    with _surveyed(paths, validation_paths, options, cache, selection) as text:
        need = f"Training needs at least {MIN_CHARACTERS} characters"
        _require(text.training, text.survey, MIN_CHARACTERS, need)
        if validation_paths:
            _require(text.validation, text.survey, 1, "--val-data needs some text")
        characters = text.survey.characters
        vocabulary = Vocabulary.of(characters) if vocabulary is None else vocabulary.extended(characters)
        train, validation, record = _tokenise(text, vocabulary, unscored)

    if not options.old_split and (left := _characters_in(train, vocabulary, options)) < MIN_CHARACTERS:
        raise InputError(f"{need}, and {left} are left beside the held-out text. Add text.")
    sources = text.training + text.validation
    return Corpus(
        vocabulary,
        train,
        validation,
        record["fingerprint"],
        read=tuple(source.path for source in _used(sources)),
        skipped=tuple((source.path, source.skip) for source in sources if source.skip),
        files=file_list(_used(sources)),
        short_documents=text.survey.short_documents,
        notes=tuple(source.note for source in _used(sources)),
        repetition=Repetition(*record["repetition"]),
    )


def learn_tokens(corpus: Corpus, size: int) -> Learnt:
    """At most `size` sub-words, from the training side of a corpus of characters."""
    with reopen_entry(corpus.train.path.parent) as entry:
        return learn(entry, corpus.train, corpus.vocabulary, size, corpus.fingerprint)


def in_subwords(corpus: Corpus, subwords: Vocabulary) -> Corpus:
    """A corpus of characters, encoded."""
    with reopen_entry(corpus.train.path.parent) as entry:
        train, checksum = _encoded(entry, corpus.train, corpus.vocabulary, subwords)
        validation, _ = _encoded(entry, corpus.validation, corpus.vocabulary, subwords)
    fingerprint = digest_of([subwords.stored(), corpus.fingerprint, checksum])
    return replace(
        corpus,
        vocabulary=subwords,
        train=train,
        validation=validation,
        fingerprint=fingerprint,
        spelled=corpus,
    )


def _encoded(
    entry: Entry, stream: Stream, characters: Vocabulary, subwords: Vocabulary
) -> tuple[Stream, str]:
    """The third pass over one stream, unless the cache has it. Also returns the new stream's checksum."""
    name = name_for([stream.path.name, subwords.stored()]) + stream.path.suffix
    checksum = entry.load(f"{name}.json")
    if checksum is None or checksum != entry.checksum(name):
        with entry.create(name) as file:
            encode_stream(stream, characters, subwords, file)
        entry.store(f"{name}.json", checksum := entry.checksum(name))
    return Stream.at(entry.folder / name), str(checksum)


def _characters_in(stream: Stream, vocabulary: Vocabulary, options: TextOptions) -> int:
    """Exact for a short stream, and a lower bound for a long one. A line's <EOS> counts as its newline."""
    opening = next(stream.chunks(), "")
    return len(opening) - opening.count(chr(vocabulary.bos)) * (1 if options.lines else 2)


def prepare_for_scoring(
    paths: Sequence[Path], options: TextOptions, cache: Path, vocabulary: Vocabulary, log: Logger = silent
) -> tuple[Stream, int]:
    """Tokenise whole files for a trained model. Also count the characters left out as unknown to it."""
    with _surveyed((), paths, options, cache, without_logs) as text:
        _require(text.validation, text.survey, 1, "Scoring needs some text")
        for source in text.validation:
            if source.skip or source.note:
                log(f"{'Skipped' if source.skip else 'Read'} {source.path} ({source.skip or source.note})")
        if vocabulary.is_subword:
            characters = Vocabulary.of(text.survey.characters)
            return _encoded(text.entry, _tokenise(text, characters, ())[1], characters, vocabulary)[0], 0
        if vocabulary.ids.keys().isdisjoint(text.survey.characters.replace("\n", "")):
            raise InputError("Nothing to score: the model's vocabulary has none of this text's characters.")
        _, stream, record = _tokenise(text, vocabulary, ())
    return stream, record["unknown"]


@contextmanager
def _surveyed(
    paths: Sequence[Path],
    validation_paths: Sequence[Path],
    options: TextOptions,
    cache: Path,
    selection: Selection,
) -> Iterator[_Text]:
    """The first pass, unless the cache has it."""
    training, validation = find_sources(paths, selection), find_sources(validation_paths, selection)
    files = [source.path for source in _used(validation + training)]
    places = [[_place_of(path) for path in side] for side in (paths, validation_paths)]
    formats = [
        (number, format) for number, path in enumerate(files) if (format := record_format(path, options))
    ]
    with (
        open_entry(cache, [places, astuple(options), len(_used(validation))], files, formats) as entry,
        closing(DocumentReader(options, entry.folder)) as reader,
    ):
        if stored := entry.load("survey.json"):
            survey = Survey(**stored)
        else:
            survey = take_survey(_used(training), _used(validation), reader)
            entry.store("survey.json", asdict(survey))
        findings: Iterator[dict[str, Any]] = (
            {"skip": skip, "length": length, "documents": documents, "note": note}
            for skip, length, documents, note in zip(
                survey.skips, survey.lengths, survey.documents, survey.notes, strict=True
            )
        )
        validation, training = (
            [source if source.skip else source._replace(**next(findings)) for source in side]
            for side in (validation, training)
        )
        yield _Text(training, validation, survey, options, entry, reader)


def _place_of(path: Path) -> str:
    """Piped text moves from a temporary file to the run's folder, and keeps its entry in the cache."""
    return f"{PIPED} {path.stat().st_size}" if path.name == PIPED else str(path.resolve())


def _used(sources: Sequence[Source]) -> list[Source]:
    return [source for source in sources if not source.skip]


def _require(
    sources: Sequence[Source], survey: Survey, characters: int, need: str, most_listed: int = 10
) -> None:
    found = sum(source.length for source in sources)
    if found < characters:
        skipped = [f"  skipped {source.path} ({source.skip})" for source in sources if source.skip]
        lines = [f"{need}, and found {found or 'none'}.", *skipped[:most_listed], survey.refusal]
        raise InputError("\n".join(lines).rstrip())


def _tokenise(
    text: _Text, vocabulary: Vocabulary, unscored: Sequence[tuple[int, int]]
) -> tuple[Stream, Stream, dict[str, Any]]:
    """The second pass, unless the cache has it: both streams, and a record of what was found."""
    entry, name = text.entry, name_for([vocabulary.tokens, unscored])
    files = f"{name}.train", f"{name}.validation"

    def checksums() -> list[str | None]:
        return [entry.checksum(file) for file in files]

    record = entry.load(f"{name}.json")
    if record is None or record["checksums"] != checksums():
        with entry.create(files[0]) as train_file, entry.create(files[1]) as validation_file:
            train = StreamWriter(train_file, vocabulary, text.survey.characters)
            held_out = StreamWriter(validation_file, vocabulary, text.survey.characters)
            sides = _used(text.training), _used(text.validation)
            repeats = write_streams(train, held_out, *sides, text.survey, text.reader, entry.folder)
        repetition = _separate(text, vocabulary, *files)._replace(repeats=repeats)
        record = {"checksums": checksums(), "unknown": held_out.left_out, "repetition": repetition}
        record["fingerprint"] = digest_of([vocabulary.tokens, record["checksums"]])
        if unscored:
            _cut(entry, files[1], unscored, vocabulary)
            record["checksums"] = checksums()
        entry.store(f"{name}.json", record)
    return Stream.at(entry.folder / files[0]), Stream.at(entry.folder / files[1]), record


def _separate(text: _Text, vocabulary: Vocabulary, train_file: str, held_out_file: str) -> Repetition:
    """Take the passages that are on both sides out of one, if that leaves enough of it."""
    entry, options = text.entry, text.options
    if options.lines or options.old_split or not text.training:
        return Repetition()
    train, held_out = Stream.at(entry.folder / train_file), Stream.at(entry.folder / held_out_file)
    overlap = find_overlap(train, held_out, vocabulary, entry.folder)
    shared = total(overlap.held_out)
    if not shared or (options.holdout == "tail" and not text.validation):
        return Repetition(on_both_sides=shared)
    if overlap.training and total(overlap.training) < train.length / 2:
        _cut(entry, train_file, overlap.training, vocabulary)
        return Repetition(cut_from_training=total(overlap.training))
    if not text.validation and shared < 0.9 * held_out.length:
        _cut(entry, held_out_file, overlap.held_out, vocabulary)
        return Repetition(cut_from_held_out=shared)
    return Repetition(on_both_sides=shared)


def _cut(entry: Entry, name: str, ranges: Sequence[tuple[int, int]], vocabulary: Vocabulary) -> None:
    with entry.create(name) as file:
        Stream.at(entry.folder / name).copy_without(ranges, file, vocabulary)
