"""Signals, closed terminals and pipes, and SIGKILL."""

import contextlib
import os
import shlex
import signal
import subprocess
import time

import psutil
import pytest
from processes import is_gone, linux, outcome, posix, saved_steps, status
from processes import stage as stage
from processes import undisturbed as undisturbed
from support import distgpt, metrics_of, wait_for

from distgpt.system.signals import ECHO_SECONDS, StopRequest

pytestmark = posix


def test_each_signal_saves_and_the_printed_command_resumes_bit_for_bit(stage, undisturbed):
    names = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1")
    for number, (name, group) in enumerate((name, group) for name in names for group in (False, True)):
        step = 5 + 4 * number
        stage.launch("--workers", 1 + number % 3, at=step, resume=number > 0)
        workers = stage.workers
        stage.signal(getattr(signal, name), group)
        output = stage.end(130 if name == "SIGINT" else 75)
        assert f"Stopped by {name}. Step {step} is saved." in output and "replaced" not in output
        assert (status(stage.run)["state"], status(stage.run)["step"]) == ("stopped", step)
        assert all(map(is_gone, workers))
    distgpt(*shlex.split(output.split("To resume: ")[1])[1:])
    assert outcome(stage.run) == outcome(undisturbed())


def test_a_signal_does_not_wait_for_a_long_step(stage):
    stage.launch(sampler="step == 4 and once() and spin()")
    wait_for((stage.folder / "once").exists)
    stage.signal(signal.SIGUSR1)
    output = stage.end(75)
    assert "Step 3 is saved" in output and "froze" not in output


def test_ctrl_c_while_workers_start(stage):
    stage.launch().hold(1)
    wait_for(lambda: stage.workers)
    stage.signal(signal.SIGINT, group=True)
    assert "is saved" in stage.end(130)


def test_a_second_ctrl_c_leaves_at_once_and_harms_nothing(stage, undisturbed):
    stage.launch(at=15)
    while stage.process.poll() is None:  # The gate stays shut, so the first can get nowhere.
        stage.signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            stage.process.wait(1)
    assert "is saved" not in stage.end(130)
    stage.resume()
    assert outcome(stage.run) == outcome(undisturbed())


def test_one_ctrl_c_that_arrives_twice_is_one(monkeypatch):
    now = 0.0
    monkeypatch.setattr(time, "monotonic", lambda: now)
    with StopRequest().listening() as stop:
        stop.defer()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGINT):
            signal.raise_signal(number)
        now = 2 * ECHO_SECONDS
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


def test_under_nohup_it_keeps_training(stage, undisturbed):
    stage.launch(at=5, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN))
    stage.signal(signal.SIGHUP, group=True)
    assert "replaced" not in stage.end()
    assert outcome(stage.run) == outcome(undisturbed())


@pytest.mark.parametrize("kind", ["pipe", "openpty"])
def test_the_pipe_or_terminal_closes(stage, undisturbed, kind):
    ours, theirs = getattr(os, kind)()
    stage.launch("--samples", 2, at=5, stdout=theirs, stderr=theirs)
    os.close(ours)
    os.close(theirs)
    stage.end()
    assert outcome(stage.run) == outcome(undisturbed())


def test_no_standard_streams_at_all(stage, undisturbed):
    stage.launch(preexec_fn=lambda: os.closerange(0, 3), sampler="os.write(2, b'noise' * 99)").end()
    assert outcome(stage.run) == outcome(undisturbed("0"))


def test_a_pipe_that_nobody_reads_holds_up_neither_training_nor_a_stop(stage):
    ours, theirs = os.pipe()
    os.set_blocking(theirs, False)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(theirs, b"x")
    os.set_blocking(theirs, True)
    stage.launch(at=35, stderr=theirs).signal(signal.SIGTERM)
    stage.end(75)
    assert status(stage.run)["step"] == 35
    os.close(ours)
    os.close(theirs)


def test_sigkill_leaves_nothing_behind_and_the_metrics_are_mended(stage, undisturbed):
    stage.launch(at=27)
    children = psutil.Process(stage.process.pid).children()
    stage.process.kill()
    wait_for(lambda: all(map(is_gone, children)))
    assert (status(stage.run)["state"], status(stage.run)["step"]) == ("crashed", 20)
    with (stage.run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 28, "lo')
    assert "Resuming from step 20" in stage.resume()
    assert outcome(stage.run) == outcome(undisturbed())


@linux
def test_sigkill_takes_a_frozen_worker_along_and_shared_memory_has_no_name(stage):
    stage.launch(at=5)
    workers = stage.workers
    # Training begins with the first worker that is ready. One that has mapped the text has finished starting.
    wait_for(lambda: any(area.path.endswith(".train") for area in workers[0].memory_maps()))
    assert not [area.path for area in workers[0].memory_maps() if area.path.startswith("/dev/shm")]
    workers[0].suspend()
    stage.process.kill()
    wait_for(lambda: all(map(is_gone, workers)))


def test_a_worker_that_froze_as_it_started_does_not_outlive_the_next_start(stage):
    stage.launch().hold(1)
    worker = wait_for(lambda: stage.workers)[0]
    worker.suspend()
    stage.process.kill()
    stage.process.wait()
    stage.resume()
    assert is_gone(worker)


def test_sigkill_while_saving(stage):
    stage.launch("--save-every", 0, "--steps", 10**6, at=3).hold(None)
    server = psutil.Process(stage.process.pid)

    def is_caught_saving():
        server.resume()
        time.sleep(0.002)
        server.suspend()
        wait_for(lambda: server.status() == psutil.STATUS_STOPPED)
        return any(stage.run.glob(".saving*/*"))

    wait_for(is_caught_saving)
    server.kill()
    stage.process.wait()
    step = saved_steps(stage.run)[-1]
    assert step == metrics_of(stage.run)[-1]["step"] - 1  # No more than --save-every is lost.
    stage.launch(resume=True, at=step + 2).signal(signal.SIGTERM)
    assert "damaged" not in stage.end(75)
    assert not list(stage.run.glob(".*"))
    assert [record["step"] for record in metrics_of(stage.run)] == list(range(1, step + 3))
