"""How long a step would take on this machine or cluster, found by timing a little of one."""

import math
import time
from collections.abc import Callable
from contextlib import closing
from copy import replace
from statistics import harmonic_mean
from typing import NamedTuple

from distgpt.cluster.agreement import Hardware
from distgpt.cluster.ranks import ALONE, Place
from distgpt.cluster.tiles import tiles_of
from distgpt.data.corpus import Corpus
from distgpt.engine.engines import load_engine
from distgpt.errors import Logger
from distgpt.model.parameters import parameter_count
from distgpt.optim.adam import Hyperparameters
from distgpt.optim.schedule import Progress, context_divisor_at, validation_steps
from distgpt.settings import Settings
from distgpt.system.machine import free_memory
from distgpt.training.job import (
    Job,
    memory_needed,
    microbatch_windows,
    place_in,
    require_room,
    windows_in_turn,
)
from distgpt.training.shared import Buffers, SharedBytes
from distgpt.training.tasks import ComputeGradient, PackWeights, TaskContext, Update, run_here

SERVER_SECONDS, WORKER_SECONDS = 3e-4, 1e-5  # that the server spends on a step, and more for each worker
CONTENTION_FACTOR = 1.1  # Workers wait for the slowest, and share the caches.
MEMORY_CORES = 16  # So many cores use up the memory's bandwidth. This is assumed, not measured.
UNCACHED_FACTOR = 1.1  # of a gradient's time, with a --microbatch that is larger than suits the cache
BACKWARD_SHARE = 0.6  # of a gradient's time
CODEC_UPDATES = 2  # Compressing and decompressing a gradient takes as long as so many updates.
LATENCIES = 8  # that a step waits for
TRIES, ENOUGH_SECONDS = 4, 0.2
MEMORY_MARGIN = 1.1  # Less memory may be free at the start of a run than when it was chosen.


class Timing(NamedTuple):
    """In seconds, on one core."""

    window: float  # one window's gradient
    update: float  # from one shard
    packing: float


class Stopwatch:
    """Times one microbatch's gradient and one update in this process, and shares them out among the cores.

    In a cluster it takes every rank's cores to be like this one, and adds the time on the measured network.
    """

    def __init__(self, corpus: Corpus, hardware: Hardware, log: Logger) -> None:
        self.corpus, self.hardware, self.log = corpus, hardware, log
        self._known: dict[object, Timing] = {}

    def has_room(self, settings: Settings) -> bool:
        needed = memory_needed(settings, settings.shape(len(self.corpus.vocabulary)), self._place(settings))
        return MEMORY_MARGIN * needed <= free_memory()

    def step_seconds(self, settings: Settings) -> float:
        """On average over a run. Raises NoRoomError if there could be no such run."""
        place, cores, timing = self._place(settings), self._cores(settings), self._timed(settings)
        shards = len(place.part(settings.shards))
        is_uncached = microbatch_windows(settings) > microbatch_windows(replace(settings, microbatch=0))
        window = timing.window * (UNCACHED_FACTOR if is_uncached else 1)
        gradient = window * windows_in_turn(settings, place.ranks * cores)
        updates = (shards + 6) / 7 + CODEC_UPDATES * (
            place.ranks > 1
        )  # It reads each shard, and six vectors.
        passes = (timing.packing + updates * timing.update) / min(cores, MEMORY_CORES)
        server = SERVER_SECONDS + WORKER_SECONDS * min(shards, settings.workers)
        backward = BACKWARD_SHARE * window * microbatch_windows(settings)
        return CONTENTION_FACTOR * (gradient + passes) + server + self._network_seconds(settings, backward)

    def _network_seconds(self, settings: Settings, backward: float) -> float:
        """What is left of an all-reduce after the last backward pass, which takes `backward` seconds."""
        ranks, network = self._place(settings).ranks, self.hardware.network
        if ranks == 1:
            return 0.0
        shape = settings.shape(len(self.corpus.vocabulary))
        byte = 2 * (ranks - 1) / ranks / network.bytes_per_second  # A rank sends parts, and then its sums.
        clock = 0.0
        for tile in tiles_of(shape):
            ready = backward * min(1, tile.stage / (shape.layers + 1))
            clock = max(clock, ready) + byte * tile.message_bytes(settings.wire_bits)
        return clock - backward + LATENCIES * network.latency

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
        return windows * self._timed(settings).window / self._cores(settings) / self._place(settings).ranks

    def _place(self, settings: Settings) -> Place:
        return place_in(Place(0, self.hardware.ranks), settings)

    def _cores(self, settings: Settings) -> int:
        """Of one rank."""
        return min(settings.workers, self.hardware.cores)

    def _timed(self, settings: Settings) -> Timing:
        shape = settings.shape(len(self.corpus.vocabulary))
        key = shape, settings.first_context, settings.negatives
        if key not in self._known:
            require_room(settings, shape, self._place(settings))
            self._known[key] = self._measure(replace(settings, microbatch=0))
        return self._known[key]

    def _measure(self, settings: Settings) -> Timing:
        engine, windows = load_engine(settings.engine, self.log), microbatch_windows(settings)
        precision = engine.resolve_precision(settings.precision, settings.width)
        microbatch = replace(settings, batch=windows, shards=1, precision=precision, steps=100, time=None)
        job = Job(microbatch, self.corpus, engine, None, ALONE)
        context_divisor = round(
            harmonic_mean([context_divisor_at(microbatch, Progress(), step, 0) for step in range(1, 101)])
        )
        with closing(SharedBytes(Buffers.size(parameter_count(job.shape), 1, ALONE))) as memory:
            context, adam = TaskContext(job, memory), Hyperparameters(1, 0, 0, 0, 0, 1, 0, 0)
            packing = _fastest(lambda: run_here(PackWeights(0, 1), context))
            gradient = _fastest(
                lambda: run_here(ComputeGradient(0, 1, context_divisor, range(windows)), context)
            )
            update = _fastest(lambda: run_here(Update(0, adam, False, 1), context))
            return Timing(gradient / windows, update, packing)


def _fastest(task: Callable[[], object]) -> float:
    """The fastest of at least two tries: other programs only slow one down, and the first has page faults."""
    tries: list[float] = []
    while len(tries) < 2 or (len(tries) < TRIES and sum(tries) < ENOUGH_SECONDS):
        began = time.perf_counter()
        task()
        tries.append(time.perf_counter() - began)
    return min(tries)
