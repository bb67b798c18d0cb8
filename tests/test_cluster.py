"""Several ranks, under a real MPICH."""

import contextlib
import importlib.util
import json
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from processes import is_gone, linux, status, workers_of
from support import LAUNCH, ROOT, distgpt, metrics_of, wait_for

from distgpt.optim.adam import State
from distgpt.runs.folder import RunFolder

MPIEXEC = shutil.which("mpiexec.hydra", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
pytestmark = [
    linux,
    pytest.mark.skipif(not (MPIEXEC and importlib.util.find_spec("mpi4py")), reason="needs mpi4py and MPICH"),
]

PUPPET = [sys.executable, ROOT / "tests" / "puppet.py"]
LOOPBACK = {"UCX_NET_DEVICES": "lo", "FI_TCP_IFACE": "lo", "FI_SOCKETS_IFACE": "lo"}
RECIPE = {
    "layers": 1, "heads": 2, "width": 32, "context": 16, "batch": 7, "shards": 4, "steps": 30, "dropout": 0.1,
    "first-context": 4, "precision": "fp32", "log-every": 1, "eval-every": 10, "samples": 0, "wire": "int16",
}  # fmt: skip


class Cluster:
    """One run, and the job that trains it. Each rank is a `puppet.py`."""

    def __init__(self, folder, text):
        self.folder, self.text, self.run, self.gate = folder, text, folder / "run", folder / "gate"
        self.job, self.family = None, []

    def words(self, **changes):
        options = {"data": self.text, "run": self.run, "workers": 1} | RECIPE | changes
        given = [(f"--{name}", value) for name, value in options.items() if value is not None]
        return [*(word for pair in given for word in pair), "--resume"]

    def launch(self, ranks, at=None, variables=None, flags=(), **changes):
        """`ranks` is a count, or each one's changes. With a step `at`, returns once they wait after it."""
        each = [{}] * ranks if isinstance(ranks, int) else ranks
        self.gate.write_text(str(at))
        commands = [
            ["env", *own.get("env", "").split(), *PUPPET, *self.words(**changes | own | {"env": None})]
            for own in each
        ]
        self.start(commands, variables, flags)
        if at:
            wait_for(lambda: (self.folder / f"reached-{at}").exists() or self.job.poll() is not None)
            assert self.job.poll() is None, self.output
            self.family = psutil.Process(self.job.pid).children(recursive=True)
        return self

    def start(self, commands, variables=None, flags=()):
        words = [word for command in commands for word in (":", "-n", 1, *command)][1:]
        ours = {"GATE": str(self.gate), "PYTHONPATH": str(ROOT)} | LOOPBACK | (variables or {})
        with (self.folder / "output").open("wb") as output:
            self.job = subprocess.Popen(
                [MPIEXEC, "-iface", "lo", *flags, *map(str, words)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=os.environ | ours,
            )
        return self

    def rank(self, number):
        return next(
            process
            for process in self.family
            if process.environ().get("PMI_RANK") == str(number) and str(PUPPET[1]) in process.cmdline()
        )

    @property
    def output(self):
        return (self.folder / "output").read_text(encoding="utf-8")

    def end(self, status=0):
        """Open the gate, and check the exit status. None stands for any failure."""
        self.gate.write_text("")
        code = self.job.wait(120)
        assert "Traceback" not in self.output, self.output
        assert code != 0 if status is None else code == status, self.output
        wait_for(lambda: all(map(is_gone, self.family)))
        return self.output

    def close(self):
        if self.job and self.job.poll() is None:
            self.family += psutil.Process(self.job.pid).children(recursive=True)
            self.job.kill()
            self.job.wait()
        for process in self.family:
            with contextlib.suppress(psutil.Error):
                process.kill()


@pytest.fixture
def cluster(tmp_path, sentences):
    with contextlib.closing(Cluster(tmp_path, sentences)) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def calm(tmp_path_factory, sentences):
    """The undisturbed run on so many ranks."""
    done = {}

    def on(ranks):
        if ranks not in done:
            with contextlib.closing(Cluster(tmp_path_factory.mktemp("calm"), sentences)) as done[ranks]:
                done[ranks].launch(ranks).end()
        return done[ranks]

    return on


def numbers_of(run):
    return [{name: line[name] for name in line.keys() - {"seconds", "network"}} for line in metrics_of(run)]


def state_of(run):
    return RunFolder(run).newest(print, State._fields).state


def assert_identical(run, other):
    assert state_of(run) == state_of(other)
    assert numbers_of(run) == numbers_of(other)


def assert_close(run, other):
    for ours, theirs in zip(state_of(run), state_of(other), strict=True):
        error = sum((a - b) ** 2 for a, b in zip(ours, theirs, strict=True))
        assert error < 1e-6 * sum(b**2 for b in theirs)
    for ours, theirs in zip(numbers_of(run), numbers_of(other), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3)


def test_a_rank_with_its_own_copy_of_the_text_gets_the_leaders_sub_words(cluster, sentences, tmp_path):
    copy = shutil.copy(sentences, tmp_path / "copy.txt")
    cluster.launch([{}, {"data": copy}], tokens=500).end()
    distgpt(*cluster.words(tokens=500, run=tmp_path / "alone"))
    assert_close(cluster.run, tmp_path / "alone")


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_agree_with_one_machine_and_only_one_speaks(calm, ranks):
    assert_close(calm(ranks).run, calm(1).run)
    clipped = [record["grad_norm"] > 1 for record in metrics_of(calm(ranks).run)]
    assert any(clipped) and not all(clipped)
    output = calm(ranks).output
    assert [output.count(text) for text in (f"ranks {ranks}", "step 30/30", "Finished")] == [1, 1, 1]
    assert "| network " in output and "| network " in (calm(ranks).run / "train.log").read_text()
    assert all(0 <= record["network"] < 1 for record in metrics_of(calm(ranks).run))
    assert "network" not in calm(1).output


def test_workers_share_out_a_large_range_and_validation(cluster, tmp_path, sentences):
    (tmp_path / "held.txt").write_text(sentences.read_text(encoding="utf-8")[::-1], encoding="utf-8")
    large = {"width": 96, "steps": 3, "val-data": tmp_path / "held.txt"}
    cluster.launch([{"workers": 2}, {}], **large).end()
    distgpt(*cluster.words(**large, run=tmp_path / "alone"))
    assert_close(cluster.run, tmp_path / "alone")


def test_a_rank_without_a_shard_stands_by(cluster, tmp_path):
    small = {"width": 8, "shards": 2, "steps": 5}
    cluster.launch(3, **small).end()
    cluster.launch(2, **small, run=tmp_path / "two").end()
    assert_identical(cluster.run, tmp_path / "two")


def test_one_rank_of_two_trains_as_one_machine_does(cluster, calm):
    assert "only 1 of the 2 ranks" in cluster.launch([{"ranks": 1}] * 2).end()
    assert_identical(cluster.run, calm(1).run)


@pytest.mark.parametrize("wire", ["int8", "int4"])
def test_rounded_gradients_repeat_through_faults_on_unlike_cpus(cluster, calm, tmp_path, wire):
    """A resume gives all ranks the leader's weights, so this also shows that their copies had not drifted."""
    unlike = [{}, {"env": f"DISTGPT_CPU={'avx2' if platform.machine() == 'x86_64' else 'baseline'}"}]
    options = {"wire": wire, "microbatch": 1}
    cluster.launch(unlike, **options, run=tmp_path / "whole").end()
    cluster.launch(unlike, at=13, **options).rank(1).send_signal(signal.SIGUSR1)
    cluster.end(75)
    cluster.launch(unlike, **options).end()
    assert_identical(cluster.run, tmp_path / "whole")
    loss, exact = (metrics_of(run)[-1]["val_loss"] for run in (cluster.run, calm(1).run))
    assert loss != exact and loss == pytest.approx(exact, abs=0.03)


def test_a_run_moves_between_one_machine_and_any_number_of_ranks(cluster, calm):
    for ranks, step in ((1, 5), (3, 12), (2, 21)):
        cluster.launch(ranks, at=step).rank(0).send_signal(signal.SIGUSR1)
        assert f"Step {step} is saved" in cluster.end(75)
    distgpt("--resume", cluster.run)
    assert_close(cluster.run, calm(1).run)
    assert cluster.launch(2).end().count("has finished") == 1


@pytest.mark.parametrize("whom", ["a follower", "mpiexec"])
def test_sigusr1_saves_and_stops_all(cluster, calm, whom):
    cluster.launch(2, at=13)
    if whom == "mpiexec":  # It passes the signal on in its own time, so the run must not end by itself.
        cluster.end()
        cluster.launch(2, at=31, steps=10**9).job.send_signal(signal.SIGUSR1)
    else:
        cluster.rank(1).send_signal(signal.SIGUSR1)
    assert cluster.end(75).count("Stopped by SIGUSR1") == 1
    found = status(cluster.run)
    assert (found["state"], found["step"]) == ("stopped", metrics_of(cluster.run)[-1]["step"])
    if whom != "mpiexec":
        cluster.launch([{}, {"workers": 2}]).end()
        assert_identical(cluster.run, calm(2).run)


def test_a_killed_worker_is_replaced_inside_its_rank(cluster, calm):
    workers_of(cluster.launch(2, at=7).rank(1).pid)[0].kill()
    [line] = [line for line in cluster.end().splitlines() if "is replaced" in line]
    assert line.startswith("Rank 1 on ")
    assert line in [
        json.loads(event)["text"] for event in (cluster.run / "events.jsonl").read_text().splitlines()
    ]
    assert_identical(cluster.run, calm(2).run)


@pytest.mark.parametrize(("rank", "fate"), [(1, "SIGKILL"), (0, "SIGKILL"), (1, "SIGSTOP")])
def test_a_dead_or_silent_rank_ends_the_job_and_it_resumes(cluster, calm, rank, fate):
    fate = signal.Signals[fate]  # By name, because Windows has neither and must still import this file.
    impatient = {"DISTGPT_RANK_TIMEOUT": "4s"} if fate == signal.SIGSTOP else {}
    cluster.launch(2, at=15, variables=impatient).rank(rank).send_signal(fate)
    output = cluster.end(None)
    assert fate == signal.SIGKILL or ("Rank 1 on " in output and "has not answered" in output)
    assert (status(cluster.run)["state"], status(cluster.run)["step"]) == ("crashed", 10)
    assert "Resuming from step 10" in cluster.launch(2).end()
    assert_identical(cluster.run, calm(2).run)


def test_a_rank_that_hangs_on_a_file_ends_the_job_by_name_and_it_resumes(cluster, calm):
    """Opening a FIFO that nobody writes to blocks as a dead file server does, while the heartbeat goes on."""
    os.mkfifo(fifo := cluster.folder / "fifo")
    cluster.launch([{}, {"env": f"HANG=15:{fifo}"}], variables={"DISTGPT_RANK_TIMEOUT": "2s"})
    assert re.search("Rank 1 on .* has been blocked for 20s", cluster.end(None))
    assert "Resuming from step 10" in cluster.launch(2).end()
    assert_identical(cluster.run, calm(2).run)


def test_a_slow_rank_is_not_lost_and_a_failing_one_stops_all_saved(cluster):
    deed = "os.environ['PMI_RANK'] == '1' and (step == 3 and once() and time.sleep(5) or step == 7 and 1 / 0)"
    output = cluster.launch(2, variables={"SAMPLER": deed, "DISTGPT_RANK_TIMEOUT": "4s", "STILL": "60"}).end(
        1
    )
    [line] = [line for line in output.splitlines() if line.startswith("error:")]
    assert "Rank 1 on " in line and "ZeroDivisionError" in line and "Step 6 is saved" in line


def test_other_text_is_refused_and_the_same_text_elsewhere_is_not(cluster, tmp_path, sentences):
    copy = tmp_path / "copy.txt"
    copy.write_bytes(sentences.read_bytes().replace(b"a", b"o", 1))
    output = cluster.launch([{}, {}, {"data": copy}]).end(2)
    assert output.count("error:") == 1 and "Rank 2 on " in output and f"{copy} differs" in output
    assert not cluster.run.exists()
    shutil.copy(sentences, copy)
    cluster.launch([{}, {"data": copy}], steps=2).end()


@pytest.mark.parametrize(
    ("ranks", "complaint"),
    [
        ([{}, {"lr": 0.5}], "with --lr 0.5, and rank 0 without --lr"),
        ([{"data": "nowhere"}] * 2, "nowhere"),
        ([{"layers": 0}] * 2, "--layers must be"),
    ],
)
def test_bad_options_are_refused_once(cluster, ranks, complaint):
    output = cluster.launch(ranks).end(2)
    assert output.count("error:") == 1 and complaint in output


def test_time_patience_and_divergence_are_decided_once(cluster, tmp_path):
    cluster.launch(2, steps=None, time=0.5, **{"save-every": 0.05}).end()
    assert status(cluster.run)["state"] == "finished"
    impatient = {"run": tmp_path / "impatient", "patience": 1, "eval-every": 1, "lr": 0.3, "steps": 1000}
    assert cluster.launch(2, **impatient).end().count("stopped improving") == 1
    output = cluster.launch(2, run=tmp_path / "diverged", lr=1e37, warmup=0).end(1)
    assert (output.count("has diverged"), output.count("Skipped step")) == (1, 1)


def test_a_bound_rank_names_the_flag_and_defaults_count_all_ranks(cluster):
    bind = ["-bind-to", f"user:{min(os.sched_getaffinity(0))},{min(os.sched_getaffinity(0))}"]
    output = cluster.launch(2, flags=bind, workers=2, shards=None, steps=1).end()
    assert output.count("2 workers are bound to 1 CPU. Launch with mpiexec -bind-to none") == 2
    assert "ranks 2, workers 2, shards 4" in output


def test_the_python_api_trains_one_model_twice_over(cluster, calm, tmp_path):
    options = {name.replace("-", "_"): value for name, value in RECIPE.items()}
    options["data"] = str(cluster.text)
    script = f"""
import distgpt
for folder in ("first", "run"):
    heard = []
    run = distgpt.train(run={str(tmp_path)!r} + "/" + folder, callback=heard.append, **{options})
print(f"rank {{run.rank}} heard {{len(heard)}} of {{run.step}} in {{run.path.name}}.")
"""
    output = cluster.start([[sys.executable, "-c", script]] * 2).end()
    assert "rank 0 heard 30 of 30 in run." in output and "rank 1 heard 0 of 30 in run." in output
    assert_identical(cluster.run, calm(2).run)


def test_a_rank_that_exits_early_leaves_nobody_waiting(cluster):
    script = f"""
import distgpt
options = dict(data={str(cluster.text)!r}, run={str(cluster.run)!r}, width=16, workers=1, resume=True)
if distgpt.train(steps=1, **options).rank == 0:
    try:
        distgpt.train(steps=2, **options)
    except distgpt.DistgptError as error:
        print(error, flush=True)
"""
    output = cluster.start([[sys.executable, "-c", script]] * 2, {"DISTGPT_RANK_TIMEOUT": "4s"}).end(1)
    assert "Rank 1 on " in output and "has exited" in output


@pytest.mark.parametrize("count", ["SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE"])
def test_the_wrong_launcher_is_refused(cluster, count):
    lie = os.environ | LOOPBACK | {count: "4"}
    errors = distgpt(*cluster.words(), launch=LAUNCH, status=2, env=lie).stderr
    assert "started 4 tasks, but" in errors and "(MPICH" in errors and not cluster.run.exists()


def test_a_dry_run_plans_for_all_ranks_and_speaks_once(sentences, tmp_path):
    words = ["--data", sentences, "--time", "1m", "--workers", 1, "--run", tmp_path / "run", "--dry-run"]
    words += ["--ranks", 3]
    told = distgpt(
        *words, launch=[MPIEXEC, "-iface", "lo", "-n", "3", *LAUNCH], env=os.environ | LOOPBACK
    ).stdout
    assert told.count("Chosen:") == 1 and "ranks 3, workers 1, shards 3" in told and "Mb/s" in told
    assert not (tmp_path / "run").exists()
