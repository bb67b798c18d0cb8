"""The batch script, run by a real shell against stand-ins for Slurm's commands."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
from processes import posix
from support import ROOT, TINY, distgpt, wait_for, weights_of

pytestmark = [posix, pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")]

# Notes its arguments. Then it becomes the task, or else plays one that ends with $STATUS.
SRUN = """
import json, os, pathlib, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
pathlib.Path("srun.new").write_text(json.dumps([os.getpid(), *sys.argv[1:]]))
os.rename("srun.new", "srun.json")
if "STATUS" not in os.environ:
    task = sys.argv[sys.argv.index(sys.executable):]
    os.execv(task[0], task)
if "WAITS" in os.environ:
    signal.sigwait([signal.SIGUSR1])
sys.exit(int(os.environ["STATUS"]))
"""


@pytest.fixture
def submit(tmp_path):
    tools = tmp_path / "bin"
    tools.mkdir()
    for name, text in {
        "srun": f"#!{sys.executable}{SRUN}",
        "scontrol": '#!/bin/sh\necho "$@" >asked',
    }.items():
        (tools / name).write_text(text)
        (tools / name).chmod(0o755)

    def submit(*words, **variables):
        (tmp_path / "job.sh").write_text(distgpt("slurm", *words, cwd=tmp_path).stdout, encoding="utf-8")
        variables |= {"PATH": f"{tools}:{os.environ['PATH']}", "SLURM_JOB_ID": "77"}
        return subprocess.Popen(["bash", tmp_path / "job.sh"], env=os.environ | variables)

    return submit


def test_one_script_starts_the_run_and_resumes_it(submit, tmp_path, sentences):
    words = ["--nodes", 3, "--", "--data", sentences, *TINY, "--steps", 3, "--workers", 1, "--run", "night"]
    assert submit(*words).wait() == 0
    weights = weights_of(tmp_path / "night")
    assert submit(*words).wait() == 0
    assert weights_of(tmp_path / "night") == weights and not (tmp_path / "asked").exists()
    lines = (tmp_path / "job.sh").read_text().splitlines()
    assert {"#SBATCH --nodes=3", "#SBATCH --signal=B:USR1@300", "#SBATCH --requeue"} <= set(lines)


@pytest.mark.parametrize(
    ("sent", "status", "requeues"),
    [("SIGUSR1", 75, True), ("SIGUSR1", 138, True), ("SIGUSR1", 0, False), ("SIGUSR1", 1, False),
     ("SIGTERM", 75, False), (None, 75, False)],
)  # fmt: skip
def test_only_the_time_limit_requeues(submit, tmp_path, sent, status, requeues):
    job = submit(STATUS=str(status), **{"WAITS": "1"} if sent else {})
    wait_for((tmp_path / "srun.json").exists)
    if sent:
        job.send_signal(getattr(signal, sent))
    assert job.wait(60) == (-signal.SIGTERM if sent == "SIGTERM" else status)
    if sent == "SIGTERM":
        os.kill(json.loads((tmp_path / "srun.json").read_text())[0], signal.SIGUSR1)
    assert [path.read_text() for path in tmp_path.glob("asked")] == ["requeue 77\n"] * requeues


@pytest.mark.parametrize(
    "name", ["a b'\"$(touch x)`touch x`;{run}%j*\\", "é\r\n#SBATCH --nodes=9\ntouch x\\'"]
)
def test_arguments_stay_text(submit, tmp_path, name):
    (tmp_path / name).touch()
    words = ["--data", name, "--run", f"{name}.run"]
    assert submit("--", *words, STATUS="0").wait() == 0
    assert json.loads((tmp_path / "srun.json").read_text())[-5:] == [*words, "--resume"]
    lines = (tmp_path / "job.sh").read_text(encoding="utf-8").splitlines()
    assert "#SBATCH --nodes=9" not in lines and not (tmp_path / "x").exists()
    assert lines[1].removeprefix("#SBATCH --job-name=").removesuffix(".run").replace("-", "").isidentifier()


def test_the_run_is_always_named(sentences):
    *_, flag, run, resume, _ = distgpt("slurm", "--", "--data", sentences).stdout.split("\nstep=")[0].split()
    assert (flag, resume) == ("--run", "--resume") and os.path.isabs(run) and not os.path.exists(run)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--partition", "a\n#SBATCH --nodes=9"], "--partition may hold only"),
        (["--nodes", 0], "--nodes must be"),
        (["--time-limit", "8:00:00"], "--time-limit must be"),
        (["--time-limit", "5m", "--margin", "4m"], "no time to train"),
        (["--", "--layers", 0], "--layers must be"),
        (["--", "--data", "nowhere"], "nowhere"),
        (["--", "--data", "-"], "cannot read a pipe"),
        (["--", "--resume", "nowhere"], "--resume takes only"),
        (["--", "--run", ":"], "lone :"),
    ],
)
def test_mistakes_are_refused_before_the_queue(words, complaint):
    done = distgpt("slurm", *words, status=2)
    assert complaint in done.stderr and not done.stdout


def test_a_config_file_is_written_into_the_script(submit, tmp_path, sentences):
    (tmp_path / "a.toml").write_text(f"data = '{sentences}'\nsteps = 9\nrun = 'night'\nresume = false\n")
    assert submit("--", "train", "--config", "a.toml", *TINY, "--steps", 3, "--workers", 1).wait() == 0
    script = (tmp_path / "job.sh").read_text()
    assert "a.toml" not in script and script.count("--steps") == 1 and weights_of(tmp_path / "night")


def test_a_script_starts_the_module_if_that_made_it():
    assert " -m distgpt " in distgpt("slurm", launch=[sys.executable, "-m", "distgpt"], cwd=ROOT).stdout
