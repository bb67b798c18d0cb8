"""The learning rate and the regularisation that suit a shape, a batch and a number of passes."""

import math
from typing import Any, NamedTuple

DROPOUTS = {0: 0.0, 8: 0.05, 24: 0.1, 80: 0.2}  # each from that many passes on
SUBWORD_DROPOUTS = {0: 0.0, 6: 0.05, 12: 0.1, 40: 0.2}  # Sub-words are memorised sooner.
SUBWORD_EMBEDDING_RATE, SUBWORD_COOLDOWN = 7.0, 0.95
MAX_EMBEDDING_DECAY = 0.5
MIN_SAMPLED_VOCABULARY = 2000  # A smaller head takes little time.


class Budget(NamedTuple):
    parameters: int
    step_tokens: int
    steps: float  # an estimate, if the clock ends the run
    text: int  # tokens to train on

    @property
    def tokens(self) -> float:
        return self.steps * self.step_tokens

    @property
    def passes(self) -> float:
        return self.tokens / self.text


def optimizer_settings(budget: Budget, width: int, is_subword: bool) -> dict[str, Any]:
    # A wider layer sums more changes into each output, and a larger batch has less noise.
    lr = min(5e-3, 0.25 / width * (budget.step_tokens / 1024) ** 0.25)
    # Weight decay has a timescale of 1 / (lr * decay) steps. More passes call for a shorter one.
    decay = math.sqrt(budget.passes) / (lr * budget.steps)
    # A model with fewer parameters than the text has tokens is slower to memorise it.
    passes = budget.passes * math.sqrt(min(1, budget.parameters / budget.text))
    dropouts = SUBWORD_DROPOUTS if is_subword else DROPOUTS
    return {
        "lr": two_digits(lr),
        "warmup": int(two_digits(min(1000, budget.steps / 10))),
        "beta1": 0.8 if budget.step_tokens <= 2048 else 0.9,  # It was measured for small batches only.
        "weight_decay": two_digits(min(0.4, max(0.1, decay))),
        "dropout": max(rate for least, rate in dropouts.items() if passes >= least),
    }


def subword_settings(budget: Budget, lr: float, embedding_rate: float) -> dict[str, Any]:
    """For a new model of sub-words, whose embeddings and head have far more to learn than with characters."""
    # Those tables would memorise a text that they see again. So they forget within about half a pass.
    lifetimes = budget.passes * min(2, budget.passes)
    decay = lifetimes / (lr * embedding_rate * budget.steps) if embedding_rate else 0
    return {
        "cooldown": SUBWORD_COOLDOWN,
        "embedding_rate": embedding_rate,
        "embedding_decay": two_digits(min(MAX_EMBEDDING_DECAY, round(decay, 3))),
        "fast_head": True,
    }


def negatives_for(layers: int, width: int, vocabulary: int) -> int:
    """Sampling costs a loss that falls as 1 / negatives, and their time matters less beside larger blocks."""
    negatives = 128 * max(3, round(0.38 * math.sqrt(layers * width)))
    return min(negatives, vocabulary // 4) if vocabulary >= MIN_SAMPLED_VOCABULARY else 0


def two_digits(number: float) -> float:
    return float(f"{number:.2g}")
