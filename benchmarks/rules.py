"""The experiments that the rules for sub-words rest on. Each changes a few options of one run on one core.

python benchmarks/rules.py novels/train tinyshakespeare.txt --only vocabulary negatives

Only training text is scored: blocks of the novels, and the tenth of Tiny Shakespeare before its last.
"""

import argparse
import shlex
from pathlib import Path

from harness import SCRATCH, machine
from recipes import compare

COMMON = "--workers 1 --eval-every 0 --context 512 --first-context 32 --batch 4"
SMALL = "--tokens 16384 --layers 3 --width 96 --heads 3"
MEDIUM = "--tokens 16384 --layers 3 --width 128 --heads 2 --batch 8"
NARROW = "--tokens 8192 --layers 2 --width 96 --heads 3"
PLAYS = "--holdout tail --tokens 2048 --layers 2 --width 96 --heads 3 --steps 2500"

# Each has its text, its options, and its variants. Those with --time compare at equal time.
EXPERIMENTS = {
    "size-20s": (
        "novels", "--tokens 8192 --layers 2 --width 64 --heads 2 --context 256 --time 20s",
        ["--layers 1", "--layers 1 --width 96 --heads 3", "--tokens 4096", "--layers 1 --tokens 16384"],
    ),
    "size-2m": (
        "novels", f"{SMALL} --time 2m",
        ["--layers 2", "--layers 2 --width 128 --heads 2", "--layers 1 --width 128 --heads 4"],
    ),
    "size-7m": (
        "novels", f"{MEDIUM} --time 7m", ["--width 192 --heads 3", "--batch 4", "--batch 4 --context 1024"]
    ),
    "vocabulary": ("novels", f"{SMALL} --time 2m", ["--tokens 8192", "--tokens 32768"]),
    "negatives": ("novels", f"{MEDIUM} --steps 700", [f"--negatives {count}" for count in (512, 1792, 0)]),
    "optimizer": (
        "novels", f"{SMALL} --steps 1600",
        [
            "--cooldown 0.6", "--lr 0.002 --embedding-rate 15", "--lr 0.0045 --embedding-rate 3",
            "--weight-decay 0.3", "--first-context 128", "--batch 8 --steps 800",
        ],
    ),
    "four-passes": (
        "few novels", f"{NARROW} --steps 3000",
        ["--embedding-decay 0", "--embedding-decay 0.05", "--weight-decay 0.8", "--dropout 0.05"],
    ),
    "many-passes": (
        "plays", PLAYS,
        [
            "--layers 4", "--steps 4000", "--tokens 1024", "--tokens 4096", "--embedding-decay 0.1",
            "--no-fast-head", "--dropout 0.03", "--dropout 0.2", "--negatives 0", "--batch 8 --steps 1250",
        ],
    ),
}  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("novels", type=Path, help="a folder")
    parser.add_argument("shakespeare", type=Path)
    parser.add_argument("--only", nargs="+", choices=EXPERIMENTS, default=EXPERIMENTS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1])
    arguments = parser.parse_args()
    plays = arguments.shakespeare.read_bytes()
    (SCRATCH / "plays.txt").write_bytes(plays[: len(plays) * 9 // 10])
    texts = {
        "novels": [arguments.novels],
        "few novels": sorted(arguments.novels.iterdir())[2::12],
        "plays": [SCRATCH / "plays.txt"],
    }
    print(machine())
    for name in arguments.only:
        text, options, variants = EXPERIMENTS[name]
        print(f"\n{name}: {options}")
        words = ["--data", *map(str, texts[text]), *shlex.split(f"{COMMON} {options}")]
        compare(words, variants, arguments.seeds)


if __name__ == "__main__":
    main()
