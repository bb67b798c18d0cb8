"""The batch and its shards. The batch follows the amount of training, and the workers share what it has."""

from copy import replace
from typing import Protocol

from distgpt.cluster.agreement import Hardware
from distgpt.settings import Settings
from distgpt.startup.sizes import round_up
from distgpt.training.job import windows_in_turn

MEASURED_TOKENS, MEASURED_STEP = 4e6, 1024  # A run of so many tokens ends worse with any larger step.
GROWTH = 0.75  # The step may grow as this power of the run's tokens.
FRESH_PASSES = 4  # Further passes bring nothing new that a larger batch could average.
TOKENS_PER_SPARE_SHARD = 600  # of a step. With fewer, adding up one more gradient costs over 3%.


class Machine(Protocol):
    """What the rules ask about the machine, or the cluster."""

    @property
    def hardware(self) -> Hardware: ...

    def has_room(self, settings: Settings) -> bool:
        """Whether such a run fits in the free memory."""

    def step_seconds(self, settings: Settings) -> float:
        """Raises NoRoomError if such a run does not fit."""


def harmless_step_tokens(tokens: float, text: int) -> float:
    """The largest step that leaves a run of so many tokens enough steps."""
    return float(MEASURED_STEP * (min(tokens, FRESH_PASSES * text) / MEASURED_TOKENS) ** GROWTH)


def largest_batch(tokens: float, text: int, context: int) -> int:
    return int(harmless_step_tokens(tokens, text) / context)


def doubled(draft: Settings, tokens: float, text: int) -> Settings:
    """For a run without --time: the batch, doubled as often as its tokens allow, whatever the machine."""
    while 2 * draft.batch <= largest_batch(tokens, text, draft.context):
        draft = replace(draft, batch=2 * draft.batch)
    return draft


def ranks_of(draft: Settings, machine: Machine) -> int:
    return min(draft.ranks or machine.hardware.ranks, machine.hardware.ranks)


def sharded(draft: Settings, workers: int, machine: Machine) -> Settings:
    """With shards for so many `workers` on each rank, as far as the batch and the memory allow."""
    ranks = ranks_of(draft, machine)
    for shards in range(min(ranks * workers, draft.batch), 0, -1):
        shared = replace(draft, shards=shards, workers=min(draft.workers, -(-shards // ranks)))
        if machine.has_room(shared):
            break
    return with_spare_shards(shared, workers, machine) if shards == ranks * workers > ranks else shared


def with_spare_shards(draft: Settings, workers: int, machine: Machine) -> Settings:
    """A fast worker can take more than its share only if a shard is waiting. Equal ones must lose nothing."""
    ranks = ranks_of(draft, machine)
    for spare in range(-(-workers // 4), workers + 1):
        shards = ranks * (workers + spare)
        if shards > draft.batch or draft.step_tokens < TOKENS_PER_SPARE_SHARD * ranks * spare:
            break
        spread = replace(draft, shards=shards)
        if windows_in_turn(spread, draft.shards) <= windows_in_turn(draft, draft.shards):
            return spread if machine.has_room(spread) else draft
    return draft


def grown(draft: Settings, workers: int, machine: Machine, text: int, steps: float) -> Settings:
    """For a run with --time: sharded, and with a batch that feeds all workers if its tokens allow that.

    `steps` is the limit that the user gave, or infinity.
    """
    assert draft.time
    batch = round_up(draft.batch, ranks_of(draft, machine) * workers)
    while True:  # A smaller batch feeds fewer workers, which train fewer tokens, which allow a smaller batch.
        shared = sharded(replace(draft, batch=batch), workers, machine)
        tokens = min(steps, draft.time / machine.step_seconds(shared)) * shared.step_tokens
        batch = max(draft.batch, largest_batch(tokens, text, draft.context))
        if shared.batch <= batch:
            return shared
