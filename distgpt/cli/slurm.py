"""The `slurm` command: a batch script that goes on through time limits until the run has finished."""

import argparse
import os
import re
import shlex
import sys
from pathlib import Path

from distgpt.cli.parser import is_run_as_module, parse, typed_options
from distgpt.cluster.join import TIMEOUT_VARIABLE
from distgpt.errors import InputError
from distgpt.options import STDIN, Option, accepted, as_path, as_words, duration, flag
from distgpt.runs.folder import RunFolder, numbered
from distgpt.settings import Settings
from distgpt.startup.config import read_config
from distgpt.startup.resume import default_folder, newest_run
from distgpt.system.files import CACHE_VARIABLE

SIGNAL_EARLINESS = 60  # Slurm may send a signal so much sooner than it was asked to.
LONGEST_MARGIN = 300

SCRIPT = """\
#!/bin/bash
{directives}

cd {folder} || exit
{variables}
# Shortly before the time limit Slurm signals this shell. Passed on, the signal saves and stops all ranks.
out_of_time=
trap 'out_of_time=yes; kill -USR1 "$step"' USR1

srun {srun} \\
    {command} &
step=$!
wait "$step"
status=$?
if [ "$out_of_time" ]; then  # The signal has cut that wait short.
    trap '' USR1
    wait "$step"
    status=$?
fi

# 75 is "stopped and saved". More means that the signal met a rank that was just starting or ending.
# scancel ends this shell before it gets here, so a cancelled job stays cancelled.
if [ "$out_of_time" ] && [ "$status" -ge 75 ]; then
    echo "Out of time. Requeueing job $SLURM_JOB_ID."
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
"""


def slurm(arguments: argparse.Namespace) -> None:
    run, words = resumable(without_config(arguments.options))
    program = ["-m", "distgpt"] if is_run_as_module() else [os.path.abspath(sys.argv[0])]
    cpus = arguments.cpus_per_task
    directives = {
        "job-name": re.sub(r"[^A-Za-z0-9_.-]", "_", run.name)[:64].lstrip("-") or "distgpt",
        "nodes": _count("nodes", arguments.nodes),
        "ntasks-per-node": _count("ntasks_per_node", arguments.ntasks_per_node),
        "cpus-per-task": None if cpus is None else _count("cpus_per_task", cpus),
        "exclusive": True if cpus is None else None,
        **{name: _name(name, getattr(arguments, name)) for name in ("partition", "account", "qos", "mem")},
        **_time_limit(arguments.time_limit, arguments.margin),
        "requeue": True,
        "output": "%x-%j.out",
        "open-mode": "append",
    }
    srun = {
        "kill-on-bad-exit": 1,
        "mpi": _name("mpi", arguments.mpi),
        **({"cpu-bind": "none"} if cpus is None else {"cpus-per-task": cpus}),  # srun does not inherit that.
    }
    variables = [name for name in (CACHE_VARIABLE, TIMEOUT_VARIABLE) if os.environ.get(name)]
    script = SCRIPT.format(
        directives="\n".join(f"#SBATCH {word}" for word in _flags(directives)),
        folder=quoted(os.getcwd()),
        variables="".join(f"export {name}={quoted(os.environ[name])}\n" for name in variables),
        srun=" ".join(_flags(srun)),
        command=" ".join(map(quoted, [sys.executable, *program, *words])),
    )
    print(script, end="", flush=True)


def without_config(words: list[str]) -> list[str]:
    """With the file's options in place of --config, so that editing that file cannot change a queued job."""
    words = words[1:] if words[:1] == ["train"] else words
    train = parse(["train", *words], "distgpt")
    if train.config is None:
        return words
    in_file = read_config(as_path(train.config, "--config"))
    added = {name: value for name, value in in_file.items() if getattr(train, name) is None}
    if added.get("resume") is False:  # No flag says that.
        del added["resume"]
    typed = [
        word
        for before, word in zip(["", *words], words, strict=False)
        if before != "--config" and word.partition("=")[0] != "--config"
    ]
    return [*as_words(added), *typed]


def resumable(words: list[str]) -> tuple[Path, list[str]]:
    """The run's folder, and the training options in a form that serves the first start and every restart."""
    if ":" in words:
        raise InputError("srun would take a lone : for the start of another command. Write ./: instead.")
    train = parse(["train", *words], "distgpt")
    typed = accepted(Settings, typed_options(train, Settings))  # Better now than after a night in the queue.
    run = train.run
    if isinstance(train.resume, Path):
        if not RunFolder(train.resume).holds_a_run() or (run and run.resolve() != train.resume.resolve()):
            raise InputError(
                "In a batch script, --resume takes only the folder of the run that goes on. "
                "To branch from a checkpoint, start that run by hand first."
            )
        run = train.resume
    texts = typed.get("data", ()) + typed.get("val_data", ())
    if STDIN in texts:
        raise InputError("A batch job cannot read a pipe. Save the text in a file, and give that as --data.")
    if missing := [path for path in texts if not os.path.exists(path)]:
        raise InputError(f"There is no file or folder at {missing[0]}.")
    vacant = (path for path in numbered(default_folder(typed)) if not os.path.lexists(path))
    run = run or (newest_run(typed) if train.resume else None) or next(vacant)
    added = [] if train.run else ["--run", os.path.abspath(run)]
    return run.absolute(), [*words, *added, *([] if train.resume else ["--resume"])]


def quoted(word: str) -> str:
    """Always on one line, so that no part of it can pass for a directive."""
    if word.isprintable():
        return shlex.quote(word)
    plain = set(range(32, 127)) - set(b"'\\")
    return "$'" + "".join(chr(byte) if byte in plain else f"\\{byte:03o}" for byte in os.fsencode(word)) + "'"


def _flags(values: dict[str, object]) -> list[str]:
    given = {name: value for name, value in values.items() if value is not None}
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in given.items()]


def _count(name: str, value: str) -> int:
    return int(Option(int, "", low=1, high=100_000).accept(name, value))


def _name(name: str, value: str | None) -> str | None:
    """sbatch reads its directives by rules of its own, in which no quoting is safe."""
    if value is not None and not re.fullmatch(r"[A-Za-z0-9_.,@+-]+", value):
        raise InputError(f"{flag(name)} may hold only letters, digits and _.,@+-, not {value!r:.60}.")
    return value


def _time_limit(limit: str, margin: str | None) -> dict[str, object]:
    minutes = -(-int(Option(duration, "", high=10**8).accept("time_limit", limit)) // 60)
    early = min(LONGEST_MARGIN, 10 * minutes)
    if margin is not None:
        early = int(Option(duration, "", low=1, high=65_535).accept("margin", margin))
    if 60 * minutes <= early + SIGNAL_EARLINESS:
        raise InputError(
            f"--time-limit {limit} leaves no time to train: it must be over a minute longer than --margin. "
            "Write it as in 30m or 8h."
        )
    return {"time": f"{minutes // 60}:{minutes % 60:02}:00", "signal": f"B:USR1@{early}"}
