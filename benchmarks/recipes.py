"""The validation loss of a training command, and of variants of it. The variants take turns.

python benchmarks/recipes.py --seeds 1 2 3 --try "--first-context 0" "--width 128" -- --data FILE --time 1m
"""

import argparse
import shlex
import statistics
import sys
from typing import Any

from harness import machine, split_options, table, trained

SHOWN = ("tokens", "layers", "width", "context", "batch", "negatives", "dropout")


def compare(options: list[str], tried: list[str], seeds: list[int]) -> None:
    variants = ["", *tried]
    runs: dict[str, list[dict[str, Any]]] = {variant: [] for variant in variants}
    for seed in seeds:
        for variant in variants:
            runs[variant].append(trained(*options, *shlex.split(variant), "--seed", seed))

    row = table("Variant", ", ".join(SHOWN), "Steps", "Seconds", "Losses", "Median")
    for variant, results in runs.items():
        row(
            f"`{variant}`" if variant else "none",
            ", ".join(str(results[0]["settings"][name]) for name in SHOWN),
            f"{statistics.median(result['step'] for result in results):,.0f}",
            f"{statistics.median(result['seconds'] for result in results):.1f}",
            ", ".join(f"{result['best_loss']:.4f}" for result in results),
            f"{statistics.median(result['best_loss'] for result in results):.4f}",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--try", dest="variants", nargs="+", default=[], metavar='"OPTIONS"')
    own, options = split_options(sys.argv[1:])
    arguments = parser.parse_args(own)
    print(machine())
    compare(options, arguments.variants, arguments.seeds)


if __name__ == "__main__":
    main()
