"""The micro-kernel: one tile of the product, by the instructions that the CPU has for that precision."""

from distgpt.engine.matmul.amx import amx_tile
from distgpt.engine.matmul.avx512 import vector_tile
from distgpt.engine.matmul.packing import packed_precisions
from distgpt.engine.matmul.tile import Tile
from distgpt.engine.matmul.vectors import Code, Number
from distgpt.engine.target import Target


def multiply_tile(
    code: Code,
    target: Target,
    bits: Number,
    out: Number,
    out_stride: Number,
    rows: Number,
    cols: Number,
    left: Number,
    left_row_stride: Number,
    left_depth_stride: Number,
    left_quantization: Number,
    right: Number,
    right_depth_stride: Number,
    right_quantization: Number,
    packed_depth: Number,
    accumulate: Number,
) -> None:
    """out = left right, or with `accumulate` out += left right. Touches only `rows` x `cols` of it."""
    tile = Tile(
        out, out_stride, rows, cols, left, left_row_stride, left_depth_stride, left_quantization,
        right, right_depth_stride, right_quantization, packed_depth, accumulate,
    )  # fmt: skip
    for known_bits in packed_precisions(target):
        with code.if_then(bits.equals(known_bits)):
            amx = {16: target.bf16, 8: target.int8}.get(known_bits) == "AMX"
            (amx_tile if amx else vector_tile)(code, tile, known_bits)
