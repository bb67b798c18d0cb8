"""The learning rate and the context of each step, and which step is the last."""

import math

from distgpt.runs.checkpoint import Progress
from distgpt.settings import Settings

FLAT_SHARE = 0.4  # of the `linear` schedule
LONGEST_WARMUP = 0.5  # of the steps that are left
LONGEST_TIMED_WARMUP = 0.2  # of --time, which does not tell how many steps there will be
GROWING_SHARE = 0.9  # of the run, over which the context grows
FULL_CONTEXT_EVERY = 10  # steps. So a checkpoint from any moment can use all of its context.
SCORING_SHARE = 0.6  # Scoring a token takes about so much of the time of training on it.


def share_done(settings: Settings, step: int, seconds: float) -> float:
    """With both --steps and --time, the schedule follows whichever is further along."""
    return max(step / (settings.steps or math.inf), seconds / (settings.time or math.inf))


def validation_steps(settings: Settings, held_out: int) -> float:
    """A validation takes about as long as so many steps."""
    return SCORING_SHARE * min(settings.val_tokens or held_out, held_out) / settings.step_tokens


def fade_steps(fade_from: int) -> int:
    """The length of the decay that ends a run whose patience has run out."""
    return max(1, fade_from // 10)


def has_faded(progress: Progress, step: int) -> bool:
    return progress.fade_from is not None and step >= progress.fade_from + fade_steps(progress.fade_from)


def is_last(settings: Settings, progress: Progress, step: int, seconds: float) -> bool:
    """Whether `step`, which should end at `seconds`, completes the run."""
    return share_done(settings, step, seconds) >= 1 or has_faded(progress, step)


def cuts_at(settings: Settings, progress: Progress, step: int, seconds: float) -> int:
    """Into how many this step's context is cut: a power of two, which falls to 1 as the run goes on.

    A young model learns from the nearest characters, and attention to the others only costs time.
    """
    if not settings.first_context or step % FULL_CONTEXT_EVERY == 0 or progress.fade_from is not None:
        return 1
    grown = min(1, share_done(settings, step, seconds) / GROWING_SHARE) ** 2
    doublings = (settings.context // settings.first_context).bit_length() - 1
    return 1 << round((1 - grown) * doublings)


def learning_rate(settings: Settings, progress: Progress, step: int, seconds: float) -> float:
    steps, time = settings.steps or math.inf, settings.time or math.inf
    if settings.schedule == "cosine":
        peak = min(settings.warmup, steps * LONGEST_WARMUP)
        by_steps = (step - peak) / (steps - peak)
        height = (1 + math.cos(math.pi * min(1, max(0, by_steps, seconds / time)))) / 2
    else:
        height = max(0, min(1, (1 - share_done(settings, step, seconds)) / (1 - FLAT_SHARE)))
    if progress.fade_from is not None:
        height *= 1 - (step - progress.fade_from) / fade_steps(progress.fade_from)

    warmup = min(settings.warmup, (steps - progress.warm_from) * LONGEST_WARMUP)
    warmup_seconds = (time - progress.warm_from_seconds) * LONGEST_TIMED_WARMUP
    warmth = max(
        (step - progress.warm_from) / warmup if warmup > 0 else 1,
        (seconds - progress.warm_from_seconds) / warmup_seconds if warmup_seconds > 0 else 1,
    )
    return min(1, warmth) * (settings.lr_min + (settings.lr - settings.lr_min) * height)
