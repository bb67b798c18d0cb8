"""A run's folder is deleted, moved, emptied or given to another run while it trains."""

import errno
import os
import shutil
from contextlib import closing

import filelock
import pytest
from processes import RECIPE, outcome, posix, saved_steps, status
from processes import stage as stage
from processes import undisturbed as undisturbed
from support import as_json, distgpt, metrics_of

from distgpt.runs.claim import claim
from distgpt.runs.folder import RunFolder
from distgpt.runs.journal import Journal

pytestmark = posix  # Windows neither deletes nor moves a folder whose files are open.


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def delete(run):
    """By way of a rename, because the heartbeat may make a file in a folder that is half deleted."""
    shutil.rmtree(run.rename(run.with_name("deleted")))


def move(run):
    return run.rename(run.with_name("moved"))


def empty(run):
    """As `rm run/*` does, which leaves the hidden files."""
    for path in run.glob("[!.]*"):
        path.unlink()


@pytest.mark.parametrize("fate", [delete, move, empty])
def test_the_next_save_puts_everything_back_so_that_a_crash_loses_nothing(stage, undisturbed, fate):
    stage.launch("--save-every", 0, at=15)
    fate(stage.run)
    stage.reach(16)
    assert saved_steps(stage.run) == [10, 15]  # the best, and the newest
    assert [record["step"] for record in metrics_of(stage.run)] == list(range(1, 17))
    log = (stage.run / "train.log").read_text()
    assert "step 1/40" in log and "Restored history.jsonl, metrics.jsonl, step-00000010" in log
    assert stage.output.count("Made it again") == log.count("Made it again") == (fate is not empty)
    assert "Warning" not in stage.output

    assert status(stage.run)["state"] == "training"
    with pytest.raises(filelock.Timeout):
        filelock.FileLock(stage.run / ".lock").acquire(blocking=False)
    stage.process.kill()
    stage.process.wait()
    assert "Resuming from step 15" in stage.resume()
    assert outcome(stage.run) == outcome(undisturbed())


def test_the_steps_until_that_save_are_logged_too(stage, undisturbed):
    stage.launch(at=11)
    delete(stage.run)
    stage.reach(19)
    assert not stage.run.exists()
    assert "goes on without" not in stage.end()
    assert outcome(stage.run) == outcome(undisturbed())
    assert (stage.run / "train.log").read_text().count(" | lr ") == 40


def test_the_moved_folder_becomes_a_stopped_run(stage, undisturbed):
    stage.launch(at=15)
    moved = move(stage.run)
    stage.reach(21)
    assert (status(moved)["state"], status(moved)["step"]) == ("stopped", 10)
    distgpt("--resume", moved)
    stage.end()
    assert outcome(moved) == outcome(stage.run) == outcome(undisturbed())


@pytest.mark.parametrize("at", [15, 40])
def test_a_new_run_at_its_path_is_left_alone_and_neither_is_lost(stage, undisturbed, sentences, at):
    stage.launch(at=at)
    delete(stage.run)
    distgpt("--data", sentences, "--run", stage.run, *RECIPE, "--seed", 5, "--workers", 1)
    other = contents(stage.run)
    output = stage.end()
    assert contents(stage.run) == other
    assert f"This run goes on in {stage.run}-2." in output
    assert outcome(f"{stage.run}-2") == outcome(undisturbed())


def test_nor_is_a_live_run_at_its_path_disturbed(stage, undisturbed):
    stage.launch(at=15)
    delete(stage.run)
    with closing(claim(RunFolder(stage.run), print)) as other:
        stage.end()
        assert other.check() and {path.name for path in stage.run.iterdir()} == {".owner", ".lock"}
    assert outcome(f"{stage.run}-2") == outcome(undisturbed())


def test_a_link_to_a_deleted_folder_stays_a_link(stage, undisturbed):
    (scratch := stage.folder / "scratch").mkdir()
    stage.run.symlink_to(scratch)
    stage.launch(at=15)
    delete(scratch)
    stage.end()
    assert stage.run.is_symlink() and outcome(scratch) == outcome(undisturbed())


def test_the_deleted_folder_may_be_the_current_one(stage, undisturbed):
    stage.run.mkdir()
    stage.launch("--run", ".", at=15, cwd=stage.run)
    delete(stage.run)
    stage.end()
    assert outcome(stage.run) == outcome(undisturbed())


def test_a_folder_that_cannot_be_made_again_is_tried_until_it_can(stage, undisturbed):
    parent = stage.folder / "runs"
    stage.launch("--run", parent / "run", at=15)
    delete(parent)
    parent.touch()
    stage.reach(25)
    parent.unlink()
    output = stage.end()
    assert output.count("Warning: cannot save") == output.count("Saving works again") == 1
    assert outcome(parent / "run") == outcome(undisturbed())


def test_what_a_network_filesystem_has_not_kept_is_named(tmp_path, monkeypatch):
    def stale(*_):
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    run, told = tmp_path / "run", []
    with closing(claim(RunFolder(run), print)) as owner:
        journal = Journal(owner, 0)
        journal.record({"step": 1})
        delete(run)
        journal.record({"step": 2})
        monkeypatch.setattr(shutil, "copyfileobj", stale)
        journal.restore_folder(told.append)
        journal.sync()
    assert told[-1] == "Warning: could not restore metrics.jsonl."
    assert metrics_of(run) == [{"step": 2}]


def test_the_best_model_is_still_the_one_that_is_sampled(stage):
    stage.launch("--save-every", 0, at=15)
    before = as_json("sample", stage.run, "--seed", 1)["samples"]
    delete(stage.run)
    stage.reach(17)
    assert as_json("sample", stage.run, "--seed", 1)["samples"] == before


def test_tensorboards_events_follow_the_run(stage):
    pytest.importorskip("tensorboard")
    stage.launch("--tensorboard", at=15)
    delete(stage.run)
    (stage.run / "tensorboard").mkdir(parents=True)
    (stage.run / "metrics.jsonl").touch()
    assert "goes on without" not in stage.end()
    assert not list(stage.run.glob("tensorboard/*")) and list(stage.folder.glob("run-2/tensorboard/events.*"))
