"""Every setting of a run. Those without a default here are chosen in `startup/`."""

import dataclasses
from dataclasses import dataclass
from functools import partial
from typing import Any

from distgpt.errors import InputError
from distgpt.model.parameters import ARCHITECTURES, Shape
from distgpt.options import Option, accept_fields, duration, option, paths

text = partial(option, group="data")
model = partial(option, group="model")
optimizer = partial(option, group="optimizer")
machine = partial(option, group="machine")
pace = partial(option, group="pace")

ENGINES = ("compiled", "python")
HOLDOUTS = ("spread", "tail")
PRESETS = ("tiny", "small", "medium", "large", "article")
LARGEST_SEED = 2**32 - 1
READING = ("encoding", "lines", "field", "template", "separator", "raw")  # `eval` and `score` take these too.
MIN_SUBWORDS, MAX_TOKENS = 300, 65_535  # The markers and the bytes take 258 places, and ids have 16 bits.
TOP = 10  # tokens that `predict` lists, by default


class WordOrNumber(Option):
    """An option whose value is one of its `choices`, or a whole number."""

    def _converted(self, value: Any) -> Any:
        return value if value in self.choices else super()._converted(value)

    def expected(self) -> str:
        return f"{', '.join(self.choices)} or a whole number from {self.low:,} to {self.high:,}"


@dataclass(frozen=True, kw_only=True)
class Settings:
    data: tuple[str, ...] = text(paths, "text files or folders (default: built-in Portuguese sentences)")
    lines: bool = text(bool, "each line is a document of its own, as in a list of names", False)
    encoding: str = text(str, "of files that have no byte order mark", "utf-8")
    field: str | None = text(
        str, "the field of each record that holds its text (default: text)", None, optional=True
    )
    template: str | None = text(
        str, 'joins several fields, as in "Q: {question}\\nA: {answer}"', None, optional=True
    )
    separator: str = text(str, "a line that is just this ends a document", "<|endoftext|>")
    raw: bool = text(bool, "read JSON, CSV and other records as plain text", False)
    clean: bool = text(bool, "straighten quotes and dashes, and tidy spaces and punctuation", False)
    holdout: str = text(
        str, "validate on blocks spread through each file, or on its tail", "spread", choices=HOLDOUTS
    )
    val_data: tuple[str, ...] = text(paths, "validate on these instead, and hold nothing out", ())
    val_tokens: int = text(
        int, "validate on about so many held-out tokens; 0: all (default: all, if --time allows)", 0
    )
    windows: str = text(
        str,
        "start windows evenly over the text, at random, or where lines start",
        "even",
        choices=("even", "random", "prefix"),
    )

    preset: str | None = model(
        str, "a ready shape (default: as suits the text and --time)", None, choices=PRESETS, optional=True
    )
    tokens: str | int = dataclasses.field(
        default="auto",
        metadata={
            "option": WordOrNumber(
                int,
                "characters, or so many sub-words; auto: as suits the text, if the shape is chosen too",
                "model",
                MIN_SUBWORDS,
                MAX_TOKENS,
                ("auto", "chars"),
            )
        },
    )
    arch: str = model(
        str, "rotary positions, or the article's learned ones", "rope", choices=tuple(ARCHITECTURES)
    )
    layers: int = model(int, "transformer blocks", low=1, high=256)
    heads: int = model(int, "attention heads in each block", low=1, high=256)
    width: int = model(int, "numbers in each token's vector", low=1, high=16_384)
    context: int = model(int, "tokens that the model sees at once", low=1, high=32_768)
    first_context: int = model(
        int, "the context at the start, from which it doubles to --context; 0: it never changes", 0
    )
    dropout: float = model(
        float, "share of the embedding and of each block's outputs that is zeroed", high=0.95
    )
    init_std: float = model(
        float, "deviation of all first weights; 0 gives each matrix its own", 0.0, high=10
    )
    seed: int = model(int, "decides the first weights, the windows and dropout", 42, high=LARGEST_SEED)

    batch: int = optimizer(int, "windows a step, over all workers", low=1, high=1_000_000)
    steps: int | None = optimizer(int, "steps to train (default: as suits the text)", low=1, optional=True)
    time: float | None = optimizer(
        duration,
        "time to train, such as 10m or 8h, for which a model is chosen",
        None,
        low=0.01,
        optional=True,
    )
    lr: float = optimizer(float, "the highest learning rate", low=1e-30, high=1e38)
    lr_min: float = optimizer(float, "the learning rate at the end", high=1e38)
    warmup: int = optimizer(int, "steps over which the rate rises")
    schedule: str = optimizer(
        str, "after the warm-up: flat and then linear, or a cosine", "linear", choices=("linear", "cosine")
    )
    cooldown: float = optimizer(
        float, "share of the run, at its end, over which a linear schedule falls", 0.6, low=0.01, high=1
    )
    clip: float = optimizer(float, "the largest global norm of a gradient; 0 never clips", 1.0)
    weight_decay: float = optimizer(float, "AdamW's decay, of all matrices but the embeddings", high=1000)
    beta1: float = optimizer(
        float, "how slowly Adam forgets gradients; 0.8 is chosen for a small batch", 0.9, high=0.99999
    )
    beta2: float = optimizer(float, "how slowly Adam forgets squared gradients", 0.99, high=0.99999)
    embedding_rate: float = optimizer(
        float, "the embeddings' learning rate, as a multiple of --lr", 5.0, high=1000
    )
    embedding_decay: float = optimizer(
        float, "AdamW's decay of the embeddings (default: chosen for sub-words)", 0.0, high=1000
    )
    fast_head: bool = optimizer(
        bool, "give the head the embeddings' rate and decay (default: for sub-words)", False
    )
    negatives: int = optimizer(
        int,
        "sampled softmax: tell each target from so many drawn tokens; 0: all (default: as suits --tokens)",
        0,
        high=MAX_TOKENS,
    )

    workers: int = machine(
        int, "the most worker processes (default: the usable physical cores)", low=1, high=1024
    )
    shards: int = machine(
        int,
        "parts of each batch (default: a few more than the workers, at most the batch)",
        low=1,
        high=65_536,
    )
    microbatch: int = machine(
        int, "the most windows that a worker computes at once; 0: as suits the cache", 0
    )
    ranks: int = machine(int, "the most ranks of a cluster that train; 0: all (default: all that help)", 0)
    wire: str = machine(
        str, "how gradients cross a cluster's network", "int8", choices=("int16", "int8", "int4")
    )
    engine: str = machine(str, "compiled by Numba, or the bare interpreter", "compiled", choices=ENGINES)
    precision: str = machine(
        str, "of matrix products in training", "auto", choices=("auto", "fp32", "bf16", "int8")
    )

    log_every: int = pace(int, "steps between logged lines", low=1)
    eval_every: int = pace(int, "steps between validations; 0: only at the end")
    save_every: float = pace(duration, "time between checkpoints (default: 60s, more for large models)")
    patience: int = pace(int, "finish after this many validations without a new best; 0: never", 0)
    samples: int = pace(int, "samples to print at the end", high=100_000)

    def __post_init__(self) -> None:
        accept_fields(self)
        if self.width % self.heads:
            raise InputError(f"--width {self.width} must be a multiple of --heads {self.heads}.")
        if ARCHITECTURES[self.arch].rope and self.width // self.heads % 2:
            raise InputError(
                f"--width {self.width} over --heads {self.heads} must be even: RoPE rotates pairs."
            )
        if self.first_context > self.context:
            raise InputError(
                f"--first-context {self.first_context} must not be above --context {self.context}."
            )
        if self.lr_min > self.lr:
            raise InputError(f"--lr-min {self.lr_min:g} must not be above --lr {self.lr:g}.")
        if self.shards > self.batch:
            raise InputError(
                f"--shards {self.shards} must not be above --batch {self.batch}: each needs a window."
            )
        if self.steps is None and self.time is None:
            raise InputError("A run needs --steps or --time.")

    @property
    def step_tokens(self) -> int:
        return self.batch * self.context

    @property
    def wire_bits(self) -> int:
        return int(self.wire.removeprefix("int"))

    def shape(self, vocabulary: int) -> Shape:
        return Shape(ARCHITECTURES[self.arch], self.layers, self.heads, self.width, self.context, vocabulary)


