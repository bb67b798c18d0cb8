"""Training speed against the best PyTorch on the same CPUs, with both held to the same instructions.

python benchmarks/training.py [--cpu CAP...] [--only WORD...] [--rounds N]
"""

import argparse
import sys

from harness import ENVIRONMENT, SHAPES, Peer, Training, Workload, alternate, best_peer, machine, table

from distgpt.engine.target import CAP_VARIABLE

NAMED = {name: SHAPES[name] for name in ("small", "medium", "long", "sub-word")}

# Nothing was tuned on these.
UNTUNED = [
    Workload(2, 2, 64, 32, 32, lines=True),
    Workload(3, 5, 200, 100, 8, vocabulary=2002, dropout=0.1),
    Workload(2, 8, 512, 128, 8, arch="classic"),
]

# What holds PyTorch to each cap. Its only products in VNNI are of integers, which it does not train with.
AVX2 = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
PEER_CAPS = {"avx2": AVX2, "avx-vnni": AVX2, "avx512-vnni": {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE_VNNI"}}


def name_of(load: Workload) -> str:
    sizes = ", ".join(map(str, (load.layers, load.heads, load.width, load.context, load.batch)))
    extras = [load.arch] * (load.arch != "rope") + ["lines"] * load.lines + ["dropout"] * bool(load.dropout)
    return "; ".join([f"untuned {sizes}", *extras, *[f"{load.vocabulary:,} tokens"] * (load.vocabulary > 99)])


def race(
    load: Workload, sides: list[tuple[str, str]], peer: Peer, rounds: int
) -> tuple[list[str], list[float]]:
    """For each (cap, precision), the precision that distgpt used. Then their speeds, and last the peer's."""
    peer_step_seconds = load.context * load.batch / peer.speed(0.1)
    seconds = max(1.5, 4.5 * peer_step_seconds)
    used = {}

    def ours(cap: str, precision: str) -> float:
        training = Training(load, seconds, "--precision", precision, **{CAP_VARIABLE: cap})
        speed, used[cap, precision] = training.speed(), training.settings["precision"]
        return speed

    runners = [lambda side=side: ours(*side) for side in sides]
    speeds = alternate([*runners, lambda: peer.speed(0.6 * seconds)], rounds)
    return list(used.values()), speeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", nargs="+", default=[""], choices=PEER_CAPS, help=f"values of {CAP_VARIABLE}")
    parser.add_argument("--only", nargs="+", default=[""], help="rows whose name has one of these")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    caps = arguments.cpu
    if any(PEER_CAPS.get(cap) != PEER_CAPS.get(caps[0]) for cap in caps):
        parser.error("These caps need different peers. Give them one at a time.")
    ENVIRONMENT.update(PEER_CAPS.get(caps[0], {}))
    print(machine())
    row = table(
        "Shape", "Cap", "distgpt", "Tokens/s", "Best PyTorch", "Tokens/s", "Ratio", "At equal precision"
    )

    for name, load in (NAMED | {name_of(load): load for load in UNTUNED}).items():
        if not any(word in name for word in arguments.only):
            continue
        print(name, file=sys.stderr)
        precisions = ["fp32"] if caps[0] else ["fp32", "bf16"]  # Every cap takes the bf16 instructions away.
        peer = best_peer("train", load, [precisions, ["eager", "compiled"], ["threads", "DDP"]])
        sides = [(cap, "auto") for cap in caps] + [(caps[0], peer.setting.split()[0])]
        used, (*speeds, equal, theirs) = race(load, sides, peer, arguments.rounds)
        for cap, precision, speed in zip(caps, used, speeds, strict=False):
            ratios = f"{speed / theirs:.2f}", f"{equal / theirs:.2f}"
            row(name, cap or "none", precision, f"{speed:,.0f}", peer.setting, f"{theirs:,.0f}", *ratios)
        peer.close()


if __name__ == "__main__":
    main()
