"""Threads that share the products of one sequence's decoding: see `matmul/one_row.py`."""

import threading
from collections.abc import Callable

from distgpt.model.primitives import Arithmetic

MAX_ASSISTANTS = 7  # A product has eight parts.


def assist(arithmetic: Arithmetic) -> None:
    """Take parts of the products that use this `arithmetic`, until none has come for a while.

    The plain product has no parts. The compiled engine replaces this function along with that.
    """


class Assistants:
    """They end by themselves when there is no work, so nothing needs closing."""

    def __init__(
        self, compiled_assist: Callable[[Arithmetic], None], arithmetic: Arithmetic, count: int
    ) -> None:
        self._assist, self._arithmetic, self.count = compiled_assist, arithmetic, min(count, MAX_ASSISTANTS)
        self._threads: list[threading.Thread] = []

    def wake(self) -> None:
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        while len(self._threads) < self.count:
            self._threads.append(threading.Thread(target=self._assist, args=(self._arithmetic,)))
            self._threads[-1].start()
