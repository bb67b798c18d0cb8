"""Workers that die, freeze or raise."""

import json
import signal
import time

import psutil
import pytest
from processes import is_gone, outcome, posix, status
from processes import stage as stage
from processes import undisturbed as undisturbed
from support import wait_for

from distgpt.startup.session import run_training
from distgpt.training.listener import Listener
from distgpt.training.watchdog import LONGEST_GAP, Clock

pytestmark = posix


def test_a_worker_killed_in_a_task_is_replaced_and_one_line_says_so(stage, undisturbed):
    output = stage.launch(sampler="step == 7 and once() and os.kill(os.getpid(), 9)").end()
    [line] = [line for line in output.splitlines() if "replaced" in line]
    assert "died" in line and "runs again" in line
    assert outcome(stage.run) == outcome(undisturbed("0"))
    events = [json.loads(line) for line in (stage.run / "events.jsonl").read_text().splitlines()]
    assert {"step": 6, "kind": "fault", "text": line} in events


def test_workers_killed_as_they_start_and_all_at_once(stage, undisturbed):
    stage.launch(at=None).hold(5)
    wait_for(lambda: stage.workers)[0].kill()
    stage.reach(5)
    for worker in stage.workers:
        worker.kill()
    assert "is replaced" in stage.end()
    assert outcome(stage.run) == outcome(undisturbed())


@pytest.mark.parametrize("freeze", ["os.kill(os.getpid(), signal.SIGSTOP)", "time.sleep(999)", "spin()"])
def test_a_frozen_worker_is_killed_and_replaced(stage, undisturbed, freeze, monkeypatch):
    monkeypatch.setenv("STILL", "1")
    stage.launch(sampler=f"step == 7 and once() and {freeze}", at=6)
    before = stage.workers
    stage.reach(7)
    assert sum(map(is_gone, before)) == 1  # It can never wake up.
    assert stage.end().count("froze,") == 1
    assert outcome(stage.run) == outcome(undisturbed("0"))


def test_neither_a_slow_first_task_nor_ctrl_z_is_a_freeze(stage, monkeypatch):
    monkeypatch.setenv("STILL", "1")
    stage.launch("--shards", 1, sampler="step == 1 and once() and time.sleep(1.7)")
    assert "froze," not in stage.end()

    (stage.folder / "once").unlink()
    suspend = "step == 47 and once() and os.killpg(0, signal.SIGSTOP)"
    stage.launch("--steps", 50, resume=True, sampler=suspend)
    wait_for(lambda: psutil.Process(stage.process.pid).status() == psutil.STATUS_STOPPED)
    time.sleep(LONGEST_GAP + 0.2)
    stage.signal(signal.SIGCONT, group=True)
    assert "froze," not in stage.end()


def test_the_clock_stands_still_while_the_run_sleeps(monkeypatch):
    readings = iter([0, 1, 2, 3600, 3601])
    with monkeypatch.context() as patch:
        patch.setattr(time, "perf_counter", lambda: next(readings))
        clock = Clock()
        awake = [clock.now() for _ in range(4)]
    assert awake == [1, 2, 2, 3]


@pytest.mark.parametrize(
    ("deed", "cause"), [("1 / 0", "ZeroDivisionError"), ("os._exit(7)", "exit status 7")]
)
def test_workers_that_keep_failing_stop_the_run_saved(stage, undisturbed, deed, cause):
    output = stage.launch("--workers", 1, sampler=f"step == 7 and {deed}").end(1)
    assert cause in output.splitlines()[-2] and "Step 6 is saved" in output
    assert (status(stage.run)["state"], status(stage.run)["step"]) == ("crashed", 6)
    stage.launch(resume=True, sampler="0").end()
    assert outcome(stage.run) == outcome(undisturbed("0"))


def test_an_error_in_the_server_costs_no_step(sentences, tmp_path):
    class Clumsy(Listener):
        def stepped(self, progress, loss):
            if progress.step == 3:
                raise KeyError("oops")

    options = {"data": sentences, "layers": 1, "width": 16, "context": 8, "workers": 1}
    with pytest.raises(KeyError, match="oops"):
        run_training(options, tmp_path, listener=Clumsy())
    assert (status(tmp_path)["state"], status(tmp_path)["step"]) == ("crashed", 3)
    assert run_training({"time": 0.01 + status(tmp_path)["seconds"]}, resume=tmp_path).trained
