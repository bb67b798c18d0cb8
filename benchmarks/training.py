"""Training speed against the best PyTorch on the same CPUs.

python benchmarks/training.py [--only WORD...] [--rounds N]
"""

import argparse
import sys
import time
from collections.abc import Iterator

from harness import SHAPES, Peer, Training, Workload, alternate, best_peer, machine, table

from distgpt.engine.engines import allocate, load_engine
from distgpt.engine.kernels import SCRATCH_FLOATS
from distgpt.engine.target import BITS
from distgpt.model.matrix import matrix
from distgpt.model.primitives import Arithmetic, matmul
from distgpt.report.plots import draw
from distgpt.system.machine import usable_cores

TARGETS = {"tiny": 4, "small": 4, "medium": 2.2, "long": 2.2, "awkward": 2}

# Nothing was tuned on these.
UNTUNED = [
    Workload(2, 2, 64, 32, 32, lines=True),
    Workload(3, 3, 96, 48, 20, vocabulary=120, lines=True, dropout=0.1),
    Workload(5, 4, 192, 192, 8, dropout=0.2),
    Workload(2, 5, 320, 80, 10, vocabulary=300, arch="classic", dropout=0.1),
    Workload(2, 8, 512, 128, 8, lines=True),
]


def rows() -> Iterator[tuple[str, Workload, dict[str, float]]]:
    """A name, a workload, and the target for each of our precisions."""
    for name, load in SHAPES.items():
        for arch in ("rope", "classic"):
            also = {"fp32": 1.2} if name in ("small", "medium") else {}
            yield f"{name} {arch}", load.but(arch=arch), {"auto": TARGETS[name], **also}
    for load in UNTUNED:
        sizes = ", ".join(map(str, (load.layers, load.heads, load.width, load.context, load.batch)))
        extras = [load.arch] + ["lines"] * load.lines + [f"dropout {load.dropout}"] * bool(load.dropout)
        yield f"untuned {sizes}; {', '.join(extras)}", load, {"auto": 1.8}


def peak(precision: str) -> float:
    """Operations a second on all cores: the best of many tries at a product that suits the caches."""
    engine = load_engine("compiled")
    a, b, out = (matrix(allocate(512 * 512), 512, 512) for _ in range(3))
    draw(matrix(a.data, 1, 512 * 512), 1, 0)
    b.data[:] = a.data
    arithmetic, times = Arithmetic(BITS[precision], allocate(SCRATCH_FLOATS)), []
    for _ in range(300):
        began = time.perf_counter()
        engine[matmul](out, a, b, False, arithmetic)
        times.append(time.perf_counter() - began)
    return usable_cores() * 2 * 512**3 / min(times)


def race(load: Workload, precision: str, peer: Peer, rounds: int) -> tuple[str, float, float]:
    """The precision that distgpt used, its speed, and the peer's."""
    seconds = max(2, load.flops() * load.context * load.batch / 6e10)
    runs: list[Training] = []

    def ours() -> float:
        runs.append(Training(load, seconds, "--precision", precision))
        return runs[-1].speed()

    speed, theirs = alternate([ours, lambda: peer.speed(0.75 * seconds)], rounds)
    return runs[0].settings["precision"], speed, theirs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="rows whose name has one of these")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    target = load_engine("compiled").target  # type: ignore[attr-defined]
    peaks = {precision: peak(precision) for precision in BITS if target.path(precision)}
    print(
        f"{machine()}. Peak GFLOP/s:", ", ".join(f"{name} {value / 1e9:.0f}" for name, value in peaks.items())
    )
    row = table("Shape", "distgpt", "Tokens/s", "Of peak", "Best PyTorch", "Tokens/s", "Ratio", "Target")

    for name, load, targets in rows():
        if not any(word in name for word in arguments.only):
            continue
        print(name, file=sys.stderr)
        modes = [["eager", "compiled"], ["threads", "DDP"]]
        peer = best_peer("train", load, [["fp32", "bf16"], *modes])
        for precision, goal in targets.items():
            if precision == "fp32" and "bf16" in peer.setting:
                peer.close()
                peer = best_peer("train", load, [["fp32"], *modes])
            used, ours, theirs = race(load, precision, peer, arguments.rounds)
            share = f"{ours * load.flops() / peaks[used]:.0%}"
            row(
                name,
                used,
                f"{ours:,.0f}",
                share,
                peer.setting,
                f"{theirs:,.0f}",
                f"{ours / theirs:.2f}",
                goal,
            )
        peer.close()


if __name__ == "__main__":
    main()
