"""Every path of the compiled product, against the plain loop."""

import ctypes
import functools
import mmap
import os
import platform
import random
import re

import numpy as np
import pytest
from emulation import built

from distgpt.engine.compiled import address_of
from distgpt.engine.engines import CompiledEngine, load_engine
from distgpt.engine.kernels import SCRATCH_FLOATS
from distgpt.engine.target import BITS, target_for, this_machine
from distgpt.model.matrix import Matrix, transposed
from distgpt.model.primitives import Arithmetic, matmul

PATHS = ["fp32 BLAS", "fp32 AVX-512", "bf16 AMX", "bf16 AVX512-BF16", "int8 AMX", "int8 VNNI"]
TOLERANCE = {"fp32": 1e-5, "bf16": 8e-3, "int8": 2.5e-2}  # of the product of the two factors' lengths
GUARD = np.float32(-12345)

AVX512 = {"avx2", "fma", "avx512f", "avx512bw", "avx512dq", "avx512vl"}
ZEN4 = AVX512 | {"avx512vnni", "avx512bf16", "sse4a"}
SAPPHIRE_RAPIDS = AVX512 | {"avx512vnni", "avx512bf16", "amx-tile", "amx-bf16", "amx-int8"}


@functools.cache
def engine_for(target):
    return CompiledEngine(target, built(target))


@pytest.fixture(params=PATHS)
def path(request):
    """An engine and a precision. Paths that this CPU lacks are emulated."""
    precision, name = request.param.split()
    here = this_machine()
    if here.path(precision) == name:
        return load_engine("compiled"), precision
    if name == "BLAS":
        return engine_for(here._replace(fp32="BLAS", bf16="", int8="")), precision
    if here.fp32 == "BLAS":
        pytest.skip("needs AVX-512")
    bf16, int8 = ("AMX", "AMX") if name == "AMX" else ("AVX512-BF16", "VNNI")
    return engine_for(here._replace(bf16=bf16, int8=int8)), precision


class Guarded:
    """A matrix with guards before it and between its rows, and after it a page that cannot be read."""

    def __init__(self, values, is_transposed=False, gap=0, guard=np.nan):
        stored = values.T if is_transposed else values
        rows, cols = stored.shape
        count, page = (rows - 1) * (cols + gap) + cols, mmap.PAGESIZE
        size = (4 * count // page + 2) * page
        memory = memoryview(mmap.mmap(-1, size + page))
        if os.name == "posix":
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(address_of(memory) + size), page, 0) == 0
        self.everything = np.asarray(memory[:size].cast("f"))
        self.everything[:] = guard
        view = np.lib.stride_tricks.as_strided(self.everything[-count:], (rows, cols), (4 * (cols + gap), 4))
        view[:] = stored
        m = Matrix(memory[size - 4 * count : size].cast("f"), rows, cols, cols + gap, 1)
        self.matrix, self.values = (transposed(m), view.T) if is_transposed else (m, view)


def multiply(function, precision, a, b, before, accumulate, rng):
    left, right = (Guarded(x, rng.random() < 0.5, rng.choice([0, 0, 3, 16])) for x in (a, b))
    out = Guarded(before, gap=rng.choice([0, 1, 40]), guard=GUARD)
    scratch = Guarded(np.full((1, SCRATCH_FLOATS), np.nan), guard=GUARD)
    function(
        out.matrix, left.matrix, right.matrix, accumulate, Arithmetic(BITS[precision], scratch.matrix.data)
    )
    result = out.values.copy()
    out.values[:] = scratch.values[:] = GUARD
    assert (out.everything == GUARD).all()
    assert (scratch.everything == GUARD).all()
    assert np.array_equal(left.values, a, equal_nan=True)
    assert np.array_equal(right.values, b, equal_nan=True)
    return result


def random_case(rng, m, k, n):
    """Rows and columns differ in size by orders of magnitude, as gradients do."""
    numbers = np.random.default_rng(rng.getrandbits(32))
    a = (numbers.normal(size=(m, k)) * 10 ** numbers.uniform(-3, 3, (m, 1))).astype("f")
    b = (numbers.normal(size=(k, n)) * 10 ** numbers.uniform(-3, 3, (1, n))).astype("f")
    lengths = np.outer(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=0))
    accumulate = rng.random() < 0.5
    before = (numbers.normal(size=(m, n)) * lengths if accumulate else np.full((m, n), np.nan)).astype("f")
    return a, b, before, accumulate, lengths


