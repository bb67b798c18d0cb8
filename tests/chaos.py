"""Does random harm to a run, and checks that it still ends with the weights of an undisturbed one.

    python tests/chaos.py --faults 200 --seed 1

The seed fixes the order of the faults and the pauses between them. Needs POSIX signals.
"""

import argparse
import contextlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import psutil
from processes import flip_bit, is_gone, outcome, workers_of
from support import LAUNCH, distgpt, wait_for

from distgpt.data.portuguese import write_corpus
from distgpt.runs.folder import RunFolder
from distgpt.runs.journal import whole_records

# Large enough that merging and updating go to the workers too.
RECIPE = "--layers 2 --heads 4 --width 80 --context 32 --batch 6 --shards 3 --dropout 0.1 --samples 0"
RECIPE += " --first-context 8 --microbatch 1"  # So a shard may pass from one worker to another.
PACE = "--log-every 1 --eval-every 25 --save-every 0.1s"
FAULTS = ["kill worker"] * 4 + [
    "freeze worker",
    "signal",
    "signal group",
    "kill server",
    "kill group",
    "damage",
]
STEPS_A_FAULT = 30


class Chaos:
    def __init__(self, folder, faults, seed):
        self.folder, self.run, self.random = folder, RunFolder(folder / "chaos"), random.Random(seed)
        self.plan = (FAULTS * -(-faults // len(FAULTS)))[:faults]
        self.random.shuffle(self.plan)
        self.steps = STEPS_A_FAULT * (faults + 10)
        self.words = ["--data", folder / "text.txt", "--steps", self.steps, *RECIPE.split(), *PACE.split()]
        self.server, self.done, self.groups = None, Counter(), set()

    def play(self):
        """Returns the weights' hash, or raises AssertionError."""
        write_corpus(self.folder / "text.txt", 400)
        distgpt(*self.words, "--run", self.folder / "calm", "--save-every", "1h")
        try:
            for number, fault in enumerate(self.plan):
                self.strike(fault, share=(number + 1) / len(self.plan))
                self.done[fault] += 1
            if self.server:
                self.collect(0)
        finally:
            if self.server:
                os.killpg(self.server.pid, signal.SIGKILL)
                self.server.wait()
        distgpt(*self.words, "--run", self.run.path, "--resume")
        wait_for(lambda: not list(members_of(self.groups)))
        expected = outcome(self.folder / "calm")
        assert outcome(self.run.path) == expected
        return expected[1]

    def launch(self):
        words = [*self.words, "--run", self.run.path, "--resume", "--workers", self.random.randint(1, 4)]
        with (self.folder / "output").open("wb") as output:
            self.server = subprocess.Popen(
                [*LAUNCH, *map(str, words)], stdout=output, stderr=output, start_new_session=True
            )
        self.hits = 0
        self.groups.add(self.server.pid)

    def until(self, condition):
        value = wait_for(lambda: self.server.poll() is not None or condition(), 120)
        assert self.server.poll() is None, f"The run ended by itself:\n{self.output()}"
        return value

    def output(self):
        return (self.folder / "output").read_text(encoding="utf-8")

    def logged(self):
        return self.output().count(" | loss ")

    def strike(self, fault, share):
        early, pause, pick = self.random.random() < 0.25, self.random.random(), self.random.random()
        if not self.server:
            self.launch()
        self.until(lambda: workers_of(self.server.pid))
        # Workers that keep dying as they start rightly stop a run, so let it take a step now and then.
        if not early or self.hits >= 3 or fault == "damage":
            before, self.hits = self.logged(), 0
            self.until(lambda: self.logged() > before + 1)
        if fault == "damage":
            self.until(lambda: len(self.run.checkpoints()) > 1)
        reached = max((record["step"] for record, _ in whole_records(self.run.metrics)), default=0)
        if reached < share * self.steps / 2:  # On a fast machine, the run must not end before the faults.
            time.sleep(pause * 0.15)

        if fault.endswith("worker"):
            self.until(lambda: self.hit_worker(fault, pick))
        elif fault.startswith("signal"):
            name = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1")[int(4 * pick)]
            self.end_server(getattr(signal, name), fault.endswith("group"), 130 if name == "SIGINT" else 75)
        else:
            self.end_server(signal.SIGKILL, fault.endswith("group"), -signal.SIGKILL)
        if fault == "damage":
            newest = self.run.checkpoints()[0]
            place = int(pick**4 * newest.stat().st_size)  # Often in the header
            os.truncate(newest, place) if pause < 0.5 else flip_bit(newest, place, place % 8)

    def hit_worker(self, fault, pick):
        workers = workers_of(self.server.pid)
        with contextlib.suppress(psutil.NoSuchProcess, IndexError):
            victim = workers[int(pick * len(workers))]
            victim.kill() if fault == "kill worker" else victim.suspend()
            self.hits += 1
            # Training goes on without one that was idle or starting. Otherwise it must be replaced first.
            before = self.logged()
            self.until(lambda: is_gone(victim) or self.logged() > before + 2)
            return True

    def end_server(self, number, group, status):
        (os.killpg if group else os.kill)(self.server.pid, number)
        self.collect(status)

    def collect(self, status):
        code, self.server = self.server.wait(600), None
        assert code == status and "Traceback" not in self.output(), (code, self.output())


def members_of(groups):
    for process in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getpgid(process.pid) in groups and not is_gone(process):
                yield process


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        chaos = Chaos(Path(folder), arguments.faults, arguments.seed)
        weights, log = chaos.play(), chaos.run.log.read_text(encoding="utf-8")
    print(f"{chaos.done.total()} faults in {chaos.steps} steps: {dict(chaos.done)}")
    print("The run's log:", {word: log.count(word) for word in ("died", "froze", "Set it aside", "Resuming")})
    print(f"Weights and metrics equal the undisturbed run's: {weights}")


if __name__ == "__main__":
    main()
