"""The parameter server. It owns the weights and Adam's state, and decides; workers do its arithmetic.

In a cluster each rank is such a server. All hold all the weights, but each updates only its own range of
them, and only there is its Adam state current. All decide alike, because they decide from shared numbers.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from distgpt.cluster.ranks import Ranks
from distgpt.inference.scoring import Range, scoring_tasks, subset_tasks
from distgpt.model.adam import BLOCK, Decision, State
from distgpt.model.matrix import row
from distgpt.model.parameters import embedding_count, parameter_count
from distgpt.training.machine import usable_cpus
from distgpt.training.pool import Pool, Task
from distgpt.training.tasks import Tasks

FEWEST_SHARED_OUT = 100_000  # With fewer parameters, compiled arithmetic is quicker than a message about it.
TIMED_SHARE = 0.1  # of a validation, to estimate its length


class Outcome(NamedTuple):
    loss: float
    norm: float  # of the mean gradient, before clipping
    updated: bool  # False if the step is skipped


class ParameterServer:
    def __init__(self, tasks: Tasks, pool: Pool, ranks: Ranks) -> None:
        self.tasks, self.pool, self.ranks, self.settings = tasks, pool, ranks, tasks.settings
        self.current = 0  # which of the two states is committed
        self.clipped = True  # whether the last step was. It changes the speed, and never the result.
        parameters = parameter_count(tasks.shape)
        self.works_alone = parameters < FEWEST_SHARED_OUT and self.settings.engine == "compiled"
        own = ranks.place.owned(parameters)
        self.own, self.whole = self._cut(own.start, own.stop), self._cut(0, parameters)
        self.norms = tasks.buffers.norms[-(-own.start // BLOCK) : -(-own.stop // BLOCK)]
        self.validation = self._validation_tasks()

    def _validation_tasks(self) -> list[tuple[Range, ...]]:
        engine, text, shape = self.tasks.engine, self.tasks.validation, self.tasks.shape
        if 0 < self.settings.val_tokens < text.length:
            return subset_tasks(engine, text, shape, self.settings.val_tokens)
        return [(part,) for part in scoring_tasks(engine, text, shape)]

    def _cut(self, start: int, stop: int) -> list[tuple[int, int]]:
        """A range of whole blocks for each worker."""
        blocks = -(-(stop - start) // BLOCK)
        parts = 1 if self.works_alone else max(1, min(self.settings.workers, usable_cpus(), blocks))
        return list(pairwise(min(stop, start + blocks * i // parts * BLOCK) for i in range(parts + 1)))

    @property
    def state(self) -> State:
        """The last one committed. No task ever writes to it."""
        return self.tasks.buffers.states[self.current]

    def propose(self, step: int, cuts: int, rate: float, updates: int) -> Outcome:
        """Compute a step into the spare state. Nothing has changed until `commit`."""
        settings, ranks, state = self.settings, self.ranks, self.current
        # 1. Each shard's gradient, into its slot.
        gradients = [("gradient", state, step, cuts, shard) for shard in self.tasks.shards]
        shards = ranks.joined(self.pool.run(gradients))
        tokens = max(1, sum(count for _, count in shards))
        loss = sum(loss for loss, _ in shards) / tokens
        if self.tasks.buffers.inbox:
            self._exchange()

        # 2. Their sum, and its norm. Most steps need no clipping, so if the last one needed none, bet on
        #    that and update in the same pass over memory. A lost bet only wrote to the spare state.
        decision = self._decision(rate, updates + 1, 1 / tokens)
        bets = not self.clipped
        squares = self._on(self.own, *(("update", state, tuple(decision), False) if bets else ("merge",)))
        norm = math.sqrt(sum(ranks.share(sum(self.norms)))) / tokens

        # 3. Decide: skip, clip, or neither.
        if not math.isfinite(loss + norm):
            return Outcome(loss, norm, updated=False)
        self.clipped = 0 < settings.clip < norm
        if self.clipped:
            decision = decision._replace(scale=decision.scale * settings.clip / norm)

        # 4. Adam, unless the bet has done it.
        if self.clipped or not bets:
            squares = self._on(self.own, "update", state, tuple(decision), not bets)
        ranks.publish(self.tasks.buffers.states[1 - state].weights)
        return Outcome(loss, norm, updated=all(ranks.share(all(map(math.isfinite, squares)))))

    def _exchange(self) -> None:
        """Add up this rank's slots, and send each range to its owner. The inbox then stands for them."""
        buffers = self.tasks.buffers
        gradient = row(buffers.slots, 0) if buffers.slots.rows else None
        if buffers.slots.rows > 1:
            self._on(self.whole, "merge_slots")
            gradient = buffers.total
        self.ranks.exchange(gradient, buffers.inbox)

    def _decision(self, rate: float, number: int, scale: float) -> Decision:
        settings = self.settings
        embeddings = embedding_count(self.tasks.shape), rate * settings.embedding_rate
        return Decision(
            scale, rate, settings.weight_decay, settings.beta1, settings.beta2, number, *embeddings
        )

    def validate(self, outcome: Outcome | None = None) -> float:
        """The held-out loss of the weights: as they are, or as committing `outcome` would leave them."""
        scores = self._score(self.current ^ bool(outcome and outcome.updated), self.validation)
        return float(sum(loss for loss, _ in scores) / sum(count for _, count in scores))

    def estimate_validation_seconds(self, now: Callable[[], float]) -> float:
        """Times about a tenth of a validation, on as many workers as a whole one would use."""
        context, workers, parts = self.settings.context, self.settings.shards, []
        for task in self.validation:
            start, stop = task[0]
            length = math.ceil(TIMED_SHARE * _tokens([task]) / context) * context
            parts.append(((start, min(stop, start + length)),))
        whole = _tokens(self.validation)
        spacing = min(round(_tokens(parts) / whole / TIMED_SHARE), len(parts) // workers)
        parts = parts[:: max(1, spacing)]
        self._score(self.current, [((0, 1),)] * workers)  # A worker's first scoring also makes its workspace.
        began = now()
        self._score(self.current, parts)
        return (now() - began) * whole / _tokens(parts)

    def _score(self, state: int, tasks: Sequence[tuple[Range, ...]]) -> list[tuple[float, int]]:
        ours = [("score", state, *tasks[i]) for i in self.ranks.place.part(len(tasks))]
        return self.ranks.joined(self.pool.run(ours))

    def commit(self, outcome: Outcome) -> None:
        self.current ^= outcome.updated

    def _on(self, ranges: list[tuple[int, int]], name: str, *arguments: Any) -> list[Any]:
        tasks: list[Task] = [(name, *arguments, *part) for part in ranges]
        return [getattr(self.tasks, name)(*tasks[0][1:])] if self.works_alone else self.pool.run(tasks)


def _tokens(tasks: Sequence[tuple[Range, ...]]) -> int:
    return sum(stop - start for task in tasks for start, stop in task)
