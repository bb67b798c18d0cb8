"""What a lower precision costs in validation loss: the same run in it and in fp32, for each seed.

python benchmarks/precision.py int8 --seeds 1 2 3 -- --data FILE --steps 2000 ...
"""

import argparse
import json
import sys

from harness import machine, new_folder, output_of, start_distgpt, table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("precision", choices=("bf16", "int8"))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    arguments, options = parser.parse_args(sys.argv[1:split]), sys.argv[split + 1 :]

    def loss(precision: str, seed: int) -> float:
        run = new_folder()
        output_of(
            start_distgpt(*options, "--precision", precision, "--seed", seed, "--samples", 0, "--run", run)
        )
        status = json.loads(output_of(start_distgpt("status", run, "--json")))
        if status["settings"]["precision"] != precision:
            raise SystemExit(f"This CPU has no {precision}.")
        return float(status["best_loss"])

    print(machine())
    row = table("Seed", "fp32", arguments.precision, "Difference")
    for seed in arguments.seeds:
        lower, full = loss(arguments.precision, seed), loss("fp32", seed)
        row(seed, f"{full:.4f}", f"{lower:.4f}", f"{lower - full:+.4f}")


if __name__ == "__main__":
    main()
