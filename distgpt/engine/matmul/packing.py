"""Packing: rounding a block of a factor, and laying it out as a panel for the micro-kernel.

A panel's rows are the left factor's rows, or the right factor's columns. They run along the depth that is
summed over. A 32-bit lane holds neighbours along the depth: one float32, two bfloat16 or four int8. In lanes
all precisions look alike: a vector of the left panel holds 16 lanes of one row, and a vector of the right
panel holds one lane of each of 16 rows.

In int8 each row has its own scale. The `quantization` is three arrays, QUANTIZATION_STRIDE bytes apart: each
row's multiplier for rounding, the scale that undoes it, and the sum that corrects for the zero point.
"""

from distgpt.engine.matmul.vectors import BFLOATS, BYTES, HALVES, I32, INT32S, LANES, Code, Number, Value
from distgpt.engine.target import Target

MAX_PANEL_ROWS = 1024
QUANTIZATION_STRIDE = 4 * MAX_PANEL_ROWS
MULTIPLIERS, SCALES, ZERO_POINT_SUMS = 0, QUANTIZATION_STRIDE, 2 * QUANTIZATION_STRIDE


def packed_precisions(target: Target) -> list[int]:
    return [
        bits
        for bits, path in ((32, target.fp32), (16, target.bf16), (8, target.int8))
        if path not in ("", "BLAS")
    ]


def pack_square(
    code: Code,
    target: Target,
    bits: Number,
    is_left: Number,
    along_depth: Number,
    out: Number,
    out_stride: Number,
    source: Number,
    source_stride: Number,
    panel: Number,
    depth: Number,
    quantization: Number,
) -> None:
    """Overwrite 16 vectors, `out_stride` apart, with 16 lanes of each of 16 rows. Pads with zeros.

    The source is float32, contiguous `along_depth` or else along the rows. `panel` rows and `depth` are left.
    """
    for known_bits in packed_precisions(target):
        per_lane = 32 // known_bits
        is_whole = code.and_(panel > LANES - 1, depth > LANES * per_lane - 1)
        with code.if_then(bits.equals(known_bits)):
            for by_row in code.either(along_depth > 0):
                cells = [code.variable(INT32S(None)) for _ in range(LANES)]
                for whole in code.either(is_whole):
                    for i, cell in enumerate(cells):
                        parts = [
                            read_part(
                                code, source, source_stride, panel, depth, i, part, per_lane, by_row, whole
                            )
                            for part in range(per_lane)
                        ]
                        if known_bits == 8:
                            multiplier = (
                                code.read_one(quantization + 4 * i) if by_row else code.read(quantization)
                            )
                            parts = [code.fmul(part, multiplier) for part in parts]
                        code.store(round_to_lanes(code, parts, by_row), cell)
                for left in code.either(is_left > 0):
                    square = [code.load(cell) for cell in cells]
                    square = square if left == by_row else transpose(code, square)
                    if known_bits == 8:
                        square = offset_bytes(code, square, left, quantization + ZERO_POINT_SUMS)
                    for i, vector in enumerate(square):
                        code.write(out + out_stride * i, vector)


def read_part(
    code: Code,
    source: Number,
    step: Number,
    panel: Number,
    depth: Number,
    vector: int,
    part: int,
    per_lane: int,
    by_row: bool,
    whole: bool,
) -> Value:
    """One of the `per_lane` vectors of floats that are narrowed into one vector of lanes."""
    if by_row:
        row, rows, address, lanes = (
            vector,
            panel,
            source + step * vector + 4 * LANES * part,
            depth - LANES * part,
        )
    else:
        row = vector * per_lane + part
        rows, address, lanes = depth, source + step * row, panel
    if whole:
        return code.read(address)
    return code.read(
        address, code.first_lanes(Number(code, code.select(rows > row, lanes.value, lanes.value.type(0))))
    )


def round_to_lanes(code: Code, parts: list[Value], by_row: bool) -> Value:
    """Round vectors of floats into one of packed lanes: end to end if `by_row`, else lane by lane."""
    per_lane = len(parts)
    if per_lane == 1:
        return code.bitcast(parts[0], INT32S)
    if per_lane == 2:
        pairs = code.instruction("llvm.x86.avx512bf16.cvtne2ps2bf16.512", BFLOATS, parts[1], parts[0])
        values = code.bitcast(pairs, HALVES)
        place = [[LANES * part + lane for lane in range(LANES)] for part in range(2)]
    else:
        nearest = 4
        rounded = [
            code.instruction(
                "llvm.x86.avx512.mask.cvtps2dq.512",
                INT32S,
                part,
                INT32S(None),
                HALVES.element(-1),
                I32(nearest),
            )
            for part in parts
        ]
        halves = [
            code.instruction("llvm.x86.avx512.packssdw.512", HALVES, *rounded[i : i + 2]) for i in (0, 2)
        ]
        values = code.instruction("llvm.x86.avx512.packsswb.512", BYTES, *halves)
        # These instructions pack each quarter of a vector by itself.
        place = [[lane // 4 * 16 + 4 * part + lane % 4 for lane in range(LANES)] for part in range(4)]
    groups = place if by_row else zip(*place, strict=True)
    return code.bitcast(code.shuffle(values, values, [index for group in groups for index in group]), INT32S)


def transpose(code: Code, square: list[Value]) -> list[Value]:
    """The transpose of 16 x 16 lanes: four perfect shuffles."""
    half = LANES // 2
    for _ in range(4):
        square = [
            code.shuffle(square[i], square[i + half], [start + j // 2 + j % 2 * LANES for j in range(LANES)])
            for i in range(half)
            for start in (0, half)
        ]
    return square


def offset_bytes(code: Code, square: list[Value], left: bool, sums: Number) -> list[Value]:
    """VNNI wants an unsigned left factor. So its zero point is 128: record what that adds to each column."""
    offset = code.bitcast(BYTES([-128] * BYTES.count), INT32S)
    if left:
        return [code.xor(vector, offset) for vector in square]
    totals = [code.read(sums), INT32S(None)]  # Two chains of additions, which overlap.
    for i, vector in enumerate(square):
        totals[i % 2] = code.byte_products(totals[i % 2], offset, vector)
    code.write(sums, code.add(*totals))
    return square
