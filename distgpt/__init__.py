"""A multiprocess data-parallel trainer for small GPTs on CPUs.

run = distgpt.train("books/", time="10m")
print(distgpt.load(run).sample("Era uma vez")[0])
"""

__lazy_modules__ = ["distgpt.api"]  # So that --help and the workers start quickly.

# Importing the folder `report/` binds its name here. That comes first, so that the function replaces it.
__import__("distgpt.report")

from distgpt.api import Forecast, Run, TrainedModel, check, dry_run, load, report, train
from distgpt.errors import DistgptError, InputError, StoppedError

__version__ = "0.1.0"

__all__ = [
    "DistgptError",
    "Forecast",
    "InputError",
    "Run",
    "StoppedError",
    "TrainedModel",
    "check",
    "dry_run",
    "load",
    "report",
    "train",
]
