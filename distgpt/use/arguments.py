"""Checks of what a Python caller passes, and of what an optional feature needs installed."""

import importlib
import os
from pathlib import Path

from distgpt.errors import DistgptError, InputError

type AnyPath = str | os.PathLike[str]


def silent(text: str) -> None:
    """Where warnings go if nobody asks for them."""


def as_path(value: AnyPath, name: str) -> Path:
    if not isinstance(value, str | os.PathLike) or value == "":
        raise InputError(f"{name} must be a path, not {value!r:.60}.")
    return Path(os.path.expanduser(value))


def require_extra(extra: str, feature: str, *modules: str) -> None:
    for module in modules:
        try:
            importlib.import_module(module)
        except ImportError:
            raise DistgptError(
                f"{feature} needs the package {module.partition('.')[0]}. "
                f'In the distgpt checkout, run: pip install ".[{extra}]"'
            ) from None
