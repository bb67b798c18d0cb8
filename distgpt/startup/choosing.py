"""Choosing a run's size and length. What the user typed wins over the preset, and that over the rules."""

import math
from copy import replace
from dataclasses import fields
from typing import Any, NamedTuple

from distgpt.data.corpus import Corpus
from distgpt.errors import NoRoomError
from distgpt.model.parameters import parameter_count
from distgpt.options import as_words
from distgpt.settings import MIN_SUBWORDS, Settings
from distgpt.startup.hyperparameters import (
    SUBWORD_EMBEDDING_RATE,
    Budget,
    negatives_for,
    optimizer_settings,
    subword_settings,
    two_digits,
)
from distgpt.startup.pace import pace, validated_tokens
from distgpt.startup.scaling_out import Planner
from distgpt.startup.sharding import FRESH_PASSES, Machine, doubled, grown, ranks_of, sharded
from distgpt.startup.sizes import ARTICLE, PRESETS, Size, draft_of, sizes_for

TOKENS_PER_PARAMETER = 8  # With fewer, a smaller model gets further in the same time.
SUBWORDS_PER_PARAMETER = 12  # The embeddings and the head, which are not counted, need tokens too.
REPEAT_DECAY_PASSES = 20  # Each pass teaches less. This one teaches 1/e of what the first did.
SHORTEST_PASS = 250_000  # tokens. A model needs some steps to learn from even the smallest text.
LARGE_TEXT = 10_000_000  # characters. From here on, the time limits a run more than the text does.

UNTIMED_CHARACTERS = 4e6, 3e8  # Without --time or --steps a run is one pass, but within these.
UNTIMED_CHARACTERS_PER_PARAMETER = 16  # Without --time, a smaller model keeps the run short.
UNTIMED_SUBWORDS = 0.5  # for each of those characters. With their larger head, that takes about as long.
UNTIMED_STEPS = 2000  # The fewest for a shape that the user gave.

REPORTED = (
    "tokens", *Size._fields, "first_context", "steps", "lr", "warmup", "cooldown", "weight_decay", "dropout",
    "embedding_rate", "embedding_decay", "fast_head", "negatives", "val_tokens", "microbatch",
)  # fmt: skip
USUAL = {field.name: field.default for field in fields(Settings)} | {"tokens": "chars"}  # and so not reported


def most_passes(characters: int) -> int:
    """More would only memorise. That is 50 up to 100 kB, and 25 from 1 MB on, whose models are far larger."""
    return round(min(50, max(25, 50 * (1e5 / characters) ** 0.3)))


class Choice(NamedTuple):
    settings: Settings
    explanation: tuple[str, ...]  # lines that say what was chosen, and why


def choose(
    given: dict[str, Any],
    corpus: Corpus,
    machine: Machine,
    has_parent: bool = False,
    tokens: str | int = "chars",
) -> Choice:
    """`given` has this rank's `workers`, and the options that the user fixed.

    `tokens` is what the corpus was prepared with, if `given` does not say.
    Only --time makes the model, the batch or the steps depend on the workers or the machine's speed.
    """
    if given.get("preset") == "article":
        given = ARTICLE | ({"steps": None} if "time" in given else {}) | given
    return Chooser(given, corpus, machine, has_parent).choice(tokens)


