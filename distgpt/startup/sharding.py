"""The batch and its shards. The batch follows the amount of training, and the workers share what it has."""

from copy import replace
from typing import Protocol

from distgpt.settings import Settings
from distgpt.startup.sizes import round_up

MEASURED_TOKENS, MEASURED_STEP = 4e6, 1024  # A run of so many tokens ends worse with any larger step.
GROWTH = 0.75  # The step may grow as this power of the run's tokens.
FRESH_PASSES = 4  # Further passes bring nothing new that a larger batch could average.
TOLERATED_SLOWDOWN = 1.01  # of a timed run, from having more workers than cores


class Machine(Protocol):
    """What the rules ask about the machine, or the cluster."""

    @property
    def ranks(self) -> int: ...

    @property
    def cores(self) -> int:
        """Of all ranks together."""

    def has_room(self, settings: Settings) -> bool:
        """Whether such a run fits in the free memory."""

    def step_seconds(self, settings: Settings) -> float:
        """Raises NoRoomError if such a run does not fit."""


def largest_batch(tokens: float, text: int, context: int) -> int:
    """The most windows a step that leave a run of so many tokens enough steps."""
    fresh = min(tokens, FRESH_PASSES * text)
    return int(MEASURED_STEP * (fresh / MEASURED_TOKENS) ** GROWTH / context)


def doubled(draft: Settings, tokens: float, text: int) -> Settings:
    """For a run without --time: the batch, doubled as often as its tokens allow, whatever the machine."""
    while 2 * draft.batch <= largest_batch(tokens, text, draft.context):
        draft = replace(draft, batch=2 * draft.batch)
    return draft


def sharded(draft: Settings, workers: int, machine: Machine) -> Settings:
    """With a shard for each of the `workers` of all ranks, as far as the batch and the memory allow."""
    for shards in range(min(workers, draft.batch), 0, -1):
        started = min(draft.workers, -(-shards // machine.ranks))
        shared = replace(draft, shards=shards, workers=started)
        if machine.has_room(shared):
            break
    return shared


def grown(draft: Settings, workers: int, machine: Machine, text: int, steps: float) -> Settings:
    """For a run with --time: sharded, and with a batch that feeds all workers if its tokens allow that.

    `steps` is the limit that the user gave, or infinity.
    """
    assert draft.time
    batch = round_up(draft.batch, workers)
    while True:  # A smaller batch feeds fewer workers, which train fewer tokens, which allow a smaller batch.
        shared = sharded(replace(draft, batch=batch), workers, machine)
        tokens = min(steps, draft.time / machine.step_seconds(shared)) * shared.step_tokens
        batch = max(draft.batch, largest_batch(tokens, text, draft.context))
        if shared.batch <= batch:
            break
    if shared.shards > machine.cores:
        uncrowded = sharded(replace(draft, batch=shared.batch), machine.cores, machine)
        if machine.step_seconds(shared) > TOLERATED_SLOWDOWN * machine.step_seconds(uncrowded):
            return grown(draft, machine.cores, machine, text, steps)
    return shared
