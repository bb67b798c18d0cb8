"""On a real Slurm: a job that meets its time limit must requeue itself, and end as an undisturbed one does.

    python tests/slurm_requeue.py FOLDER -- --mpi pmi2 --partition short

FOLDER must be new, and shared with the nodes. The options after -- go to `distgpt slurm`. It submits two jobs
of two CPUs. Slurm holds a requeued job back for two minutes, so the whole check takes about ten.
"""

import argparse
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from support import as_json, distgpt, wait_for

from distgpt.data.portuguese import write_corpus

TWO_RANKS = ["--ntasks-per-node", 2, "--cpus-per-task", 1]
LIMITS = {"calm": ["--time-limit", "30m"], "requeued": ["--time-limit", "2m", "--margin", "55s"]}


def finished_job(folder, name, options, steps):
    """The status of the run, once its job has left the queue."""
    training = ["--data", "text.txt", "--preset", "small", "--steps", steps, "--run", name]
    script = distgpt("slurm", *TWO_RANKS, *LIMITS[name], *options, "--", *training, cwd=folder).stdout
    job = subprocess.check_output(["sbatch", "--parsable"], input=script, text=True, cwd=folder)
    job = job.strip().partition(";")[0]
    print(f"Job {job} trains {name}.", flush=True)
    wait_for(lambda: not is_queued(job), seconds=24 * 3600, pause=5)
    status = as_json("status", folder / name)
    assert status["state"] == "finished", f"See {folder / name}-{job}.out."
    return status


def is_queued(job):
    return job in subprocess.check_output(["squeue", "--me", "--noheader", "--format=%i"], text=True).split()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=4000, help="They must take over 65 seconds.")
    parser.add_argument("options", nargs="*")
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    folder.mkdir()
    write_corpus(folder / "text.txt", 3000)

    calm, requeued = (finished_job(folder, name, arguments.options, arguments.steps) for name in LIMITS)
    requeues = sum(path.read_text().count("Requeueing") for path in folder.glob("requeued-*.out"))
    assert requeues, "The job ended within its limit. Give more --steps."
    assert requeued["weights_sha256"] == calm["weights_sha256"], "The weights differ."
    print(f"Requeues: {requeues}. The weights are those of the undisturbed job.")


if __name__ == "__main__":
    main()
