"""Ready shapes: the presets that a user can name, and the sizes that are chosen from when none is named."""

import math
from typing import Any, NamedTuple

from distgpt.data.corpus import Corpus
from distgpt.model.parameters import ARCHITECTURES, Shape, block_parameter_count
from distgpt.settings import Settings

FIRST_CONTEXT = 32
CAPACITY = 210  # A text of N characters fills CAPACITY * N^(2/3) parameters: two million for a megabyte.


class Size(NamedTuple):
    layers: int
    heads: int
    width: int
    context: int
    batch: int

    @classmethod
    def of(cls, settings: Settings) -> Size:
        return cls(*(getattr(settings, name) for name in cls._fields))

    @property
    def parameters(self) -> int:
        """Of the blocks, which do not depend on the text."""
        shape = Shape(ARCHITECTURES["rope"], self.layers, self.heads, self.width, self.context, 0)
        return self.layers * block_parameter_count(shape)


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

# Each size has about twice the parameters of the one before.
SIZES = (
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

# Much of what a small model knows about sub-words is in its embeddings and its head, so the smallest sizes
# are wider than for characters. The steps are larger, because each has to pass over those tables.
SUBWORD_SIZES = (
    Size(1, 2, 32, 128, 4),
    Size(1, 2, 64, 256, 4),
    Size(2, 2, 64, 512, 4),
    Size(2, 3, 96, 512, 4),
    Size(4, 3, 96, 512, 4),
    Size(4, 2, 128, 512, 8),
    Size(4, 3, 192, 512, 12),
    Size(5, 4, 256, 1024, 8),
    Size(8, 5, 320, 1024, 12),
    Size(8, 7, 448, 1024, 16),
    Size(10, 9, 576, 1024, 32),
    Size(12, 12, 768, 1024, 32),
)


def sizes_for(corpus: Corpus) -> list[Size]:
    """The sizes that this text can fill. A small text also gets small steps, so as to take enough of them."""
    text, characters = corpus.train.length, corpus.characters.train.length
    # Attention stops at a document's start, so short documents need only a short context.
    document = usual_length(corpus, corpus.vocabulary.bos)
    longest = max(SIZES[0].context, power_of_two(min(4 * document, text / 200)))
    steps_a_pass = 150 if corpus.vocabulary.is_subword else 60  # Weight decay needs them, to act within one.
    sizes: list[Size] = []
    for size in SUBWORD_SIZES if corpus.vocabulary.is_subword else SIZES:
        if sizes and size.parameters > CAPACITY * characters ** (2 / 3):
            break
        tokens, context = min(size.batch * size.context, text / steps_a_pass), min(size.context, longest)
        sizes.append(size._replace(context=context, batch=max(2, round(tokens / context))))
    return sizes


def usual_length(corpus: Corpus, delimiter: int) -> float:
    """The tokens from one `delimiter` to the next, in samples all over the text: a list may be sorted."""
    stream = corpus.train.open()
    starts = range(0, len(stream), max(2000, len(stream) // 50))
    sample = [token for start in starts for token in stream[start : start + 2000]]
    return len(sample) / max(1, sample.count(delimiter))


def draft_of(size: Size, given: dict[str, Any], is_chosen: bool = False) -> Settings:
    """A size, with the user's options in place of its own. That is enough to time a step."""
    values = size._asdict() | given
    if "heads" not in given:
        values["heads"] = fitting_heads(values["width"], size.heads)
    elif "width" not in given:
        values["width"] = round_up(size.width, 2 * given["heads"])
    if "context" not in given:
        values["context"] = max(size.context, given.get("first_context", 0))
        values.setdefault("first_context", FIRST_CONTEXT if is_chosen else 0)
    if "batch" not in given:
        batch = math.ceil(size.batch * size.context / values["context"]) if is_chosen else size.batch
        values["batch"] = round_up(batch, given.get("shards", 2))  # so that shards can be equal
    values.setdefault("shards", 1)
    values |= dict.fromkeys(("steps", "lr", "log_every"), 1)
    unchosen = ("lr_min", "warmup", "weight_decay", "dropout", "eval_every", "save_every", "samples")
    values |= dict.fromkeys(unchosen, 0)
    return Settings(**values)


def fitting_heads(width: int, wanted: int) -> int:
    """The count nearest to `wanted` that gives each head an even share of the width."""
    fitting = [heads for heads in range(1, 257) if width % (2 * heads) == 0]
    return min(fitting, key=lambda heads: abs(math.log(heads / wanted)), default=1)


def power_of_two(most: float) -> int:
    """The largest that is not above `most`."""
    return 1 << max(0, int(most).bit_length() - 1)


def round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit
