"""The parameter server. It owns the weights and Adam's state, and decides; workers do its arithmetic.

In a cluster each rank is such a server. All get the same sum of the gradients and take the same step of Adam
with it, so only gradients cross the network. All decide alike, because they decide from shared numbers.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from distgpt.cluster.all_reduce import AllReduce
from distgpt.cluster.balance import Balance
from distgpt.cluster.ranks import Ranks
from distgpt.cluster.tiles import Codec
from distgpt.model.parameters import embedding_count
from distgpt.optim.adam import Hyperparameters, State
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
    run_here,
)

MIN_SHARED_OUT = 100_000  # With fewer parameters, compiled arithmetic is quicker than a message about it.
PART_PARAMETERS = 128 * 1024  # A worker gets several parts if they are this large, so a slow one takes fewer.
MAX_PARTS_EACH = 6
TIMED_SHARE = 0.1  # of a validation, to estimate its length


class Outcome(NamedTuple):
    loss: float  # in nats a character, though the gradient is that of the mean over tokens
    norm: float  # of the mean gradient, before clipping
    updated: bool  # False if the step is skipped


class ParameterServer:
    def __init__(self, context: TaskContext, pool: Pool, ranks: Ranks) -> None:
        self.context, self.pool, self.ranks, self.settings = context, pool, ranks, context.settings
        settings, buffers, place = context.settings, context.buffers, context.job.place
        self.current = 0  # which of the two states is committed
        self.clipped = True  # whether the last step was. It changes the speed, and never the result.
        self.embeddings = embedding_count(context.shape)
        if settings.fast_head:  # The head follows the embeddings in the buffer.
            self.embeddings += context.shape.width * context.shape.vocabulary

        self.updates_in_server = context.parameters < MIN_SHARED_OUT and settings.engine == "compiled"
        cpus = 1 if self.updates_in_server else min(settings.workers, usable_cpus())
        each = min(MAX_PARTS_EACH, context.parameters // PART_PARAMETERS // cpus) if cpus > 1 else 1
        self.parts = cpus * max(1, each) if context.shards else 0  # of a pass over the parameters

        self.balance = Balance(place, settings, ranks.all_gather(min(settings.workers, len(context.shards))))
        self.all_reduce = None
        if place.ranks > 1 and context.shards:
            codec = Codec(context.engine, settings, buffers.terms.data, buffers.slots)
            self.all_reduce = AllReduce(ranks, place, context.shape, codec, cpus)

    @property
    def state(self) -> State:
        """The last one committed. No task ever writes to it."""
        return self.context.buffers.states[self.current]

    def propose(self, step: int, context_divisor: int, lr: float, updates: int) -> Outcome:
        """Compute a step into the spare state. Nothing has changed until `commit`."""
        settings, ranks, state, parts = self.settings, self.ranks, self.current, self.parts

        # 1. Each shard's gradient, into its slot. All of them read the weights that are packed here.
        if self.context.packed_weights[state].copies:
            self._run(PackWeights(state, parts))
        shards = self._gradients(ComputeGradient(state, step, context_divisor, self.balance.windows))
        summed_loss, tokens, characters = map(sum, zip(*shards, strict=True))
        loss, tokens = summed_loss / max(1, characters), max(1, tokens)

        # 2. Their sum, and its norm. If the last step needed no clipping, this one probably needs none, so
        #    update speculatively in the same pass over memory. A wrong guess only writes to the spare state.
        adam = self._hyperparameters(lr, updates + 1, 1 / tokens)
        if speculates := not self.clipped:
            squares = self._run(Update(state, adam, False, parts))
        else:
            self._run(SumGradients(parts))
        norm = math.sqrt(ranks.all_gather(sum(self.context.buffers.norms))[0]) / tokens

        # 3. Skip the step, clip the gradient, or neither.
        if not math.isfinite(loss + norm):
            return Outcome(loss, norm, updated=False)
        self.clipped = 0 < settings.clip < norm
        if self.clipped:
            adam = adam._replace(gradient_scale=adam.gradient_scale * settings.clip / norm)

        # 4. Adam, unless the speculative update stands.
        if self.clipped or not speculates:
            squares = self._run(Update(state, adam, not speculates, parts))
        return Outcome(loss, norm, updated=all(ranks.all_gather(all(map(math.isfinite, squares)))))

    def _gradients(self, task: ComputeGradient) -> list[list[float]]:
        """Returns the totals of all ranks' shards. In a cluster, it also adds up their gradients."""
        if self.context.job.place.ranks > 1:
            self.ranks.barrier()  # No tensor may be sent to a rank that has failed.
        began = self.pool.clock.now()
        if self.all_reduce:
            with self.all_reduce.during(task.step):
                totals = self.pool.run(task, self.context.shards, self.all_reduce.advance)
                seconds = self.pool.clock.now() - began
        else:
            totals, seconds = self.pool.run(task, self.context.shards), 0.0
        ours: list[float] = [sum(column) for column in zip(*totals, strict=True)]
        everyone = self.ranks.all_gather((ours, seconds))
        self.balance.observe([seconds for _, seconds in everyone])
        return [totals for totals, _ in everyone if totals]

    def _hyperparameters(self, lr: float, step_count: int, gradient_scale: float) -> Hyperparameters:
        settings = self.settings
        return Hyperparameters(
            gradient_scale, lr, settings.weight_decay, settings.beta1, settings.beta2, step_count,
            self.embeddings, lr * settings.embedding_rate, settings.embedding_decay,
        )  # fmt: skip

    def validate(self, outcome: Outcome | None = None) -> float:
        """The held-out loss of the weights: as they are, or as committing `outcome` would leave them."""
        state = self.current ^ bool(outcome and outcome.updated)
        scores = self._score(Score(state), range(len(self.context.validation_parts)))
        return sum(loss for loss, *_ in scores) / sum(characters for _, characters, _ in scores)

    def estimate_validation_seconds(self, now: Callable[[], float]) -> float:
        """Times about a tenth of a validation, on as many workers as a whole one would use."""
        timed, parts = Score(self.current, TIMED_SHARE), range(len(self.context.validation_parts))

        def tokens(task: Score, parts: range) -> int:
            return sum(stop - start for part in parts for start, stop in task.ranges(self.context, part))

        whole = tokens(Score(self.current), parts)
        spacing = min(round(tokens(timed, parts) / whole / TIMED_SHARE), len(parts) // self.settings.shards)
        parts = parts[:: max(1, spacing)]
        self._score(Score(self.current, 0), parts)  # A worker's first scoring also makes its workspace.
        began = now()
        self._score(timed, parts)
        return (now() - began) * whole / tokens(timed, parts)

    def _score(self, task: Score, parts: range) -> list[list[float]]:
        ours = self.context.job.place.part(len(parts))
        return self.ranks.joined(self.pool.run(task, parts[ours.start : ours.stop]))

    def commit(self, outcome: Outcome) -> None:
        self.current ^= outcome.updated

    def _run(self, task: Task) -> list[float]:
        """A pass over the parameters. Returns each part's first total."""
        if self.updates_in_server:
            return [run_here(task, self.context, part)[0] for part in range(self.parts)]
        return [totals[0] for totals in self.pool.run(task, range(self.parts))]
