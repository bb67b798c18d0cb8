"""How long the commands that use a run take: on a small run, and on 100 MB of text with 100,000 logged steps.

    python benchmarks/commands.py FOLDER

The text and the runs are made in FOLDER, and used again if they are there. Each time is the whole command's,
from starting Python to its exit, so it includes the model's own evaluation.
"""

import argparse
import itertools
import random
import tempfile
import time
from pathlib import Path

from harness import machine, output_of, start_distgpt

TEXT_BYTES = 100_000_000
LONG = "--layers 1 --heads 2 --width 16 --context 32 --batch 1 --workers 1 --steps 100000 --log-every 1"


def write_text(path: Path) -> None:
    """Lines of made-up words with Zipf's frequencies, so that the n-gram keeps meeting new 5-grams."""
    luck = random.Random(0)
    syllables = [a + b for a in ("", *"bcdfgjlmnprstvz", "br", "ch", "tr") for b in (*"aeiouãé", "es", "ar")]
    words = ["".join(luck.choices(syllables, k=luck.randint(1, 4))) for _ in range(100_000)]
    weights = list(itertools.accumulate(1 / rank for rank in range(1, len(words) + 1)))
    with path.open("wb") as file:
        while file.tell() < TEXT_BYTES:
            drawn = luck.choices(words, cum_weights=weights, k=80_000)
            file.write("".join(" ".join(drawn[i : i + 8]) + ".\n" for i in range(0, len(drawn), 8)).encode())


def seconds_of(*words: object) -> float:
    start = time.perf_counter()
    output_of(start_distgpt(*words))
    return time.perf_counter() - start


def time_commands(run: Path, has_lines: bool) -> None:
    commands = [
        "eval",
        "sample --novelty",
        *["sample --new"] * has_lines,
        "attention --prompt casa",
        "report",
        "export --format hf",
        "export --format gguf",
    ]
    for command in commands:
        name, *options = command.split()
        with tempfile.TemporaryDirectory() as empty:
            seconds = seconds_of(name, run, *options, *(["--out", empty] if name == "export" else []))
        print(f"{run.name:12} {command:26} {seconds:5.1f} s", flush=True)
    print(f"{run.name:12} {'report.html':26} {(run / 'report.html').stat().st_size / 1e6:5.2f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--prepare", action="store_true", help="make the text and the runs, and time nothing")
    arguments = parser.parse_args()
    text = arguments.folder / "large.txt"
    if not text.exists() or text.stat().st_size < TEXT_BYTES:
        arguments.folder.mkdir(parents=True, exist_ok=True)
        write_text(text)
    runs = {
        "small": ["--layers", 2, "--steps", 500],
        "large": ["--data", text, *LONG.split()],
        "large-lines": ["--data", text, "--lines", "--layers", 2, "--steps", 100],
    }
    print(machine())
    for name, options in runs.items():
        seconds_of("--run", arguments.folder / name, "--resume", *options)
        if not arguments.prepare:
            time_commands(arguments.folder / name, has_lines=name != "large")


if __name__ == "__main__":
    main()
