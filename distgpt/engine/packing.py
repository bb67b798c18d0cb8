"""Packing: rounding a factor, and laying it out as the tile instructions read it.

A factor is seen as *lines* (the left one's rows, the right one's columns) that run along the *depth*
that is summed over. A 32-bit *word* holds neighbours along the depth: one float32, two bfloat16 or
four 8-bit integers. In words all precisions look alike: a vector of the left factor holds 16 words of
one line, and a vector of the right factor holds one word of 16 lines.

For 8 bits each line has its own scale. Three arrays of *notes*, NOTE_STEP bytes apart, hold for each
line the multiplier that rounds it, the scale that undoes that, and the sum of its integers.
"""

from distgpt.engine.target import Target
from distgpt.engine.vectors import BFLOATS, BYTES, HALVES, I32, LANES, WORDS, Code, Number, Value

MOST_LINES = 1024
NOTE_STEP = 4 * MOST_LINES
MULTIPLIERS, SCALES, SUMS = 0, NOTE_STEP, 2 * NOTE_STEP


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
    out_step: Number,
    source: Number,
    source_step: Number,
    lines: Number,
    depth: Number,
    notes: Number,
) -> None:
    """Overwrite 16 vectors, `out_step` apart, with 16 words of 16 lines. Pads with zeros.

    The source is float32, contiguous `along_depth` or else along the lines, and has `lines` and `depth` left.
    """
    for known_bits in packed_precisions(target):
        per_word = 32 // known_bits
        is_whole = code.and_(lines > LANES - 1, depth > LANES * per_word - 1)
        with code.if_then(bits.equals(known_bits)):
            for by_line in code.either(along_depth > 0):
                cells = [code.variable(WORDS(None)) for _ in range(LANES)]
                for whole in code.either(is_whole):
                    for i, cell in enumerate(cells):
                        parts = [
                            read_part(
                                code, source, source_step, lines, depth, i, part, per_word, by_line, whole
                            )
                            for part in range(per_word)
                        ]
                        if known_bits == 8:
                            multiplier = code.read_one(notes + 4 * i) if by_line else code.read(notes)
                            parts = [code.fmul(part, multiplier) for part in parts]
                        code.store(narrowed(code, parts, by_line), cell)
                for left in code.either(is_left > 0):
                    square = [code.load(cell) for cell in cells]
                    square = square if left == by_line else turned(code, square)
                    if known_bits == 8:
                        square = offset_bytes(code, square, left, notes + SUMS)
                    for i, vector in enumerate(square):
                        code.write(out + out_step * i, vector)


def read_part(
    code: Code,
    source: Number,
    step: Number,
    lines: Number,
    depth: Number,
    vector: int,
    part: int,
    per_word: int,
    by_line: bool,
    whole: bool,
) -> Value:
    """One of the `per_word` vectors of floats that are narrowed into one vector of words."""
    if by_line:
        row, rows, address, lanes = (
            vector,
            lines,
            source + step * vector + 4 * LANES * part,
            depth - LANES * part,
        )
    else:
        row = vector * per_word + part
        rows, address, lanes = depth, source + step * row, lines
    if whole:
        return code.read(address)
    return code.read(
        address, code.first_lanes(Number(code, code.select(rows > row, lanes.value, lanes.value.type(0))))
    )


def narrowed(code: Code, parts: list[Value], by_line: bool) -> Value:
    """Round vectors of floats into one of words: end to end if `by_line`, else lane by lane."""
    per_word = len(parts)
    if per_word == 1:
        return code.bitcast(parts[0], WORDS)
    if per_word == 2:
        pairs = code.instruction("llvm.x86.avx512bf16.cvtne2ps2bf16.512", BFLOATS, parts[1], parts[0])
        values = code.bitcast(pairs, HALVES)
        place = [[LANES * part + lane for lane in range(LANES)] for part in range(2)]
    else:
        nearest = 4
        rounded = [
            code.instruction(
                "llvm.x86.avx512.mask.cvtps2dq.512",
                WORDS,
                part,
                WORDS(None),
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
    groups = place if by_line else zip(*place, strict=True)
    return code.bitcast(code.shuffle(values, values, [index for group in groups for index in group]), WORDS)


def turned(code: Code, square: list[Value]) -> list[Value]:
    """The transpose of 16 x 16 words: four perfect shuffles."""
    half = LANES // 2
    for _ in range(4):
        square = [
            code.shuffle(square[i], square[i + half], [start + j // 2 + j % 2 * LANES for j in range(LANES)])
            for i in range(half)
            for start in (0, half)
        ]
    return square


def offset_bytes(code: Code, square: list[Value], left: bool, sums: Number) -> list[Value]:
    """VNNI wants an unsigned left factor. So add 128 to it, and note what that adds to each column."""
    offset = code.bitcast(BYTES([-128] * BYTES.count), WORDS)
    if left:
        return [code.xor(vector, offset) for vector in square]
    totals = [code.read(sums), WORDS(None)]  # Two chains of additions, which overlap.
    for i, vector in enumerate(square):
        totals[i % 2] = code.byte_products(totals[i % 2], offset, vector)
    code.write(sums, code.add(*totals))
    return square