class Chooser:
    def __init__(self, given: dict[str, Any], corpus: Corpus, machine: Machine, has_parent: bool) -> None:
        self.given, self.corpus, self.machine, self.has_parent = given, corpus, machine, has_parent
        # Each rank gets equally many shards, so more than the smallest has workers would keep all waiting.
        self.workers = machine.hardware.workers
        if given.get("time") and not given.keys() & {
            "batch",
            "shards",
        }:  # More than one for each core would only cost time.
            self.workers = min(self.workers, machine.hardware.cores)
        self.lacks_memory = False  # for the next larger size
        self.text, self.characters = corpus.train.length, corpus.characters.train.length
        self.most_tokens = most_passes(self.characters) * self.text
        self.untimed_characters = min(max(self.characters, UNTIMED_CHARACTERS[0]), UNTIMED_CHARACTERS[1])
        share = UNTIMED_SUBWORDS if corpus.vocabulary.is_subword else 1
        self.untimed_tokens = share * self.untimed_characters
        # --steps alone says nothing about tokens until there is a shape, so it gets a fixed one.
        self.picks_size = "preset" not in given and ("time" in given or "steps" not in given)
        self.sizes_model = self.picks_size and not given.keys() >= {"layers", "width"}
        # A shape that the user gave is trained for the whole of --time, even if it overfits.
        self.may_finish_early = self.sizes_model or has_parent

    def choice(self, tokens: str | int) -> Choice:
        given, corpus = self.given, self.corpus
        draft = (
            self.largest_size() if self.picks_size else self.drafted(PRESETS[given.get("preset", "small")])
        )
        steps = given.get("steps") or self.step_limit(draft)
        expected = max(1, min(steps or math.inf, self.steps_in_time(draft)))
        parameters = parameter_count(draft.shape(len(corpus.vocabulary)))
        budget = Budget(parameters, draft.step_tokens, expected, self.text)

        held_out = corpus.validation.length
        subset = given.get("val_tokens", self.validation_subset(draft))
        values = optimizer_settings(budget, draft.width, corpus.vocabulary.is_subword)
        if corpus.vocabulary.is_subword and not self.has_parent:  # A parent's tables must not be forgotten.
            rate = given.get("embedding_rate", SUBWORD_EMBEDDING_RATE)
            values |= subword_settings(budget, given.get("lr", values["lr"]), rate)
        values |= pace(draft, budget, min(subset or held_out, held_out))
        values |= {"tokens": tokens, "steps": steps, "val_tokens": subset}
        values |= given | {"workers": draft.workers}
        if "lr" not in given:
            values["lr"] = max(values["lr"], given.get("lr_min", 0))
        settings = replace(draft, **{"lr_min": values["lr"] / 100} | values)

        chosen = {name: getattr(settings, name) for name in REPORTED if name not in given}
        chosen = {name: value for name, value in chosen.items() if value != USUAL[name]}
        about_hardware = *self.about_ranks(settings), *self.about_workers(settings)
        if not chosen or settings.preset == "article":
            return Choice(settings, about_hardware)
        lines = f"Chosen:  {' '.join(as_words(chosen))}", f"Because: {self.reason(settings, budget)}"
        return Choice(settings, (*lines, *about_hardware))

    def drafted(self, size: Size, is_chosen: bool = False) -> Settings:
        """A size with its batch, shards and workers."""
        given, draft = self.given, draft_of(size, self.given, is_chosen)
        if (vocabulary := self.corpus.vocabulary).is_subword:
            negatives = given.get("negatives", negatives_for(draft.layers, draft.width, len(vocabulary)))
            draft = replace(draft, tokens=max(MIN_SUBWORDS, len(vocabulary)), negatives=negatives)
        if is_chosen and not draft.time and "batch" not in given:
            draft = doubled(draft, self.untimed_tokens, self.text)
        if "shards" in given:
            return draft
        if not draft.time:
            return self.shared_out(draft)
        enough = self.most_tokens
        if given.get("steps"):
            enough = min(enough, given["steps"] * draft.step_tokens)
        planner = Planner(self.machine, self.workers, given, self.text, enough)
        if self.machine.hardware.ranks > 1:
            return planner.best(draft, self.shared_out)
        draft = self.shared_out(draft)
        leaves_cores_idle = draft.batch < self.workers and self.characters >= LARGE_TEXT
        return planner.amortized(draft) if leaves_cores_idle else draft

    def shared_out(self, draft: Settings) -> Settings:
        if draft.time and "batch" not in self.given:
            return grown(draft, self.workers, self.machine, self.text, self.given.get("steps", math.inf))
        return sharded(draft, self.workers, self.machine)

    def largest_size(self) -> Settings:
        """The largest size for which the run has enough tokens, and that fits in memory with one worker."""
        best, *higher = sizes_for(self.corpus)
        try:
            for size in higher:
                draft = self.drafted(size, is_chosen=True)
                if not self.has_enough_tokens(size, draft):
                    break
                if not self.machine.has_room(draft):
                    self.lacks_memory = True
                    break
                best = size
        except NoRoomError:  # It could not even be timed.
            self.lacks_memory = True
        return self.drafted(best, is_chosen=True)

    def has_enough_tokens(self, size: Size, draft: Settings) -> bool:
        if not draft.time:
            return self.untimed_characters >= UNTIMED_CHARACTERS_PER_PARAMETER * size.parameters
        tokens = self.tokens_for(draft)
        if self.corpus.vocabulary.is_subword:  # Over many passes, a larger model gains more than more steps.
            least = SUBWORDS_PER_PARAMETER if tokens < FRESH_PASSES * self.text else TOKENS_PER_PARAMETER
            return min(tokens, self.most_tokens) >= least * size.parameters
        decay_tokens = REPEAT_DECAY_PASSES * max(self.text, SHORTEST_PASS)
        effective_tokens = decay_tokens * (1 - math.exp(-tokens / decay_tokens))
        return effective_tokens >= TOKENS_PER_PARAMETER * size.parameters

    def tokens_for(self, draft: Settings) -> float:
        """How many a run of a chosen size could train on, if the text set no limit."""
        if not draft.time:
            return self.untimed_tokens
        return min(self.given.get("steps", math.inf), self.steps_in_time(draft)) * draft.step_tokens

    def steps_in_time(self, draft: Settings) -> float:
        return draft.time / self.machine.step_seconds(draft) if draft.time else math.inf

    def validation_subset(self, draft: Settings) -> int:
        if not draft.time:
            return 0
        return validated_tokens(
            draft, self.steps_in_time(draft), self.corpus.validation.length, self.has_parent
        )

    def step_limit(self, draft: Settings) -> int | None:
        most = self.most_tokens / draft.step_tokens
        if not draft.time:
            steps = max(self.untimed_tokens / draft.step_tokens, 0 if self.sizes_model else UNTIMED_STEPS)
            return math.ceil(two_digits(min(steps, most)))
        is_in_reach = 1.5 * self.steps_in_time(draft) > most  # The machine may be faster than it seemed.
        return math.ceil(two_digits(most)) if self.may_finish_early and is_in_reach else None

    def reason(self, settings: Settings, budget: Budget) -> str:
        amount = f"{two_digits(budget.tokens):,.0f} tokens ({budget.passes:,.1f} passes)"
        if self.lacks_memory and self.sizes_model:
            return f"a larger model would not fit in the free memory. This one gets about {amount}."
        if settings.steps == budget.steps and "steps" not in self.given:
            if settings.time:
                passes = most_passes(self.characters)
                return f"more than {passes} passes would only memorise the text, so it will finish early."
            return f"without --time or --steps, this text gets {amount}."
        if self.sizes_model:
            return f"this machine has time for about {amount}, and a larger model would need more."
        return f"that suits this shape and about {amount}."

    def about_ranks(self, settings: Settings) -> tuple[str, ...]:
        hardware, used = self.machine.hardware, ranks_of(settings, self.machine)
        if hardware.ranks == 1:
            return ()
        line = f"Network: {two_digits(hardware.network.bytes_per_second / 125_000):,.0f} Mb/s for each rank."
        if used < hardware.ranks:
            cause = (
                "--ranks says so"
                if "ranks" in self.given
                else "more would not give a better model in this time"
            )
            line += f" Training uses only {used} of the {hardware.ranks} ranks, as {cause}."
        return (line,)

    def about_workers(self, settings: Settings) -> tuple[str, ...]:
        """A line that says why some workers get no shard, if any do not."""
        ranks = ranks_of(settings, self.machine)
        offered, used = ranks * self.machine.hardware.workers, min(settings.shards, ranks * self.workers)
        if used == offered:
            return ()
        if "shards" in self.given:
            cause = f"--shards is {settings.shards}"
        elif used == ranks * self.workers:
            cause = "more than one for each core would slow the run down"
        elif settings.shards == settings.batch:
            cause = f"each needs a window of the batch, which has {settings.batch}"
            if "batch" not in self.given and "steps" not in self.given and "preset" not in self.given:
                cause += ". A larger batch would leave this run too few steps"
        else:
            cause = "more would not fit in the free memory"
        return (f"Workers: only {used} of {offered} are used, as {cause}.",)
