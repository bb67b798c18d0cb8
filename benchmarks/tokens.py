"""The default tokens against `--tokens chars` in the same time, and the wait for the first step.

python benchmarks/tokens.py --times 2m 10m --texts "--data novels/train --val-data novels/validation.txt"
"""

import argparse
import math
import shlex
import shutil
import statistics
import time
from typing import Any

from harness import machine, new_folder, start_distgpt, table, trained

from distgpt.engine.compiled import code_folder
from distgpt.engine.engines import load_engine

SHOWN = ("layers", "width", "context", "batch")


def first_step_seconds(options: list[str], cache: str) -> float:
    """From the start of the command to its line about step 1."""
    began = time.perf_counter()
    with start_distgpt(*options, "--run", new_folder(), DISTGPT_CACHE=cache) as process:
        assert process.stderr
        lines = []
        for line in process.stderr:
            if line.startswith(("step 1 ", "step 1/")):
                seconds = time.perf_counter() - began
                process.terminate()
                process.communicate()
                return seconds
            lines.append(line)
    raise SystemExit("".join(lines))


def time_first_steps(texts: list[str], limit: str, rounds: int) -> None:
    row = table("Text", "Tokens", "First step, empty token cache", "Cached")
    for text in texts:
        for tokens in ("auto", "chars"):
            options, waits = [*shlex.split(text), "--time", limit, "--tokens", tokens], []
            for _ in range(rounds):
                cache = new_folder()
                shutil.copytree(code_folder(), cache / "compiled")
                waits.append([first_step_seconds(options, str(cache)) for _ in range(2)])
                shutil.rmtree(cache)
            row(
                f"`{text}`",
                tokens,
                *(f"{statistics.median(side):.1f} s" for side in zip(*waits, strict=True)),
            )


def compare(texts: list[str], times: list[str], seeds: list[int]) -> None:
    shape = ", ".join(SHOWN)
    row = table("Text", "Time", "Tokens", shape, "Bits a character", "With `--tokens chars`", shape, "Gain")
    for text in texts:
        for limit in times:
            options = [*shlex.split(text), "--time", limit]
            pairs = [
                [trained(*options, "--seed", seed, "--tokens", tokens) for tokens in ("auto", "chars")]
                for seed in seeds
            ]
            (auto, ours), (chars, theirs) = map(median_run, zip(*pairs, strict=True))
            row(
                f"`{text}`", limit, auto["tokens"], shape_of(auto), f"{ours:.3f}",
                f"{theirs:.3f}", shape_of(chars), f"{theirs - ours:.3f}",
            )  # fmt: skip


def median_run(runs: tuple[dict[str, Any], ...]) -> tuple[dict[str, Any], float]:
    """Its settings, and its loss in bits a character."""
    run = sorted(runs, key=lambda status: status["best_loss"])[len(runs) // 2]
    return run["settings"], run["best_loss"] / math.log(2)


def shape_of(settings: dict[str, Any]) -> str:
    return ", ".join(str(settings[name]) for name in SHOWN)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--texts", nargs="+", required=True, metavar='"OPTIONS"', help="each names one text")
    parser.add_argument("--times", nargs="+", default=["5s", "1m"], metavar="TIME")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1])
    parser.add_argument(
        "--first-step", action="store_true", help="time the start instead: with the first time, once a seed"
    )
    arguments = parser.parse_args()

    print(machine())
    load_engine("compiled", print)  # Compiling is no part of either measurement.
    if arguments.first_step:
        time_first_steps(arguments.texts, arguments.times[0], len(arguments.seeds))
    else:
        compare(arguments.texts, arguments.times, arguments.seeds)


if __name__ == "__main__":
    main()
