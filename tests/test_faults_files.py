"""Damaged checkpoints, full disks, numbers that are not finite, moved folders, and too little memory."""

import math
import os
import shutil
import signal
import subprocess

import psutil
import pytest
from processes import RECIPE, flip_bit, linux, outcome, posix, saved_steps, status
from processes import stage as stage
from processes import undisturbed as undisturbed
from support import as_json, distgpt, metrics_of

from distgpt.errors import InputError
from distgpt.optim.adam import State
from distgpt.runs.checkpoint import read_checkpoint
from distgpt.runs.folder import RunFolder
from distgpt.startup.session import run_training
from distgpt.system import linux as system
from distgpt.system.machine import free_memory, usable_cpus
from distgpt.training.server import ParameterServer


def test_damaged_checkpoints_are_set_aside_by_name(stage, undisturbed):
    stage.crash_at(26, "--save-every", 0)
    folder = RunFolder(stage.run)
    newest, second = folder.file_of(25), folder.file_of(24)
    os.truncate(newest, newest.stat().st_size - 1)
    flip_bit(second, second.stat().st_size - 5)
    assert as_json("status", stage.run)["step"] == 23
    assert newest.exists()  # Looking changes nothing.
    output = stage.resume()
    for path in (newest, second):
        assert f"{path.name}.damaged" in output and path.with_name(f"{path.name}.damaged").exists()
    assert outcome(stage.run) == outcome(undisturbed())


def test_no_good_checkpoint_is_an_error_and_never_a_fresh_start(stage, undisturbed):
    shutil.copytree(undisturbed(), stage.run)
    for path in RunFolder(stage.run).checkpoints():
        path.write_bytes(b"")
    before = {path: path.read_bytes() for path in stage.run.iterdir()}
    assert "no good checkpoint" in distgpt(*stage.new, "--resume", status=2).stderr
    assert {path: path.read_bytes() for path in stage.run.iterdir()} == before


def limit_files(stage, size):
    """The server's writes beyond `size` then fail, as on a full disk."""
    server = psutil.Process(stage.process.pid)
    hard = server.rlimit(psutil.RLIMIT_FSIZE)[1]
    server.rlimit(psutil.RLIMIT_FSIZE, (hard if size is None else size, hard))


@linux
def test_training_outlasts_a_full_disk(stage, undisturbed):
    stage.launch("--save-every", 0, at=5, stderr=subprocess.PIPE)
    limit_files(stage, (stage.run / "metrics.jsonl").stat().st_size + 30)  # This tears the next line.
    stage.reach(25)
    assert saved_steps(stage.run) == [2, 3, 4]
    limit_files(stage, None)
    stage.reach(26)
    assert 20 in saved_steps(stage.run)  # The best so far has waited in memory.
    stage.end()
    output = stage.process.communicate()[1].decode()
    assert output.count("Warning: cannot save") == output.count("Saving works again") == 1
    assert outcome(stage.run) == outcome(undisturbed())


@linux
@pytest.mark.parametrize("is_stopped", [False, True])
def test_the_exit_status_never_claims_a_failed_save(stage, undisturbed, is_stopped):
    stage.launch(at=15)
    limit_files(stage, 20_000)
    if is_stopped:
        stage.signal(signal.SIGTERM)
    output = stage.end(1)
    assert "could not be saved" in output and "Finished" not in output and " is saved" not in output
    assert (status(stage.run)["state"], status(stage.run)["step"]) == ("crashed", 10)
    stage.resume()
    assert outcome(stage.run) == outcome(undisturbed())


@pytest.fixture
def small_disk(stage):
    stage.run.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "none", stage.run], check=False).returncode:
        pytest.skip("may not mount a filesystem")
    yield
    stage.close()
    subprocess.run(["umount", "--lazy", stage.run], check=True)


@linux
@pytest.mark.skipif(not shutil.which("mount"), reason="needs mount")
def test_a_disk_that_is_really_full_and_then_read_only(stage, undisturbed, small_disk):
    stage.launch(at=15)
    with pytest.raises(OSError):
        (stage.run / "ballast").write_bytes(bytes(2 << 20))
    assert "No space left" in stage.end(1)
    assert "Cannot write" in stage.resume(status=2)
    assert saved_steps(stage.run) == [0, 10]
    (stage.run / "ballast").unlink()
    subprocess.run(["mount", "-o", "remount,ro", stage.run], check=True)
    assert "Read-only" in stage.resume(status=2)
    assert as_json("sample", stage.run, "--length", 5)["samples"]
    subprocess.run(["mount", "-o", "remount,rw", stage.run], check=True)
    stage.resume()
    assert outcome(stage.run) == outcome(undisturbed())


