"""The wait for the first step, with the default tokens and with characters.

python benchmarks/tokens.py --texts "--data novels/train --val-data novels/validation.txt"
"""

import argparse
import shlex
import shutil
import statistics
import time

from harness import machine, new_folder, start_distgpt, table

from distgpt.engine.compiled import code_folder
from distgpt.engine.engines import load_engine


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--texts", nargs="+", required=True, metavar='"OPTIONS"', help="each names one text")
    parser.add_argument("--time", default="1m")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    print(machine())
    load_engine("compiled", print)  # Compiling is no part of the measurement.
    time_first_steps(arguments.texts, arguments.time, arguments.rounds)


if __name__ == "__main__":
    main()
