"""What each lower precision costs in validation loss: the same run in it and in fp32, for each seed.

python benchmarks/precision.py int8 int8:avx2 bf16 --seeds 1 2 3 -- --data FILE --steps 2000 ...

After a colon comes a value of DISTGPT_CPU. With --time in place of --steps, it compares at equal time.
"""

import argparse
import json
import statistics
import sys

from harness import machine, new_folder, output_of, split_options, start_distgpt, table

from distgpt.engine.target import CAP_VARIABLE


def validation_losses(side: str, seed: int, options: list[str]) -> dict[int, float]:
    """By step."""
    (precision, _, cap), run = side.partition(":"), new_folder()
    words = [*options, "--precision", precision, "--seed", seed, "--samples", 0, "--run", run]
    output_of(start_distgpt(*words, **{CAP_VARIABLE: cap}))
    if f"engine, {precision} (" not in (run / "train.log").read_text():
        raise SystemExit(f"This CPU has no {side}.")
    records = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return {record["step"]: record["val_loss"] for record in records if "val_loss" in record}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("precisions", nargs="+")
    parser.add_argument("--baseline", default="fp32", help="such as fp32:avx2")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    own, options = split_options(sys.argv[1:])
    arguments = parser.parse_args(own)
    sides = [arguments.baseline, *arguments.precisions]

    def show(seed: object, step: object, losses: list[float]) -> list[float]:
        row(seed, step, f"{losses[0]:.4f}", *(f"{loss - losses[0]:+.4f}" for loss in losses[1:]))
        return losses

    print(machine())
    row, last = table("Seed", "Step", *sides), []
    for seed in arguments.seeds:
        curves = [validation_losses(side, seed, options) for side in sides]
        for step in [step for step in curves[0] if all(step in curve for curve in curves)][:-1]:
            show(seed, step, [curve[step] for curve in curves])
        last.append(show(seed, "last", [curve[max(curve)] for curve in curves]))
    show("mean", "last", [statistics.mean(column) for column in zip(*last, strict=True)])


if __name__ == "__main__":
    main()
