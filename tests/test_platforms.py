"""With less than this machine has: no compiler, no Linux, no checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, TINY, as_json, distgpt, metrics_of, weights_of

from distgpt.engine.compiled import code_folder, code_name, machine_code
from distgpt.engine.target import this_machine
from distgpt.system.files import CACHE_VARIABLE

NO_NUMBERS = """
import sys
sys.modules.update(dict.fromkeys(["numpy", "scipy", "numba", "llvmlite"]))
"""

NO_LINUX = """
import os, select, signal
import distgpt.system.linux
distgpt.system.linux.IS_LINUX = False
for module, names in [
    (os, "posix_fallocate sched_yield fork"),
    (select, "poll epoll"),
    (signal, "SIGUSR1 SIGHUP"),
]:
    for name in names.split():
        if hasattr(module, name):
            delattr(module, name)
"""


def starting_with(code, folder):
    """An environment in which every Python process, workers too, runs `code` first."""
    (folder / "site").mkdir()
    (folder / "site" / "sitecustomize.py").write_text(code)
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(folder / "site"), str(ROOT)])}


def test_the_python_engine_needs_no_numerical_library(sentences, tmp_path):
    bare, run = starting_with(NO_NUMBERS, tmp_path), tmp_path / "run"
    (tmp_path / "held.txt").write_text("A menina comeu.")
    text = ["--data", sentences, "--val-data", tmp_path / "held.txt"]
    assert "--engine python" in distgpt(*text, *TINY, "--run", run, status=1, env=bare).stderr

    distgpt(*text, *TINY, "--steps", 4, "--workers", 3, "--engine", "python", "--run", run, env=bare)
    distgpt("--resume", run, "--steps", 8, env=bare)
    distgpt("--resume", run, "--steps", 200, "--engine", "compiled")
    distgpt("--resume", run, "--steps", 202, "--engine", "python", env=bare)
    records = metrics_of(run)
    assert records[-1]["step"] == 202
    assert records[-1]["loss"] < records[0]["loss"] - 0.5
    greedy = ["sample", run, "--temperature", 0, "--length", 30, "--prompt", "Se"]
    assert as_json(*greedy, "--engine", "python", env=bare) == as_json(*greedy)


def test_without_what_only_linux_has_the_weights_are_the_same(sentences, tmp_path):
    elsewhere = starting_with(NO_LINUX, tmp_path)
    words = [
        "--data",
        sentences,
        "--layers",
        1,
        "--width",
        96,
        "--steps",
        10,
        "--workers",
        3,
        "--precision",
        "fp32",
    ]
    distgpt(*words, "--run", tmp_path / "here")
    distgpt(*words, "--run", tmp_path / "there", env=elsewhere)
    assert weights_of(tmp_path / "there") == weights_of(tmp_path / "here")
    distgpt("--resume", tmp_path / "there", "--steps", 12, env=elsewhere)


def test_damaged_compiled_code_is_compiled_again(tmp_path, monkeypatch):
    target, told = this_machine(), []
    good = machine_code(target, told.append)
    stored = bytearray((code_folder() / f"{code_name(target)}.o").read_bytes())
    stored[5000] ^= 1
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path))
    monkeypatch.setattr("distgpt.engine.compiled._compile", lambda _: good)
    (code_folder() / f"{code_name(target)}.o").write_bytes(stored)
    assert machine_code(target, told.append) == machine_code(target, told.append) == good
    assert len(told) == 1


def test_a_checkout_keeps_its_data_beside_launch_py_and_its_runs_in_the_current_folder(tmp_path):
    checkout = tmp_path / "checkout"
    shutil.copytree(ROOT / "distgpt", checkout / "distgpt")
    for name in ("launch.py", "pyproject.toml"):
        shutil.copy(ROOT / name, checkout)
    distgpt(*TINY, "--steps", 2, launch=[sys.executable, str(checkout / "launch.py")], cwd=tmp_path)
    assert len((checkout / "data" / "frases.txt").read_bytes().splitlines()) == 85_000
    assert metrics_of(tmp_path / "checkpoints" / "frases")[-1]["step"] == 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkout", "checkpoints"]
    assert not (checkout / "checkpoints").exists()


def test_installed_from_a_wheel_it_works_in_the_current_folder(tmp_path):
    pytest.importorskip("setuptools")
    source, site, here = tmp_path / "source", tmp_path / "site", tmp_path / "here"
    shutil.copytree(ROOT / "distgpt", source / "distgpt")
    for name in ("README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([*pip, "--target", site, source], check=True, capture_output=True)
    shutil.rmtree(source)
    here.mkdir()
    details = {
        "launch": [str(site / "bin" / "distgpt")],
        "cwd": here,
        "env": os.environ | {"PYTHONPATH": str(site)},
    }
    done = distgpt(*TINY, "--steps", 2, **details)
    assert f"To sample more: distgpt sample {Path('checkpoints', 'frases')}" in done.stdout
    assert (here / "data" / "frases.txt").exists()
    assert len(as_json("sample", "checkpoints/frases", "--count", 3, **details)["samples"]) == 3
