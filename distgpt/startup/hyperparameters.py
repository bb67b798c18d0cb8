"""The learning rate and the regularisation that suit a shape, a batch and a number of passes."""

import math
from typing import Any, NamedTuple

DROPOUTS = {0: 0.0, 8: 0.05, 16: 0.1, 80: 0.2}  # each from that many passes on
SUBWORD_DROPOUTS = {0: 0.0, 6: 0.05, 12: 0.1, 25: 0.2}  # Sub-words are memorised sooner.
FAST_HEAD_PASSES = 6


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
        # A head has far more to learn about sub-words. Over many passes, it needs its decay more than speed.
        "fast_head": is_subword and budget.passes <= FAST_HEAD_PASSES,
        "dropout": max(rate for least, rate in dropouts.items() if passes >= least),
    }


def two_digits(number: float) -> float:
    return float(f"{number:.2g}")
