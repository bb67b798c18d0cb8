"""What a lower precision costs in validation loss: the same run in it and in fp32, for each seed.

python benchmarks/precision.py int8 --seeds 1 2 3 -- --data FILE --steps 2000 ...
"""

import argparse
import sys

from harness import machine, split_options, table, trained


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("precision", choices=("bf16", "int8"))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    own, options = split_options(sys.argv[1:])
    arguments = parser.parse_args(own)

    def loss(precision: str, seed: int) -> float:
        status = trained(*options, "--precision", precision, "--seed", seed)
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
