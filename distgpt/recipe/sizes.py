"""Ready shapes: the presets that a user can name, and the ladder that a run climbs by itself."""

import math
from typing import Any, NamedTuple

from distgpt.settings import Settings
from distgpt.text.corpus import Corpus

FIRST_CONTEXT = 32


class Size(NamedTuple):
    layers: int
    heads: int
    width: int
    context: int
    batch: int

    @property
    def parameters(self) -> int:
        """Of the blocks, which do not depend on the text."""
        return 12 * self.layers * self.width**2


PRESETS = {
    "tiny": Size(2, 4, 64, 64, 8),
    "small": Size(4, 4, 128, 64, 12),
    "medium": Size(6, 6, 384, 256, 16),
    "large": Size(8, 8, 512, 512, 16),
    "article": Size(1, 4, 32, 8, 1),
}

ARTICLE: dict[str, Any] = {
    "arch": "classic", "init_std": 0.02, "windows": "prefix", "batch": 1, "steps": 2000,
    "lr": 1e-3, "warmup": 100, "schedule": "cosine", "beta1": 0.9, "beta2": 0.95, "embedding_rate": 1.0,
    "weight_decay": 0.0, "dropout": 0.0, "log_every": 100, "eval_every": 0, "samples": 20,
}  # fmt: skip

# Each rung has about twice the parameters of the one before.
LADDER = (
    Size(1, 4, 16, 64, 2),
    Size(2, 4, 32, 64, 4),
    Size(2, 4, 48, 128, 4),
    Size(2, 4, 64, 256, 2),
    Size(4, 4, 64, 256, 4),
    Size(4, 4, 96, 512, 4),
    Size(4, 4, 128, 512, 4),
    Size(5, 5, 160, 512, 4),
    Size(6, 6, 192, 512, 8),
    Size(6, 8, 256, 512, 8),
    Size(8, 5, 320, 1024, 8),
    Size(8, 7, 448, 1024, 8),
    Size(10, 9, 576, 1024, 16),
    Size(12, 12, 768, 1024, 16),
)


def draft_of(size: Size, given: dict[str, Any], shards: int, longest_context: int | None = None) -> Settings:
    """A size, bent to what was given. That is enough to time a step: the rest is yet to be chosen.

    A rung of the ladder comes with a `longest_context`. Its context grows, and its batch counts in tokens.
    """
    values = size._asdict() | given
    if "heads" not in given:
        values["heads"] = fitting_heads(values["width"], size.heads)
    elif "width" not in given:
        values["width"] = round_up(size.width, 2 * given["heads"])
    batch = size.batch
    if longest_context:
        if "context" not in given:
            values["context"] = max(min(size.context, longest_context), given.get("first_context", 0))
            if values["context"] > FIRST_CONTEXT:
                values.setdefault("first_context", FIRST_CONTEXT)
        batch = math.ceil(size.batch * size.context / values["context"])
    if "batch" not in given:  # Equal shards keep every worker busy.
        values["batch"] = round_up(batch, shards)
    values.setdefault("shards", min(shards, values["batch"]))
    values |= dict.fromkeys(("steps", "lr", "log_every"), 1)
    unchosen = ("lr_min", "warmup", "weight_decay", "dropout", "eval_every", "save_every", "samples")
    values |= dict.fromkeys(unchosen, 0)
    return Settings(**values)


def useful_context(corpus: Corpus) -> int:
    """No token sees beyond its document, so twice a usual document's length will do."""
    stream = corpus.train.open()
    starts = range(0, len(stream), max(2000, len(stream) // 50))  # A list may be sorted by length.
    sample = [token for start in starts for token in stream[start : start + 2000]]
    length = len(sample) / max(1, sample.count(corpus.vocabulary.bos))
    return max(FIRST_CONTEXT, 1 << math.ceil(math.log2(2 * length)))


def fitting_heads(width: int, wanted: int) -> int:
    """The count nearest to `wanted` that gives each head an even share of the width."""
    fitting = [heads for heads in range(1, 257) if width % (2 * heads) == 0]
    return min(fitting, key=lambda heads: abs(math.log(heads / wanted)), default=1)


def round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit
