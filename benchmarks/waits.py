"""Everything besides training that users wait for.

python benchmarks/waits.py [start] [demo] [text] [sample] [python]
"""

import functools
import json
import shutil
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import psutil
from harness import (
    HERE,
    PEER_SETTINGS,
    SHAPES,
    Workload,
    alternate,
    best_peer,
    machine,
    new_folder,
    output_of,
    seconds_of,
    start_distgpt,
    table,
    text_for,
)

import distgpt
from distgpt.engine.compiled import code_folder
from distgpt.system.files import CACHE_VARIABLE

SMALL = SHAPES["small"]


def to_first_step(*words: object, **variables: str) -> tuple[float, float]:
    """The seconds until the first step is printed, and the launching process's peak megabytes."""
    began = time.perf_counter()
    process = start_distgpt(*words, "--steps", 1000, "--run", new_folder(), **variables)
    assert process.stderr
    next(line for line in process.stderr if line.startswith("step 1/"))
    seconds = time.perf_counter() - began
    status = Path(f"/proc/{process.pid}/status")
    peak = int(status.read_text().split("VmHWM:")[1].split()[0]) / 1e3 if psutil.LINUX else float("nan")
    process.terminate()
    process.communicate()
    return seconds, peak


def start() -> None:
    row, cache = table("Wait", "Seconds"), {CACHE_VARIABLE: str(new_folder())}
    times = [seconds_of(lambda: output_of(start_distgpt("--help"))) for _ in range(5)]
    row("`--help`", f"{statistics.median(times):.2f}")
    fresh = [{CACHE_VARIABLE: str(new_folder())} for _ in range(2)]
    times = [to_first_step(*SMALL.options(), **empty)[0] for empty in (*fresh, cache)]
    row("First step ever, with compilation", f"{statistics.median(times):.1f}")
    for workers in (2, 8):
        times = [to_first_step(*SMALL.options(), "--workers", workers, **cache)[0] for _ in range(3)]
        row(f"First step, {workers} workers", f"{statistics.median(times):.2f}")


def demo() -> None:
    """With an empty cache, and a built-in corpus that is yet to be written."""
    folder = new_folder()
    shutil.copytree(HERE.parent / "distgpt", folder / "distgpt", ignore=shutil.ignore_patterns("__pycache__"))
    launch = [sys.executable, shutil.copy(HERE.parent / "launch.py", folder)]
    words, cache = ["--workers", 8, "--run", folder / "run"], {CACHE_VARIABLE: str(folder / "cache")}
    seconds = seconds_of(lambda: output_of(start_distgpt(*words, launch=launch, **cache)))
    loss = json.loads(output_of(start_distgpt("status", folder / "run", "--json")))["best_loss"]
    table("Fresh install", "Seconds", "Loss")(
        "`python launch.py --workers 8`", f"{seconds:.1f}", f"{loss:.4f}"
    )


def text() -> None:
    path, cache = text_for(SMALL, 480_000_000), new_folder()
    (cache / "compiled").symlink_to(code_folder())
    megabytes = path.stat().st_size / 1e6
    row = table(f"{megabytes:.0f} MB of text", "Seconds to the first step", "MB/s", "Peak memory")
    for name in ("First run", "Next run"):
        seconds, peak = to_first_step("--data", path, "--preset", "small", **{CACHE_VARIABLE: str(cache)})
        row(name, f"{seconds:.1f}", f"{megabytes / seconds:.0f}", f"{peak:.0f} MB")
    path.unlink()


@functools.cache
def small_run() -> Path:
    run = new_folder()
    output_of(start_distgpt(*SMALL.options(), "--steps", 150, "--samples", 0, "--run", run))
    return run


def sample() -> None:
    """In characters a second. Python is a loaded model, as the peer is; the command also starts and loads."""
    model = distgpt.load(small_run())
    row = table("Samples", "Python", "Command", "PyTorch, no cache", "Ratio", "PyTorch, cache", "Ratio")
    for count, length in ((1, 63), (1, 500)):
        options = {"count": count, "length": length, "seed": 1}
        words = [word for name, value in options.items() for word in (f"--{name}", value)]

        def speed(write: Callable[[], list[str]]) -> float:
            began = time.perf_counter()
            return sum(map(len, write())) / (time.perf_counter() - began)

        def command(words: list[object] = words) -> list[str]:
            return list(
                json.loads(output_of(start_distgpt("sample", small_run(), *words, "--json")))["samples"]
            )

        load = SMALL.but(batch=count, length=length)
        peers = [best_peer(job, load, PEER_SETTINGS, 0.3) for job in ("sample", "sample-cached")]
        sides = [lambda options=options: speed(lambda: model.sample(**options)), lambda: speed(command)]
        ours, whole, plain, cached = alternate(
            [*sides, *(lambda peer=peer: peer.speed(0.5) for peer in peers)], 3
        )
        cells = [f"{plain:,.0f}", f"{ours / plain:.1f}", f"{cached:,.0f}", f"{ours / cached:.1f}"]
        row(f"{count} of {length}", f"{ours:,.0f}", f"{whole:,.0f}", *cells)
        for peer in peers:
            peer.close()


def python() -> None:
    row = table("`--engine python`, the article's shape, two workers", "Tokens/s")
    for batch in (1, 2, 16):
        run, load = new_folder(), Workload(1, 4, 32, 8, batch, vocabulary=54, arch="classic")
        pace = ["--time", 3, "--log-every", 1, "--samples", 0, "--eval-every", 0]
        output_of(start_distgpt(*load.options(), "--engine", "python", "--workers", 2, *pace, "--run", run))
        last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-2])
        row(f"batch {batch}", f"{last['tokens'] / last['seconds']:,.0f}")


if __name__ == "__main__":
    print(machine())
    for part in (start, demo, text, sample, python):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()
