"""--config, --version, `python -m distgpt` and shell completion."""

import os
import sys
import tomllib

import pytest
from support import ROOT, TINY, as_json, distgpt, weights_of
from trained_runs import launch_without

import distgpt as api

MODULE = [sys.executable, "-m", "distgpt"]


def test_a_config_gives_what_its_flags_give_and_the_command_line_wins(sentences, tmp_path):
    (config := tmp_path / "a.toml").write_text(
        f"data = ['{sentences}']\nrun = 'from-file'\nlines = true\nclean = true\nsteps = 9\nworkers = 1\n"
        "layers = 1\nheads = 2\nwidth = 16\ncontext = 16\nbatch = 4\nweight-decay = 0\nlr_min = 1e-5\n",
        encoding="utf-8-sig",
    )
    flags = ["--data", sentences, *TINY, "--lines", "--workers", 1, "--weight-decay", 0, "--lr-min", 1e-5]
    distgpt(*flags, "--steps", 3, "--run", tmp_path / "typed")
    distgpt("--config", config, "--steps", 3, "--no-clean", cwd=tmp_path)
    api.train(config=config, steps=3, clean=False, run=tmp_path / "called")
    assert len({weights_of(tmp_path / name) for name in ("typed", "from-file", "called")}) == 1
    assert not as_json("status", tmp_path / "from-file")["settings"]["clean"]
    assert api.dry_run(config=config, run=tmp_path / "dry").settings.steps == 9


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"weight-decy = 0", "no option 'weight-decy'. Did you mean weight-decay?"),
        (b"no-lines = true", "Did you mean lines?"),
        (b"layers = 'many'", "a.toml: --layers must be"),
        (b"data = 3", "--data must be"),
        (b"run = true", "--run must be"),
        (b"time = 10m", "not valid TOML"),
        (b"[model]\nlayers = 2", "no table"),
        (b"lr-min = 0\nlr_min = 0", "twice"),
        (b"dry-run = true", "only on the command line"),
        (b"\xe9", "not text in UTF-8"),
        (None, "Cannot read --config"),
    ],
)
def test_a_bad_config_is_named(tmp_path, content, cause):
    if content:
        (tmp_path / "a.toml").write_bytes(content)
    assert cause in distgpt("--config", "a.toml", cwd=tmp_path, status=2).stderr


def test_the_version_is_the_packages():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert project.get("version", api.__version__) == api.__version__
    assert distgpt("--version", launch=launch_without("argcomplete")).stdout == f"distgpt {api.__version__}\n"


def test_the_module_trains_and_names_itself_in_commands(sentences, tmp_path):
    words = ["--data", sentences, *TINY, "--steps", 2, "--workers", 2, "--run", tmp_path / "run"]
    assert "To sample more: python -m distgpt sample " in distgpt(*words, launch=MODULE, cwd=ROOT).stdout


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("distgpt s", {"sample", "score", "slurm", "status"}),
        ("distgpt --lay", {"--layers"}),
        ("distgpt --lines --preset t", {"tiny"}),
        ("distgpt train --conf", {"--config"}),
        ("distgpt sample my-run --int", {"--interactive"}),
        ("distgpt score my-", {"my-run" + os.sep}),
        ("python -m distgpt --lay", {"--layers"}),
    ],
)
@pytest.mark.skipif(os.name == "nt", reason="argcomplete asks bash for file names")
def test_the_shell_gets_completions(tmp_path, line, expected):
    (tmp_path / "my-run").mkdir()
    asked = {
        "_ARGCOMPLETE": "3" if line.startswith("python") else "1",
        "_ARGCOMPLETE_STDOUT_FILENAME": str(tmp_path / "answer"),
        "COMP_LINE": line,
        "COMP_POINT": str(len(line)),
    }
    distgpt(env=os.environ | asked, cwd=tmp_path)
    assert set((tmp_path / "answer").read_text().split()) == expected
