"""Every path of the compiled product, against the plain loop."""

import ctypes
import functools
import itertools
import mmap
import os
import platform
import random
import re
from unittest import mock

import numpy as np
import pytest
from emulation import built

from distgpt.engine.compiled import address_of
from distgpt.engine.engines import CompiledEngine, allocate, load_engine
from distgpt.engine.kernels import SCRATCH_FLOATS
from distgpt.engine.prepacking import prepack
from distgpt.engine.target import BITS, CAP_VARIABLE, target_for, this_machine
from distgpt.errors import InputError
from distgpt.model.matrix import Matrix, transposed
from distgpt.model.primitives import Arithmetic, matmul

# The paths for fp32, bf16 and int8 of each kind of CPU, and the cap that selects them on a better one.
KINDS = {
    ("AVX-512", "AMX", "AMX"): "amx",
    ("AVX-512", "AVX512-BF16", "VNNI"): "avx512",
    ("AVX-512", "", "AVX-512"): "avx512-base",
    ("AVX2", "", "AVX-VNNI"): "avx-vnni",
    ("AVX2", "", "AVX2"): "avx2",
    ("NEON", "", "SDOT"): "sdot",
    ("portable", "", ""): "baseline",
}
PATHS = {
    f"{precision} {name}": (kind, precision)
    for kind in KINDS
    for precision, name in zip(BITS, kind, strict=True)
    if name
}
TOLERANCE = {"fp32": 1e-5, "bf16": 8e-3, "int8": 5e-2}  # of the product of the two factors' lengths
GUARD = np.float32(-12345)

AVX2 = {"avx2", "fma"}
AVX512 = AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
ZEN4 = AVX512 | {"avx512vnni", "avx512bf16", "sse4a"}
SAPPHIRE_RAPIDS = AVX512 | {"avx512vnni", "avx512bf16", "amx-tile", "amx-bf16", "amx-int8"}


@functools.cache
def engine_for(kind):
    """Paths that this CPU lacks are emulated."""
    with mock.patch.dict(os.environ, DISTGPT_CPU=KINDS[kind]):
        if this_machine()[2:] == kind:
            return load_engine("compiled")
    if kind[2] in ("AVX-512", "AVX2"):
        pytest.skip(f"needs {kind[2]}")
    target = this_machine()._replace(**dict(zip(BITS, kind, strict=True)))
    return CompiledEngine(target, built(target))


@pytest.fixture(params=PATHS)
def path(request):
    """An engine and a precision."""
    kind, precision = PATHS[request.param]
    return engine_for(kind), precision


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
    arithmetic = Arithmetic(BITS[precision], scratch.matrix.data, allocate(1, "q"))
    function(out.matrix, left.matrix, right.matrix, accumulate, arithmetic)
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
    low, high = {"fp32": (1e-9, 1e-6), "bf16": (1e-4, 5e-4), "int8": (5e-4, 4e-3)}[precision]
    assert low < error.std() < high


def test_many_small_numbers_beside_a_large_one_are_not_lost(path):
    """As in the gradient of the logits, where all but the target's would round to zero."""
    engine, precision = path
    a, b = np.full((512, 1000), 1e-3, "f"), np.ones((1000, 32), "f")
    a[:, 0], b[0] = -1, 0
    result = multiply(engine[matmul], precision, a, b, np.zeros((512, 32), "f"), False, random.Random(5))
    assert result.mean() == pytest.approx(0.999, abs=0.08)


def test_rounding_errors_average_out_over_many_products(path):
    """Adam would follow a lasting error wherever the true gradient is zero, as for the keys' mean."""
    (engine, precision), rng = path, random.Random(8)
    numbers, errors = np.random.default_rng(8), []
    for _ in range(400):
        a, b = np.ones((32, 64), "f"), numbers.normal(size=(64, 32)).astype("f")
        errors.append(multiply(engine[matmul], precision, a, b, np.zeros((32, 32), "f"), False, rng) - a @ b)
    assert np.std(np.mean(errors, axis=0)) < 0.1 * np.std(errors)


def test_the_largest_sums_do_not_overflow(path):
    engine, precision = path
    for sign_a, sign_b in itertools.product((1, -1), repeat=2):
        a, b = np.full((20, 2048), sign_a, "f"), np.full((2048, 40), sign_b, "f")
        result = multiply(engine[matmul], precision, a, b, np.zeros((20, 40), "f"), False, random.Random(6))
        assert result == pytest.approx(2048 * sign_a * sign_b, rel=1e-5)


def test_a_prepacked_factor_is_used_in_place_of_its_matrix(path):
    engine, precision = path
    rng = random.Random(7)
    for m, k, n in [(2, 3, 5), (40, 70, 33), (50, 2100, 70), (9, 100, 2100), (9, 1100, 1100)]:
        a, b, before, _, lengths = random_case(rng, m, k, n)
        left, right, out = Guarded(a), Guarded(b, is_transposed=m % 2), Guarded(before)
        plain = engine.arithmetic(BITS[precision])
        size = engine[prepack](allocate(1), 0, right.matrix, plain)
        copy = Guarded(np.full((1, size), np.nan), guard=GUARD).matrix.data
        assert engine[prepack](copy, size, right.matrix, plain) == size
        right.values[:] = np.nan
        prepacked = engine.arithmetic(BITS[precision], [(copy, right.matrix)])
        engine[matmul](out.matrix, left.matrix, right.matrix, False, prepacked)
        assert (abs(out.values - a.astype("d") @ b) <= TOLERANCE[precision] * lengths).all(), (m, k, n)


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
    notes = []
    assert engine.resolve_precision("bf16", 128, notes.append) == "fp32"
    assert notes == ["The bf16 product (AMX) is wrong on this CPU. Using fp32."]


def test_a_cap_must_be_a_known_one(monkeypatch):
    monkeypatch.setenv(CAP_VARIABLE, "avx3")
    with pytest.raises(InputError, match=r"DISTGPT_CPU must be one of .*avx2"):
        load_engine("compiled")


@pytest.mark.parametrize(
    ("features", "amx_allowed", "expected"),
    [
        (SAPPHIRE_RAPIDS, True, ("AVX-512", "AMX", "AMX")),
        (SAPPHIRE_RAPIDS, False, ("AVX-512", "", "VNNI")),
        (ZEN4, False, ("AVX-512", "AVX512-BF16", "VNNI")),
        (AVX512, False, ("AVX-512", "", "AVX-512")),
        (AVX2 | {"avxvnni"}, False, ("AVX2", "", "AVX-VNNI")),
        (AVX2 | {"sse4a"}, False, ("AVX2", "", "AVX2")),
        ({"neon", "dotprod", "bf16"}, False, ("NEON", "", "SDOT")),
        ({"neon"}, False, ("NEON", "", "")),
        ({"sse2", "avx"}, False, ("portable", "", "")),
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
        ("alderlake", AVX2 | {"avxvnni"}, rb"(?s)\xc4.[\x05\x0d\x15\x1d]\x50"),  # vpdpbusd, without AVX-512
    ],
    ids=["sapphirerapids", "znver4", "alderlake"],
)
def test_the_real_instructions_compile_for_each_kind_of_cpu(cpu, features, instruction):
    assert re.search(instruction, built(target_for(cpu, features, True), emulated=False))
