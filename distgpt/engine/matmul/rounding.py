"""Rounding a factor to fewer bits, so that a 32-bit lane holds several of its numbers.

Here a factor's rows run along the depth that is summed over: they are the left factor's rows, or the right
factor's columns. The depth is cut into equal parts, two for 16 bits and four for 8, and a lane takes one
number from each part. The order of a sum does not matter, and this one needs no shuffling.

For integers, each row is scaled so that its largest magnitude becomes the path's `levels`. Eight bits are
rounded up or down at random, in proportion to the distance (stochastic rounding). Rounding to the nearest
would turn all small probabilities and gradients into zero, though together they count.
"""

from functools import partial, reduce

from distgpt.engine.matmul.path import Path
from distgpt.engine.matmul.vectors import FLOAT, I32, I64, Code, Number, Value
from distgpt.model.rng import scramble

MAX_ROWS = 1024  # that are rounded in one call
DITHERS = 1024
TINY = 0x0D000000  # The bits of 4e-31, which a row of zeros takes as its largest magnitude.
AHEAD = 4  # rows of a transposed source that are fetched early, as it often comes from main memory


def rounding_offsets(
    code: Code, path: Path, is_left: Number, stochastic: Number, number: Number, salt: Number
) -> list[Value]:
    """What is added to the scaled numbers of each part before they are rounded down, in row `number`.

    That is a half, or a dither between 0 and 1. It is also the zero point, and 2^bits: from there up to twice
    that, the first bits of a float's mantissa are the integer.

    The dithers come from a fixed table, so a product repeats bit for bit. The bits of the scale at address
    `salt` say where in the table they start. Without that, each place in a matrix would be rounded the same
    way in every step, and Adam would follow that lasting error.
    """
    signed, spare = 1.5 * 2**path.bits, 4 * code.lanes
    if not path.levels:
        return []
    dithers = [(i + 0.5) / DITHERS for i in sorted(range(DITHERS), key=scramble)]
    fractions = dithers + dithers[:spare] + [0.5] * spare
    left, right = (
        code.table(f"offsets from {start}", FLOAT, [start + fraction for fraction in fractions])
        for start in (2.0**path.bits + path.zero_point if path.zero_point else signed, signed)
    )
    # The two factors go through the table differently, so that their errors are independent.
    place = number * code.choose(is_left > 0, code.number(193), code.number(67)) + is_left * 512
    place = (place + Number(code, code.zext(code.load(salt.pointer(I32)), I64))) % DITHERS
    place = code.choose(stochastic > 0, place, code.number(DITHERS + spare))
    start = code.choose(is_left > 0, left, right) + place * 4
    return [code.read(start + part * code.vector_bytes) for part in range(path.per_lane)]


def to_lanes(
    code: Code, path: Path, is_left: Number, parts: list[Value], multiplier: Value, offsets: list[Value]
) -> Value:
    """Round a vector from each part of the depth into one vector of lanes."""
    bits = path.bits
    if bits == 32:
        return parts[0]
    if path.levels:
        parts = [
            code.multiply_add(offset, part, multiplier) for offset, part in zip(offsets, parts, strict=True)
        ]
        numbers, lowest_bit = code.cast(code.int32s, *parts), 23 - bits
    else:  # bfloat16 is the upper half of float32.
        numbers, lowest_bit = [code.add(x, code.every(0x8000)) for x in code.cast(code.int32s, *parts)], 16
    fields = []
    for part, x in enumerate(numbers):
        shift = bits * part - lowest_bit
        moved = code.shl(x, code.every(shift)) if shift > 0 else code.lshr(x, code.every(-shift))
        fields.append(code.and_(moved, code.every((1 << bits) - 1 << bits * part)))
    lanes = reduce(code.or_, fields)
    if not path.levels:
        return lanes
    # A signed number had half of its range added. Flipping its top bit takes that away again.
    top_bits = code.every(sum(1 << bits * (part + 1) - 1 for part in range(path.per_lane)))
    return code.xor(lanes, code.select(is_left * bool(path.zero_point) > 0, code.every(0), top_bits))


def largest_magnitudes(code: Code, top: Value, parts: list[Value]) -> Value:
    """In each lane. Compared as integers NaN is the largest, so it reaches the scale and is not lost."""
    magnitudes = [code.and_(x, code.every(0x7FFFFFFF)) for x in code.cast(code.int32s, *parts)]
    larger = partial(code.instruction, f"llvm.umax.v{code.lanes}i32", code.int32s)
    return larger(code.bitcast(top, code.int32s), reduce(larger, magnitudes))


