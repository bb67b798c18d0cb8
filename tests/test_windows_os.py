"""A run's whole life, with no POSIX signal. It runs on every system, and `.ci/windows` runs it under Wine."""

import os
import socket
import subprocess
import sys

import psutil
import pytest
from processes import is_gone, outcome
from processes import stage as stage
from processes import undisturbed as undisturbed
from support import ROOT, as_json, distgpt, wait_for

from distgpt.cli.output import Background
from distgpt.runs import owner

windows = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")

IN_A_NEW_CONSOLE = """
import ctypes, msvcrt, os
from distgpt.cli.output import Background
kernel32, mode = ctypes.windll.kernel32, ctypes.c_ulong()
with open(os.open("CONOUT$", os.O_RDWR), "w") as console:
    handle = ctypes.c_void_p(msvcrt.get_osfhandle(console.fileno()))
    assert kernel32.SetConsoleMode(handle, 3)  # the classic console's: escapes are printed as text
    is_terminal = Background(console).isatty()
    kernel32.GetConsoleMode(handle, ctypes.byref(mode))
print(is_terminal, mode.value)
"""


def test_train_status_kill_resume_and_sample(stage, undisturbed):
    stage.launch(at=15)
    assert as_json("status", stage.run)["state"] == "training"
    assert f"process {stage.process.pid} on" in stage.resume(status=2)

    workers = stage.workers
    assert len(workers) == 2
    stage.process.kill()
    stage.process.wait()
    wait_for(lambda: all(map(is_gone, workers)))
    found = as_json("status", stage.run)
    assert (found["state"], found["step"]) == ("crashed", 10)

    assert "Resuming from step 10" in stage.resume("--workers", 1)
    assert outcome(stage.run) == outcome(undisturbed())
    words = ["--prompt", "Será", "--length", 30, "--seed", 1]
    sampled = distgpt("sample", stage.run, *words).stdout
    assert sampled.startswith("Será") and sampled == distgpt("sample", undisturbed(), *words).stdout


def test_outside_linux_a_live_owner_does_not_depend_on_the_estimated_boot_time(monkeypatch):
    monkeypatch.setattr(psutil, "LINUX", False)
    me = {"host": socket.gethostname(), "pid": os.getpid(), "birth": owner._start_time(psutil.Process())}
    next_estimate = psutil.boot_time() + 0.004
    monkeypatch.setattr(psutil, "boot_time", lambda: next_estimate)
    assert owner.seems_alive(me) and not owner.seems_alive(me | {"birth": me["birth"] - 1})


@windows
def test_the_classic_console_is_switched_to_obey_escapes():
    command = [sys.executable, "-c", IN_A_NEW_CONSOLE]
    hidden_console = subprocess.CREATE_NO_WINDOW
    done = subprocess.run(
        command, cwd=ROOT, input="", capture_output=True, text=True, creationflags=hidden_console
    )
    assert done.stdout.split() == ["True", "7"], done.stderr


@windows
def test_a_device_that_is_no_console_gets_no_escapes():
    with open(os.devnull, "w") as nowhere:
        stream = Background(nowhere)
        assert not stream.isatty() and stream.finish()
