"""--init-from: a new run that starts from the weights of another."""

import tempfile
from pathlib import Path
from typing import Any

from distgpt.data.corpus import Corpus
from distgpt.data.matching import Ranges, total
from distgpt.data.repeats import find_overlap, find_shared_lines
from distgpt.data.stream import Stream, StreamWriter
from distgpt.errors import InputError, Logger
from distgpt.model.matrix import Floats, row
from distgpt.model.parameters import Shape, named_matrices
from distgpt.options import flag
from distgpt.runs.checkpoint import Checkpoint, Description, Parent
from distgpt.runs.text import corpus_of, reads_pipe, same_corpus, with_implied
from distgpt.settings import without_auto_tokens

SHAPE = ("tokens", "arch", "layers", "heads", "width", "context")
TEXT = ("lines", "clean", "holdout")
FILES = ("encoding", "field", "template", "separator", "raw")  # These hold only for the parent's own files.
MIN_SCORED = 1000  # characters, or a tenth of the held-out text if that is less
NEGLIGIBLE = 0.01  # of the held-out text


def inherited_settings(parent: Description, typed: dict[str, Any]) -> dict[str, Any]:
    """The typed options, over the parent's shape and text options."""
    stored, typed = vars(parent.settings), without_auto_tokens(typed)
    # Only a table of positions ties the weights to the context.
    for name in SHAPE if parent.shape.architecture.learned_positions else SHAPE[:-1]:
        if typed.get(name, stored[name]) != stored[name]:
            raise InputError(
                f"The model of --init-from has {flag(name)} {stored[name]}, which cannot change."
            )
    if typed.get("preset") not in (None, stored["preset"]):
        raise InputError("--init-from gives the shape, so leave --preset out.")
    has_same_files = typed.get("data") == stored["data"] and not reads_pipe(typed)
    return {name: stored[name] for name in (*SHAPE, *TEXT, *FILES * has_same_files)} | with_implied(typed)


def corpus_for_child(given: dict[str, Any], parent: Checkpoint, log: Logger) -> tuple[Corpus, Parent]:
    """The new run's text, scored only where the parent has not trained on it, if that can be arranged."""
    stored = parent.description
    corpus = corpus_of(given, stored.vocabulary)
    if corpus.fingerprint == stored.fingerprint:
        lineage = stored.parent or Parent(True, ())
    else:
        lineage = _compared_with_parent(corpus.characters, given, parent, log)
    if lineage.unscored:
        log(f"Earlier training saw {total(lineage.unscored):,} held-out characters. They are not scored.")
        corpus = corpus_of(given, stored.vocabulary, unscored=lineage.unscored)
    return corpus, lineage


def _compared_with_parent(corpus: Corpus, given: dict[str, Any], parent: Checkpoint, log: Logger) -> Parent:
    no_contest = "so it does not compete for the best checkpoint."
    try:
        seen = _seen_by(parent, corpus, given.get("lines", False))
    except InputError:
        log(
            f"The parent's text has moved or changed. It may have trained on this held-out text, {no_contest}"
        )
        return Parent(False, ())
    held_out = corpus.validation.length
    is_exact = given.get("val_data") or (given.get("holdout") == "tail" and not given.get("lines"))
    if not is_exact and held_out - total(seen) >= min(MIN_SCORED, held_out / 10):
        return Parent(True, tuple(seen))
    if total(seen) > NEGLIGIBLE * held_out:
        log(f"The parent has trained on {total(seen) / held_out:.0%} of this held-out text, {no_contest}")
    return Parent(total(seen) <= NEGLIGIBLE * held_out, ())


def _seen_by(parent: Checkpoint, corpus: Corpus, lines: bool) -> Ranges:
    """The held-out characters that are in the parent's training text."""
    trained = same_corpus(parent.description, parent.path).characters
    own = "".join(token for token in corpus.vocabulary.tokens if len(token) == 1)
    vocabulary = trained.vocabulary.extended(own)
    with tempfile.TemporaryDirectory() as folder:
        # Streams are compared by their ids, so the held-out text is written anew with the parent's.
        with (path := Path(folder, "held-out")).open("wb") as file:
            writer = StreamWriter(file, vocabulary, own)
            for chunk in corpus.validation.text(corpus.vocabulary):
                writer.write_marked(chunk)
        if lines and parent.description.settings.lines:
            return find_shared_lines(trained.train, Stream.at(path), vocabulary)
        return find_overlap(trained.train, Stream.at(path), vocabulary, trained.train.path.parent).held_out


def inherit_weights(weights: Floats, shape: Shape, parent: Checkpoint) -> None:
    """Overwrite all that the parent has. New characters keep their drawn rows and columns."""
    new = named_matrices(weights, shape)
    for name, old in named_matrices(parent.state.weights, parent.description.shape).items():
        for i in range(old.rows):
            row(new[name], i)[: old.cols] = row(old, i)
