"""How long it takes to ask a model, and `score` beside `eval` and beside batched PyTorch.

    python benchmarks/asking.py FOLDER [commands] [evaluate] [pytorch]

The texts and the runs are made in FOLDER, and used again if they are there. A command's time is from starting
Python to its exit. Python's is that of the call, on a model that is loaded. Sides take turns, and each figure
is a median.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from harness import (
    ENVIRONMENT,
    HERE,
    LAUNCH,
    SHAPES,
    alternate,
    machine,
    new_folder,
    seconds_of,
    table,
    text_for,
)

import distgpt

ROUNDS = 3
PYTORCH_HEADINGS = "Lines", "distgpt, s", "PyTorch's best setting", "PyTorch, s", "Ratio", "Differs by"
RUNS = {  # the text, and the options
    "names": ("names.txt", {"lines": True, "preset": "tiny", "steps": 500}),
    "sentences": ("sentences.txt", {"lines": True, "preset": "small", "context": 128, "steps": 200}),
    "prose": ("sentences.txt", {"preset": "small", "context": 256, "batch": 4, "steps": 200}),
}


def prepare(folder: Path) -> None:
    if not folder.exists():
        folder.mkdir(parents=True)
        rng, syllables = random.Random(0), [a + b for a in ("", *"bcdfghjklmnprstvz") for b in "aeiouy"]
        names = ("".join(rng.choices(syllables, k=rng.randint(2, 5))) + "\n" for _ in range(100_000))
        (folder / "names.txt").write_text("".join(names))
        shutil.copy(text_for(SHAPES["small"].but(lines=True), 220_000), folder / "sentences.txt")
    for name, (text, options) in RUNS.items():
        distgpt.train(folder / text, run=folder / name, resume=True, **options)


def command(*words: object, typed: str = "", launch: list[str] = LAUNCH, **variables: str) -> None:
    done = subprocess.run(
        [*launch, *map(str, words)], input=typed.encode(), env=ENVIRONMENT | variables, capture_output=True
    )
    if done.returncode:
        raise SystemExit(done.stderr.decode())


def first_byte(*words: object) -> None:
    """As in `| head -c 1`: until the command has noticed that its pipe is closed."""
    with subprocess.Popen([*LAUNCH, *map(str, words)], env=ENVIRONMENT, stdout=subprocess.PIPE) as process:
        process.stdout.read(1)


def race(*sides: Callable[[], object]) -> list[float]:
    return alternate([partial(seconds_of, side) for side in sides], ROUNDS)


def commands(folder: Path) -> None:
    names, prose = distgpt.load(folder / "names"), distgpt.load(folder / "prose")
    text, many = (folder / "sentences.txt").read_text(encoding="utf-8")[100:], folder / "names.txt"
    row = table("", "Input", "Command, s", "Python, s")

    def both(name: str, size: str, typed: Callable[[], object], called: Callable[[], object]) -> None:
        row(f"`{name}`", size, *(f"{s:.2f}" if s >= 0.1 else f"{s:.4f}" for s in race(typed, called)))

    both("score", "1 name", partial(command, "score", names.run, "ana"), partial(names.score, "ana"))
    both(
        "score", "100,000 names",
        partial(command, "score", names.run, "--data", many), partial(names.score, data=many),
    )  # fmt: skip
    for length in (5, 50_000):
        prompt = text[:length]
        both(
            "predict", f"{length:,} characters",
            partial(command, "predict", prose.run, f"--prompt={prompt}"), partial(prose.predict, prompt),
        )  # fmt: skip
    both(
        "sample", "the first character",
        partial(first_byte, "sample", prose.run, "--length", 10**8), lambda: next(prose.stream(length=10**8)),
    )  # fmt: skip
    for length in (100, 10_000):  # The stop text never comes.
        both(
            "sample --stop", f"{length:,} characters",
            partial(command, "sample", prose.run, "--length", length, "--stop", " never ", "--seed", 1),
            partial(prose.sample, length=length, stop=" never ", seed=1),
        )  # fmt: skip
    for count in (1, 1000):
        both(
            "sample --interactive", f"{count:,} typed",
            partial(command, "sample", names.run, "--interactive", typed="ma\n" * count),
            lambda count=count: [names.sample("ma", count=1) for _ in range(count)],
        )  # fmt: skip
    for length in (5, 256):
        prompt = text[:length]
        both(
            "attention --layer --head", f"{length} characters",
            partial(command, "attention", prose.run, f"--prompt={prompt}", "--layer", 3, "--head", 1),
            partial(prose.attention, prompt, layer=3, head=1),
        )  # fmt: skip
    for count in (2, 8):
        runs = [shutil.copytree(names.run, new_folder() / f"run-{number}") for number in range(count)]
        out = new_folder() / "report.html"
        both(
            "report", f"{count} runs",
            partial(command, "report", *runs, "--out", out), partial(distgpt.report, runs, out),
        )  # fmt: skip
    config = new_folder() / "options.toml"
    config.write_text(f"data = '{many}'\nlines = true\npreset = 'tiny'\nsteps = 1\nsamples = 0\n")
    both(
        "--config", "a run of 1 step",
        lambda: command("--config", config, "--run", new_folder()),
        lambda: distgpt.train(config=config, run=new_folder()),
    )  # fmt: skip
    completing = {"_ARGCOMPLETE": "1", "COMP_LINE": "distgpt --la", "COMP_POINT": "12"}
    for name, typed in {
        "`--version`": partial(command, "--version"),
        "`python -m distgpt --help`": partial(command, "--help", launch=[sys.executable, "-m", "distgpt"]),
        "completion": partial(command, **completing, _ARGCOMPLETE_STDOUT_FILENAME=str(config)),
    }.items():
        row(name, "", f"{race(typed)[0]:.2f}", "")


def evaluate(folder: Path) -> None:
    """`eval` keeps the file's tokens in its cache, and a loaded model keeps its n-gram."""
    model, data = distgpt.load(folder / "names"), folder / "names.txt"
    model.evaluate(data)
    of_eval, as_table, as_json, evaluated, scored = race(
        partial(command, "eval", model.run, "--data", data),
        partial(command, "score", model.run, "--data", data),
        partial(command, "score", model.run, "--data", data, "--json"),
        partial(model.evaluate, data),
        partial(model.score, data=data),
    )
    row = table("100,000 names", "`score`, s", "`eval`, s", "Ratio")
    for name, ours, theirs in (
        ("Command", as_table, of_eval),
        ("Command, `--json`", as_json, of_eval),
        ("Python", scored, evaluated),
    ):
        row(name, f"{ours:.2f}", f"{theirs:.2f}", f"{ours / theirs:.2f}")


