"""From logits to the next token."""

from typing import NamedTuple

from distgpt.model.layers import softmax
from distgpt.model.matrix import Floats
from distgpt.model.primitives import real


class Choice(NamedTuple):
    temperature: float  # 0 always takes the likeliest token
    top_k: int  # keep this many of the likeliest; 0 keeps all
    top_p: float  # of those, keep the fewest that together have this share of their probability


def choose(logits: Floats, count: int, choice: Choice, luck: float) -> int:
    """Draw a token, given a random number `luck` between 0 and 1. Destroys the logits."""
    if choice.temperature < 1e-6:
        return likeliest(logits, count)
    softmax(logits, count, real(1 / choice.temperature))
    mass = 1.0
    if 0 < choice.top_k < count:
        mass = keep_likeliest(logits, count, choice.top_k, 2.0)
    if choice.top_p < 1:
        mass = keep_likeliest(logits, count, count, choice.top_p * mass)
    left = luck * mass
    for token in range(count):
        left -= logits[token]
        if left < 0:
            return token
    return likeliest(logits, count)  # Rounding left the probabilities a little short of `mass`.


def likeliest(values: Floats, count: int) -> int:
    best = 0
    for token in range(1, count):
        if values[token] > values[best]:
            best = token
    return best


def keep_likeliest(probabilities: Floats, count: int, most: int, enough: float) -> float:
    """Zero all but the likeliest: `most` of them, or fewer that sum to `enough`. Returns their sum."""
    mass = 0.0
    for _ in range(most):
        token = likeliest(probabilities, count)
        if mass >= enough or probabilities[token] <= 0:
            break
        mass += probabilities[token]
        probabilities[token] = -probabilities[token]  # Marked as kept, and out of the next search.
    for token in range(count):
        probabilities[token] = max(-probabilities[token], real(0))
    return mass
