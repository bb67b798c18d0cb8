"""The memory that the server and its workers share. Tensors live here, and never cross a pipe."""

import mmap
import os
from multiprocessing import reduction
from multiprocessing.sharedctypes import RawArray
from typing import Any

from distgpt.cluster.ranks import Place
from distgpt.model.matrix import Matrix, matrix
from distgpt.optim.adam import CHUNK, State
from distgpt.system import linux


class SharedBytes:
    """Zeroed memory without a name, so that no crash can leak it. A child gets it as a start argument."""

    def __init__(self, size: int) -> None:
        self._descriptor = linux.nameless_file(size)
        self._memory: Any = (
            RawArray("B", size) if self._descriptor is None else mmap.mmap(self._descriptor, size)
        )

    def view(self) -> memoryview:
        return memoryview(self._memory).cast("B")

    def __getstate__(self) -> tuple[Any, int]:
        handle = self._memory if self._descriptor is None else reduction.DupFd(self._descriptor)
        return handle, len(self._memory)

    def __setstate__(self, state: tuple[Any, int]) -> None:
        handle, size = state
        self._descriptor = handle.detach() if hasattr(handle, "detach") else None
        self._memory = handle if self._descriptor is None else mmap.mmap(self._descriptor, size)

    def close(self) -> None:
        """The memory itself goes with its last view."""
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


class Buffers:
    """Two states, the gradients' sum, a slot for each of this rank's shards, and the chunks' squared norms.

    An update reads one state and writes the other. So it does not write what it reads, and can run again.
    """

    def __init__(self, memory: SharedBytes, parameters: int, shards: int, place: Place) -> None:
        floats, step = memory.view().cast("f"), self._step(parameters)
        vectors = [floats[i * step : i * step + parameters] for i in range(7)]
        self.states = State(*vectors[:3]), State(*vectors[3:6])
        self.state_memory = floats[: 3 * step], floats[3 * step : 6 * step]
        self.total = vectors[6]
        self.slots = Matrix(floats[7 * step :], len(place.part(shards)), parameters, step, 1)
        # The rows that add up to the whole gradient. In a cluster that is one more, which the ranks sum into.
        rest = floats[(7 + self.slots.rows) * step :]
        self.terms = matrix(rest, 1, parameters) if place.ranks > 1 else self.slots
        self.norms = rest[step * (place.ranks > 1) :]

    @staticmethod
    def _step(parameters: int) -> int:
        """Whole pages and a bit, so that the same element of two vectors falls in different cache sets."""
        return -(-parameters // 1024) * 1024 + 144

    @classmethod
    def size(cls, parameters: int, shards: int, place: Place) -> int:
        vectors = 7 + len(place.part(shards)) + (place.ranks > 1)
        return 4 * (vectors * cls._step(parameters) + -(-parameters // CHUNK))
