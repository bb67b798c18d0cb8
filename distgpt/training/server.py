"""The parameter server. It owns the weights and Adam's state, and decides; workers do its arithmetic.

In a cluster each rank is such a server. All hold all the weights, but each updates only its own range of
them, and only there is its Adam state current. All decide alike, because they decide from shared numbers.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from distgpt.cluster.ranks import Ranks
from distgpt.inference.scoring import Range, scoring_tasks, subset_tasks
from distgpt.model.matrix import row
from distgpt.model.parameters import embedding_count, parameter_count
from distgpt.optim.adam import CHUNK, Hyperparameters, State
from distgpt.system.machine import usable_cpus
from distgpt.training.pool import Pool
from distgpt.training.tasks import (
    ComputeGradient,
    PackWeights,
    Score,
    SumGradients,
    Task,
    TaskContext,
    Update,
)

MIN_SHARED_OUT = 100_000  # With fewer parameters, compiled arithmetic is quicker than a message about it.
TIMED_SHARE = 0.1  # of a validation, to estimate its length


class Outcome(NamedTuple):
    loss: float  # in nats a character, though the gradient is that of the mean over tokens
    norm: float  # of the mean gradient, before clipping
    updated: bool  # False if the step is skipped


class ParameterServer:
    def __init__(self, context: TaskContext, pool: Pool, ranks: Ranks) -> None:
        self.context, self.pool, self.ranks, self.settings = context, pool, ranks, context.settings
        self.current = 0  # which of the two states is committed
        self.clipped = True  # whether the last step was. It changes the speed, and never the result.
        parameters = parameter_count(context.shape)
        self.embeddings = embedding_count(context.shape)
        if self.settings.fast_head:  # The head follows the embeddings in the buffer.
            self.embeddings += context.shape.width * context.shape.vocabulary
        self.updates_in_server = parameters < MIN_SHARED_OUT and self.settings.engine == "compiled"
        own = ranks.place.owned(parameters)
        self.own, self.whole = self._ranges(own.start, own.stop), self._ranges(0, parameters)
        self.norms = context.buffers.norms[-(-own.start // CHUNK) : -(-own.stop // CHUNK)]
        self.validation = self._validation_tasks()

    def _validation_tasks(self) -> list[tuple[Range, ...]]:
        engine, text, shape = self.context.engine, self.context.validation, self.context.shape
        if 0 < self.settings.val_tokens < text.length:
            return subset_tasks(engine, text, shape, self.settings.val_tokens)
        return [(part,) for part in scoring_tasks(engine, text, shape)]

    def _ranges(self, start: int, stop: int) -> list[tuple[int, int]]:
        """A range of whole chunks for each worker."""
        chunks = -(-(stop - start) // CHUNK)
        parts = 1 if self.updates_in_server else max(1, min(self.settings.workers, usable_cpus(), chunks))
        return list(pairwise(min(stop, start + chunks * i // parts * CHUNK) for i in range(parts + 1)))

    @property
    def state(self) -> State:
        """The last one committed. No task ever writes to it."""
        return self.context.buffers.states[self.current]

    def propose(self, step: int, context_divisor: int, lr: float, updates: int) -> Outcome:
        """Compute a step into the spare state. Nothing has changed until `commit`."""
        settings, ranks, state = self.settings, self.ranks, self.current

        # 1. Each shard's gradient, into its slot. All of them read the weights that are packed here.
        if self.context.packed_weights[state].copies and self.context.shards:
            self._run([PackWeights(state, part, len(self.whole)) for part in range(len(self.whole))])
        gradients = [ComputeGradient(state, step, context_divisor, shard) for shard in self.context.shards]
        shards = ranks.joined(self.pool.run(gradients))
        tokens = max(1, sum(count for _, count, _ in shards))
        loss = sum(loss for loss, _, _ in shards) / max(1, sum(characters for _, _, characters in shards))
        if self.context.buffers.inbox:
            self._reduce_scatter()

        # 2. Their sum, and its norm. If the last step needed no clipping, this one probably needs none, so
        #    update speculatively in the same pass over memory. A wrong guess only writes to the spare state.
        adam = self._hyperparameters(lr, updates + 1, 1 / tokens)
        if speculates := not self.clipped:
            squares = self._run([Update(state, adam, False, *part) for part in self.own])
        else:
            self._run([SumGradients(False, *part) for part in self.own])
        norm = math.sqrt(sum(ranks.all_gather(sum(self.norms)))) / tokens

        # 3. Skip the step, clip the gradient, or neither.
        if not math.isfinite(loss + norm):
            return Outcome(loss, norm, updated=False)
        self.clipped = 0 < settings.clip < norm
        if self.clipped:
            adam = adam._replace(gradient_scale=adam.gradient_scale * settings.clip / norm)

        # 4. Adam, unless the speculative update stands.
        if self.clipped or not speculates:
            squares = self._run([Update(state, adam, not speculates, *part) for part in self.own])
        ranks.publish(self.context.buffers.states[1 - state].weights)
        return Outcome(loss, norm, updated=all(ranks.all_gather(all(map(math.isfinite, squares)))))

    def _reduce_scatter(self) -> None:
        """Add up this rank's slots, and send each range of the sum to the inbox of the rank that owns it."""
        buffers = self.context.buffers
        gradient = row(buffers.slots, 0) if buffers.slots.rows else None
        if buffers.slots.rows > 1:
            self._run([SumGradients(True, *part) for part in self.whole])
            gradient = buffers.total
        self.ranks.exchange(gradient, buffers.inbox)

    def _hyperparameters(self, lr: float, step_count: int, gradient_scale: float) -> Hyperparameters:
        settings = self.settings
        return Hyperparameters(
            gradient_scale, lr, settings.weight_decay, settings.beta1, settings.beta2, step_count,
            self.embeddings, lr * settings.embedding_rate,
        )  # fmt: skip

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
        ours = [Score(state, tasks[i]) for i in self.ranks.place.part(len(tasks))]
        return self.ranks.joined(self.pool.run(ours))

    def commit(self, outcome: Outcome) -> None:
        self.current ^= outcome.updated

    def _run[Result](self, tasks: Sequence[Task[Result]]) -> list[Result]:
        return [task.run(self.context) for task in tasks] if self.updates_in_server else self.pool.run(tasks)


def _tokens(tasks: Sequence[tuple[Range, ...]]) -> int:
    return sum(stop - start for task in tasks for start, stop in task)
