"""What the benchmarks share: workloads, texts, both sides as processes, and the way of comparing them."""

import atexit
import dataclasses
import json
import os
import platform
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from distgpt.engine.target import this_machine
from distgpt.system.machine import usable_cores

HERE = Path(__file__).resolve().parent
LAUNCH = [sys.executable, str(HERE.parent / "launch.py")]

# These would hold the peer's BLAS back.
ENVIRONMENT = {k: v for k, v in os.environ.items() if not k.startswith(("OPENBLAS_", "OMP_NUM", "MKL_NUM"))}


@dataclasses.dataclass(frozen=True)
class Workload:
    layers: int
    heads: int
    width: int
    context: int
    batch: int
    vocabulary: int = 67
    arch: str = "rope"
    dropout: float = 0.0
    lines: bool = False
    length: int = 0  # of a sample

    def but(self, **changes: Any) -> Workload:
        return dataclasses.replace(self, **changes)

    def shape_options(self) -> list[object]:
        names = ("layers", "heads", "width", "context", "batch", "arch", "dropout")
        return [word for name in names for word in (f"--{name}", getattr(self, name))]

    def options(self, characters: int = 300_000) -> list[object]:
        """For distgpt. Validation is no part of a step, so it gets a short text."""
        texts = ["--data", text_for(self, characters), "--val-data", text_for(self, 300, every_letter=False)]
        return [*self.shape_options(), *texts, *["--lines"] * self.lines]

    def flops(self) -> float:
        """For each trained token: forward and backward, and of attention only the unmasked half."""
        return 6 * self.width * (self.layers * (12 * self.width + self.context + 1) + self.vocabulary)


SHAPES = {
    "small": Workload(4, 4, 128, 64, 12),
    "medium": Workload(6, 6, 384, 256, 16),
    "long": Workload(4, 4, 256, 1024, 4),
    "sub-word": Workload(6, 4, 256, 512, 8, vocabulary=4096),
}

SCRATCH = Path(tempfile.mkdtemp(prefix="distgpt-benchmark-"))
atexit.register(shutil.rmtree, SCRATCH, ignore_errors=True)


def new_folder() -> Path:
    return Path(tempfile.mkdtemp(dir=SCRATCH))


