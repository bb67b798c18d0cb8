"""How speed and memory change with the workers, the cores and the corpus.

python benchmarks/scaling.py [workers] [unequal] [server] [corpus] [memory] [predicted] [--against CHECKOUT]

With --against, the first three and `memory` also measure another checkout of distgpt, in turn with this one.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from copy import replace
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from choices import imagined_run
from harness import LAUNCH, SHAPES, Peer, Training, Workload, alternate, machine, table, text_for

import distgpt
from distgpt.cluster.agreement import Hardware

SECONDS = {"small": 3, "medium": 6, "sub-word": 4}
CHECKOUTS = {"this": LAUNCH}


def workers() -> None:
    row = table("Shape", "Checkout", "Two workers", "Two runs of one", "Share", "Eight workers", "Share")
    for name, seconds in SECONDS.items():

        def together(launch: list[str], *counts: int, name: str = name, seconds: int = seconds) -> float:
            runs = [Training(SHAPES[name], seconds, "--workers", count, launch=launch) for count in counts]
            return sum(run.speed() for run in runs)

        cases = [(2,), (1, 1), (8,)]
        speeds = alternate([partial(together, at, *case) for at in CHECKOUTS.values() for case in cases], 3)
        for checkout, two, apart, eight in zip(CHECKOUTS, *[iter(speeds)] * 3, strict=False):
            shares = f"{two / apart:.0%}", f"{eight:,.0f}", f"{eight / two:.0%}"
            row(name, checkout, f"{two:,.0f}", f"{apart:,.0f}", *shares)


def unequal() -> None:
    """Two workers on a core each, with and without a busy program on one of the cores. Linux only."""
    cpus = sorted(os.sched_getaffinity(0))[:2]

    def speed(name: str, launch: list[str], is_shared: bool) -> float:
        spin = ["taskset", "-c", str(cpus[1]), sys.executable, "-c", f"while {is_shared}: pass"]
        with subprocess.Popen(spin) as rival:
            try:
                training = Training(SHAPES[name], SECONDS[name], "--workers", 2, launch=launch)
                while len(found := workers_of(training)) < 2:
                    time.sleep(0.02)
                for worker, cpu in zip(found, cpus, strict=True):
                    worker.cpu_affinity([cpu])
                return training.speed()
            finally:
                rival.kill()

    row = table("Shape", "Checkout", "Free cores", "One half taken", "Share")
    for name in SECONDS:
        sides = [
            partial(speed, name, at, is_shared) for at in CHECKOUTS.values() for is_shared in (False, True)
        ]
        for checkout, free, taken in zip(CHECKOUTS, *[iter(alternate(sides, 3))] * 2, strict=False):
            row(name, checkout, f"{free:,.0f}", f"{taken:,.0f}", f"{taken / free:.0%}")


def workers_of(training: Training) -> list[psutil.Process]:
    return [child for child in family(training.process.pid) if "spawn_main" in " ".join(child.cmdline())]


def server() -> None:
    """The CPU time of the server's process in a step of the small shape, with a window for each worker."""

    def cost(launch: list[str], count: int) -> float:
        options = "--workers", count, "--log-every", 10
        training = Training(SHAPES["small"].but(batch=count), 3600, *options, launch=launch)
        process, marks = psutil.Process(training.process.pid), []
        for lines in (3, 13):
            step = json.loads(logged(training, lines)[-1])["step"]
            marks.append((step, sum(process.cpu_times()[:2])))
        training.process.terminate()
        training.process.communicate()
        return (marks[1][1] - marks[0][1]) / (marks[1][0] - marks[0][0])

    row = table("Workers", *(f"Server's time a step, {checkout}" for checkout in CHECKOUTS))
    for count in (64, 128):
        row(count, *(f"{1e3 * cost(launch, count):.1f} ms" for launch in CHECKOUTS.values()))


def family(pid: int) -> list[psutil.Process]:
    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]


def logged(training: Training, lines: int) -> list[str]:
    metrics = training.run / "metrics.jsonl"
    while not metrics.exists() or len(found := metrics.read_text().splitlines()) < lines:
        if training.process.poll() is not None:
            raise SystemExit(f"The run ended too early.\n{training.process.communicate()[1]}")
        time.sleep(0.05)
    return found


