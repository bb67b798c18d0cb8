"""The learning rate of each step, and which step is the last."""

import math

from distgpt.runs.checkpoint import Progress
from distgpt.settings import Settings

FLAT_SHARE = 0.4  # of the `linear` schedule
LONGEST_TIMED_WARMUP = 0.2  # of --time, which does not tell how many steps there will be


def fade_steps(fade_from: int) -> int:
    """The length of the decay that ends a run whose patience has run out."""
    return max(1, fade_from // 10)


def is_last(settings: Settings, progress: Progress, step: int, seconds: float) -> bool:
    """Whether `step`, which should end at `seconds`, completes the run."""
    faded = progress.fade_from is not None and step >= progress.fade_from + fade_steps(progress.fade_from)
    return faded or step >= (settings.steps or math.inf) or seconds >= (settings.time or math.inf)


def learning_rate(settings: Settings, progress: Progress, step: int, seconds: float) -> float:
    """With both --steps and --time, the schedule follows whichever is further along."""
    steps = settings.steps or math.inf
    by_time = seconds / (settings.time or math.inf)
    if settings.schedule == "cosine":
        by_steps = (step - settings.warmup) / max(1, steps - settings.warmup)
        height = (1 + math.cos(math.pi * min(1, max(0, by_steps, by_time)))) / 2
    else:
        height = max(0, min(1, (1 - max(step / steps, by_time)) / (1 - FLAT_SHARE)))
    if progress.fade_from is not None:
        height *= 1 - (step - progress.fade_from) / fade_steps(progress.fade_from)

    warmup = min(settings.warmup, (steps - progress.warm_from) / 2)
    warmth = (step - progress.warm_from) / warmup if warmup else 1
    if not progress.warm_from:
        warmth = max(warmth, by_time / LONGEST_TIMED_WARMUP)
    return min(1, warmth) * (settings.lr_min + (settings.lr - settings.lr_min) * height)