def round_rows(
    code: Code, path: Path, is_left: Number, stochastic: Number, out: Number, out_stride: Number,
    scales: Number, source: Number, source_stride: Number, first: Number, rows: Number, depth: Number,
    packed_depth: Number,
) -> None:  # fmt: skip
    """For a source whose rows are contiguous: overwrite each row of `out` with a row's lanes."""

    def read_parts(i: Number, k: Number, whole: bool) -> list[Value]:
        """Past the depth, zeros."""
        row, starts = source + source_stride * i, (packed_depth * part + k for part in range(path.per_lane))
        return [code.read(row + j * 4, None if whole else code.first_lanes(depth - j)) for j in starts]

    is_whole = code.and_(depth.equals(packed_depth * path.per_lane), (packed_depth % code.lanes).equals(0))
    for whole in code.either(is_whole):
        if path.levels:
            with code.loop(rows) as i:
                top = code.variable(code.every(TINY))
                with code.loop(packed_depth, step=code.lanes) as k:
                    code.store(largest_magnitudes(code, code.load(top), read_parts(i, k, whole)), top)
                largest = code.instruction(f"llvm.vector.reduce.umax.v{code.lanes}i32", I32, code.load(top))
                code.store(largest, (scales + i * 4).pointer(I32))
            multipliers = scales_from_magnitudes(code, path, scales, rows)
        with code.loop(rows) as i:
            offsets = rounding_offsets(code, path, is_left, stochastic, first + i, scales + i * 4)
            multiplier = code.read_one(multipliers + i * 4) if path.levels else None
            with code.loop(packed_depth, step=code.lanes) as k:
                lanes = to_lanes(code, path, is_left, read_parts(i, k, whole), multiplier, offsets)
                code.write(out + out_stride * i + k * 4, lanes)


def round_columns(
    code: Code, path: Path, is_left: Number, stochastic: Number, out: Number, out_stride: Number,
    tile_stride: Number, scales: Number, source: Number, source_stride: Number, rows: Number, depth: Number,
    packed_depth: Number,
) -> None:  # fmt: skip
    """For a transposed source: each row of `out` gets one lane of all rows, two vectors to a tile."""

    def read_parts(k: Number, i: Number, mask: Value) -> list[Value]:
        """Past the depth, the last numbers again."""
        places = ((packed_depth * part + k).at_most(depth - 1) for part in range(path.per_lane))
        return [code.read(source + source_stride * place + i * 4, mask) for place in places]

    if path.levels:
        with code.loop(rows, step=code.lanes) as i:
            code.write(scales + i * 4, code.every(TINY))
        with code.loop(packed_depth) as k:
            for i, mask in code.each_vector(rows):
                top = largest_magnitudes(code, code.read(scales + i * 4), read_parts(k, i, mask))
                code.write(scales + i * 4, top)
                for part in range(path.per_lane):
                    code.prefetch(source + source_stride * (packed_depth * part + k + AHEAD) + i * 4)
        multipliers = scales_from_magnitudes(code, path, scales, rows)

    with code.loop(packed_depth) as k:
        offsets = rounding_offsets(code, path, is_left, stochastic, k, scales)
        for whole in code.either(depth > packed_depth * (path.per_lane - 1) + k):
            for i, mask in code.each_vector(rows):
                parts = [
                    x if whole else code.select(depth > packed_depth * part + k, x, code.floats(None))
                    for part, x in enumerate(read_parts(k, i, mask))
                ]
                multiplier = code.read(multipliers + i * 4) if path.levels else None
                lanes = to_lanes(code, path, is_left, parts, multiplier, offsets)
                place = tile_stride * (i // (2 * code.lanes)) + i % (2 * code.lanes) * 4
                code.write(out + out_stride * k + place, lanes)


def scales_from_magnitudes(code: Code, path: Path, scales: Number, rows: Number) -> Number:
    """In place, to what undoes each row's rounding. Returns the address of the multipliers that round."""
    multipliers = code.stack_vectors(MAX_ROWS // code.lanes)
    with code.loop(rows, step=code.lanes) as i:
        top = code.read(scales + i * 4)
        code.write(multipliers + i * 4, code.fdiv(code.every(float(path.levels)), top))
        code.write(scales + i * 4, code.fmul(top, code.every(1 / path.levels)))
    return multipliers
