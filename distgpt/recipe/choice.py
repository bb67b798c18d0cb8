"""Choosing a run's size and length. What the user typed wins over the preset, and that over the rules."""

import math
from collections.abc import Callable
from contextlib import suppress
from copy import replace
from functools import partial
from typing import Any, NamedTuple

from distgpt.errors import NoRoomError
from distgpt.model.parameters import parameter_count
from distgpt.options import as_words
from distgpt.recipe.effort import Effort
from distgpt.recipe.optimizer import optimizer_settings, two_digits
from distgpt.recipe.pace import pace
from distgpt.recipe.sizes import ARTICLE, PRESETS, Size, draft_of, ladder_for
from distgpt.settings import Settings
from distgpt.text.corpus import Corpus

TOKENS_A_PARAMETER = 8  # With fewer, a smaller model gets further in the same time.
FADING_PASSES = 20  # Each pass teaches less than the one before: after so many, 1/e of what the first did.
SHORTEST_PASS = 250_000  # tokens. A model needs some steps to learn from even the smallest text.

UNTIMED_TOKENS = 4e6, 3e8  # Without --time or --steps a run is one pass, but within these.
UNTIMED_TOKENS_A_PARAMETER = 16  # Nobody has offered us any time, so take less of it.
UNTIMED_STEPS = 2000  # The fewest for a shape that the user gave.

TOLD = (*Size._fields, "first_context", "steps", "lr", "warmup", "weight_decay", "dropout")

StepSeconds = Callable[[Settings], float]
"""How long a step with these settings takes on this machine."""


def most_passes(text: int) -> int:
    """More would only memorise. That is 50 up to 100 kB, and 25 from 1 MB on, whose models are far larger."""
    return round(min(50, max(25, 50 * (1e5 / text) ** 0.3)))


class Choice(NamedTuple):
    settings: Settings
    explanation: tuple[str, ...]  # lines that say what was chosen, and why


def choose(
    given: dict[str, Any], corpus: Corpus, shards: int, step_seconds: StepSeconds, has_parent: bool = False
) -> Choice:
    """`given` has `workers`, and whatever else is not ours to choose. `shards` would keep all workers busy.

    Only --time makes the choice depend on the machine's speed.
    """
    if given.get("preset") == "article":
        given = ARTICLE | ({"steps": None} if "time" in given else {}) | given
    return Chooser(given, corpus, shards, step_seconds, has_parent).choice()


class Chooser:
    def __init__(
        self, given: dict[str, Any], corpus: Corpus, shards: int, step_seconds: StepSeconds, has_parent: bool
    ) -> None:
        self.given, self.corpus, self.step_seconds = given, corpus, step_seconds
        self.text = corpus.train.length
        self.draft_of = partial(draft_of, given=given, shards=given.get("shards", shards))
        self.untimed_tokens = min(max(self.text, UNTIMED_TOKENS[0]), UNTIMED_TOKENS[1])
        # --steps alone says nothing about tokens until there is a shape, so it gets a fixed one.
        self.climbs = "preset" not in given and ("time" in given or "steps" not in given)
        self.sizes_model = self.climbs and not given.keys() >= {"layers", "width"}
        self.may_finish_early = self.sizes_model or has_parent  # Who types a shape gets all of their time.

    def choice(self) -> Choice:
        given, corpus = self.given, self.corpus
        draft = self.highest_rung() if self.climbs else self.draft_of(PRESETS[given.get("preset", "small")])
        steps = given.get("steps") or self.step_limit(draft)
        expected = max(1, min(steps or math.inf, self.steps_in_time(draft)))
        parameters = parameter_count(draft.shape(len(corpus.vocabulary)))
        effort = Effort(parameters, draft.step_tokens, expected, self.text)

        values = optimizer_settings(effort, draft.width) | pace(draft, effort, corpus.validation.length)
        values |= {"steps": steps} | given
        if "lr" not in given:
            values["lr"] = max(values["lr"], given.get("lr_min", 0))
        settings = replace(draft, **{"lr_min": values["lr"] / 100} | values)

        chosen = {name: getattr(settings, name) for name in TOLD if name not in given}
        if not settings.first_context:
            chosen.pop("first_context", None)
        if not chosen or settings.preset == "article":
            return Choice(settings, ())
        lines = f"Chosen:  {' '.join(as_words(chosen))}", f"Because: {self.reason(settings, effort)}"
        return Choice(settings, lines)

    def highest_rung(self) -> Settings:
        """The largest size whose parameters the run can feed."""
        best, *higher = ladder_for(self.corpus)
        with suppress(NoRoomError):
            for size in higher:
                if not self.feeds(size, self.draft_of(size, is_rung=True)):
                    break
                best = size
        return self.draft_of(best, is_rung=True)

    def feeds(self, size: Size, draft: Settings) -> bool:
        if not draft.time:
            return self.untimed_tokens >= UNTIMED_TOKENS_A_PARAMETER * size.parameters
        tokens = min(self.given.get("steps", math.inf), self.steps_in_time(draft)) * draft.step_tokens
        fading = FADING_PASSES * max(self.text, SHORTEST_PASS)
        as_good_as_new = fading * (1 - math.exp(-tokens / fading))
        return as_good_as_new >= TOKENS_A_PARAMETER * size.parameters

    def steps_in_time(self, draft: Settings) -> float:
        return draft.time / self.step_seconds(draft) if draft.time else math.inf

    def step_limit(self, draft: Settings) -> int | None:
        most = most_passes(self.text) * self.text / draft.step_tokens
        if not draft.time:
            steps = max(self.untimed_tokens / draft.step_tokens, 0 if self.sizes_model else UNTIMED_STEPS)
            return math.ceil(two_digits(min(steps, most)))
        is_in_reach = 1.5 * self.steps_in_time(draft) > most  # The machine may be faster than it seemed.
        return math.ceil(two_digits(most)) if self.may_finish_early and is_in_reach else None

    def reason(self, settings: Settings, effort: Effort) -> str:
        amount = f"{two_digits(effort.tokens):,.0f} tokens ({effort.passes:,.1f} passes)"
        if settings.steps == effort.steps and "steps" not in self.given:
            if settings.time:
                passes = most_passes(self.text)
                return f"more than {passes} passes would only memorise the text, so it will finish early."
            return f"without --time or --steps, this text gets {amount}."
        if self.sizes_model:
            return f"this machine has time for about {amount}, and a larger model would need more."
        return f"that suits this shape and about {amount}."
