"""The log-probability of each of many texts. Texts are packed into batches, with no padding.

A model of lines or short documents reads <BOS>, and then predicts the text and <EOS>. A model of long files
reads what it reads in `sample`: a newline to predict the first token, and the text alone for the rest.
A text that is longer than the context is read in consecutive windows, as `eval` reads it.
"""

import threading
from array import array
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from distgpt.data.batches import Sequences, load_sequences
from distgpt.data.vocabulary import Vocabulary
from distgpt.engine.engines import Engine, allocate
from distgpt.engine.losses import sequence_losses
from distgpt.inference.decoding import Decoder
from distgpt.inference.parallel import in_parallel
from distgpt.inference.prompts import line_break
from distgpt.inference.scoring import MICROBATCH_ROWS, MICROBATCHES_PER_TASK, Scorer
from distgpt.model.gpt import Model, forward
from distgpt.model.kv_cache import KVCache
from distgpt.runs.checkpoint import Description

TASK_CHARACTERS = MICROBATCHES_PER_TASK * MICROBATCH_ROWS


@dataclass(frozen=True)
class Score:
    """`log_prob` and `loss` are None for a text that is empty or has unknown characters."""

    text: str
    log_prob: float | None  # in nats, summed over the text
    loss: float | None  # in nats a character
    chars: int  # that were scored, <EOS> among them
    unknown_chars: int  # that the vocabulary lacks


class Framing(NamedTuple):
    """What surrounds each text."""

    opening: list[int]  # tokens that are read before it
    closing: list[int]  # tokens that are scored after it
    ends_with_newline: bool  # If so, a text that lacks one gets one, before `closing`.
    first_log_probs: list[float]  # of its first token, if there is no `opening` to predict that from


def framing_of(engine: Engine, model: Model, description: Description, as_lines: bool) -> Framing:
    vocabulary = description.vocabulary
    if description.starts_at_bos:
        has_newline = description.short_documents and not as_lines and "\n" in vocabulary.ids
        return Framing([vocabulary.bos], [vocabulary.eos], has_newline, [])
    before = vocabulary.bos if vocabulary.unknown_in("\n") else line_break(vocabulary)
    return Framing([], [], False, Decoder(engine, model, vocabulary, 1).log_probs_after([before]))


def score_texts(
    engine: Engine, model: Model, description: Description, texts: Iterable[str], as_lines: bool
) -> Generator[Score]:
    """In order, and in bounded memory. The texts must be normalised."""
    framing = framing_of(engine, model, description, as_lines)
    new_scorer = partial(TextScorer, engine, model, description.vocabulary, framing)
    with in_parallel(engine, new_scorer, TextScorer.score_all, _tasks(texts)) as results:
        for scores in results:
            yield from scores


def _tasks(texts: Iterable[str]) -> Iterator[list[str]]:
    task, characters = [], 0
    for text in texts:
        task.append(text)
        characters += len(text) + 1
        if characters >= TASK_CHARACTERS:
            yield task
            task, characters = [], 0
    if task:
        yield task


class TextScorer(Scorer):
    def __init__(self, engine: Engine, model: Model, vocabulary: Vocabulary, framing: Framing) -> None:
        super().__init__(engine, model.shape, vocabulary)
        self.model, self.framing = model, framing
        # The compiled engine converts a named tuple's fields once, if it gets the same tuple again.
        self._batches = [self.batch._replace(rows=rows) for rows in range(self.capacity.rows + 1)]
        self._no_cache = KVCache(allocate(1), 0)

    def score_all(self, texts: list[str], abandoned: threading.Event) -> list[Score]:
        opening, closing, ends_with_newline, first_log_probs = self.framing
        context, vocabulary = self.model.shape.context, self.vocabulary
        has_unknown = vocabulary.unknown_in("".join(texts))  # Seldom, and one check is quicker than many.
        unknown = [vocabulary.unknown_in(text) if has_unknown else 0 for text in texts]
        scored = [text for text, count in zip(texts, unknown, strict=True) if text and not count]
        if ends_with_newline:
            scored = [text.removesuffix("\n") + "\n" for text in scored]
        tokens, starts, lengths = array("H"), list[int](), list[int]()
        spans: list[tuple[slice, float, int]] = []  # each text's sequences, its first token's loss, its chars
        for text, ids in zip(scored, vocabulary.encode_many(scored, threads=1), strict=True):
            start, first = len(tokens), len(starts)
            tokens.fromlist(opening)
            tokens += ids
            tokens.fromlist(closing)
            last = len(tokens) - 1
            while start < last:
                starts.append(start)
                lengths.append(min(context, last - start))
                start += context
            first_loss = 0.0 if opening else -first_log_probs[ids[0]]
            spans.append((slice(first, len(starts)), first_loss, len(text) + len(closing)))

        losses, unread, scores = self._losses(tokens, starts, lengths, abandoned), iter(spans), []
        for text, count in zip(texts, unknown, strict=True):
            if count or not text:
                scores.append(Score(text, None, None, 0, count))
            else:
                sequences, first_loss, chars = next(unread)
                loss = first_loss + sum(losses[sequences])
                scores.append(Score(text, -loss, loss / chars, chars, 0))
        return scores

    def _losses(
        self, tokens: array[int], starts: list[int], lengths: list[int], abandoned: threading.Event
    ) -> list[float]:
        """Of each sequence."""
        if not starts:
            return []
        buffers = tokens, array("q", starts), array("q", lengths)
        sequences = Sequences(
            memoryview(buffers[0]), memoryview(buffers[1]), memoryview(buffers[2]), len(starts)
        )
        engine, losses, first = self.engine, allocate(len(starts)), 0
        while first < sequences.total and not abandoned.is_set():
            rows = engine[load_sequences](self.batch, self.capacity.rows, sequences, first)
            batch, work = self._batches[rows], self.workspace_for(rows)
            engine[forward](self.model, batch, work, self._no_cache)
            engine[sequence_losses](losses, work.activations.logits, batch)
            first = batch.sequences[rows - 1] + 1
        return list(losses)
