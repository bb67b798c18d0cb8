"""The model's distribution of the token that follows a prompt."""

import math
from dataclasses import dataclass

from distgpt.data.vocabulary import Vocabulary
from distgpt.engine.engines import Engine
from distgpt.inference.decoding import Decoder
from distgpt.model.gpt import Model
from distgpt.model.matrix import row


@dataclass(frozen=True)
class Prediction:
    token: str  # its text, or <EOS> for the end of the document
    probability: float


def next_log_probs(engine: Engine, model: Model, vocabulary: Vocabulary, tokens: list[int]) -> list[float]:
    """The log-softmax of the logits after `tokens`, which must fit the context."""
    decoder = Decoder(engine, model, vocabulary, 1)
    with engine.one_thread():
        ((_, last_row),) = decoder.read({0: tokens}, 0, len(tokens))
    logits = list(row(decoder.logits, last_row))
    largest = max(logits)
    log_total = largest + math.log(sum(math.exp(logit - largest) for logit in logits))
    return [logit - log_total for logit in logits]


def likeliest(log_probs: list[float], vocabulary: Vocabulary, top: int) -> list[Prediction]:
    """With a `top` of 0, every token."""
    ranked = sorted(range(len(log_probs)), key=lambda token: -log_probs[token])[: top or None]
    return [Prediction(vocabulary.tokens[token], math.exp(log_probs[token])) for token in ranked]
