"""The schedule: each step's learning rate (warm-up, stable, cooldown) and context, and when a run ends."""

import dataclasses
import math
from dataclasses import dataclass

from distgpt.errors import InputError
from distgpt.model.parameters import block_parameter_count
from distgpt.settings import Settings

LONGEST_WARMUP = 0.5  # of the steps that are left
LONGEST_TIMED_WARMUP = 0.2  # of --time, which does not tell how many steps there will be
GROWING_SHARE = 0.9  # of the run, over which the context grows
FULL_CONTEXT_EVERY = 10  # steps. So a checkpoint from any moment can use all of its context.
SCORING_SHARE = 0.6  # Scoring a token takes about so much of the time of training on it.


@dataclass(frozen=True)
class Progress:
    """How far a run has come."""

    step: int = 0
    updates: int = 0  # Adam's own count, which leaves out skipped steps
    tokens: int = 0
    seconds: float = 0.0
    best_loss: float | None = None
    best_step: int | None = None
    stale: int = 0  # validations since the best
    skipped: int = 0  # steps in a row whose loss or gradient was not finite
    warm_from: int = 0  # the step after which the latest warm-up began
    warm_from_seconds: float = 0.0  # and the time
    fade_from: int | None = None  # the step at which --patience ran out, and the cooldown began
    finished: bool = False

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if not isinstance(value, field.type) or not 0 <= (value or 0) < 2**62:  # type: ignore[arg-type]
                raise InputError(f"{field.name} cannot be {value!r:.60}.")


def fraction_done(settings: Settings, step: int, seconds: float) -> float:
    """With both --steps and --time, the schedule follows whichever is further along."""
    return max(step / (settings.steps or math.inf), seconds / (settings.time or math.inf))


def validation_steps(settings: Settings, held_out: int) -> float:
    """A validation takes about as long as so many steps."""
    tokens = min(settings.val_tokens or held_out, held_out)
    return SCORING_SHARE * full_head_factor(settings) * tokens / settings.step_tokens


def full_head_factor(settings: Settings) -> float:
    """Scoring uses the whole head, and so this many times the weights that training on --negatives does."""
    if not settings.negatives or isinstance(settings.tokens, str):
        return 1
    blocks = settings.layers * block_parameter_count(settings.shape(settings.tokens)) / settings.width
    return max(1, (blocks + settings.tokens) / (blocks + settings.negatives))


def cooldown_steps(fade_from: int) -> int:
    """The length of the learning rate's cooldown that ends a run whose patience has run out."""
    return max(1, fade_from // 10)


def has_cooled_down(progress: Progress, step: int) -> bool:
    return progress.fade_from is not None and step >= progress.fade_from + cooldown_steps(progress.fade_from)


def is_last(settings: Settings, progress: Progress, step: int, seconds: float) -> bool:
    """Whether `step`, which should end at `seconds`, completes the run."""
    return fraction_done(settings, step, seconds) >= 1 or has_cooled_down(progress, step)


def context_divisor_at(settings: Settings, progress: Progress, step: int, seconds: float) -> int:
    """This step's context is --context divided by this: a power of two, which falls to 1 as the run goes on.

    A young model learns from the nearest characters, and attention to the others only costs time.
    """
    if not settings.first_context or step % FULL_CONTEXT_EVERY == 0 or progress.fade_from is not None:
        return 1
    grown = min(1, fraction_done(settings, step, seconds) / GROWING_SHARE) ** 2
    doublings = (settings.context // settings.first_context).bit_length() - 1
    return 1 << round((1 - grown) * doublings)


def learning_rate(settings: Settings, progress: Progress, step: int, seconds: float) -> float:
    steps, time = settings.steps or math.inf, settings.time or math.inf
    if settings.schedule == "cosine":
        peak = min(settings.warmup, steps * LONGEST_WARMUP)
        by_steps = (step - peak) / (steps - peak)
        decay_factor = (1 + math.cos(math.pi * min(1, max(0, by_steps, seconds / time)))) / 2
    else:
        decay_factor = max(0, min(1, (1 - fraction_done(settings, step, seconds)) / settings.cooldown))
    if progress.fade_from is not None:
        decay_factor *= 1 - (step - progress.fade_from) / cooldown_steps(progress.fade_from)

    warmup = min(settings.warmup, (steps - progress.warm_from) * LONGEST_WARMUP)
    warmup_seconds = (time - progress.warm_from_seconds) * LONGEST_TIMED_WARMUP
    warmup_factor = max(
        (step - progress.warm_from) / warmup if warmup > 0 else 1,
        (seconds - progress.warm_from_seconds) / warmup_seconds if warmup_seconds > 0 else 1,
    )
    return min(1, warmup_factor) * (settings.lr_min + (settings.lr - settings.lr_min) * decay_factor)
