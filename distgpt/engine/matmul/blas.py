"""For a CPU without AVX-512: the whole product by SciPy's BLAS."""

from distgpt.engine.matmul.vectors import FLOAT, I8, I32, VOID, Code, Number, Value
from distgpt.engine.target import Target

SGEMM = "distgpt_sgemm"


def blas_product(
    code: Code,
    target: Target,
    out: Number,
    out_stride: Number,
    rows: Number,
    cols: Number,
    depth: Number,
    left: Number,
    left_step: Number,
    left_order: Number,
    right: Number,
    right_step: Number,
    right_order: Number,
    accumulate: Number,
) -> None:
    """The whole product by `sgemm`. Fortran reads columns where we keep rows, so the factors trade places."""
    if target.fp32 != "BLAS":
        return

    def by_reference(number: Number, kind: Value = I32) -> Value:
        return code.variable(code.trunc(number.value, kind))

    code.instruction(
        SGEMM, VOID, by_reference(right_order, I8), by_reference(left_order, I8),
        by_reference(cols), by_reference(rows), by_reference(depth), code.variable(FLOAT(1)),
        right.pointer(), by_reference(right_step), left.pointer(), by_reference(left_step),
        code.variable(code.sitofp(accumulate.value, FLOAT)), out.pointer(), by_reference(out_stride),
    )  # fmt: skip
