"""A path: how one kind of CPU multiplies in one precision. The packing and the tiles are written over it."""

from collections.abc import Callable
from typing import NamedTuple

from distgpt.engine.matmul.vectors import Code, Value


class Path(NamedTuple):
    bits: int  # of each factor. A 32-bit lane holds 32 / bits of them.
    # (sums, left, right): add to each lane's sum the products of its factors. None for AMX's tile registers.
    multiply_add: Callable[[Code, Value, Value, Value], Value] | None

    # For integers:
    levels: int = 0  # what the largest magnitude of a row or column rounds to
    zero_point: int = 0  # is added to the left factor, if the instruction takes that as unsigned
    # If `multiply_add` has two 16-bit sums in a lane, they are widened to 32 bits after so many steps.
    narrow_steps: int = 0

    @property
    def per_lane(self) -> int:
        return 32 // self.bits


class Registers(NamedTuple):
    """The vector registers hold the sums of a tile: so many `rows` of two vectors."""

    lanes: int
    rows: int


FMA = Path(32, Code.multiply_add)
