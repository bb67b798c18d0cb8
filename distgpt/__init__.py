"""A multiprocess data-parallel trainer for character-level GPTs on CPUs.

run = distgpt.train("books/", time="10m")
print(distgpt.load(run).sample("Era uma vez")[0])
"""

from typing import TYPE_CHECKING, Any

from distgpt.errors import DistgptError, InputError, StoppedError

if TYPE_CHECKING:
    from distgpt.api import Forecast, Run, TrainedModel, dry_run, load, report, train

__all__ = [
    "DistgptError",
    "Forecast",
    "InputError",
    "Run",
    "StoppedError",
    "TrainedModel",
    "dry_run",
    "load",
    "report",
    "train",
]


def __getattr__(name: str) -> Any:
    """The API is imported on first use, so that --help and the workers start quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'distgpt' has no attribute {name!r}")
    from distgpt import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
