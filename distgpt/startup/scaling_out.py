"""How a timed run uses a cluster: on how many ranks, with what batch, and how it sends its gradients.

A step sends the same bytes whatever its batch. So a larger batch waits less for the network, but learns less
from each token. Plans are compared by their effective tokens, which count both.
"""

from collections.abc import Callable, Container, Iterator
from copy import replace

from distgpt.settings import Settings
from distgpt.startup.sharding import Machine, harmless_step_tokens, sharded
from distgpt.startup.sizes import round_up

CRITICAL_BATCH = 16  # times the harmless one. There a token teaches half as much.
GROWTH = 1.25  # from one batch that is tried to the next
MAX_MICROBATCH_ROWS = 4096
INT4_WORTH = 0.95  # of a token, when gradients are rounded that coarsely
LEAST_GAIN = 1.05  # for which a later plan replaces a plainer one. Timings are no more exact.


class Planner:
    def __init__(
        self, machine: Machine, workers: int, given: Container[str], text: int, enough: float
    ) -> None:
        """`workers` is for each rank. A run ends after `enough` tokens, even if it has time left."""
        self.machine, self.workers, self.given, self.text, self.enough = machine, workers, given, text, enough

    def best(self, draft: Settings, shared_out: Callable[[Settings], Settings]) -> Settings:
        """`shared_out` gives a draft the batch and shards that it would have if the network were free."""
        best: Settings | None = None
        for plan in self._plans(draft):
            plan = shared_out(plan)
            plan = self.amortized(plan) if plan.ranks != 1 else plan
            if best is None or self._effective_tokens(plan) > LEAST_GAIN * self._effective_tokens(best):
                best = plan
        assert best
        return best

    def _plans(self, draft: Settings) -> Iterator[Settings]:
        """The plainest first."""
        most = self.machine.hardware.ranks
        fewer = [1 << power for power in range((most - 1).bit_length())]
        for ranks in [draft.ranks] if "ranks" in self.given else [*fewer, 0]:
            yield replace(draft, ranks=ranks)
            if ranks == 1:
                continue
            # Only the last microbatch's backward pass can run while its gradient is sent.
            long = (
                draft.microbatch
                if "microbatch" in self.given
                else max(1, MAX_MICROBATCH_ROWS // draft.context)
            )
            yield replace(draft, ranks=ranks, microbatch=long)
            if "wire" not in self.given:
                yield replace(draft, ranks=ranks, microbatch=long, wire="int4")

    def amortized(self, plan: Settings) -> Settings:
        """With the batch that gives the most effective tokens."""
        if not self.machine.has_room(plan):
            return replace(plan, microbatch=0)
        unit = (plan.ranks or self.machine.hardware.ranks) * self.workers
        while "batch" not in self.given:
            wanted = unit if plan.batch < unit else round_up(int(GROWTH * plan.batch) + 1, unit)
            batch = min(wanted, 2 * plan.batch)
            larger = sharded(replace(plan, batch=batch, workers=self.workers), self.workers, self.machine)
            if not self.machine.has_room(larger):
                break
            if self._effective_tokens(larger, self.enough) <= self._effective_tokens(plan, self.enough):
                break
            plan = larger
        return plan

    def _effective_tokens(self, plan: Settings, limit: float = float("inf")) -> float:
        """As many as would teach the same with a very small batch (McCandlish et al., 2018)."""
        assert plan.time
        tokens = min(limit, plan.time / self.machine.step_seconds(plan) * plan.step_tokens)
        critical = CRITICAL_BATCH * harmless_step_tokens(tokens, self.text)
        return (
            tokens
            / (1 + plan.step_tokens / critical)
            * (INT4_WORTH if plan.wire == "int4" and plan.ranks != 1 else 1)
        )
