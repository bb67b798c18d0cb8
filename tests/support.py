"""Running distgpt as its users do."""

import json
import subprocess
import sys
import time
from pathlib import Path

from distgpt.training.listener import Listener

ROOT = Path(__file__).resolve().parent.parent
LAUNCH = [sys.executable, str(ROOT / "launch.py")]

# Trains in a fraction of a second.
TINY = ["--layers", 1, "--heads", 2, "--width", 16, "--context", 16, "--batch", 4, "--samples", 0]


class Notes(Listener):
    def __init__(self):
        self.lines = []

    def note(self, text):
        self.lines.append(text)


def distgpt(*words, status=0, launch=LAUNCH, **details):
    """Run a command to its end, and check its exit status."""
    done = subprocess.run(
        [*launch, *map(str, words)], capture_output=True, encoding="utf-8", timeout=300, **details
    )
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == status, done.stderr
    return done


def as_json(*words, **details):
    return json.loads(distgpt(*words, "--json", **details).stdout)


def weights_of(run):
    return as_json("status", run)["weights_sha256"]


def metrics_of(run):
    return [json.loads(line) for line in (Path(run) / "metrics.jsonl").read_text().splitlines()]


def wait_for(condition, seconds=60, pause=0.01):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(pause)
    return value