def test_an_unwritable_folder_is_found_before_training(stage, tmp_path):
    (tmp_path / "file").touch()
    output = distgpt(*stage.new, "--run", tmp_path / "file" / "run", status=2).stderr
    assert "Cannot write to" in output and "step 1" not in output


def all_saved_are_finite(run):
    states = [read_checkpoint(path, State._fields).state for path in RunFolder(run).checkpoints()]
    return states and all(math.isfinite(value) for state in states for part in state for value in part)


def test_a_step_whose_gradient_is_not_finite_is_skipped(sentences, tmp_path, monkeypatch):
    propose, weights = ParameterServer.propose, {}

    def poisoned(server, step, *rest):
        """One weight is NaN for the length of step 3."""
        weights[step], real = bytes(server.state.weights), server.state.weights[-1]
        server.state.weights[-1] = math.nan if step == 3 else real
        try:
            return propose(server, step, *rest)
        finally:
            server.state.weights[-1] = real

    monkeypatch.setattr(ParameterServer, "propose", poisoned)
    options = {"data": sentences, "layers": 1, "width": 16, "context": 8, "workers": 1, "log_every": 1}
    progress = run_training(options | {"steps": 6}, tmp_path).description.progress
    assert (progress.step, progress.updates) == (6, 5)
    assert weights[2] != weights[3] == weights[4] != weights[5]
    assert [record["step"] for record in metrics_of(tmp_path) if record["grad_norm"] is None] == [3]
    assert "Skipped step 3" in (tmp_path / "train.log").read_text()
    assert all_saved_are_finite(tmp_path)


@pytest.mark.parametrize(("rate", "steps"), [(1e30, 5), (1e12, 1000)])
def test_divergence_stops_the_run_and_saves_no_such_weights(stage, rate, steps):
    output = distgpt(*stage.new, "--lr", rate, "--steps", steps, "--save-every", 0, status=1).stderr
    assert "lower --lr" in output
    assert len(metrics_of(stage.run)) < 100
    assert all_saved_are_finite(stage.run)


@posix
def test_a_moved_run_samples_and_resumes_with_its_moved_text(stage, undisturbed, sentences, tmp_path):
    text = shutil.copy(sentences, tmp_path / "old.txt")
    stage.new = ["--data", text, "--run", stage.run, *RECIPE]
    stage.stop_at(15)
    stage.run, text = stage.run.rename(tmp_path / "moved"), text.rename(tmp_path / "new.txt")
    assert as_json("sample", stage.run, "--length", 5)["samples"]
    assert "--data" in stage.resume(status=2)
    (tmp_path / "other.txt").write_bytes(text.read_bytes() + b"a")
    assert "has changed" in stage.resume("--data", tmp_path / "other.txt", status=2)
    stage.resume("--data", text)
    assert outcome(stage.run) == outcome(undisturbed())


def test_a_job_that_cannot_fit_is_refused_with_the_estimate(stage):
    output = distgpt(*stage.new, "--width", 16384, "--layers", 256, status=2).stderr
    assert "GB of memory" in output and "Lower --width" in output
    assert not stage.run.exists()


VERSION_2 = {
    "membership": "0::/job/step\n",
    "job/memory.max": "50000000\n",
    "job/memory.stat": "anon 7000000\nfile 30000000\nshmem 3000000\n",
    "job/step/memory.max": "max\n",
    "job/cpu.max": "50000 100000\n",
    "job/step/cpu.max": "max 100000\n",
}
VERSION_1 = {
    "membership": "4:memory:/job\n3:cpu,cpuacct:/job\n1:name=systemd:/\n",
    "memory/memory.limit_in_bytes": "9223372036854771712\n",
    "memory/job/memory.limit_in_bytes": "50000000\n",
    "memory/job/memory.stat": "rss 1\nshmem 1\ntotal_rss 7000000\ntotal_shmem 3000000\n",
    "cpu/job/cpu.cfs_quota_us": "50000\n",
    "cpu/job/cpu.cfs_period_us": "100000\n",
}


@linux
@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_container_limits_count(files, tmp_path, monkeypatch, sentences, undisturbed):
    run = shutil.copytree(undisturbed(), tmp_path / "run")
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(system, "CGROUPS", tmp_path)
    monkeypatch.setattr(system, "MEMBERSHIP", tmp_path / "membership")
    assert (free_memory(), usable_cpus()) == (40_000_000, 1)
    with pytest.raises(InputError, match="40 MB is free"):
        run_training({"data": sentences}, tmp_path / "new")
    with pytest.raises(InputError, match="40 MB is free"):
        run_training({"steps": 99}, resume=run)
