"""How much of a cluster's time goes to the network, and what to do if that is most of it."""

import math

from distgpt.cluster.ranks import Ranks
from distgpt.errors import Logger
from distgpt.optim.schedule import Progress

DOMINANT, MODEST = 0.5, 0.2
MIN_STEPS = 10  # to judge by. The first ones also open the connections.


class Traffic:
    def __init__(self, ranks: Ranks, progress: Progress, batch: int, log: Logger) -> None:
        self.ranks, self.batch, self.log = ranks, batch, log
        self._judged_from: float = progress.step + MIN_STEPS
        self._seconds, self._network = progress.seconds, ranks.network_seconds

    def measure(self, progress: Progress) -> dict[str, float]:
        """For the record of a logged step: the network's share of the time since the last one."""
        if self.ranks.place.ranks == 1:
            return {}
        seconds, network = progress.seconds - self._seconds, self.ranks.network_seconds - self._network
        self._seconds, self._network = progress.seconds, self.ranks.network_seconds
        share = min(0.99, network / max(seconds, 1e-9))
        if share > DOMINANT and progress.step >= self._judged_from:
            self._judged_from = math.inf
            # A step moves the same bytes whatever its batch, so only its computing grows.
            times = round(share / (1 - share) * (1 - MODEST) / MODEST)
            self.log(
                f"The network takes {share:.0%} of each step. A new run with a larger batch, about "
                f"--batch {times * self.batch}, would bring that to {MODEST:.0%}. Fewer ranks also help, "
                "and are the better cure for a small text, which a larger batch trains worse."
            )
        return {"network": share}
