"""What ranks cost on one machine, and what that predicts for many. Needs mpi4py and `mpiexec`.

python benchmarks/cluster.py [--only ranks|prediction] [--rounds N] [--seconds N] [--peer SETTING]
"""

import argparse
import math
import sys

from harness import LAUNCH, SHAPES, Peer, Training, Workload, alternate, best_peer, machine, table

from distgpt.model.parameters import Shape, parameter_count

MACHINES = (2, 4, 8, 16, 32, 64)
LATENCIES = {1: 100e-6, 10: 30e-6, 100: 5e-6}  # assumed seconds a message, for each speed in Gb/s
PAYLOAD = 0.9  # assumed share of a link's speed
ROUNDS = 5  # of small messages in a step


def ours(load: Workload, seconds: float, ranks: int, workers: int) -> float:
    """Each rank keeps to a core, as it would to a machine."""
    launch = ["mpiexec", "-n", str(ranks), "--bind-to", "core", *LAUNCH] if ranks > 1 else LAUNCH
    return Training(load, seconds, "--workers", workers, launch=launch, UCX_NET_DEVICES="lo").speed()


def compare(seconds: float, rounds: int, setting: str | None) -> None:
    load = SHAPES["medium"]
    choices = [["fp32", "bf16"], ["compiled", "eager"], ["DDP"]]
    peer = Peer("train", load, f"{setting} DDP") if setting else best_peer("train", load, choices)
    two, one, theirs = alternate(
        [lambda: ours(load, seconds, 2, 1), lambda: ours(load, seconds, 1, 2), lambda: peer.speed(seconds)],
        rounds,
    )
    peer.close()
    row = table("Medium shape", "Tokens/s", "Two ranks over this", "Target")
    row("Two ranks of one worker", f"{two:,.0f}", "", "")
    row("One rank of two workers", f"{one:,.0f}", f"{two / one:.2f}", 0.85)
    row(f"PyTorch over gloo, {peer.setting}", f"{theirs:,.0f}", f"{two / theirs:.2f}", 2)


def efficiency(step_seconds: float, parameters: int, machines: int, gigabits: int) -> float:
    """The share of a step spent computing. A rank sends gradient and weights, less its own range."""
    sent = 2 * 4 * parameters * (machines - 1) / machines
    latency = LATENCIES[gigabits] * (2 + ROUNDS * math.log2(machines))
    return step_seconds / (step_seconds + sent / (PAYLOAD * gigabits * 1e9 / 8) + latency)


def predict(seconds: float) -> None:
    """A worker keeps its windows a step as machines are added, so the batch grows with them."""
    row = table("Shape", "Windows a worker", "Measured step", "Gb/s", *(f"{n} machines" for n in MACHINES))
    for name, windows in (("small", 8), ("medium", 1), ("medium", 8)):
        load = SHAPES[name].but(batch=2 * windows)
        step = load.batch * load.context / ours(load, seconds, 1, 2)
        parameters = parameter_count(
            Shape(True, load.layers, load.heads, load.width, load.context, load.vocabulary)
        )
        print(f"{name}: {parameters:,} parameters", file=sys.stderr)
        for gigabits in LATENCIES:
            shares = (f"{efficiency(step, parameters, count, gigabits):.0%}" for count in MACHINES)
            row(name, windows, f"{1000 * step:.0f} ms", gigabits, *shares)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("ranks", "prediction"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=7)
    parser.add_argument("--peer", help='as in "fp32 compiled" (default: race PyTorch\'s settings)')
    arguments = parser.parse_args()
    print(machine())
    if arguments.only != "prediction":
        compare(arguments.seconds, arguments.rounds, arguments.peer)
    if arguments.only != "ranks":
        print("\nPredicted efficiency:")
        predict(arguments.seconds)


if __name__ == "__main__":
    main()
