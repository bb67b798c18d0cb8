import base64
import html
import json
import os
import re
import shlex
import shutil

import pytest
from support import distgpt, metrics_of, weights_of
from trained_runs import MARKUP, QUICK, SMALL

import distgpt as api
from distgpt.report.curves import Curves, verdict
from distgpt.report.writing import write_report
from distgpt.runs.folder import RunFolder
from distgpt.runs.journal import append_history, log_event, read_history

pytest.importorskip("matplotlib")
pytest.importorskip("jinja2")
pytest_plugins = ["trained_runs"]


def page_of(run, folder, **options):
    return api.report(run, folder / "page.html", **options).read_text(encoding="utf-8")


def curves_of(page):
    """matplotlib keeps each of its texts as a comment."""
    return base64.b64decode(re.search(r"svg\+xml;base64,([^\"]+)", page)[1]).decode()


def test_in_chromium_it_needs_no_network_and_text_stays_text(markup_run, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or pytest.skip("chromium is not on the PATH")
    run = shutil.copytree(markup_run, tmp_path / "&amp; run")
    log_event(RunFolder(run), 10, "fault", MARKUP)
    distgpt("report", run, "--prompt", "</pre>")
    requests, complaints = [], []
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium).new_page(offline=True)
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.goto((run / "report.html").as_uri())
        assert page.title() == "&amp; run: distgpt report"
        assert page.locator("script, pre img, td img").count() == 0
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 5
        assert page.locator("#temperatures pre").count() == 4
        assert page.locator("#temperatures pre").first.inner_text().startswith(MARKUP + "\\x1b")
        assert page.locator("#progress pre").count() >= 4
        assert MARKUP in page.inner_text("#events")
        assert "".join(page.locator(".keys").first.locator("span").all_inner_texts()) == MARKUP[:20]
        assert "a &lt; " in page.inner_text(".command")
        page.set_viewport_size({"width": 400, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
    assert [url for url in requests if not url.startswith("data:")] == [(run / "report.html").as_uri()]
    assert not complaints


def test_it_tells_overfitting_from_improving(overfit_run, stream_run, tmp_path):
    best = min((r["val_loss"], r["step"]) for r in metrics_of(overfit_run) if "val_loss" in r)[1]
    assert f"Overfitting since step {best}<" in page_of(overfit_run, tmp_path)
    page = page_of(stream_run, tmp_path)
    assert "Still improving" in page and f"{api.load(stream_run).evaluate().ngram_loss:.4f}" in page
    for text in ("validation", "5-gram", "Learning rate", "Gradient norm", "Tokens a second"):
        assert f"<!-- {text} -->" in curves_of(page)


@pytest.mark.parametrize(
    ("losses", "validations", "headline"),
    [
        ([3, 2], [], "Too early to tell"),
        ([3, 3, 2.5, 2.5, 2.2, 2.2, 2, 2], [2.1], "Still improving"),
        ([3, 3, 2, 2, 1, 1, 0.5, 0.5], [2.1], "Probably overfitting"),
        ([3, 2.5, 2.2, 2, 2], [3, 2.5, 2.2, 2, 2.001], "Still improving"),
        ([3, 2, 2, 2, 2], [3, 2, 2.001, 2, 2.002], "Level since step 2"),
        ([3, 2, 1.9], [3, 2, 2.02], "Best at step 2"),
        ([3, 2, 1.5, 1], [3, 2, 2.2, 2.4], "Overfitting since step 2"),
        ([3, 2, 2.5, 3], [3, 2, 2.5, 3], "Getting worse since step 2"),
    ],
)
def test_verdicts(losses, validations, headline):
    curves = Curves(list(enumerate(losses, 1)), list(enumerate(validations, 1)), [], [], [])
    assert verdict(curves)[0] == headline


def test_in_the_middle_of_a_run(sentences, tmp_path):
    pages = []
    run, options = tmp_path / "run", QUICK | {"steps": 4, "log_every": 100}
    api.train(sentences, run=run, callback=lambda _: pages.append(page_of(run, tmp_path)), **options)
    assert "State: training" in pages[0] and "Too early to tell" in pages[0]


@pytest.mark.skipif(os.name == "nt", reason="splits the commands as a POSIX shell does")
def test_its_commands_give_the_same_weights(stream_run, sentences, tmp_path):
    options = {"batch": 3, "dropout": 0.1, "seed": 9, "context": 20, "workers": 1, "holdout": "tail"}
    run = api.train(sentences, run=tmp_path / "run", init_from=stream_run, steps=5, **options)
    api.train(resume=run, steps=8, shards=3)
    page = page_of(run, tmp_path)
    assert "<!-- resume -->" in curves_of(page) and "Resuming from step 5" in page
    for command in re.findall('class="command">(.*)</pre>', page):
        words = shlex.split(html.unescape(command))
        distgpt(*words[1:], cwd=tmp_path)
    assert weights_of(tmp_path / "run-again") == weights_of(run.path)


def test_a_long_torn_log_gives_a_small_page(stream_run, tmp_path):
    run = shutil.copytree(stream_run, tmp_path / "run")
    with (run / "metrics.jsonl").open("w") as file:
        for step in range(1, 100_001):
            loss = None if step % 1000 == 0 else 1 + step * 7919 % 1000 / 1000
            record = dict.fromkeys(("loss", "val_loss", "lr", "grad_norm"), loss)
            print(json.dumps(record | {"step": step, "tokens": step, "seconds": step // 2}), file=file)
        file.write('{"step": 1000')
    for step in range(0, 100_000, 20):
        log_event(RunFolder(run), step, "fault", "A worker died.")
    page = page_of(run, tmp_path)
    assert len(page) < 2e6 and "<!-- fault -->" in curves_of(page)


def test_a_checkpoint_far_from_its_run_and_its_text_still_gets_one(sentences, tmp_path):
    text = shutil.copy(sentences, tmp_path / "gone.txt")
    run = api.train(text, run=tmp_path / "run", steps=2, lines=True, **QUICK).path
    alone = max(run.glob("*.safetensors")).rename(tmp_path / "model.safetensors")
    text.unlink()
    assert api.report(alone) == tmp_path / "report.html"
    assert "There is no n-gram" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_it_replaces_only_an_earlier_report(lines_run, tmp_path):
    assert page_of(lines_run, tmp_path, prompt="A") != page_of(lines_run, tmp_path, prompt="O")
    (tmp_path / "page.html").write_text("mine")
    with pytest.raises(api.InputError, match="not a report"):
        page_of(lines_run, tmp_path)
    assert (tmp_path / "page.html").read_text() == "mine"


def test_samples_of_steps_that_were_lost_are_left_out(tmp_path):
    for step, kind in [(0, "launch"), (5, "sample"), (9, "sample"), (7, "launch"), (10, "sample")]:
        append_history(tmp_path, step=step, kind=kind)
        with (tmp_path / "history.jsonl").open("a") as file:
            file.write('\n{"torn')
    assert [entry["step"] for entry in read_history(tmp_path)] == [0, 5, 7, 10]


def compared(folder, *runs, prompt=None):
    return write_report([api.load(run) for run in runs], folder, prompt).read_text(encoding="utf-8")


def test_several_runs_show_both_axes_and_only_what_differs(stream_run, sentences, tmp_path):
    short = api.train(
        sentences, run=tmp_path / "a &amp; b", steps=100, eval_every=100, **SMALL | {"width": 16}
    )
    page = compared(tmp_path, short, stream_run, prompt="猫")
    assert "Run 2 has the lowest loss" in page and "a &amp;amp; b" in page and "lacks" in page
    assert "<th>--width</th><td>16</td><td>32</td>" in page and "--heads" not in page
    assert all(f"<!-- {text} -->" in curves_of(page) for text in ("tokens", "seconds", "run 1", "run 2"))
    assert (tmp_path / "comparison.html").exists()


def test_it_says_when_held_out_texts_differ_and_not_when_only_training_texts_do(
    stream_run, sentences, tmp_path
):
    runs = []
    for letter in "Ωж":
        (text := tmp_path / f"{letter}.txt").write_text(f"{letter} A menina.\n" * 20, encoding="utf-8")
        runs.append(api.train(text, val_data=sentences, run=tmp_path / letter, steps=1, **QUICK))
    assert "on the same held-out text" in compared(tmp_path, *runs)
    page = compared(tmp_path, runs[0], stream_run, runs[1])
    assert "The held-out texts differ" in page and "1, 3; 2." in page and "lowest loss" not in page
    text.unlink()
    assert "may differ" in compared(tmp_path, *runs)