def text_for(load: Workload, characters: int, every_letter: bool = True) -> Path:
    """Lines of made-up words, in exactly the workload's vocabulary. No long passage occurs twice."""
    path = SCRATCH / f"{load.vocabulary}-{load.lines}-{characters}.txt"
    if not path.exists():
        rng = random.Random(characters)
        letters = [chr(0x4E00 + i if i > 60 else 48 + i) for i in range(load.vocabulary - 4 + load.lines)]
        words = ["".join(rng.choices(letters, k=rng.randint(2, 7))) for _ in range(2000)]
        lines = [
            " ".join(rng.choices(words, k=rng.randint(2, 14))) for _ in range(min(characters, 10**6) // 44)
        ]
        with path.open("w", encoding="utf-8") as file:
            file.write(("".join(letters) + "\n") * every_letter)
            for _ in range(max(1, characters // 10**6)):
                file.write("\n".join(lines) + "\n")
                rng.shuffle(lines)  # Preparing a text drops repeats of long passages.
    return path


def start_distgpt(*words: object, launch: Sequence[str] = LAUNCH, **variables: str) -> subprocess.Popen[str]:
    command, pipe = [*launch, *map(str, words)], subprocess.PIPE
    return subprocess.Popen(command, env=ENVIRONMENT | variables, stdout=pipe, stderr=pipe, encoding="utf-8")


def output_of(process: subprocess.Popen[str]) -> str:
    out, errors = process.communicate()
    if process.returncode:
        raise SystemExit(errors)
    return out


def trained(*words: object) -> dict[str, Any]:
    """The status of a run with these options, once it has finished."""
    run = new_folder()
    output_of(start_distgpt(*words, "--samples", 0, "--run", run))
    status: dict[str, Any] = json.loads(output_of(start_distgpt("status", run, "--json")))
    shutil.rmtree(run)
    return status


def split_options(words: list[str]) -> tuple[list[str], list[str]]:
    """A benchmark's own, and those after -- that are for distgpt."""
    split = words.index("--") if "--" in words else len(words)
    return words[:split], words[split + 1 :]


class Training:
    """The real command line, training for some seconds."""

    def __init__(
        self, load: Workload, seconds: float, *more: object, characters: int = 300_000, **details: Any
    ) -> None:
        self.run = new_folder()
        pace = [
            "--time",
            seconds,
            "--log-every",
            max(1, int(2e10 / load.flops() / load.batch / load.context)),
        ]
        quiet = ["--eval-every", 0, "--samples", 0, "--run", self.run]
        self.process = start_distgpt(*load.options(characters), *pace, *quiet, *more, **details)

    def speed(self) -> float:
        """Tokens a second, without the first step (the peer warms up too) and the last (which validates)."""
        output_of(self.process)
        first, *_, last, _ = map(json.loads, (self.run / "metrics.jsonl").read_text().splitlines())
        self.settings = json.loads(output_of(start_distgpt("status", self.run, "--json")))["settings"]
        shutil.rmtree(self.run)
        return float((last["tokens"] - first["tokens"]) / (last["seconds"] - first["seconds"]))


class Peer:
    """PyTorch with one setting, such as "fp32 eager threads". It sleeps between measurements."""

    def __init__(self, job: str, load: Workload, setting: str) -> None:
        self.setting = setting
        ranks = min(usable_cores(), load.batch) if "DDP" in setting else 1
        shared = {"RANKS": str(ranks), "STORE": (new_folder() / "store").as_uri(), "GLOO_SOCKET_IFNAME": "lo"}
        command = [sys.executable, str(HERE / "peer.py"), job, json.dumps(dataclasses.asdict(load)), setting]
        pipes: dict[str, Any] = {
            "stdin": subprocess.PIPE,
            "stdout": subprocess.PIPE,
            "text": True,
            "bufsize": 1,
        }
        self.processes: list[Any] = [
            subprocess.Popen(command, env=ENVIRONMENT | shared | {"RANK": str(rank)}, **pipes)
            for rank in range(ranks)
        ]
        if any(process.stdout.readline() != "ready\n" for process in self.processes):
            raise SystemExit(f"PyTorch failed with {setting}.")

    def speed(self, seconds: float) -> float:
        for process in self.processes:
            print(seconds, file=process.stdin)
        return min(float(process.stdout.readline()) for process in self.processes)

    def close(self) -> None:
        for process in self.processes:
            process.kill()
            process.communicate()


PEER_SETTINGS = [["fp32", "bf16"], ["threads", "one-thread"], ["eager", "compiled"]]  # for inference


def best_peer(job: str, load: Workload, choices: Sequence[Sequence[str]], seconds: float = 1.0) -> Peer:
    """Settles one choice after another, by racing each alternative against the best so far."""
    words = [choice[0] for choice in choices]
    best = Peer(job, load, " ".join(words))
    for place, choice in enumerate(choices):
        for word in choice[1:]:
            rival = Peer(job, load, " ".join([*words[:place], word, *words[place + 1 :]]))
            speeds = [rival.speed(seconds), best.speed(seconds)]
            if 0.75 < speeds[0] / speeds[1] < 1.33:  # Too close to call from one round.
                speeds = alternate([lambda side=side: side.speed(seconds) for side in (rival, best)], 3)
            print(
                f"  {rival.setting}: {speeds[0]:,.0f} against {best.setting}: {speeds[1]:,.0f}",
                file=sys.stderr,
            )
            best, loser = (rival, best) if speeds[0] > speeds[1] else (best, rival)
            words = best.setting.split()
            loser.close()
    return best


def seconds_of(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def alternate(sides: Sequence[Callable[[], float]], rounds: int) -> list[float]:
    """Each side's median. They take turns, so that the machine's moods hit all alike."""
    results = [[side() for side in sides] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*results, strict=True)]


def machine() -> str:
    info = Path("/proc/cpuinfo")
    names = [
        line.split(": ")[1]
        for line in (info.read_text() if info.exists() else "").splitlines()
        if "model name" in line
    ]
    return f"{names[0] if names else platform.processor()} ({this_machine().cpu}), {usable_cores()} cores"


def table(*headings: str) -> Callable[..., None]:
    """Prints the head of a Markdown table, and returns the function that prints a row."""

    def row(*cells: object) -> None:
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)

    print()
    row(*headings)
    print("|" + "---|" * len(headings))
    return row
