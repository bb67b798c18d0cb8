"""A tile: up to 32 x 32 results of the product, and how a micro-kernel writes its sums into them."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import NamedTuple

from distgpt.engine.matmul.packing import SCALES, ZERO_POINT_SUMS
from distgpt.engine.matmul.vectors import (
    FLOATS,
    INT32S,
    LANES,
    Code,
    Number,
    Value,
)

TILE = 32
REGISTER_ROWS = 8  # rows whose sums fit in the vector registers together


class Tile(NamedTuple):
    """Addresses, and strides in bytes."""

    out: Number
    out_stride: Number
    rows: Number
    cols: Number
    left: Number
    left_row_stride: Number
    left_depth_stride: Number
    left_quantization: Number
    right: Number
    right_depth_stride: Number
    right_quantization: Number
    packed_depth: Number
    accumulate: Number


def column_masks(code: Code, cols: Number) -> Iterator[list[Value]]:
    """Write the caller's loop body three times: for two whole vectors, for more than one, and for one."""
    for whole in code.either(cols > TILE - 1):
        if whole:
            yield [None, None]
        else:
            for two in code.either(cols > LANES):
                yield [None, code.first_lanes(cols - LANES)] if two else [code.first_lanes(cols)]


def finish(
    code: Code,
    tile: Tile,
    bits: int,
    first: Number,
    sums: list[list[Value]],
    masks: list[Value],
    whole: bool = False,
) -> None:
    """Put the sums of rows from `first` on into the result. Integer sums are scaled back first."""
    quantization = [tile.right_quantization + 4 * LANES * j for j in range(len(masks))] if bits == 8 else []
    columns = [
        (code.bitcast(code.read(address + ZERO_POINT_SUMS), INT32S), code.read(address + SCALES))
        for address in quantization
    ]
    for adds in code.either(tile.accumulate > 0):
        for i, vectors in enumerate(sums):
            with nullcontext() if whole else code.if_then(tile.rows > first + i):
                for j, (value, mask) in enumerate(zip(vectors, masks, strict=True)):
                    address = tile.out + tile.out_stride * (first + i) + 4 * LANES * j
                    if bits == 8:
                        excess, scales = columns[j]
                        value = code.sitofp(code.sub(code.bitcast(value, INT32S), excess), FLOATS)
                        row_scale = code.read_one(tile.left_quantization + (first + i) * 4 + SCALES)
                        value = code.fmul(code.fmul(value, scales), row_scale, flags=["contract"])
                    if adds:
                        value = code.fadd(value, code.read(address, mask), flags=["contract"])
                    code.write(address, value, mask)
