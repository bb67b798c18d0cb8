"""Before the first step: seeing that all ranks were asked for the same run."""

import hashlib
import sys
from pathlib import Path
from typing import Any

from distgpt.cluster.ranks import Ranks
from distgpt.errors import InputError
from distgpt.options import as_words, flag

# These may differ from rank to rank. The text itself is compared once it has been read.
OWN = ("workers", "data", "val_data")


def require_same_launch(ranks: Ranks, options: dict[str, Any]) -> None:
    if ranks.place.ranks == 1:
        return
    ours = {name: value for name, value in options.items() if name not in OWN}
    program = f"Python {sys.version_info.major}.{sys.version_info.minor} and distgpt {_source_digest()}"
    leaders_program, leaders = ranks.share((program, ours))[0]
    if program != leaders_program:
        raise InputError(f"It runs {program}, and rank 0 runs {leaders_program}. Install the same on all.")
    for name in sorted(ours.keys() | leaders.keys()):
        if ours.get(name) != leaders.get(name):
            raise InputError(
                f"It was started {with_option(name, ours.get(name))}, "
                f"and rank 0 {with_option(name, leaders.get(name))}. Give all ranks the same options."
            )


def with_option(name: str, value: Any) -> str:
    words = as_words({name: value})
    return f"with {' '.join(words)}" if words and value is not False else f"without {flag(name)}"


def _source_digest() -> str:
    sources = sorted(Path(__file__).resolve().parent.parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:8]
