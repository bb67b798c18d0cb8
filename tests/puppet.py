"""distgpt's command line, with strings for a test to pull, so that no test races a run.

$GATE     a file that holds a step. The server waits after that step for as long as the file says so.
$SAMPLER  an expression that the workers evaluate for each window, with `step` and `once()` at hand.
$HANG     STEP:FILE. After that step the server opens the file.
$STILL    the seconds without progress that count as a freeze, so that a test of that is short.
"""

import contextlib
import os
import signal
import sys
import time
from functools import partial
from pathlib import Path

from distgpt import api
from distgpt.cli.main import main
from distgpt.training import listener, watchdog

GATE = Path(os.environ["GATE"])


def stepped(self, progress, loss, real=listener.Recorder.stepped):
    real(self, progress, loss)
    step, _, file = os.environ.get("HANG", "").partition(":")
    if step == str(progress.step):
        Path(file).read_bytes()
    with contextlib.suppress(FileNotFoundError):
        while GATE.read_text() == str(progress.step):
            GATE.with_name(f"reached-{progress.step}").touch()
            time.sleep(0.005)


def once():
    """True for one caller only, over all processes and launches."""
    with contextlib.suppress(FileExistsError):
        GATE.with_name("once").touch(exist_ok=False)
        return True
    return False


def spin():
    while True:
        pass


def sampler(step, index, length):
    names = {"os": os, "signal": signal, "time": time, "once": once, "spin": spin, "step": step}
    eval(os.environ["SAMPLER"], names)
    return 7919 * step + 104729 * index


if __name__ == "__main__":
    listener.Recorder.stepped = stepped
    watchdog.STILL_SECONDS = float(os.environ.get("STILL", watchdog.STILL_SECONDS))
    if "SAMPLER" in os.environ:
        api.train = partial(api.train, sampler=sampler)
    sys.exit(main())
