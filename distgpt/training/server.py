"""The parameter server. It owns the weights and Adam's state, and decides; workers do its arithmetic."""

import math
from itertools import pairwise
from typing import Any, NamedTuple

from distgpt.inference.scoring import scoring_tasks
from distgpt.model.adam import BLOCK, State, Update
from distgpt.model.parameters import parameter_count
from distgpt.training.machine import usable_cpus
from distgpt.training.pool import Pool, Task
from distgpt.training.tasks import Tasks

BETA1 = 0.9
FEWEST_SHARED_OUT = 100_000  # With fewer parameters, compiled arithmetic is quicker than a message about it.


class Outcome(NamedTuple):
    loss: float
    norm: float  # of the mean gradient, before clipping
    updated: bool  # False if the step is skipped


class ParameterServer:
    def __init__(self, tasks: Tasks, pool: Pool) -> None:
        self.tasks, self.pool, self.settings = tasks, pool, tasks.settings
        self.current = 0
        parameters = parameter_count(tasks.shape)
        self.works_alone = parameters < FEWEST_SHARED_OUT and self.settings.engine == "compiled"
        blocks = -(-parameters // BLOCK)
        parts = 1 if self.works_alone else min(self.settings.workers, usable_cpus(), blocks)
        self.ranges = list(pairwise(min(parameters, blocks * i // parts * BLOCK) for i in range(parts + 1)))

    @property
    def state(self) -> State:
        """The last one committed. No task ever writes to it."""
        return self.tasks.buffers.states[self.current]

    def propose(self, step: int, rate: float, updates: int) -> Outcome:
        """Compute a step into the spare state. Nothing has changed until `commit`."""
        settings = self.settings
        # 1. Each shard's gradient, into its slot.
        shards = self.pool.run([("gradient", self.current, step, shard) for shard in range(settings.shards)])
        tokens = max(1, sum(count for _, count in shards))
        loss = sum(loss for loss, _ in shards) / tokens

        # 2. The slots' sum, and its norm.
        self._by_ranges("merge")
        norm = math.sqrt(sum(self.tasks.buffers.norms)) / tokens

        # 3. Decide: skip, or average and clip.
        if not math.isfinite(loss + norm):
            return Outcome(loss, norm, updated=False)
        scale = (settings.clip / norm if 0 < settings.clip < norm else 1) / tokens

        # 4. Adam.
        update = Update(scale, rate, settings.weight_decay, BETA1, settings.beta2, updates + 1)
        squares = self._by_ranges("update", self.current, tuple(update))
        return Outcome(loss, norm, updated=all(map(math.isfinite, squares)))

    def validate(self, outcome: Outcome | None = None) -> float:
        """The held-out loss of the weights: as they are, or as committing `outcome` would leave them."""
        state = self.current ^ bool(outcome and outcome.updated)
        ranges = scoring_tasks(self.tasks.engine, self.tasks.validation, self.tasks.shape)
        scores = self.pool.run([("score", state, *piece) for piece in ranges])
        return float(sum(loss for loss, _ in scores) / sum(count for _, count in scores))

    def commit(self, outcome: Outcome) -> None:
        self.current ^= outcome.updated

    def _by_ranges(self, name: str, *arguments: Any) -> list[Any]:
        tasks: list[Task] = [(name, *arguments, *part) for part in self.ranges]
        return [getattr(self.tasks, name)(*tasks[0][1:])] if self.works_alone else self.pool.run(tasks)
