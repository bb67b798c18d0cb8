"""Two launches on one run, on one host or on two."""

import errno
import json
import os
import shutil
import signal
import socket
import threading
from contextlib import closing

import filelock
import pytest
from processes import outcome, posix, saved_steps, status
from processes import stage as stage
from processes import undisturbed as undisturbed
from support import as_json, distgpt, wait_for

from distgpt.runs import owner
from distgpt.runs.claim import claim, claim_numbered
from distgpt.runs.folder import RunFolder, find_checkpoint
from distgpt.runs.journal import Journal
from distgpt.runs.owner import OccupiedError, TakenOverError

ABROAD = {"host": "node-7", "pid": 4242, "birth": 1, "beat": 0}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(owner, "SILENCE_SECONDS", 0.5)
    return RunFolder(tmp_path)


@posix
def test_a_second_launch_is_refused_naming_the_first(stage, undisturbed):
    stage.launch(at=15)
    first = f"process {stage.process.pid} on {socket.gethostname()}"
    assert first in stage.resume(status=2)
    (stage.run / ".lock").unlink()  # As on a filesystem that ignores locks
    assert first in stage.resume(status=2)
    assert first in distgpt(*stage.new, status=2).stderr
    stage.end()
    assert outcome(stage.run) == outcome(undisturbed())


@posix
def test_readers_work_while_checkpoints_rotate(stage):
    stage.launch("--steps", 10**6, "--save-every", 0, "--eval-every", 2, at=3).hold(None)
    assert as_json("status", stage.run)["state"] == "training"
    assert as_json("sample", stage.run, "--length", 5)["samples"]
    assert as_json("eval", stage.run)["loss"] > 0
    notes, seen = [], set()
    while len(seen) < 100:
        assert stage.process.poll() is None
        find_checkpoint(stage.run, "best", notes.append)
        seen.add(find_checkpoint(stage.run, "last", notes.append).path)
    stage.signal(signal.SIGTERM)
    stage.end(75)
    assert not notes and len(saved_steps(stage.run)) <= 6


@posix
@pytest.mark.parametrize(
    "dead", [ABROAD, ABROAD | {"host": socket.gethostname()}], ids=["abroad", "rebooted"]
)
def test_a_lock_that_outlives_its_host_does_not_block(folder, dead):
    folder.heartbeat.write_text(json.dumps(dead))
    notes = []
    with filelock.FileLock(folder.lock), closing(claim(folder, notes.append)) as ownership:
        ownership.check()
        assert owner.seems_alive(owner.read_owner(folder))
    assert "process 4242" in notes[0]


@pytest.mark.skipif(os.name != "nt", reason="needs Windows")
def test_on_windows_a_lock_that_cannot_be_deleted_is_refused_as_held(folder):
    folder.heartbeat.write_text(json.dumps(ABROAD))
    with filelock.FileLock(folder.lock), pytest.raises(OccupiedError, match="process 4242"):
        claim(folder, print)


def test_a_heartbeat_from_another_host_is_believed(folder):
    folder.heartbeat.write_text(json.dumps(ABROAD))
    with pytest.raises(OccupiedError, match="process 4242 on node-7"):
        claim(folder, lambda _: folder.heartbeat.write_text(json.dumps(ABROAD | {"beat": 1})))


def test_a_filesystem_without_locks(folder, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(filelock.FileLock, "acquire", refuse)
    with closing(claim(folder, print)), pytest.raises(OccupiedError):
        claim(folder, print)


@posix
def test_an_owner_that_wakes_after_a_takeover_writes_nothing(stage):
    stage.launch(at=15)
    heartbeat = stage.run / ".owner"

    def has_taken_over():  # Written again if a beat that was under way has undone it.
        heartbeat.write_text(json.dumps(ABROAD))
        threading.Event().wait(0.1)
        return json.loads(heartbeat.read_text()) == ABROAD

    wait_for(has_taken_over)
    before = {path: path.read_bytes() for path in stage.run.iterdir() if path.name != "train.log"}
    assert "taken over by process 4242 on node-7" in stage.end(1)
    assert {path: path.read_bytes() for path in before} == before and saved_steps(stage.run) == [0, 10]


def test_nor_if_its_successor_has_already_left(folder, undisturbed, monkeypatch):
    monkeypatch.setattr(owner, "BEAT_SECONDS", 999)  # It is asleep.
    monkeypatch.setattr(owner, "SILENCE_SECONDS", -1)
    with closing(claim(folder, print)) as ownership:
        journal = Journal(ownership, 0)
        shutil.copytree(undisturbed(), folder.path, dirs_exist_ok=True)
        folder.heartbeat.unlink()
        with pytest.raises(TakenOverError):
            journal.record({"step": 1})
    assert outcome(folder.path)[3] == outcome(undisturbed())[3] and status(folder.path)["state"] == "finished"


def test_launches_at_the_same_moment_take_different_numbers(tmp_path):
    owners, together = [], threading.Barrier(4)

    def take():
        together.wait()
        owners.append(claim_numbered(RunFolder(tmp_path / "text"), print))

    threads = [threading.Thread(target=take) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(one.folder.path.name for one in owners) == ["text", "text-2", "text-3", "text-4"]
    for one in owners:
        one.close()
    with closing(claim_numbered(RunFolder(tmp_path / "text"), print)) as again:
        assert again.folder.path.name == "text"  # None of them left a run.
