"""`eval`: the loss on a whole text, computed on every core."""

from dataclasses import dataclass

from distgpt.data.stream import Stream
from distgpt.data.vocabulary import Vocabulary
from distgpt.engine.engines import Engine
from distgpt.inference.parallel import in_parallel
from distgpt.inference.scoring import Scorer, open_text, scoring_tasks
from distgpt.model.gpt import Model


@dataclass(frozen=True)
class Evaluation:
    loss: float  # in nats a character
    bits_per_char: float
    perplexity: float
    chars: int  # that were scored, each document's <EOS> among them
    unknown_chars: int  # that were left out, as the vocabulary lacks them
    ngram_loss: float | None  # of a 5-gram model on the same text; None if the training text is gone
    ngram_share: float | None  # of the training text that it was fitted on: below 1 for large texts


def stream_loss(engine: Engine, model: Model, vocabulary: Vocabulary, stream: Stream) -> tuple[float, int]:
    """The loss in nats a character, and how many characters it is for."""
    text = open_text(stream, vocabulary)
    with in_parallel(
        engine,
        lambda: Scorer(engine, model.shape, vocabulary),
        lambda scorer, part, _: scorer.score(model, text, *part),
        scoring_tasks(engine, text, model.shape),
    ) as results:
        scores = list(results)
    chars = sum(count for _, count in scores)
    return sum(loss for loss, _ in scores) / chars, chars
