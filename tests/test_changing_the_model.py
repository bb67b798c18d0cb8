"""Edits to a copy of the source, as a student would make them."""

import os
import re
import shutil
import sys

import pytest
from models import PYTHON
from support import ROOT, TINY, distgpt, metrics_of

from distgpt.engine.compiled import code_name
from distgpt.engine.probe import RELEASED, ROWS, agree, probe, probe_input
from distgpt.engine.target import this_machine

pytest_plugins = ["trained_runs"]

PAGE = (ROOT / "docs" / "changing-the-model.md").read_text(encoding="utf-8")
OLD_RUN = ROOT / "tests" / "format-2" / "run"
RELU = "positive = larger(values[j], real(0))"
INTERPRETED = ["--engine", "python"]


class Copy:
    def __init__(self, folder):
        self.folder = folder
        shutil.copytree(ROOT / "distgpt", folder / "distgpt", ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "launch.py", folder)

    def edit(self, name, old, new):
        """Returns the line at which the edit begins."""
        text = (self.folder / name).read_text(encoding="utf-8")
        assert text.count(old) == 1, old
        (self.folder / name).write_text(text.replace(old, new), encoding="utf-8")
        return text[: text.index(old)].count("\n") + 1

    def follow(self, heading):
        """Apply the diffs in a section of the page."""
        section = PAGE.split(f"\n## {heading}\n")[1].split("\n## ")[0]
        for name, diff in re.findall(r"```diff\n--- (\S+)\n(.*?)```", section, re.DOTALL):
            lines = diff.splitlines(keepends=True)
            old, new = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
            self.edit(name, f"\n{old}", f"\n{new}")

    def __call__(self, *words, status=0):
        environment = os.environ | {"PYTHONPATH": str(self.folder), "PYTHONDONTWRITEBYTECODE": "1"}
        launch = [sys.executable, str(self.folder / "launch.py")]
        done = distgpt(*words, status=status, launch=launch, env=environment, cwd=self.folder)
        return done.stdout + done.stderr


@pytest.fixture
def copy(tmp_path):
    return Copy(tmp_path)


@pytest.mark.parametrize(
    ("heading", "layer", "refusal"),
    [
        ("Swapping the activation", "silu", "computes something else"),
        ("Adding a learned parameter", "add_bias", "has other parameters"),
    ],
)
def test_the_worked_changes_pass_train_and_refuse_other_runs(
    copy, sentences, stream_run, heading, layer, refusal
):
    copy.follow(heading)
    output = copy("check")
    assert f"ok    {layer}_backward" in output and "ok    the compiled engine" in output

    copy("--data", sentences, *TINY, "--steps", 100, "--workers", 1, "--run", "run")
    copy("--resume", "run", "--steps", 200)
    assert metrics_of(copy.folder / "run")[-1]["loss"] < metrics_of(copy.folder / "run")[0]["loss"] - 1
    assert "transformers" in copy("export", "run", "--format", "hf", "--out", "hf", status=2)
    assert refusal in distgpt("sample", copy.folder / "run", status=2).stderr

    older = shutil.copytree(stream_run, copy.folder / "older")
    before = {path: path.read_bytes() for path in older.glob("*.safetensors*")}
    for words in (
        ["--resume", older, "--steps", 500],
        ["export", older, "--format", "hf", "--out", "hf"],
        ["sample", OLD_RUN],
    ):
        output = copy(*words, status=2)
        assert refusal in output and "Put that code back" in output
    assert {path: path.read_bytes() for path in older.glob("*.safetensors*")} == before


@pytest.mark.parametrize(
    ("file", "old", "new", "culprit"),
    [
        ("layers", "positive * positive if", "positive**3 if", "relu"),
        ("layers", " - result[j] * along)", ")", "rmsnorm"),
        (
            "layers",
            "dropout(d_x, d_out, rate, seeds, site,",
            "dropout(d_x, d_out, rate, seeds, site + 1,",
            "dropout",
        ),
        ("layers", "[targets[i]] -= real(1)", "[targets[i]] -= real(0.9)", "cross_entropy"),
        ("attention", "(gradient[j] - mean)", "gradient[j]", "softmax"),
        ("rope", "real(-1)", "real(1)", "rope"),
    ],
)
def test_check_names_the_layer_whose_backward_is_wrong(copy, file, old, new, culprit):
    copy.edit(f"distgpt/model/{file}.py", old, new)
    assert copy("check", status=1).startswith(f"WRONG {culprit}_backward does not match {culprit} (")


