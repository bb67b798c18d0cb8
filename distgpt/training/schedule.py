"""The learning rate of each step, and which step is the last."""

import math

from distgpt.runs.checkpoint import Progress
from distgpt.settings import Settings

FLAT_SHARE = 0.4  # of the `linear` schedule
LONGEST_WARMUP = 0.5  # of the steps that are left
LONGEST_TIMED_WARMUP = 0.2  # of --time, which does not tell how many steps there will be


def fade_steps(fade_from: int) -> int:
    """The length of the decay that ends a run whose patience has run out."""
    return max(1, fade_from // 10)


def has_faded(progress: Progress, step: int) -> bool:
    return progress.fade_from is not None and step >= progress.fade_from + fade_steps(progress.fade_from)


def is_last(settings: Settings, progress: Progress, step: int, seconds: float) -> bool:
    """Whether `step`, which should end at `seconds`, completes the run."""
    is_at_limit = step >= (settings.steps or math.inf) or seconds >= (settings.time or math.inf)
    return is_at_limit or has_faded(progress, step)


def learning_rate(settings: Settings, progress: Progress, step: int, seconds: float) -> float:
    """With both --steps and --time, the schedule follows whichever is further along."""
    steps, time = settings.steps or math.inf, settings.time or math.inf
    by_time = seconds / time
    if settings.schedule == "cosine":
        peak = min(settings.warmup, steps * LONGEST_WARMUP)
        by_steps = (step - peak) / (steps - peak)
        height = (1 + math.cos(math.pi * min(1, max(0, by_steps, by_time)))) / 2
    else:
        height = max(0, min(1, (1 - max(step / steps, by_time)) / (1 - FLAT_SHARE)))
    if progress.fade_from is not None:
        height *= 1 - (step - progress.fade_from) / fade_steps(progress.fade_from)

    warmup = min(settings.warmup, (steps - progress.warm_from) * LONGEST_WARMUP)
    warmup_seconds = (time - progress.warm_from_seconds) * LONGEST_TIMED_WARMUP
    warmth = max(
        (step - progress.warm_from) / warmup if warmup > 0 else 1,
        (seconds - progress.warm_from_seconds) / warmup_seconds if warmup_seconds > 0 else 1,
    )
    return min(1, warmth) * (settings.lr_min + (settings.lr - settings.lr_min) * height)
