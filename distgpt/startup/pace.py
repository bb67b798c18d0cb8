"""How often to log, validate and save, so that each costs a long run about a hundredth of its time."""

import math
from typing import Any

from distgpt.optim.schedule import full_head_factor, validation_steps
from distgpt.settings import Settings
from distgpt.startup.hyperparameters import Budget, two_digits

LONGEST_VALIDATION, SUBSET_VALIDATION = 0.1, 0.04  # of --time
MIN_VALIDATED = 1000  # tokens


def validated_tokens(draft: Settings, steps_in_time: float, held_out: int, has_parent: bool) -> int:
    """--val-tokens for a timed run: 0 if it has the time to score all held-out text."""
    share = validation_steps(draft, held_out) / steps_in_time
    # The parent's validation comes before the run's time begins, so no step can make up for it.
    if share <= (SUBSET_VALIDATION if has_parent else LONGEST_VALIDATION):
        return 0
    tokens = max(MIN_VALIDATED, int(two_digits(held_out * SUBSET_VALIDATION / share)))
    return tokens if tokens < held_out else 0


def pace(draft: Settings, budget: Budget, held_out: int) -> dict[str, Any]:
    # In steps, with the save of a new best. Sampled softmax shortens a step, but neither of those.
    cost = full_head_factor(draft) * (held_out + 8000) / budget.step_tokens
    # A short run validates more often, to have a curve. A timed one less, since that costs it steps.
    least = max(50, (12 if draft.time else 3) * cost)
    eval_every = min(60 * cost, max(budget.steps / 4, least))
    return {
        "log_every": min(100, round_number(budget.steps / 20)),
        "eval_every": round_number(eval_every),
        "save_every": 60.0 * math.ceil(budget.parameters / 15e6),
        "samples": 20 if draft.lines else 1,
    }


def round_number(least: float) -> int:
    """The first of 1, 2, 5, 10, 20, 50... that is not below `least`."""
    return next(digit * 10**power for power in range(30) for digit in (1, 2, 5) if digit * 10**power >= least)


def closing_samples(settings: Settings) -> dict[str, Any]:
    """How to draw the samples that end a run."""
    if settings.preset == "article":
        return {"length": 8, "temperature": 0.5, "top_k": 20}
    return {"temperature": 0.5} if settings.lines else {}
