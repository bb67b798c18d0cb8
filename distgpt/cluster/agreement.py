"""How the ranks agree on a run before its first step. The whole exchange is `agree_on_run`."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, cast

from distgpt.cluster.ranks import Network, Ranks
from distgpt.errors import InputError
from distgpt.options import with_option
from distgpt.system.caching import source_digest
from distgpt.system.machine import usable_cores

# These options may differ from rank to rank. The text itself is compared once it has been read.
PER_RANK = ("workers", "data", "val_data")


class Request(NamedTuple):
    """What one rank was started with."""

    program: str
    options: dict[str, Any]
    workers: int
    cores: int


class Hardware(NamedTuple):
    """What a run is chosen for. The workers and cores are of the rank that has the fewest."""

    ranks: int
    workers: int
    cores: int
    network: Network = Network()


def own_cores(ranks: Ranks) -> int:
    return max(1, usable_cores() // ranks.neighbours)


def agree_on_run[Proposal, Result](
    ranks: Ranks,
    options: dict[str, Any],
    propose: Callable[[Hardware], Proposal],
    accept: Callable[[Proposal], None],
    confirm: Callable[[], Result],
) -> Result:
    """Every rank calls this. If one of the functions raises on one rank, the call raises on all.

    1. All compare their program and options, and time the network.
    2. The leader `propose`s a run for their hardware.
    3. The others `accept` it, or refuse, as when their text differs.
    4. Only then does the leader `confirm` it, which may write its folder. All get the result.
    """
    common = {name: value for name, value in options.items() if name not in PER_RANK}
    program, cores = _program() if ranks.place.ranks > 1 else "", own_cores(ranks)
    requests = ranks.all_gather(Request(program, common, options.get("workers", cores), cores))
    for rank, request in enumerate(requests):
        _require_same(ranks.name(rank), request, requests[0])

    workers, cores = min(request.workers for request in requests), min(request.cores for request in requests)
    hardware = Hardware(len(requests), workers, cores, ranks.measure_network())
    proposal = ranks.all_gather(propose(hardware) if ranks.is_leader else None)[0]

    if not ranks.is_leader:
        accept(cast(Proposal, proposal))
    ranks.barrier()

    return cast(Result, ranks.all_gather(confirm() if ranks.is_leader else None)[0])


def _program() -> str:
    sources = sorted(Path(__file__).resolve().parent.parent.rglob("*.py"))
    return (
        f"Python {sys.version_info.major}.{sys.version_info.minor} and distgpt {source_digest(sources)[:8]}"
    )


def _require_same(who: str, theirs: Request, leaders: Request) -> None:
    if theirs.program != leaders.program:
        raise InputError(
            f"{who} runs {theirs.program}, and rank 0 runs {leaders.program}. Install the same on all."
        )
    for name in sorted(theirs.options.keys() | leaders.options.keys()):
        if theirs.options.get(name) != leaders.options.get(name):
            raise InputError(
                f"{who} was started {with_option(name, theirs.options.get(name))}, "
                f"and rank 0 {with_option(name, leaders.options.get(name))}. Give all ranks the same options."
            )
