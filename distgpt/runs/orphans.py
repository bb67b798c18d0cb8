"""Orphans: workers that have outlived their server.

A worker leaves when its server dies, unless it is frozen just then. Linux ends even that one, but not
in the first moments of its start. So the run's next owner finds it, by a mark in its environment.
"""

import contextlib
import os
from typing import Any

import psutil

MARK = "DISTGPT_SERVER"


def _mark_of(owner: dict[str, Any]) -> str:
    return f"{owner.get('host')} {owner.get('pid')} {owner.get('birth')}"


def mark_workers(owner: dict[str, Any]) -> None:
    os.environ[MARK] = _mark_of(owner)


def stop_marking() -> None:
    """A Python caller gets its environment back as it was."""
    os.environ.pop(MARK, None)


def end_workers(dead_owner: dict[str, Any]) -> None:
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            is_frozen = process.status() == psutil.STATUS_STOPPED
            if is_frozen and process.environ().get(MARK) == _mark_of(dead_owner):
                process.kill()
