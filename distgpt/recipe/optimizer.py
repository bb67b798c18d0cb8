"""The learning rate and the regularisation that suit a shape, a batch and a number of passes."""

import math
from typing import Any

from distgpt.recipe.effort import Effort

DROPOUTS = {0: 0.0, 8: 0.05, 16: 0.1, 80: 0.2}  # from so many passes on


def optimizer_settings(effort: Effort, width: int) -> dict[str, Any]:
    # A wider layer sums more changes into each output, and a larger batch has less noise.
    lr = min(5e-3, 0.25 / width * (effort.step_tokens / 1024) ** 0.25)
    # The weights forget over 1 / (lr * decay) steps. The more passes, the more often they should.
    decay = math.sqrt(effort.passes) / (lr * effort.steps)
    # A model with fewer parameters than the text has tokens is slower to memorise it.
    passes = effort.passes * math.sqrt(min(1, effort.parameters / effort.text))
    return {
        "lr": two_digits(lr),
        "warmup": int(two_digits(min(1000, effort.steps / 10))),
        "beta1": 0.8 if effort.step_tokens <= 2048 else 0.9,  # It was measured for small batches only.
        "weight_decay": two_digits(min(0.4, max(0.1, decay))),
        "dropout": max(rate for least, rate in DROPOUTS.items() if passes >= least),
    }


def two_digits(number: float) -> float:
    return float(f"{number:.2g}")