def test_check_notices_a_gradient_that_does_not_accumulate(copy):
    copy.edit(
        "distgpt/model/layers.py", "    if not accumulate:\n        clear(d_table)", "    clear(d_table)"
    )
    assert "must add to it" in copy("check", status=1)


def test_check_notices_a_sampled_head_that_differs_from_the_whole_one(copy):
    copy.edit("distgpt/model/sampled_softmax.py", "logits.cols, real(1))", "logits.cols, real(2))")
    assert "sampled_softmax.py differs" in copy("check", status=1)


def test_check_notices_a_gradient_that_a_cluster_would_send_too_early(copy):
    copy.edit("distgpt/model/gpt.py", 'if name == "head" else', 'if name in ("head", "tokens") else')
    assert "The gradient of tokens changes after" in copy("check", status=1)


@pytest.mark.parametrize("engine", ["compiled", "python"])
@pytest.mark.parametrize("old", [RELU, "along += d_result[j] * result[j]"], ids=["forward", "backward"])
def test_a_misspelt_name_is_reported_with_its_place(copy, sentences, engine, old):
    line = copy.edit("distgpt/model/layers.py", old, old.replace("[j]", "z[j]", 1))
    output = copy("--data", sentences, *TINY, "--steps", 1, "--workers", 1, "--engine", engine, status=1)
    assert re.search(rf"layers\.py, line {line}: NameError: name '\w+z' is not defined", output)


@pytest.mark.parametrize(
    ("statement", "reason"),
    [("print(values[j])", "cannot call print"), ("len(values)", "len("), ("{'a': 1}.popitem()", "{'a': 1}")],
)
def test_what_numba_cannot_compile_is_named_and_runs_in_python(copy, sentences, statement, reason):
    line = copy.edit("distgpt/model/layers.py", RELU, f"{RELU}; {statement}")
    words = ["--data", sentences, "--val-data", "launch.py", *TINY, "--steps", 1, "--workers", 1]
    output = copy(*words, status=1)
    assert f"layers.py, line {line}: " in output and reason in output and "--engine python" in output
    assert len(output.partition("error:")[2].splitlines()) <= 4
    copy(*words, *INTERPRETED)


def test_comments_and_new_names_change_nothing(copy, stream_run):
    for path in (copy.folder / "distgpt").rglob("*.py"):
        text = path.read_text(encoding="utf-8").replace("mlp_in", "up").replace("relu(", "rectify(")
        path.write_text(text + "# A comment.\n", encoding="utf-8")
    words = ["sample", stream_run, "--seed", 1, "--length", 10, *INTERPRETED]
    assert copy(*words) == distgpt(*words).stdout


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("layers", "EPSILON = 1e-5", "EPSILON = 1e-6"),
        ("rope", "THETA = 10_000", "THETA = 5_000"),
        ("attention", "j <= first + i else", "first + i - 16 < j <= first + i else"),
    ],
)
def test_small_changes_of_behaviour_are_noticed(copy, stream_run, file, old, new):
    copy.edit(f"distgpt/model/{file}.py", old, new)
    assert "computes something else" in copy("sample", stream_run, *INTERPRETED, status=2)


def test_an_edit_outside_the_model_folder_is_compiled_too(monkeypatch):
    before = code_name(this_machine())
    monkeypatch.setattr("distgpt.optim.adam.EPSILON", 1e-9)
    assert code_name(this_machine()) != before


@pytest.mark.parametrize("arch", RELEASED)
def test_the_released_probe_is_what_both_engines_and_pytorch_compute(compiled, arch):
    assert agree(probe(arch, compiled), RELEASED[arch]) and agree(probe(arch, PYTHON), RELEASED[arch])
    from oracle import Twin

    model, batch = probe_input(arch)
    twin = Twin(model.shape, model.weights.flat)
    logits = [row for part in (batch.tokens[:-3], batch.tokens[-3:]) for row in twin.logits(part).tolist()]
    assert agree(tuple(logit for i in ROWS for logit in logits[i]), RELEASED[arch])
