"""Sampling and scoring beside their peers, in characters a second.

    python benchmarks/sampling.py [subwords] [many] [long] [scoring] [--data TEXT]

subwords    a model of sub-words beside one of characters, of the same shape
many        1,000 samples at once, beside PyTorch with a KV cache
long        one long sample, beside llama.cpp on the export. `llama-completion` must be on the PATH.
scoring     `eval` and `score`, beside PyTorch in float32

All sides have their model loaded. They take turns, and each figure is a median.
"""

import argparse
import re
import shutil
import subprocess
import time
from functools import partial
from pathlib import Path
from typing import Any

from asking import PYTORCH_HEADINGS, against_pytorch
from harness import (
    ENVIRONMENT,
    PEER_SETTINGS,
    SHAPES,
    Workload,
    alternate,
    best_peer,
    machine,
    new_folder,
    output_of,
    seconds_of,
    start_distgpt,
    table,
    text_for,
)

import distgpt
from distgpt.model.parameters import parameter_count
from distgpt.system.machine import usable_cores

ROUNDS = 5
SMALL, MEDIUM = SHAPES["small"], SHAPES["medium"]
SUBWORDS = 4096


def model_of(load: Workload, steps: int, *options: object) -> distgpt.TrainedModel:
    """Trained for long enough that it draws tokens about as often as the text has them, and seldom ends."""
    run = new_folder()
    pace = ["--steps", steps, "--warmup", steps // 10, "--samples", 0]
    output_of(start_distgpt(*options or load.options(), *pace, "--run", run))
    return distgpt.load(run)


def sampling_speed(model: distgpt.TrainedModel, **options: Any) -> float:
    began = time.perf_counter()
    return sum(map(len, model.sample(seed=1, **options))) / (time.perf_counter() - began)


def subwords(data: Path) -> None:
    row = table("Layers, heads, width, context", "Samples", "Characters", f"{SUBWORDS:,} sub-words", "Ratio")
    for load in (SMALL, Workload(6, 4, 256, 512, 1)):
        words = [*load.shape_options(), "--data", data, "--val-tokens", 1000]
        models = [model_of(load, 80, *words, "--tokens", tokens) for tokens in ("chars", SUBWORDS)]
        for count, length in ((1, 2000), (64, 300)):
            sides = [partial(sampling_speed, model, count=count, length=length) for model in models]
            characters, ours = alternate(sides, 3)
            shape = f"{load.layers}, {load.heads}, {load.width}, {load.context}"
            row(
                shape,
                f"{count} of {length:,}",
                f"{characters:,.0f}",
                f"{ours:,.0f}",
                f"{ours / characters:.1f}",
            )


def many() -> None:
    """The peer writes them in batches of 250."""
    model, length = model_of(SMALL, 150), SMALL.context - 1
    peer = best_peer("sample-cached", SMALL.but(batch=250, length=length), PEER_SETTINGS, 0.3)
    sides = [partial(sampling_speed, model, count=1000, length=length), partial(peer.speed, 1.0)]
    ours, theirs = alternate(sides, ROUNDS)
    row = table("Samples", "distgpt", "Best PyTorch with a KV cache", "PyTorch", "Ratio")
    row(f"1,000 of {length}", f"{ours:,.0f}", peer.setting, f"{theirs:,.0f}", f"{ours / theirs:.2f}")
    peer.close()


def llama_speed(gguf: Path, context: int, length: int, setting: str) -> float:
    """By its own clock, which leaves out drawing the tokens. Its KV cache is float32 too."""
    words = ["-m", gguf, "-p", "0", "-n", length, "-c", context, "--context-shift", "--ignore-eos", "-no-cnv"]
    command = ["llama-completion", *map(str, words), "-ctk", "f32", "-ctv", "f32", "--perf", *setting.split()]
    done = subprocess.run(command, env=ENVIRONMENT, stdin=subprocess.DEVNULL, capture_output=True)
    log = done.stderr.decode(errors="replace")
    if done.returncode or not (found := re.search(r":\s+eval time .* ([\d.]+) tokens per second", log)):
        raise SystemExit(log)
    return float(found[1])


def long() -> None:
    """Past the context, llama.cpp shifts its cache by a half. distgpt computes three quarters of it anew."""
    if not shutil.which("llama-completion"):
        print("\nllama-completion is not on the PATH.")
        return
    row = table("Parameters", "Context", "Length", "distgpt", "Best llama.cpp", "llama.cpp", "Ratio")
    threads = sorted({max(1, usable_cores() >> halvings) for halvings in range(4)})
    settings = [f"-t {count} -fa {flash}" for count in threads for flash in ("on", "off")]
    for context, length in ((1024, 1000), (256, 1000)):
        model = model_of(MEDIUM.but(context=context, batch=1), 20)
        peer = partial(llama_speed, model.export("gguf", new_folder())[0], context, length)
        setting = max(settings, key=peer)
        ours, theirs = alternate([partial(sampling_speed, model, length=length), partial(peer, setting)], 3)
        size = f"{parameter_count(model.model.shape):,}"
        row(size, context, length, f"{ours:,.0f}", f"`{setting}`", f"{theirs:,.0f}", f"{ours / theirs:.2f}")


def scoring() -> None:
    """Of `eval`, the model's part. The whole command also starts, and fits and scores an n-gram."""
    model = model_of(SMALL, 20)
    peer, stream = best_peer("score", SMALL.but(batch=32), [["fp32"], *PEER_SETTINGS[1:]]), model.corpus.train
    sides = [lambda: stream.length / seconds_of(lambda: model._score(stream)), partial(peer.speed, 1.5)]
    ours, theirs = alternate(sides, 3)
    row = table("", "distgpt", "Best PyTorch in fp32", "PyTorch", "Ratio")
    row("`eval`", f"{ours:,.0f}", peer.setting, f"{theirs:,.0f}", f"{ours / theirs:.2f}")
    peer.close()

    lines = SMALL.but(lines=True, context=128)
    run, file = model_of(lines, 20).run, text_for(lines, 150_000)
    against_pytorch(run, file, "lines, by `score`", ["fp32"], table(*PYTORCH_HEADINGS))


def main() -> None:
    names = ["subwords", "many", "long", "scoring"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", choices=names, help="(default: all)")
    parser.add_argument("--data", type=Path, help="the text for `subwords` (default: made-up words)")
    arguments = parser.parse_args()
    parts = [lambda: subwords(arguments.data or text_for(SMALL, 300_000)), many, long, scoring]
    print(machine())
    for name, part in zip(names, parts, strict=True):
        if name in (arguments.parts or names):
            part()


if __name__ == "__main__":
    main()