def pytorch(folder: Path) -> None:
    row = table(*PYTORCH_HEADINGS)
    for name in ("names", "sentences"):
        against_pytorch(folder / name, folder / RUNS[name][0], name, ["fp32", "bf16"], row)


def against_pytorch(
    run: Path, file: Path, name: str, precisions: list[str], row: Callable[..., None]
) -> None:
    """For each precision, the mode and the tokens in a batch are chosen on a fifth of the lines."""
    model, texts = distgpt.load(run), file.read_text(encoding="utf-8").splitlines()
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, HERE / "peer_scoring.py", run, file], env=ENVIRONMENT, **pipes
    ) as peer:

        def ask(setting: str, count: int = len(texts)) -> tuple[float, list[float]]:
            print(json.dumps([setting, count]), file=peer.stdin, flush=True)
            return json.loads(peer.stdout.readline())

        best = []
        for precision in precisions:
            ask(f"{precision} compiled 1024", len(texts) // 5)  # This compiles it.
            settings = [
                f"{precision} {mode} {n}" for mode in ("eager", "compiled") for n in (1024, 4096, 16384)
            ]
            best.append(min(settings, key=lambda setting: ask(setting, len(texts) // 5)[0]))
        ours, differences = [score.log_prob for score in model.score(texts)], []
        for setting in best:
            differences.append(max(abs(a - b) for a, b in zip(ours, ask(setting)[1], strict=True)))
        peers = [lambda setting=setting: ask(setting)[0] for setting in best]
        seconds, *theirs = alternate([partial(seconds_of, partial(model.score, texts)), *peers], ROUNDS)
    for setting, other, difference in zip(best, theirs, differences, strict=True):
        cells = f"{seconds:.2f}", setting, f"{other:.2f}", f"{other / seconds:.2f}", f"{difference:.1g}"
        row(f"{len(texts):,} {name}", *cells)


def main() -> None:
    parts = {part.__name__: part for part in (commands, evaluate, pytorch)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", choices=parts, help="(default: all)")
    arguments = parser.parse_args()
    prepare(arguments.folder.absolute())
    print(machine())
    for name in arguments.parts or parts:
        parts[name](arguments.folder.absolute())


if __name__ == "__main__":
    main()
