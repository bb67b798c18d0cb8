"""Filesystems that cannot sync a folder, have no locks, or are read-only."""

import errno
import os
import stat
import subprocess
import sys
import tempfile

import filelock
import platformdirs
import pytest
from processes import posix
from support import ROOT, TINY, distgpt

from distgpt.engine import compiled
from distgpt.engine.target import this_machine
from distgpt.startup.session import run_training
from distgpt.system import caching
from distgpt.system.files import CACHE_VARIABLE, cache_folder, staged, staged_output

# It dies holding the lease, and also the marker file that earlier releases left.
DEAD_HOST = """
import errno, fcntl, os, socket, sys
from pathlib import Path
def flock(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")
fcntl.flock, socket.gethostname = flock, lambda: "node-7"
import filelock
from distgpt.system import caching
caching.LEASE_SECONDS = 0.3
cache = Path(sys.argv[1])
with caching.locked(cache), filelock.SoftFileLock(cache / "marker"):
    (cache / "marker").replace(cache / "lock")
    os._exit(0)
"""


def failing_with(number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    return fail


def train(sentences, run):
    options = {"data": sentences, "layers": 1, "width": 16, "context": 8, "workers": 1, "steps": 2}
    return run_training(options, run).description.progress


def fail_to_sync_folders(monkeypatch, number):
    def fsync(descriptor, real=os.fsync):
        (failing_with(number) if stat.S_ISDIR(os.fstat(descriptor).st_mode) else real)(descriptor)

    monkeypatch.delattr("fcntl.F_FULLFSYNC", raising=False)
    monkeypatch.setattr(os, "fsync", fsync)


@posix
@pytest.mark.parametrize("number", [errno.EINVAL, errno.ENOTSUP, errno.ENOSYS])
def test_a_filesystem_that_cannot_sync_a_folder_still_saves(sentences, tmp_path, monkeypatch, number):
    fail_to_sync_folders(monkeypatch, number)
    assert train(sentences, tmp_path).finished


@posix
def test_a_failing_disk_is_still_an_error(tmp_path, monkeypatch):
    fail_to_sync_folders(monkeypatch, errno.EIO)
    with pytest.raises(OSError, match=os.strerror(errno.EIO)), staged(tmp_path / "file") as written:
        written.touch()


@posix
@pytest.mark.parametrize("is_supported", [True, False])
def test_on_macos_a_save_flushes_the_drive(sentences, tmp_path, monkeypatch, is_supported):
    import fcntl

    flushed, synced, full_sync = set(), set(), 51

    def control(descriptor, command, *rest, real=fcntl.fcntl):
        if command != full_sync:
            return real(descriptor, command, *rest)
        return flushed.add(os.fstat(descriptor).st_ino) if is_supported else failing_with(errno.ENOTSUP)()

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", full_sync, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    train(sentences, tmp_path)
    paths = [tmp_path, tmp_path / "metrics.jsonl", tmp_path / "step-00000002.safetensors"]
    assert {path.stat().st_ino for path in paths} <= (flushed if is_supported else synced)


def test_a_failed_write_leaves_the_old_file_and_writers_may_overlap(tmp_path):
    target = tmp_path / "file"
    with staged(target) as first, staged(target) as second:
        first.write_text("first")
        second.write_text("second")
    with pytest.raises(KeyError), staged(target) as written:
        written.write_text("half")
        raise KeyError
    assert list(tmp_path.iterdir()) == [target] and target.read_text() == "first"


def test_a_result_is_never_staged_in_a_private_folder(tmp_path, monkeypatch):
    """On Windows, mode 0o700 gives an access list that the folder's contents inherit and keep."""

    modes = []
    monkeypatch.setattr(os, "mkdir", lambda path, mode, real=os.mkdir: (modes.append(mode), real(path, mode)))
    with staged_output(tmp_path / "export") as written:
        written.mkdir()
        (written / "config.json").touch()
    assert set(modes) == {0o777} and (tmp_path / "export" / "config.json").exists()


@posix
@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_flock_a_dead_hosts_lock_on_a_cache_expires(tmp_path, monkeypatch, number):
    subprocess.run([sys.executable, "-c", DEAD_HOST, tmp_path], cwd=ROOT, check=True, timeout=60)
    assert all("node-7" in (tmp_path / name).read_text() for name in ("lease", "lock"))
    monkeypatch.setattr("fcntl.flock", failing_with(number))
    monkeypatch.setattr(caching, "LEASE_SECONDS", 0.3)
    with caching.locked(tmp_path), pytest.raises(filelock.Timeout):
        filelock.SoftFileLease(tmp_path / "lease", lease_duration=0.3).acquire(blocking=False)


@pytest.fixture
def places(tmp_path, monkeypatch):
    """A cache's places, in the order in which they are tried."""
    moved, default, user, temporary = (tmp_path / name for name in ("moved", "default", "user", "temporary"))
    monkeypatch.setenv(CACHE_VARIABLE, str(moved))
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda _: user)
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    return moved, default, user, temporary


@pytest.mark.parametrize("unwritable", range(5))
def test_a_cache_takes_the_first_writable_place(places, unwritable):
    for number, place in enumerate(places):  # A file is in the way, since root ignores permissions.
        place.touch() if number < unwritable else place.mkdir()
    folder = cache_folder("tokens", places[1])
    assert folder.is_relative_to(places[unwritable % 4])  # With none, the error names the preferred one.
    assert unwritable == 4 or not list(folder.iterdir())


@posix
def test_a_temporary_folder_that_others_can_write_in_holds_no_cache(places):
    for place in places[:3]:
        place.touch()
    (shared := places[3] / f"distgpt-{os.getuid()}").mkdir(parents=True)
    shared.chmod(0o777)
    assert cache_folder("compiled", places[1]) == places[0] / "compiled"


def test_compiled_code_is_kept_elsewhere_and_found_again(places, monkeypatch):
    places[0].touch()
    told = []
    monkeypatch.setattr(compiled, "_compile", lambda _: b"code")
    assert compiled.machine_code(this_machine(), told.append) == b"code"
    assert f"goes to {places[2]}" in told[-1]
    monkeypatch.delattr(compiled, "_compile")
    assert compiled.machine_code(this_machine(), told.append) == b"code"


def test_compiled_code_in_a_read_only_cache_is_used(places, monkeypatch):
    monkeypatch.setattr(compiled, "_compile", lambda _: b"code")
    compiled.machine_code(this_machine(), print)
    monkeypatch.delattr(compiled, "_compile")
    monkeypatch.setattr(os, "mkdir", failing_with(errno.EROFS))
    assert compiled.machine_code(this_machine(), print) == b"code"


def test_with_no_writable_place_the_code_is_compiled_for_this_launch(places, monkeypatch):
    for place in places:
        place.touch()
    told = []
    monkeypatch.setattr(compiled, "_compile", lambda _: b"code")
    assert compiled.machine_code(this_machine(), told.append) == b"code"
    assert CACHE_VARIABLE in told[-1]


def test_an_unwritable_token_cache_does_not_stop_a_run(sentences, tmp_path):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / "tokens").touch()
    (tmp_path / "held.txt").write_text("A menina comeu.")
    words = ["--data", sentences, "--val-data", tmp_path / "held.txt", "--run", tmp_path / "run"]
    environment = os.environ | {CACHE_VARIABLE: str(tmp_path / "cache")}
    distgpt(*words, *TINY, "--steps", 1, "--workers", 1, "--engine", "python", env=environment)