def without_auto_tokens(typed: dict[str, Any]) -> dict[str, Any]:
    """`--tokens auto` accepts whatever tokens a stored run has."""
    return {name: value for name, value in typed.items() if (name, value) != ("tokens", "auto")}


class Texts(Option):
    """An option that may be given several times. Python callers pass one text, a list of them, or None."""

    def _converted(self, value: Any) -> tuple[str, ...]:
        texts = [] if value is None else value if isinstance(value, list | tuple) else [value]
        if not all(isinstance(text, str) and text for text in texts):
            raise ValueError
        return tuple(texts)

    def expected(self) -> str:
        return "a text that is not empty"


@dataclass(frozen=True, kw_only=True)
class Sampling:
    prompt: str = option(str, "the text to continue", "")
    count: int | None = option(
        int, "samples (default: 20 lines, or one passage)", None, low=1, high=10**7, optional=True
    )
    length: int | None = option(
        int,
        "the most characters after the prompt (default: 500, or a whole short document)",
        None,
        high=10**8,
        optional=True,
    )
    temperature: float = option(float, "0 is greedy; higher is more daring", 0.8, high=1e6)
    top_k: int = option(int, "draw among this many likeliest tokens; 0: all", 0)
    top_p: float = option(float, "draw among the likeliest that make up this share", 1.0, low=1e-9, high=1)
    seed: int | None = option(
        int, "repeats the samples (default: new each time)", None, high=LARGEST_SEED, optional=True
    )
    stop: tuple[str, ...] = dataclasses.field(
        default=(), metadata={"option": Texts(str, "end a sample just before this text; may be repeated")}
    )

    def __post_init__(self) -> None:
        accept_fields(self)
