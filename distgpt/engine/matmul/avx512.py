"""The micro-kernel for AVX-512: float32 FMA, AVX512-BF16 and VNNI."""

from distgpt.engine.matmul.tile import REGISTER_ROWS, TILE, Tile, column_masks, finish
from distgpt.engine.matmul.vectors import BFLOATS, FLOATS, INT32S, LANES, Code, Number, Value


def multiply_add(code: Code, bits: int, sums: Value, left: Value, right: Value) -> Value:
    """Add to each lane's sum the products of its packed factors."""
    if bits == 32:
        return code.instruction("llvm.fma.v16f32", FLOATS, left, right, sums)
    if bits == 16:
        pairs = code.bitcast(left, BFLOATS), code.bitcast(right, BFLOATS)
        return code.instruction("llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, *pairs)
    return code.byte_products(sums, left, right)


def vector_tile(code: Code, tile: Tile, bits: int) -> None:
    for regular in code.either(
        code.and_(tile.cols > TILE - 1, (tile.rows // REGISTER_ROWS * REGISTER_ROWS - tile.rows).equals(0))
    ):
        for masks in [[None, None]] if regular else column_masks(code, tile.cols):
            with code.loop((tile.rows + (REGISTER_ROWS - 1)) // REGISTER_ROWS) as group:
                vector_rows(code, tile, bits, group * REGISTER_ROWS, masks, regular)


def vector_rows(code: Code, tile: Tile, bits: int, first: Number, masks: list[Value], whole: bool) -> None:
    """REGISTER_ROWS rows: each left lane is broadcast, and multiplied with the lanes of 32 columns."""
    # Past the last row, compute that row again and drop the result.
    rows = [first + i if whole else (first + i).at_most(tile.rows - 1) for i in range(REGISTER_ROWS)]
    sums = [[code.variable((INT32S if bits == 8 else FLOATS)(None)) for _ in masks] for _ in rows]
    for row in rows:
        for j in range(len(masks)):
            code.prefetch(tile.out + tile.out_stride * row + 4 * LANES * j)
    with code.loop(tile.packed_depth) as packed_k:
        right = tile.right + tile.right_depth_stride * packed_k
        columns = [code.read(right + 4 * LANES * j, mask) for j, mask in enumerate(masks)]
        for row, cells in zip(rows, sums, strict=True):
            left = code.read_one(tile.left + tile.left_row_stride * row + tile.left_depth_stride * packed_k)
            for cell, column in zip(cells, columns, strict=True):
                code.store(multiply_add(code, bits, code.load(cell), left, column), cell)
    finish(code, tile, bits, first, [[code.load(cell) for cell in cells] for cells in sums], masks, whole)
