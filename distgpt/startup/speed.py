"""How long a step would take on this machine, found by timing a little of one."""

import math
import time
from collections.abc import Callable
from contextlib import closing
from copy import replace
from statistics import harmonic_mean

from distgpt.cluster.ranks import ALONE, Place
from distgpt.data.corpus import Corpus
from distgpt.engine.engines import load_engine
from distgpt.errors import Logger
from distgpt.model.parameters import parameter_count
from distgpt.optim.adam import Hyperparameters
from distgpt.optim.schedule import Progress, context_divisor_at, validation_steps
from distgpt.settings import Settings
from distgpt.system.machine import free_memory, usable_cores
from distgpt.training.job import Job, memory_needed, microbatch_windows, require_room
from distgpt.training.shared import Buffers, SharedBytes
from distgpt.training.tasks import ComputeGradient, PackWeights, TaskContext, Update

MESSAGE_SECONDS = 1e-4  # that the server spends on each task
CONTENTION_FACTOR = 1.1  # Workers wait for the slowest, and share the caches.
TRIES, ENOUGH_SECONDS = 4, 0.2
MEMORY_MARGIN = 1.1  # Less memory may be free at the start of a run than when it was chosen.


class Stopwatch:
    """Times one microbatch's gradient and one update in this process, and shares them out among the cores.

    In a cluster it takes every rank to be like this one, and the network to cost nothing.
    """

    def __init__(self, corpus: Corpus, place: Place, log: Logger) -> None:
        self.corpus, self.place, self.log = corpus, place, log
        self._known: dict[object, tuple[float, float, float]] = {}
        self.ranks, self.cores = place.ranks, place.ranks * usable_cores()

    def has_room(self, settings: Settings) -> bool:
        needed = memory_needed(settings, settings.shape(len(self.corpus.vocabulary)), self.place)
        return MEMORY_MARGIN * needed <= free_memory()

    def step_seconds(self, settings: Settings) -> float:
        """On average over a run. Raises NoRoomError if there could be no such run."""
        shards, cores = self._shards_and_cores(settings)
        window, update, packing = self._timed(settings)
        gradient = window * math.ceil(settings.batch / settings.shards) * math.ceil(shards / cores)
        update *= (shards + 6) / 7 / cores / self.place.ranks  # It reads each shard, and six other vectors.
        return CONTENTION_FACTOR * (packing / cores + gradient + update) + MESSAGE_SECONDS * (shards + cores)

    def seconds_left(self, settings: Settings, progress: Progress) -> float:
        """Of training, validations included."""
        by_steps = math.inf
        if settings.steps:
            steps = settings.steps - progress.step
            validations = 1 + (steps // settings.eval_every if settings.eval_every else 0)
            by_steps = steps * self.step_seconds(settings) + validations * self._validation_seconds(settings)
        return 0 if progress.finished else min(by_steps, (settings.time or math.inf) - progress.seconds)

    def _validation_seconds(self, settings: Settings) -> float:
        windows = settings.batch * validation_steps(settings, self.corpus.validation.length)
        return windows * self._timed(settings)[0] / self._shards_and_cores(settings)[1] / self.place.ranks

    def _shards_and_cores(self, settings: Settings) -> tuple[int, int]:
        """Of this rank."""
        return len(self.place.part(settings.shards)), min(settings.workers, usable_cores())

    def _timed(self, settings: Settings) -> tuple[float, float, float]:
        shape = settings.shape(len(self.corpus.vocabulary))
        key = shape, settings.first_context
        if key not in self._known:
            require_room(settings, shape, self.place)
            self._known[key] = self._measure(settings)
        return self._known[key]

    def _measure(self, settings: Settings) -> tuple[float, float, float]:
        """The seconds for one window's gradient, for the update from one shard, and for packing."""
        engine, windows = load_engine(settings.engine, self.log), microbatch_windows(settings)
        precision = engine.resolve_precision(settings.precision, settings.width)
        microbatch = replace(settings, batch=windows, shards=1, precision=precision, steps=100, time=None)
        job = Job(microbatch, self.corpus, engine, None, ALONE)
        parameters = parameter_count(job.shape)
        context_divisor = round(
            harmonic_mean([context_divisor_at(microbatch, Progress(), step, 0) for step in range(1, 101)])
        )
        with closing(SharedBytes(Buffers.size(parameters, 1, ALONE))) as memory:
            context, adam = TaskContext(job, memory), Hyperparameters(1, 0, 0, 0, 0, 1, 0, 0)
            packing = _fastest(lambda: PackWeights(0, 0, 1).run(context))
            gradient = _fastest(lambda: ComputeGradient(0, 1, context_divisor, 0).run(context))
            update = _fastest(lambda: Update(0, adam, False, 0, parameters).run(context))
            return gradient / windows, update, packing


def _fastest(task: Callable[[], object]) -> float:
    """The fastest of at least two tries: other programs only slow one down, and the first has page faults."""
    tries: list[float] = []
    while len(tries) < 2 or (len(tries) < TRIES and sum(tries) < ENOUGH_SECONDS):
        began = time.perf_counter()
        task()
        tries.append(time.perf_counter() - began)
    return min(tries)
