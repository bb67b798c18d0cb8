"""Sampling the next token from its logits, with temperature, top-k and top-p."""

from typing import NamedTuple

from distgpt.model.layers import softmax_row
from distgpt.model.matrix import Floats
from distgpt.model.primitives import real


class SamplingRule(NamedTuple):
    temperature: float  # 0 always takes the likeliest token
    top_k: int  # keep this many of the likeliest; 0 keeps all
    top_p: float  # of those, keep the fewest that together have this share of their probability


def sample_token(logits: Floats, count: int, rule: SamplingRule, draw: float) -> int:
    """Pick a token, given a uniform random `draw` between 0 and 1. Destroys the logits."""
    if rule.temperature < 1e-6:
        return argmax(logits, count)
    softmax_row(logits, count, real(1 / rule.temperature))
    mass = 1.0
    if 0 < rule.top_k < count:
        mass = keep_likeliest(logits, count, rule.top_k, 2.0)
    if rule.top_p < 1:
        mass = keep_likeliest(logits, count, count, rule.top_p * mass)
    left = draw * mass
    for token in range(count):
        left -= logits[token]
        if left < 0:
            return token
    return argmax(logits, count)  # Rounding left the probabilities a little short of `mass`.


def argmax(values: Floats, count: int) -> int:
    best = 0
    for token in range(1, count):
        if values[token] > values[best]:
            best = token
    return best


def keep_likeliest(probabilities: Floats, count: int, most: int, enough: float) -> float:
    """Zero all but the likeliest: `most` of them, or fewer that sum to `enough`. Returns their sum."""
    mass = 0.0
    for _ in range(most):
        token = argmax(probabilities, count)
        if mass >= enough or probabilities[token] <= 0:
            break
        mass += probabilities[token]
        probabilities[token] = -probabilities[token]  # Marked as kept, and out of the next search.
    for token in range(count):
        probabilities[token] = max(-probabilities[token], real(0))
    return mass
