"""The settings that the user left open."""

import math
from typing import Any

from distgpt.model.parameters import Shape, parameter_count
from distgpt.settings import Settings
from distgpt.text.corpus import Corpus
from distgpt.training.machine import usable_cores

DEFAULTS: dict[str, Any] = {"steps": 2000, "warmup": 100, "dropout": 0.0, "weight_decay": 0.1}
PRESETS: dict[str, dict[str, Any]] = {
    "tiny": {"layers": 2, "heads": 4, "width": 64, "context": 64, "batch": 8},
    "small": {"layers": 4, "heads": 4, "width": 128, "context": 64, "batch": 12},
    "medium": {"layers": 6, "heads": 6, "width": 384, "context": 256, "batch": 16},
    "large": {"layers": 8, "heads": 8, "width": 512, "context": 512, "batch": 16},
    "article": {
        "arch": "classic", "layers": 1, "heads": 4, "width": 32, "context": 8, "init_std": 0.02,
        "windows": "prefix", "batch": 1, "steps": 2000, "lr": 1e-3, "warmup": 100,
        "schedule": "cosine", "beta2": 0.95, "weight_decay": 0.0, "embedding_rate": 1.0, "dropout": 0.0,
        "log_every": 100, "eval_every": 0, "samples": 20,
    },
}  # fmt: skip


def choose_settings(typed: dict[str, Any], corpus: Corpus) -> Settings:
    """What the user typed wins over the preset, and that over the rules here."""
    values: dict[str, Any] = (
        {"workers": usable_cores()} | DEFAULTS | PRESETS[typed.get("preset") or "small"] | typed
    )
    if "time" in typed and "steps" not in typed:
        values["steps"] = None
    if values.get("lines") and typed.keys().isdisjoint({"preset", "layers"}):
        values["layers"] = 2  # Short documents have little for deeper layers to find.
    if "heads" not in typed:
        values["heads"] = fitting_heads(values["width"], values["heads"])
    elif "width" not in typed:
        values["width"] = round_up(values["width"], 2 * values["heads"])
    if "batch" not in typed and typed.get("preset") != "article":
        values["batch"] = round_up(values["batch"], values.get("shards", values["workers"]))
    values.setdefault("shards", min(values["workers"], values["batch"]))
    values.setdefault("lr", 2e-3 * min(1, math.sqrt(128 / values["width"])))
    if "lr_min" not in typed:
        values["lr_min"] = values["lr"] / 100
    return Settings(**pace(values, corpus) | values)


def pace(values: dict[str, Any], corpus: Corpus) -> dict[str, Any]:
    """How often to log, validate and save, so that each costs a long run about a hundredth of its time."""
    tokens, steps = values["batch"] * values["context"], values["steps"]
    shape = Shape(True, values["layers"], 1, values["width"], 1, len(corpus.vocabulary))
    validation_steps = (corpus.validation.length + 8000) / tokens  # with the save of a new best
    eval_every = 60 * validation_steps
    if steps:  # A short run pays more, to see a curve at all.
        eval_every = min(eval_every, max(steps / 4, 3 * validation_steps, 50))
    return {
        "log_every": min(100, round_number((steps or 2000) / 20)),
        "eval_every": round_number(eval_every),
        "save_every": 60.0 * math.ceil(parameter_count(shape) / 15e6),
        "samples": 20 if values.get("lines") else 1,
    }


def fitting_heads(width: int, wanted: int) -> int:
    """The count nearest to `wanted` that gives each head an even share of the width."""
    fitting = [heads for heads in range(1, 257) if width % (2 * heads) == 0]
    return min(fitting, key=lambda heads: abs(math.log(heads / wanted)), default=1)


def round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


def round_number(least: float) -> int:
    """The first of 1, 2, 5, 10, 20, 50... that is not below `least`."""
    return next(digit * 10**power for power in range(20) for digit in (1, 2, 5) if digit * 10**power >= least)


def closing_samples(settings: Settings) -> dict[str, Any]:
    """How to draw the samples that end a run."""
    if settings.preset == "article":
        return {"length": 8, "temperature": 0.5, "top_k": 20}
    return {"temperature": 0.5} if settings.lines else {}