def test_odd_sizes_transposes_and_accumulation_match_the_plain_loop(path):
    engine, precision = path
    rng = random.Random(1)
    for _ in range(50):
        sizes = [rng.choice([1, 2, 7, 15, 16, 17, 31, 32, 33, 47, 64, 65, 70]) for _ in range(3)]
        *case, lengths = random_case(rng, *sizes)
        fast, plain = (multiply(f, precision, *case, rng) for f in (engine[matmul], matmul))
        assert (abs(fast - plain) <= TOLERANCE[precision] * lengths).all(), sizes


def test_products_larger_than_every_block(path):
    engine, precision = path
    rng = random.Random(2)
    sizes = [(300, 1100, 70), (33, 2100, 600), (140, 40, 2100), (1, 300, 500), (700, 1, 60), (500, 300, 1)]
    sizes += [[rng.randrange(1, 400) for _ in range(3)] for _ in range(20)]
    for m, k, n in sizes * 3:
        a, b, before, accumulate, lengths = random_case(rng, m, k, n)
        fast = multiply(engine[matmul], precision, a, b, before, accumulate, rng)
        error = (fast - (a.astype("d") @ b + (before if accumulate else 0))) / lengths
        assert abs(error).max() <= TOLERANCE[precision], (m, k, n)
        assert error.std() <= TOLERANCE[precision] / min(k, 25) ** 0.5, (m, k, n)


def test_the_factors_are_rounded_to_their_precision_and_no_other(path):
    engine, precision = path
    rng = random.Random(3)
    a, b, before, _, lengths = random_case(rng, 64, 64, 64)
    error = (multiply(engine[matmul], precision, a, b, before, False, rng) - a.astype("d") @ b) / lengths
    low, high = {"fp32": (1e-9, 1e-6), "bf16": (1e-4, 5e-4), "int8": (5e-4, 3e-3)}[precision]
    assert low < error.std() < high


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_what_is_not_finite_spreads_and_zeros_stay_zero(path, poison):
    engine, precision = path
    rng = random.Random(4)
    for _ in range(8):
        a, b, before, _, _ = random_case(rng, 40, 50, 60)
        a[3, 7] = b[9, 5] = poison
        a[20] = 0
        result = multiply(engine[matmul], precision, a, b, before, False, rng)
        expected = np.ones((40, 60), bool)
        expected[3] = expected[:, 5] = False
        assert (np.isfinite(result) == expected).all()
        assert not result[20, 6:].any()


def test_the_start_up_check_passes(path):
    engine, precision = path
    assert engine.resolve_precision(precision, width=128) == precision


def test_a_wrong_product_is_not_used(monkeypatch):
    engine = load_engine("compiled").caching()
    right = engine[matmul]
    engine.target = engine.target._replace(bf16="AMX")

    def wrong_in_bf16(out, a, b, accumulate, arithmetic):
        right(out, a, b, accumulate, arithmetic._replace(bits=32))
        out.data[100] += 0.01 * (arithmetic.bits == 16)

    monkeypatch.setitem(engine._functions, matmul, wrong_in_bf16)
    assert engine.resolve_precision("bf16", width=128) == "fp32"


@pytest.mark.parametrize(
    ("features", "amx_allowed", "expected"),
    [
        (SAPPHIRE_RAPIDS, True, ("AVX-512", "AMX", "AMX")),
        (SAPPHIRE_RAPIDS, False, ("AVX-512", "", "VNNI")),
        (ZEN4, False, ("AVX-512", "AVX512-BF16", "VNNI")),
        (AVX512, False, ("AVX-512", "", "")),
        ({"avx2", "fma", "sse4a"}, False, ("BLAS", "", "")),
        ({"neon", "bf16"}, False, ("BLAS", "", "")),
    ],
)
def test_paths_follow_the_features(features, amx_allowed, expected):
    assert target_for("any", features, amx_allowed)[2:] == expected


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="LLVM's x86 back end")
@pytest.mark.parametrize(
    ("cpu", "features", "instruction"),
    [
        ("sapphirerapids", SAPPHIRE_RAPIDS, rb"\xc4\xe2\x4a\x5c\xc4"),  # tdpbf16ps tmm0, tmm4, tmm6
        ("znver4", ZEN4, rb"(?s)\x62..[\x40\x48\x50\x58]\x52"),  # vdpbf16ps, on any 512-bit registers
    ],
    ids=["sapphirerapids", "znver4"],
)
def test_the_real_instructions_compile_for_both_kinds_of_cpu(cpu, features, instruction):
    assert re.search(instruction, built(target_for(cpu, features, True), emulated=False))
