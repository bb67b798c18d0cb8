"""How speed and memory change with the workers and the corpus.

python benchmarks/scaling.py [workers] [corpus] [memory] [predicted]
"""

import collections
import statistics
import sys
import time
from itertools import pairwise
from typing import Any
from unittest import mock

import psutil
from harness import SHAPES, Peer, Training, Workload, alternate, machine, new_folder, table, text_for

from distgpt.model.parameters import parameter_count
from distgpt.startup.session import run_training
from distgpt.training.pool import Pool
from distgpt.training.tasks import ComputeGradient

SECONDS = {"small": 3, "medium": 6}


def workers() -> None:
    row = table(
        "Shape", "Two workers", "Two runs of one", "Share (target 90%)", "Eight workers", "Share (target 80%)"
    )
    for name, seconds in SECONDS.items():

        def together(*counts: int, name: str = name, seconds: int = seconds) -> float:
            runs = [Training(SHAPES[name], seconds, "--workers", count) for count in counts]
            return sum(run.speed() for run in runs)

        two, apart, eight = alternate([lambda: together(2), lambda: together(1, 1), lambda: together(8)], 3)
        row(name, f"{two:,.0f}", f"{apart:,.0f}", f"{two / apart:.0%}", f"{eight:,.0f}", f"{eight / two:.0%}")


def family(pid: int) -> list[psutil.Process]:
    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]


def under_way(training: Training) -> Training:
    """Once it has logged a second step, it has touched all its memory."""
    metrics = training.run / "metrics.jsonl"
    while not metrics.exists() or len(metrics.read_text().splitlines()) < 2:
        time.sleep(0.05)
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
    training = under_way(Training(SHAPES["medium"], 5))
    row("distgpt", f"{total([training.process.pid]):,.0f} MB")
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


def phases(load: Workload, shards: int, workers: int, steps: int) -> tuple[dict[str, float], int]:
    """The median seconds of a step's phases, and of the server's own work. Also the parameters."""
    times, marks, run = collections.defaultdict(list), [], Pool.run

    def timed(pool: Pool, tasks: list[Any]) -> Any:
        if isinstance(tasks[0], ComputeGradient):
            marks.append((time.perf_counter(), time.process_time()))
        began, results = time.perf_counter(), run(pool, tasks)
        times[type(tasks[0]).__name__].append(time.perf_counter() - began)
        return results

    shape = {name: getattr(load, name) for name in ("layers", "heads", "width", "context", "batch")}
    texts = {"data": text_for(load, 300_000), "val_data": text_for(load, 300, every_letter=False)}
    with mock.patch.object(Pool, "run", timed):
        # Not `distgpt.train`, whose seven samples for the report would fall on most of so few steps.
        pace = {"shards": shards, "workers": workers, "steps": steps, "clip": 0, "eval_every": 0}
        done = run_training(texts | shape | pace, new_folder())
    for place, name in enumerate(("step", "server")):
        times[name] = [after[place] - before[place] for before, after in pairwise(marks)]
    return {
        name: statistics.median(values[-(steps - 2) :]) for name, values in times.items()
    }, parameter_count(done.description.shape)


def predicted() -> None:
    """One worker does all of a step's tasks here. On N cores each does an Nth, and the server the same."""
    seconds, _ = phases(SHAPES["medium"], shards=2, workers=2, steps=8)
    print(f"\nThe server's own CPU time: {seconds['server'] / seconds['step']:.2%} of a medium step.")
    row = table(
        "Shape", "Cores", "Batch", "Gradient", "Update", "Server", "Predicted tokens/s", "Memory traffic"
    )
    for name, steps in (("small", 12), ("medium", 3)):
        for cores in (8, 32, 64):
            load = SHAPES[name].but(batch=-(-SHAPES[name].batch // cores) * cores)
            seconds, parameters = phases(load, shards=cores, workers=1, steps=steps)
            # With all cores the server sends as many update tasks as gradient tasks.
            parts = seconds["ComputeGradient"] / cores, seconds["Update"] / cores, 2 * seconds["server"]
            traffic = 4 * parameters * (4 * cores + 6) / sum(parts)
            speed = load.batch * load.context / sum(parts)
            row(
                name,
                cores,
                load.batch,
                *(f"{1e3 * part:.1f} ms" for part in parts),
                f"{speed:,.0f}",
                f"{traffic / 1e9:.0f} GB/s",
            )


if __name__ == "__main__":
    print(machine())
    for part in (workers, corpus, memory, predicted):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()