def under_way(training: Training) -> Training:
    """Once it has logged a second step, it has touched all its memory."""
    logged(training, 2)
    return training


def corpus() -> None:
    private: dict[int, int] = {}

    def speed(characters: int) -> float:
        training = under_way(Training(SHAPES["small"], 3, characters=characters))
        time.sleep(2)
        memories = [worker.memory_info() for worker in family(training.process.pid)[1:]]
        private[characters] = max(memory.rss - memory.shared for memory in memories)
        return training.speed()

    sizes = 5_000_000, 50_000_000
    speeds = alternate([lambda size=size: speed(size) for size in sizes], 3)
    row = table("Characters", "Tokens/s", "A worker's private memory")
    for size, result in zip(sizes, speeds, strict=True):
        row(f"{size:,}", f"{result:,.0f}", f"{private[size] / 1e6:.1f} MB")


def memory() -> None:
    def total(pids: list[int]) -> float:
        return sum(process.memory_full_info().pss for pid in pids for process in family(pid)) / 1e6

    row = table("Medium shape", "PSS of all processes")
    for checkout, launch in CHECKOUTS.items():
        training = under_way(Training(SHAPES["medium"], 5, launch=launch))
        row(f"distgpt, {checkout}", f"{total([training.process.pid]):,.0f} MB")
        training.speed()
    for setting in ("fp32 eager threads", "fp32 compiled threads", "fp32 compiled DDP"):
        peer, peak = Peer("train", SHAPES["medium"], setting), 0.0
        for process in peer.processes:
            print(3, file=process.stdin)
        for _ in range(20):  # It frees and claims memory within each step.
            time.sleep(0.1)
            pids = [process.pid for process in peer.processes]
            peak = max(peak, sum(psutil.Process(pid).memory_full_info().pss for pid in pids) / 1e6)
        row(f"PyTorch, {setting}, peak", f"{peak:,.0f} MB")
        peer.close()


def predicted() -> None:
    """By the chooser's own model of a step: first against real runs, and then for more cores."""
    row = table("Shape", "Workers", "Predicted tokens/s", "Measured", "Error")
    for name, seconds in SECONDS.items():
        for count in (1, 2):
            load = SHAPES[name]
            options = {
                field: getattr(load, field) for field in ("layers", "heads", "width", "context", "batch")
            }
            options |= {"data": text_for(load, 300_000), "val_tokens": 1, "eval_every": 0, "workers": count}

            def prediction(load: Workload = load, options: dict[str, Any] = options) -> float:
                return 1000 * load.batch * load.context / distgpt.dry_run(**options, steps=1000).seconds

            def measurement(load: Workload = load, seconds: int = seconds, count: int = count) -> float:
                return Training(load, seconds, "--workers", count).speed()

            expected, real = alternate([prediction, measurement], 3)
            row(name, count, f"{expected:,.0f}", f"{real:,.0f}", f"{expected / real - 1:+.0%}")

    row = table("Cores", "Layers, width, context, batch", "Shards", "Predicted tokens/s", "Share of linear")
    for cores in (16, 64, 128):
        settings, stopwatch, _ = imagined_run(300, "8h", Hardware(1, cores, cores))
        speed, alone = (
            plan.step_tokens / stopwatch.step_seconds(plan)
            for plan in (settings, replace(settings, workers=1, shards=1))
        )
        shape = f"{settings.layers}, {settings.width}, {settings.context}, {settings.batch}"
        row(cores, shape, settings.shards, f"{speed:,.0f}", f"{speed / alone / cores:.0%}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (workers, unequal, server, corpus, memory, predicted)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", choices=parts, help="(default: all)")
    parser.add_argument("--against", type=Path, metavar="CHECKOUT")
    arguments = parser.parse_args()
    if arguments.against:
        CHECKOUTS["other"] = [sys.executable, str(arguments.against / "launch.py")]
    print(machine())
    for name in arguments.parts or parts:
        parts[name]()
