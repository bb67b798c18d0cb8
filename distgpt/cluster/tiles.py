"""The gradient as it crosses the network: cut into tiles, each of which is one compressed message."""

from array import array
from typing import NamedTuple

from distgpt.engine.engines import Engine
from distgpt.model.gpt import final_stage
from distgpt.model.matrix import Floats, Matrix
from distgpt.model.parameters import Shape, each_parameter
from distgpt.model.rng import FOR_WIRE, fold_in
from distgpt.optim.compression import (
    Compressed,
    compress,
    decompress,
    dither_values,
    lanes_in_row,
    sum_matrices,
)
from distgpt.settings import Settings

MAX_COLUMNS = 512
MAX_NUMBERS = 128 * 1024  # so that a tile stays in the second-level cache


class Tile(NamedTuple):
    """A part of one matrix."""

    stage: int  # of the backward pass, after which it is final
    start: int  # in the flat buffer
    rows: int
    cols: int
    row_stride: int

    def within(self, flat: Floats) -> Matrix:
        return Matrix(flat[self.start :], self.rows, self.cols, self.row_stride, 1)

    def message_bytes(self, bits: int, rows: int | None = None) -> int:
        """At most, or if only so many rows are not zero."""
        rows = self.rows if rows is None else rows
        return 4 * (self.rows + self.cols) + 2 * rows * lanes_in_row(self.cols, bits)


def tiles_of(shape: Shape) -> list[Tile]:
    """In the order in which the backward pass finishes them."""
    tiles, start = [], 0
    for name, parameter in each_parameter(shape):
        rows, cols = parameter.size(shape)
        if rows * cols:
            width = _even_part(cols, MAX_COLUMNS)
            height = _even_part(rows, MAX_NUMBERS // width)
            tiles += [
                Tile(
                    final_stage(name, shape),
                    start + i * cols + j,
                    min(height, rows - i),
                    min(width, cols - j),
                    cols,
                )
                for i in range(0, rows, height)
                for j in range(0, cols, width)
            ]
        start += rows * cols
    return sorted(tiles)


def _even_part(total: int, most: int) -> int:
    return -(-total // -(-total // most))


class Message:
    """Room for one compressed tile."""

    def __init__(self, tile: Tile, bits: int) -> None:
        self.room = memoryview(bytearray(tile.message_bytes(bits)))
        self.header = 4 * (tile.rows + tile.cols)
        scales = self.room[: self.header].cast("f")
        self.compressed = Compressed(
            bits, scales[: tile.cols], scales[tile.cols :], self.room[self.header :].cast("H")
        )
        self.used = self.room


class Codec:
    """The arithmetic of an all-reduce, on one tile of `total` at a time. Threads may have a tile each."""

    def __init__(self, engine: Engine, settings: Settings, total: Floats, slots: Matrix) -> None:
        self.engine, self.total, self.slots = engine.caching(), total, slots
        self.bits, self.seed = settings.wire_bits, settings.seed
        self._dither = memoryview(array("f", dither_values(MAX_COLUMNS))).cast("B").cast("f")

    def sum_slots(self, tile: Tile) -> None:
        """Overwrite the total with this rank's part of the gradient."""
        slots = self.slots
        self.engine[sum_matrices](
            tile.within(self.total), tile.within(slots.data), slots.rows, slots.row_stride
        )

    def write(self, message: Message, tile: Tile, step: int, rank: int) -> None:
        key = fold_in(fold_in(fold_in(fold_in(self.seed, FOR_WIRE), step), rank), tile.start)
        scratch = memoryview(bytearray(4 * tile.cols)).cast("f")
        lanes = self.engine[compress](message.compressed, tile.within(self.total), self._dither, key, scratch)
        message.used = message.room[: message.header + 2 * lanes]

    def read(self, message: Message, tile: Tile, accumulate: bool) -> None:
        self.engine[decompress](tile.within(self.total), message.compressed, accumulate)
