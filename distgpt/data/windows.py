"""`--windows even`: where each window starts, so that one pass reads nearly all of the text, and once.

The text is a ring, cut into blocks of one context. A pass visits every block once, and each pass cuts the
ring at other places. All follows from the settings and the step, so a checkpoint has no position to store.

While the context grows, a block is read as several short windows. Neighbouring windows have similar
gradients, so the later parts of a block are delayed by some steps. The delays shrink as the context grows,
which skips the few parts that are still waiting.
"""

import math
from functools import lru_cache
from itertools import count

from distgpt.model.rng import FOR_STARTS, fold_in, random_below
from distgpt.optim.schedule import FULL_CONTEXT_EVERY
from distgpt.settings import Settings

GOLDEN_SHARE = (3 - math.sqrt(5)) / 2
MAX_SKIPPED = 0.07  # of a run, or of a pass if that is longer


class EvenWindows:
    def __init__(self, settings: Settings, tokens: int) -> None:
        self.tokens, self.context, self.batch, self.seed = (
            tokens,
            settings.context,
            settings.batch,
            settings.seed,
        )
        self.blocks = -(-tokens // self.context)
        # A stride that shares no factor with the number of blocks visits them all. One near the golden
        # ratio also spreads any stretch of a pass evenly over the text.
        strides = count(round(GOLDEN_SHARE * self.blocks))
        self.stride = next(stride for stride in strides if math.gcd(stride, self.blocks) == 1)
        # How many different delays there may be. The text of half the longest delay is skipped.
        steps = max(self.blocks / self.batch, settings.steps or 0)
        self.delays = 1 + int(2 * MAX_SKIPPED * steps / FULL_CONTEXT_EVERY)

    def start(self, step: int, context_divisor: int, window: int) -> int:
        """Of one of the step's `batch * cuts` windows."""
        block, part = divmod(window, context_divisor)
        # In multiples of FULL_CONTEXT_EVERY, so that it never leads into a block that was read whole.
        delay = part * min(self.delays, context_divisor) // context_divisor * FULL_CONTEXT_EVERY
        passes, visit = divmod((step - 1 - delay) * self.batch + block, self.blocks)
        place = visit * self.stride % self.blocks * self.context + part * self.context // context_divisor
        return (place + _offset(self.seed, passes, self.tokens)) % self.tokens


@lru_cache(maxsize=64)
def _offset(seed: int, passes: int, tokens: int) -> int:
    """Where a pass's first block begins."""
    return random_below(fold_in(fold_in(seed, FOR_STARTS), passes), tokens)
