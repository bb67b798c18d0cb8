"""Runs in the background, for tests that do things to them."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support import ROOT, TINY, distgpt, metrics_of, wait_for

from distgpt.runs.status import status_of

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

STEPS = 40
RECIPE = [*TINY, "--steps", STEPS, "--dropout", 0.1, "--shards", 2, "--log-every", 1, "--eval-every", 10]


def workers_of(pid):
    found = []
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(pid).children():
            with contextlib.suppress(psutil.Error):
                found += [child] if "--multiprocessing-fork" in child.cmdline() else []
    return found


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def status(run):
    return status_of(Path(run), lambda _: None)


def outcome(run):
    """All that must not depend on what happened on the way."""
    found = status(run)
    metrics = [record | {"seconds": None} for record in metrics_of(run)]
    files = sorted(
        path.name for path in Path(run).iterdir() if path.suffix not in (".damaged", ".jsonl", ".html")
    )
    return found["state"], found["weights_sha256"], found["best_loss"], metrics, files


def saved_steps(run):
    return sorted(int(path.stem.removeprefix("step-")) for path in Path(run).glob("step-*.safetensors"))


def flip_bit(path, place, bit=0):
    with path.open("rb+") as file:
        file.seek(place)
        (byte,) = file.read(1)
        file.seek(place)
        file.write(bytes([byte ^ 1 << bit]))


class Stage:
    """One run, which `puppet.py` trains in a process group of its own."""

    def __init__(self, folder, text):
        self.folder, self.run, self.gate = folder, folder / "run", folder / "gate"
        self.new = ["--data", text, "--run", self.run, *RECIPE, "--workers", 2]
        self.process = None

    def launch(self, *words, at=None, sampler=None, resume=False, **details):
        """With `at`, returns once the server waits after that step."""
        self.close()
        self.hold(at)
        environment = os.environ | {"GATE": str(self.gate), "PYTHONPATH": str(ROOT)}
        words = [*(["--resume", self.run] if resume else self.new), *words]
        with (self.folder / "output").open("wb") as output:
            self.process = subprocess.Popen(
                [sys.executable, str(ROOT / "tests" / "puppet.py"), *map(str, words)],
                **{"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output} | details,
                env=environment | ({"SAMPLER": sampler} if sampler else {}),
                start_new_session=True,
            )
        if at:
            self.reach(at)
        return self

    def hold(self, step):
        for mark in self.folder.glob("reached-*"):
            mark.unlink()
        self.gate.write_text(str(step))

    def reach(self, step):
        self.hold(step)
        wait_for(lambda: (self.folder / f"reached-{step}").exists() or self.process.poll() is not None)
        assert self.process.poll() is None, self.output

    @property
    def output(self):
        return (self.folder / "output").read_text(encoding="utf-8")

    @property
    def workers(self):
        return workers_of(self.process.pid)

    def signal(self, number, group=False):
        (os.killpg if group else os.kill)(self.process.pid, number)

    def end(self, status=0):
        """Open the gate, and check the exit status."""
        self.hold(None)
        code = self.process.wait(120)
        assert "Traceback" not in self.output, self.output
        assert code == status, self.output
        return self.output

    def stop_at(self, step, *words):
        self.launch(*words, at=step).signal(signal.SIGTERM)
        return self.end(75)

    def crash_at(self, step, *words):
        self.launch(*words, at=step).process.kill()
        self.process.wait()

    def resume(self, *words, status=0):
        return distgpt("--resume", self.run, *words, status=status).stderr

    def close(self):
        if self.process and self.process.poll() is None:
            for worker in self.workers:
                worker.kill()
            self.process.kill()
            self.process.wait()


@pytest.fixture
def stage(tmp_path, sentences):
    with contextlib.closing(Stage(tmp_path, sentences)) as stage:
        yield stage


_undisturbed = {}


@pytest.fixture
def undisturbed(tmp_path_factory, sentences):
    """Gives the folder of the stage's run, had nothing happened to it. Tests must not change it."""

    def folder(sampler=None):
        if sampler not in _undisturbed:
            stage = Stage(tmp_path_factory.mktemp("undisturbed"), sentences)
            stage.launch(sampler=sampler).end()
            _undisturbed[sampler] = stage.run
        return _undisturbed[sampler]

    return folder
