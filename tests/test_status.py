import json
import shutil
import sys
import time

import pytest
from processes import posix, status
from processes import stage as stage
from processes import undisturbed as undisturbed
from support import ROOT, as_json, distgpt, metrics_of, wait_for

OLD = ROOT / "tests" / "format-1" / "run"


@posix
def test_training_and_then_crashed(stage):
    stage.launch(at=15)
    wait_for(lambda: status(stage.run)["step"] == 15)  # The heartbeat is ahead of the checkpoint.
    found = as_json("status", stage.run)
    assert (found["state"], found["best_step"]) == ("training", 10)
    assert found["seconds_left"] == pytest.approx(found["seconds"] * 25 / 15)
    assert found["tokens_per_second"] == pytest.approx(15 * 64 / found["seconds"])
    stage.process.kill()
    wait_for(lambda: status(stage.run)["state"] == "crashed")  # Also while it is a zombie
    output = distgpt("status", stage.run).stdout
    assert "crashed" in output and "10/40" in output and "To resume:" in output


def test_a_finished_run_without_loading_any_engine(undisturbed):
    launch = [sys.executable, "-X", "importtime", str(ROOT / "launch.py")]
    done = distgpt("status", undisturbed(), "--json", launch=launch)
    found = json.loads(done.stdout)
    assert (found["state"], found["step"], found["settings"]["dropout"]) == ("finished", 40, 0.1)
    assert found["best_loss"] == metrics_of(undisturbed())[-1]["val_loss"]
    assert found["checkpoint"] == str(undisturbed() / "step-00000040.safetensors")
    assert not {"numpy", "numba", "llvmlite", "rich"} & set(done.stderr.split())


@pytest.mark.parametrize(("age", "state"), [(0, "training"), (600, "crashed")])
def test_a_run_on_another_host(tmp_path, age, state):
    run = shutil.copytree(OLD, tmp_path / "run")
    (run / ".owner").write_text(json.dumps({"host": "node-7", "pid": 1, "beat": time.time() - age}))
    assert status(run)["state"] == state


def test_several_runs_make_a_table_of_what_differs(undisturbed, tmp_path):
    (tmp_path / "README.md").write_text("Not a run.")
    done = distgpt("status", undisturbed(), OLD, tmp_path / "README.md")
    head, first, second = done.stdout.splitlines()
    assert "dropout" in head and "seed" not in head
    assert "finished" in first and "stopped" in second
    assert [row[head.index("width") :].split()[0] for row in (first, second)] == ["16", "4"]
    assert "README.md" in done.stderr
    assert [found["step"] for found in as_json("status", undisturbed(), OLD)] == [40, 20]


def test_no_run(tmp_path):
    assert "no run" in distgpt("status", tmp_path / "missing", status=2).stderr
    assert "None of these" in distgpt("status", tmp_path, tmp_path / "missing", status=2).stderr
