"""A job: all that a worker needs, and the memory that it takes."""

from collections.abc import Callable
from dataclasses import dataclass

from distgpt.cluster.ranks import ALONE, Place
from distgpt.data.corpus import Corpus
from distgpt.engine.engines import Engine
from distgpt.inference.scoring import scoring_capacity
from distgpt.model.activations import Capacity, workspace_size
from distgpt.model.parameters import Shape, parameter_count
from distgpt.runs.checkpoint import FORMAT
from distgpt.settings import Settings
from distgpt.system.machine import require_memory
from distgpt.training.shared import Buffers

# A shard's gradient accumulates over microbatches, so a large batch needs no more memory.
MAX_MICROBATCH_ROWS = 512
MIN_MICROBATCH_WORK = 1 << 23  # rows x layers x width^2, about a millisecond's. Less is not worth a call.
MAX_KEPT_PROBABILITIES = 32 << 20  # Beyond so many attention probabilities, backward computes them again.
PROCESS_BYTES = 60 << 20

Sampler = Callable[[int, int, int], int]
"""(step, the window's index in its batch, tokens in the training stream) -> where the window starts"""


@dataclass(frozen=True)
class Job:
    """All that a worker needs. cloudpickle carries it, so the sampler may be a lambda or a closure."""

    settings: Settings
    corpus: Corpus
    engine: Engine
    sampler: Sampler | None
    place: Place
    first_format: int = FORMAT  # as in `Description`

    @property
    def shape(self) -> Shape:
        return self.settings.shape(len(self.corpus.vocabulary))


def microbatch_windows(settings: Settings) -> int:
    """It orders a sum, so it depends on the settings alone and not on the workers."""
    largest_shard = -(-settings.batch // settings.shards)
    # Fewer rows keep the activations in cache, and more of them share each pass over the weights.
    rows = max(4 * settings.width // 3, MIN_MICROBATCH_WORK // (settings.layers * settings.width**2))
    most = settings.microbatch or max(1, min(rows, MAX_MICROBATCH_ROWS) // settings.context)
    microbatches = -(-largest_shard // most)
    return -(-largest_shard // microbatches)


def windows_in_turn(settings: Settings, cores: int) -> int:
    """The most windows of a step that one of so many equal cores computes, when shards take turns on them."""
    microbatch, (each, larger) = microbatch_windows(settings), divmod(settings.batch, settings.shards)
    turns = larger * -(-(each + 1) // microbatch) + (settings.shards - larger) * -(-each // microbatch)
    largest_shard = each + bool(larger)
    return max(
        largest_shard, min(-(-turns // cores) * microbatch, -(-settings.shards // cores) * largest_shard)
    )


def place_in(cluster: Place, settings: Settings) -> Place:
    """Among the ranks that train."""
    return cluster._replace(ranks=min(cluster.ranks, settings.ranks or cluster.ranks, settings.shards))


def training_capacity(settings: Settings) -> Capacity:
    rows = microbatch_windows(settings) * settings.context
    probabilities = settings.layers * settings.heads * rows * settings.context
    return Capacity(rows, keeps_blocks=True, keeps_probabilities=probabilities <= MAX_KEPT_PROBABILITIES)


def memory_needed(settings: Settings, shape: Shape, place: Place = ALONE) -> int:
    """In bytes, for the server and all its workers."""
    busy = min(settings.workers, len(place.part(settings.shards)))
    training = busy * workspace_size(shape, training_capacity(settings))
    scoring = settings.workers * workspace_size(shape, scoring_capacity(shape))
    shared = Buffers.size(parameter_count(shape), settings.shards, place)
    return shared + 4 * (training + scoring) + (settings.workers + 1) * PROCESS_BYTES


def require_room(settings: Settings, shape: Shape, place: Place) -> None:
    cure = "Lower --width, --layers, --context, --workers or --shards."
    require_memory(memory_needed(settings, shape, place), cure)
