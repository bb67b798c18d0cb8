"""The model's distribution of the token that follows a prompt."""

import math
from dataclasses import dataclass

from distgpt.inference.decoding import Decoder, Start
from distgpt.inference.healing import weigh_starts


@dataclass(frozen=True)
class Prediction:
    token: str  # its text after the prompt, or <EOS> for the end of the document
    probability: float
    overlap: str = ""  # the end of the prompt, if the token begins there


def likeliest(decoder: Decoder, starts: list[Start], top: int) -> list[Prediction]:
    """With a `top` of 0, all. Tokens that add the same text are one entry, with the likeliest's overlap."""
    names = decoder.vocabulary.names
    candidates = [
        (math.exp(log_prob), names[token].removeprefix(start.overlap), start.overlap)
        for start, log_probs in zip(starts, weigh_starts(decoder, starts), strict=True)
        for token, log_prob in log_probs.items()
    ]
    totals, overlaps = dict[str, float](), dict[str, str]()
    for probability, text, overlap in sorted(candidates, key=lambda candidate: -candidate[0]):
        totals[text] = totals.get(text, 0.0) + probability
        overlaps.setdefault(text, overlap)
    ranked = sorted(totals, key=lambda text: -totals[text])[: top or None]
    return [Prediction(text, totals[text], overlaps[text]) for text in ranked]
