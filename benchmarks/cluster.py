"""Two ranks on a slow link against one rank alone, and what the chooser predicts for more machines.

    python benchmarks/cluster.py link -- --data TEXT --time 2m --workers 1
    python benchmarks/cluster.py rounding --seeds 1 2 3 -- --data TEXT --steps 2000
    python benchmarks/cluster.py cut
    python benchmarks/cluster.py predicted

`link` and `cut` need Linux, root, `ip` and `tc`. They make two network namespaces of their own, join them by
a veth pair whose ends `tbf` holds to the rate, and give each a core. All need mpi4py and MPICH.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from choices import imagined_run
from harness import LAUNCH, SHAPES, machine, new_folder, output_of, split_options, start_distgpt, table

from distgpt.cluster.agreement import Hardware
from distgpt.cluster.ranks import Network
from distgpt.model.parameters import parameter_count

ON_TCP = {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "wire", "MPIR_CVAR_NOLOCAL": "1"}
RANK_TIMEOUT = "10s"
MACHINES, CORES = (1, 2, 4, 8, 16, 32), 16
PAYLOAD, LATENCY = 0.94, 2e-4  # assumed: the share of a link's rate, and the seconds of an all-gather


def call(command: str) -> str:
    return subprocess.check_output(command.split(), text=True)


def set_link(names: list[str], state: str) -> None:
    for name in names:
        call(f"ip -n {name} link set wire {state}")
    while not all(f"state {state.upper()}" in call(f"ip -n {name} link show wire") for name in names):
        time.sleep(0.1)


@contextmanager
def namespaces(megabits: int) -> Iterator[list[str]]:
    names = [f"distgpt-{os.getpid()}-{rank}" for rank in range(2)]
    with ExitStack() as cleanup:
        for name in names:
            call(f"ip netns add {name}")
            cleanup.callback(call, f"ip netns delete {name}")
        call(f"ip link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for rank, name in enumerate(names):
            call(f"ip -n {name} address add 192.0.2.{rank + 1}/24 dev wire")
            call(f"ip -n {name} link set lo up")
            call(f"tc -n {name} qdisc add dev wire root tbf rate {megabits}mbit burst 64kb latency 100ms")
        set_link(names, "up")
        yield names


def start_ranks(words: list[object], prefixes: list[str], **variables: str) -> subprocess.Popen[str]:
    """Each rank runs after its prefix, on a core of its own."""
    commands = [
        [":", "-n", 1, *prefix.split(), "taskset", "-c", cpu, *LAUNCH, *words]
        for prefix, cpu in zip(prefixes, sorted(os.sched_getaffinity(0)), strict=False)
    ]
    everyone = [word for command in commands for word in command][1:]
    return start_distgpt(*everyone, launch=["mpiexec", "-iface", "lo"], **variables)


def outcome(run: Path) -> tuple[dict[str, Any], float, float]:
    """Its status, the share of its time that it did not wait for the network, and its tokens a second."""
    status = json.loads(output_of(start_distgpt("status", run, "--json")))
    records = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    waited = sum(b.get("network", 0) * (b["seconds"] - a["seconds"]) for a, b in pairwise(records))
    return status, 1 - waited / records[-1]["seconds"], records[-1]["tokens"] / records[-1]["seconds"]


def link(arguments: argparse.Namespace, options: list[str]) -> None:
    row = table(
        "Link",
        "Ranks used",
        "Tokens, layers, width, batch",
        "Wire",
        "Computing",
        "Tokens/s",
        "Predicted",
        "Nats a character",
    )

    def train(name: str, prefixes: list[str]) -> None:
        output_of(start_ranks([*options, "--samples", 0, "--run", run := new_folder()], prefixes, **ON_TCP))
        (status, computing, speed), log = outcome(run), (run / "train.log").read_text()
        settings, expected = status["settings"], re.search(r"about ([\d,]+) tokens", log)
        ranks = settings.get("ranks") or len(prefixes)
        row(
            name,
            ranks,
            ", ".join(str(settings[field]) for field in ("tokens", "layers", "width", "batch")),
            settings.get("wire", "fp32") if ranks > 1 else "",
            f"{computing:.0%}",
            f"{speed:,.0f}",
            f"{int(expected[1].replace(',', '')) / settings['time']:,.0f}"
            if expected and settings["time"]
            else "",
            f"{status['best_loss']:.4f}",
        )

    for megabits in arguments.megabits:
        with namespaces(megabits or 1) as names:
            prefixes = [f"ip netns exec {name}" for name in names]
            train(f"{megabits:,} Mb/s", prefixes) if megabits else train("none", prefixes[:1])


def rounding(arguments: argparse.Namespace, options: list[str]) -> None:
    """Against one machine, which rounds nothing, at equal steps."""

    def loss(seed: int, wire: str | None) -> float:
        words = [*options, "--seed", seed, "--shards", 2, "--samples", 0, "--run", run := new_folder()]
        if wire:
            output_of(start_ranks([*words, "--workers", 1, "--wire", wire], ["", ""], UCX_NET_DEVICES="lo"))
        else:
            output_of(start_distgpt(*words, "--workers", 2))
        return float(outcome(run)[0]["best_loss"])

    row, results = table("Seed", "One machine", *arguments.wires), []

    def show(seed: object, exact: float, *rounded: float) -> None:
        row(seed, f"{exact:.4f}", *(f"{value - exact:+.4f}" for value in rounded))

    for seed in arguments.seeds:
        results.append([loss(seed, wire) for wire in (None, *arguments.wires)])
        show(seed, *results[-1])
    show("mean", *map(statistics.mean, zip(*results, strict=True)))


def cut(*_: object) -> None:
    """Takes the link down while a job trains, and resumes the job once the link is back."""
    calm, disturbed = new_folder(), new_folder()
    words = [*SHAPES["small"].options(), "--steps", 200, "--workers", 1, "--save-every", "1s", "--resume"]
    with namespaces(1000) as names:

        def start(run: Path) -> subprocess.Popen[str]:
            prefixes = [f"ip netns exec {name}" for name in names]
            return start_ranks([*words, "--run", run], prefixes, **ON_TCP, DISTGPT_RANK_TIMEOUT=RANK_TIMEOUT)

        output_of(start(calm))
        job = start(disturbed)
        while len(list(disturbed.glob("step-*"))) < 2 and job.poll() is None:
            time.sleep(0.05)
        set_link(names, "down")
        began = time.monotonic()
        errors = [line for line in job.communicate()[1].splitlines() if "has not answered" in line]
        if not (job.returncode and errors):
            raise SystemExit("The job did not report a lost rank.")
        print(
            f"With a timeout of {RANK_TIMEOUT}, it ended after {time.monotonic() - began:.0f}s: {errors[0]}"
        )
        set_link(names, "up")
        output_of(start(disturbed))
    if outcome(calm)[0]["weights_sha256"] != outcome(disturbed)[0]["weights_sha256"]:
        raise SystemExit("The resumed run has other weights.")
    print("Resumed, it has the weights of an undisturbed run.")


def predicted(*_: object) -> None:
    """A night on 300 MB. The share is of one machine's speed on the same model, times the machines."""
    row = table("Gb/s", "Machines", "Used", "Parameters", "Batch", "Wire", "Tokens/s", "Share of linear")
    for gigabits in (1, 10):
        for machines in MACHINES:
            network = Network(PAYLOAD * gigabits * 1e9 / 8, LATENCY)
            settings, stopwatch, corpus = imagined_run(300, "8h", Hardware(machines, CORES, CORES, network))
            used, speed = settings.ranks or machines, settings.step_tokens / stopwatch.step_seconds(settings)
            alone = replace(settings, ranks=1, microbatch=0, shards=max(1, settings.shards // used))
            linear = machines * alone.step_tokens / stopwatch.step_seconds(alone)
            size = parameter_count(settings.shape(len(corpus.vocabulary)))
            wire = settings.wire if used > 1 else ""
            row(
                gigabits,
                machines,
                used,
                f"{size / 1e6:.0f} M",
                settings.batch,
                wire,
                f"{speed:,.0f}",
                f"{speed / linear:.0%}",
            )


def main() -> None:
    parts = {part.__name__: part for part in (link, rounding, cut, predicted)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--megabits", nargs="+", type=int, default=[0, 1000, 125], help="0: one rank alone")
    parser.add_argument("--wires", nargs="+", default=["int8", "int4"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    own, options = split_options(sys.argv[1:])
    arguments = parser.parse_args(own)
    print(machine())
    parts[arguments.part](arguments, options)


if __name__ == "__main__":
    main()
