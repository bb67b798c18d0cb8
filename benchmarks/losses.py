"""The held-out loss that each --time buys, with nothing else given; a forecast from them; and the chart.

python benchmarks/losses.py FOLDER --times 20s 1m 6m --predict 30m -- --data TRAIN --val-data VALIDATION

The runs are made in FOLDER, and those that have finished there are used again. So give each text its own.
Runs of up to --seeds-until get three seeds, and the table has their median.
"""

import argparse
import json
import math
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness import machine, output_of, split_options, start_distgpt, table

from distgpt.options import duration
from distgpt.system.formatting import format_duration

SHOWN = ("tokens", "layers", "width", "context", "batch")
GPT2_READINGS = ("scored as distgpt is", "each passage by itself")
Curve = dict[float, float]  # from seconds to bits a character


def finished_run(run: Path, *words: object) -> dict[str, Any]:
    output_of(start_distgpt(*words, "--run", run, "--resume"))
    status: dict[str, Any] = json.loads(output_of(start_distgpt("status", run, "--json")))
    return status


def power_law(curve: Curve) -> Callable[[float], float]:
    """The least-squares fit of floor + scale * seconds^-exponent, with a floor of at least zero."""
    fits = []
    for exponent in (thousandths / 1000 for thousandths in range(10, 1000)):
        scale, floor = statistics.linear_regression([t**-exponent for t in curve], list(curve.values()))
        error = sum((floor + scale * t**-exponent - bits) ** 2 for t, bits in curve.items())
        fits.append((floor < 0, error, floor, scale, exponent))
    *_, floor, scale, exponent = min(fits)
    print(f"Fit: {floor:.3f} + {scale:.3f} seconds^-{exponent}")
    return lambda seconds: floor + scale * seconds**-exponent


def draw(path: Path, curves: dict[str, Curve], title: str, gpt2: list[float]) -> None:
    from matplotlib.figure import Figure

    axes = Figure(figsize=(7.2, 3.8), layout="constrained").add_subplot(xscale="log")
    for tokens, curve in curves.items():
        label = "distgpt" if tokens == "auto" else f"distgpt --tokens {tokens}"
        axes.plot(list(curve), list(curve.values()), marker="o", label=label)
        for seconds, bits in curve.items():
            axes.annotate(f"{bits:.2f}", (seconds, bits), (4, 5), textcoords="offset points")
    for bits, reading, style in zip(gpt2, GPT2_READINGS, ("--", ":"), strict=False):
        axes.axhline(bits, color="grey", linestyle=style, label=f"GPT-2 (124M), {reading}: {bits:.3f}")
    times = sorted({seconds for curve in curves.values() for seconds in curve})
    axes.set_xticks(times, [format_duration(t).replace("00s", "").replace("00m", "") for t in times])
    axes.set(title=title, xlabel="--time", ylabel="Held-out bits a character")
    axes.minorticks_off()
    axes.margins(0.08)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    axes.figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--times", nargs="*", default=[], metavar="TIME")
    parser.add_argument("--chars", nargs="*", default=[], metavar="TIME", help="times for --tokens chars")
    parser.add_argument("--seeds-until", type=duration, default="1m", metavar="TIME")
    parser.add_argument("--predict", nargs="*", default=[], metavar="TIME", help="from three --times or more")
    parser.add_argument("--chart", type=Path, help="a picture to write; it needs matplotlib")
    parser.add_argument("--title", default="", help="of the chart")
    parser.add_argument(
        "--gpt2", nargs=2, type=float, default=[], metavar="BITS", help=f"from gpt2.py: {GPT2_READINGS}"
    )
    own, options = split_options(sys.argv[1:])
    arguments = parser.parse_args(own)

    print(machine())
    row = table("`--time`", ", ".join(SHOWN), "Tokens trained", "Nats by seed", "Nats", "Bits")
    curves: dict[str, Curve] = {}
    for tokens, times in (("auto", arguments.times), ("chars", arguments.chars)):
        for limit in times:
            words = [*options, "--tokens", tokens, "--time", limit]
            runs = [
                finished_run(arguments.folder / f"{tokens}-{limit}-{seed}", *words, "--seed", seed)
                for seed in ((1, 2, 3) if duration(limit) <= arguments.seeds_until else (1,))
            ]
            median = sorted(runs, key=lambda run: run["best_loss"])[len(runs) // 2]
            settings, bits = median["settings"], median["best_loss"] / math.log(2)
            curves.setdefault(tokens, {})[duration(limit)] = bits
            row(
                limit,
                ", ".join(str(settings[name]) for name in SHOWN),
                f"{median['step'] * settings['batch'] * settings['context'] / 1e6:.1f} M",
                ", ".join(f"{run['best_loss']:.4f}" for run in runs),
                f"{median['best_loss']:.3f}",
                f"{bits:.3f}",
            )
    if arguments.predict:
        law = power_law(curves["auto"])
        for limit in arguments.predict:
            print(f"Predicted for {limit}: {law(duration(limit)):.3f} bits")
    if arguments.chart:
        draw(arguments.chart, curves, arguments.title, arguments.gpt2)


if __name__ == "__main__":
    main()
