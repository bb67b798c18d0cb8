"""A multiprocess data-parallel trainer for character-level GPTs on CPUs.

run = distgpt.train("books/", time="10m")
print(distgpt.load(run).sample("Era uma vez")[0])
"""

__lazy_modules__ = ["distgpt.api"]  # So that --help and the workers start quickly.

from distgpt.api import Forecast, Run, TrainedModel, dry_run, load, report, train
from distgpt.errors import DistgptError, InputError, StoppedError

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
