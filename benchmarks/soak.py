"""Trains for a while, and shows whether memory, open files, disk use and speed stay flat.

python benchmarks/soak.py --minutes 20 [any options of train]
"""

import argparse
import contextlib
import json
import sys
import tempfile
import time
from pathlib import Path

import psutil

LAUNCH = Path(__file__).resolve().parent.parent / "launch.py"
COLUMNS = ("minute", "step", "tokens/s", "memory MB", "open files", "processes", "disk MB", "checkpoints")


def latest_record(run: Path) -> dict[str, float] | None:
    with contextlib.suppress(FileNotFoundError, IndexError):
        return dict(json.loads((run / "metrics.jsonl").read_text().split("\n")[-2]))
    return None


def usage(server: psutil.Process, run: Path) -> list[float]:
    """The last five columns. Memory is resident, and what is shared counts for each process."""
    family = [server, *server.children(recursive=True)]
    memory = sum(process.memory_info().rss for process in family)
    files = sum(process.num_handles() if psutil.WINDOWS else process.num_fds() for process in family)
    disk = sum(path.stat().st_size for path in run.iterdir() if path.is_file())
    return [memory / 1e6, files, len(family), disk / 1e6, len(list(run.glob("*.safetensors")))]


def watch(server: psutil.Popen, run: Path, period: float, periods: int) -> None:
    while not (before := latest_record(run)) and server.poll() is None:
        time.sleep(0.1)
    began = time.monotonic()
    print("".join(f"{name:>13}" for name in COLUMNS))
    for number in range(1, periods + 1):
        with contextlib.suppress(psutil.TimeoutExpired):
            server.wait(max(0, began + number * period - time.monotonic()))
        if server.poll() is not None or not before:
            return
        with contextlib.suppress(psutil.Error, FileNotFoundError):  # Something ended as we looked.
            now = latest_record(run) or before
            speed = (now["tokens"] - before["tokens"]) / ((now["seconds"] - before["seconds"]) or 1)
            row = [number * period / 60, now["step"], speed, *usage(server, run)]
            digits = (1, 0, 0, 1, 0, 0, 1, 0)
            print("".join(f"{value:13,.{d}f}" for value, d in zip(row, digits, strict=True)), flush=True)
            before = now


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--periods", type=int, default=10, help="rows to print")
    arguments, options = parser.parse_known_args()
    seconds = 60 * arguments.minutes
    with tempfile.TemporaryDirectory() as folder:
        run, output = Path(folder) / "run", Path(folder) / "output"
        # A little longer than we watch, so that the last row still sees it training.
        words = [sys.executable, LAUNCH, "--run", run, "--time", f"{seconds + 3:.0f}s", "--samples", "0"]
        with output.open("wb") as file:
            server = psutil.Popen([*map(str, words), *options], stdout=file, stderr=file)
        try:
            watch(server, run, seconds / arguments.periods, arguments.periods)
        finally:
            status = server.wait()
        lines = output.read_text(encoding="utf-8").splitlines()
        print("\n".join(line for line in lines if not line.startswith(("step ", "To sample", "Run:"))))
    return int(status)


if __name__ == "__main__":
    sys.exit(main())
