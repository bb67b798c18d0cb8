"""What needs no MPI: how work is divided, reading the launcher, and the advice on the network."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
from processes import linux
from support import ROOT, TINY, distgpt

from distgpt.cluster.balance import OBSERVED_STEPS, Balance
from distgpt.cluster.launcher import is_distributed, launcher
from distgpt.cluster.ranks import Place, Ranks
from distgpt.optim.schedule import Progress
from distgpt.startup.sizes import PRESETS, draft_of
from distgpt.training.traffic import Traffic


@pytest.mark.parametrize("ranks", [1, 2, 3, 64])
@pytest.mark.parametrize("count", [0, 1, 5, 199])
def test_ranks_share_evenly_and_one_that_stands_by_gets_nothing(ranks, count):
    parts = [place.part(count) for place in Place(0, ranks).everyone()]
    assert [item for part in parts for item in part] == list(range(count))
    assert max(map(len, parts)) - min(map(len, parts)) <= 1 and not Place(ranks, ranks).part(count)


@pytest.mark.parametrize(("steps", "expected"), [(None, [12, 6, 6]), (100, [8, 8, 8])])
def test_a_faster_rank_gets_more_windows_unless_the_run_must_repeat_exactly(steps, expected):
    settings = replace(
        draft_of(PRESETS["tiny"], {"data": ("text",), "batch": 24, "workers": 2, "time": 60}), steps=steps
    )
    balances = [Balance(place, settings, [2, 2, 2]) for place in Place(0, 3).everyone()]
    for _ in range(3 * OBSERVED_STEPS):
        seconds = [len(balance.windows) * pace for balance, pace in zip(balances, (1, 2, 2), strict=True)]
        for balance in balances:
            balance.observe(seconds)
    assert [len(balance.windows) for balance in balances] == expected
    assert [window for balance in balances for window in balance.windows] == list(range(24))


@pytest.mark.parametrize(
    ("variables", "name", "company"),
    [
        ({"SLURM_NTASKS": "8", "SLURM_ARRAY_TASK_ID": "3"}, None, False),
        ({"SLURM_STEP_NUM_TASKS": "1", "PMIX_RANK": "0"}, "srun", False),
        ({"SLURM_STEP_NUM_TASKS": "1", "PMI_SIZE": "4"}, "mpiexec", True),
        ({"SLURM_STEP_NUM_TASKS": "4", "PMI_SIZE": "4", "PMI_JOBID": "7.0"}, "srun", True),
        ({"SLURM_STEP_NUM_TASKS": "4", "SLURM_PTY_PORT": "1", "SLURM_PROCID": "1"}, "srun", True),
        ({"PMIX_RANK": "0"}, "an MPI launcher", True),
    ],
)
def test_the_innermost_launcher_counts(monkeypatch, variables, name, company):
    monkeypatch.setattr(os, "environ", variables)
    assert (launcher() and launcher().name, is_distributed()) == (name, company)


ASK = f"{sys.executable} -c 'from distgpt.cluster.launcher import *; print(is_distributed())' >answer"
AS_A_TASK = "export SLURM_TASK_PID=$$;"


@linux
@pytest.mark.parametrize(
    ("script", "company"),
    [
        (f"set -m; {ASK}", False),
        (f"set -m; nohup {ASK} </dev/null", False),
        (f"set -m; setsid --wait {ASK}", False),
        (f"set -m; PMIX_RANK=0 {ASK}", False),
        (f"set -m; PMI_SIZE=16 PMI_JOBID=7.0 {ASK}", False),
        (f"set -m; SLURM_TASK_PID= {ASK}", False),
        (f"set -m; PMI_SIZE=4 PMI_JOBID=7.0 MPI_LOCALNRANKS=4 {ASK}", True),
        (f"set -m; OMPI_COMM_WORLD_SIZE=4 {ASK}", True),
        (f"""set -m; setsid --wait bash -c "{AS_A_TASK.replace("$", "\\$")} exec {ASK}" """, True),
        (f"exec {ASK}", True),
        (ASK, True),
    ],
    ids=[
        *("typed", "nohup", "setsid", "pmix", "pmi2", "container"),
        *("mpich", "open mpi", "nested srun", "srun --pty python", "srun --pty wrapper"),
    ],
)
def test_in_the_shell_of_srun_pty_a_command_runs_alone(tmp_path, script, company):
    """`set -m` gives bash the job control that it has when it is interactive."""
    step = {"SLURM_STEP_NUM_TASKS": "16", "SLURM_PROCID": "0", "SLURM_PTY_PORT": "40000"}
    in_terminal = [sys.executable, "-c", "import pty, sys; pty.spawn(sys.argv[1:])"]
    subprocess.run(
        [*in_terminal, "bash", "-c", f"{AS_A_TASK} {script}; exit"],
        cwd=tmp_path,
        env=os.environ | step | {"PYTHONPATH": str(ROOT)},
        stdin=subprocess.DEVNULL,
        timeout=60,
    )
    assert (tmp_path / "answer").read_text() == f"{company}\n"


def test_several_tasks_need_mpi4py_and_one_does_not(tmp_path, sentences):
    (tmp_path / "mpi4py.py").write_text("raise ModuleNotFoundError('mpi4py')")
    words = ["--data", sentences, "--run", tmp_path / "run", *TINY, "--steps", 1, "--workers", 1]
    without = os.environ | {"PYTHONPATH": str(tmp_path)}
    errors = distgpt(*words, status=2, env=without | {"SLURM_STEP_NUM_TASKS": "2"}).stderr
    assert "pip install mpi4py" in errors and not (tmp_path / "run").exists()
    distgpt(*words, env=without | {"SLURM_STEP_NUM_TASKS": "1"})


def test_a_larger_batch_is_suggested_once_when_the_network_dominates():
    ranks, notes, progress = Ranks(), [], Progress()
    ranks.place = Place(0, 2)
    traffic = Traffic(ranks, progress, 16, notes.append)
    for step, network, count in ((1, 0.875, 0), (100, 0.25, 0), (200, 0.75, 1), (300, 0.75, 1)):
        ranks.network_seconds += network
        progress = replace(progress, step=step, seconds=progress.seconds + 1)
        assert (traffic.measure(progress), len(notes)) == ({"network": network}, count)
    assert "75%" in notes[0] and "--batch 192," in notes[0]
