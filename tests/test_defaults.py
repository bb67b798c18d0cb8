"""What a user gets who types no more than the text: fine-tuning, short documents, a changed folder or CPU."""

import os
import random
import shutil
import sys

import pytest
from support import ROOT, TINY, as_json, distgpt, weights_of
from test_api import Notes
from test_text_repeats import prose
from trained_runs import QUICK, SMALL

import distgpt as api
from distgpt.data.portuguese import draw_sentences
from distgpt.engine.engines import CompiledEngine
from distgpt.runs.journal import read_history

pytest_plugins = ["trained_runs"]

HARMFUL = {"steps": 5, "lr": 1.0, "workers": 1}


def interrupted(*data, at, **options):
    def interrupt(record):
        if record["step"] == at:
            raise KeyError

    with pytest.raises(KeyError):
        api.train(*data, callback=interrupt, log_every=1, **options)
    return options["run"]


@pytest.mark.parametrize("name", ["stream_run", "lines_run"])
def test_the_parent_stays_the_best_until_it_is_beaten(name, request, sentences, tmp_path):
    parent, notes = api.load(request.getfixturevalue(name)), Notes()
    run = interrupted(sentences, at=2, run=tmp_path, init_from=parent.run, listener=notes, **HARMFUL)
    assert any("stays the best" in line for line in notes.lines)
    assert "never beat the parent" in distgpt("--resume", run).stderr
    child = api.load(run)
    assert child.checkpoint.weights_sha256 == parent.checkpoint.weights_sha256
    assert as_json("status", run)["best_loss"] == pytest.approx(parent.evaluate().loss)


@pytest.mark.parametrize("lines", [False, True])
def test_after_adding_files_only_what_the_parent_never_saw_is_scored(tmp_path, lines):
    (books := tmp_path / "books").mkdir()
    (books / "b.txt").write_text(prose(1, 600), encoding="utf-8")
    parent = api.load(
        api.train(books, run=tmp_path / "parent", steps=600, lines=lines, **SMALL), checkpoint="last"
    )
    (books / "a.txt").write_text("\n".join(draw_sentences(150, 1)), encoding="utf-8")
    run = interrupted(
        books, at=2, run=tmp_path / "child", init_from=parent.checkpoint.path, steps=100, workers=1
    )
    assert api.train(resume=run).description.progress.best_step == 100

    child = api.load(run)
    held, trained = (
        child.vocabulary.decode(s.open()) for s in (child.corpus.validation, parent.corpus.train)
    )
    assert len(held) > 300 and child.checkpoint.description.parent.competes
    assert not any(held[start : start + 100] in trained for start in range(len(held) - 100))
    assert child.evaluate().loss == pytest.approx(as_json("status", run)["best_loss"])


def test_a_parent_that_may_have_seen_the_held_out_text_does_not_compete(stream_run, sentences, tmp_path):
    (other := tmp_path / "other.txt").write_text("\n".join(draw_sentences(100, 7)), encoding="utf-8")
    notes = Notes()
    run = api.train(
        other, val_data=sentences, run=tmp_path / "a", init_from=stream_run, listener=notes, **HARMFUL
    )
    assert run.description.progress.best_step == 5
    assert any("has trained on 90% of this held-out text" in line for line in notes.lines)

    other.unlink()
    child = api.train(sentences, run=tmp_path / "b", init_from=run, **HARMFUL)
    assert child.description.progress.best_step == 5


def test_a_model_of_poems_writes_whole_poems_also_when_exported(tmp_path):
    rng = random.Random(1)
    (poems := tmp_path / "poems").mkdir()
    for number in range(200):
        verses = "".join(f"{''.join(rng.choices('abcd', k=6))}\n" for _ in range(3))
        (poems / f"{number}.txt").write_text(f"TITLE\n{verses}END\n")
    model = api.load(api.train(poems, run=tmp_path / "run", steps=400, **SMALL))
    samples = model.sample(count=50, seed=1)
    assert sum(text.startswith("TITLE\n") and text.endswith("END\n") for text in samples) >= 48

    pytest.importorskip("torch")
    tokenizers = pytest.importorskip("transformers").AutoTokenizer
    assert tokenizers.from_pretrained(model.export("hf", tmp_path / "hf")[0]).encode("") == [
        model.vocabulary.bos
    ]
    gguf = pytest.importorskip("gguf")
    file, modelfile = model.export("gguf", tmp_path / "model.gguf")
    assert gguf.GGUFReader(file).fields["tokenizer.ggml.add_bos_token"].contents()
    assert "num_predict 20000" in modelfile.read_text()


def test_sampling_a_hardly_trained_model_says_so_in_one_line(sentences, stream_run, tmp_path):
    run = interrupted(sentences, at=3, run=tmp_path, steps=5000, **QUICK)
    done = distgpt("sample", run, "--seed", 1)
    assert done.stderr == "This model has been trained for only 3 steps (192 tokens), so expect noise.\n"
    assert not distgpt("sample", stream_run, "--seed", 1).stderr


def test_a_resume_keeps_to_the_files_that_it_began_with(sentences, tmp_path):
    (books := tmp_path / "books" / "deep").mkdir(parents=True)
    shutil.copy(sentences, books)
    (books / "notes.txt").touch()
    calm = api.train(books.parent, run=tmp_path / "calm", steps=6, **QUICK)
    run = interrupted(books.parent, at=3, run=tmp_path / "run", steps=6, **QUICK)

    for name in ("nohup.out", "notes.txt"):
        (books / name).write_bytes(b"step 1 \xff\n")
    moved = books.parent.rename(tmp_path / "moved")
    output = distgpt("--resume", run, "--data", moved).stderr
    assert all(f"Left out {moved / 'deep' / name}" in output for name in ("nohup.out", "notes.txt"))
    assert weights_of(run) == weights_of(calm.path)
    assert api.load(run).evaluate().loss == pytest.approx(calm.best_loss)


def test_an_old_run_keeps_its_split_and_resumes_beside_a_log(tmp_path):
    run = shutil.copytree(ROOT / "tests" / "format-2" / "run", tmp_path / "run")
    (books := tmp_path / "books").mkdir()
    shutil.copy(ROOT / "tests" / "format-1" / "sentences.txt", books)
    (books / "nohup.out").write_text("step 1\n")
    assert api.train(books, resume=run).description.first_format == 2
    assert api.load(run).checkpoint.description.first_format == 2


def test_runs_go_to_the_current_folder_and_a_resume_finds_those_in_the_checkout(sentences, tmp_path):
    shutil.copytree(ROOT / "distgpt", (checkout := tmp_path / "checkout") / "distgpt")
    for name in ("launch.py", "pyproject.toml"):
        shutil.copy(ROOT / name, checkout)
    (here := tmp_path / "here").mkdir()
    launch, words = (
        [sys.executable, str(checkout / "launch.py")],
        ["--data", sentences, *TINY, "--workers", 1],
    )

    distgpt(*words, "--steps", 2, launch=launch, cwd=checkout)
    assert "Resuming from step 2" in distgpt(*words, "--steps", 4, "--resume", launch=launch, cwd=here).stderr
    assert not os.listdir(here)
    distgpt(*words, "--steps", 3, launch=launch, cwd=here)
    assert as_json("status", "checkpoints/sentences", cwd=here)["step"] == 3


def test_a_fall_back_in_precision_lasts_only_on_that_cpu(sentences, tmp_path, monkeypatch):
    def on_cpu_with(*precisions, **options):
        monkeypatch.setattr(
            CompiledEngine,
            "resolve_precision",
            lambda _, asked, *more: asked if asked in precisions else "fp32",
        )
        return api.train(sentences, run=tmp_path, resume=True, **QUICK, **options)

    on_cpu_with(
        "int8", steps=1, precision="int8"
    )  # Products this small are never rounded, so any CPU will do.
    assert on_cpu_with(steps=2).description.settings.precision == "int8"
    on_cpu_with("int8", steps=3)
    launches = [entry["precision"] for entry in read_history(tmp_path) if entry["kind"] == "launch"]
    assert launches == ["int8", "fp32", "int8"]


def test_a_stored_lines_can_be_turned_off(lines_run, sentences, tmp_path):
    as_lines, as_file = (
        as_json("eval", lines_run, "--data", sentences, *flag) for flag in ([], ["--no-lines"])
    )
    assert (as_lines["unknown_chars"], as_file["unknown_chars"]) == (0, 400)  # Its vocabulary has no newline.
    distgpt("--init-from", lines_run, "--data", sentences, "--no-lines", "--steps", 1, "--run", tmp_path)
    assert "\n" in api.load(tmp_path).vocabulary.ids
    assert "cannot go on without --lines" in distgpt("--resume", lines_run, "--no-lines", status=2).stderr


def test_the_built_in_corpus_goes_to_the_cache_if_the_checkout_is_read_only(tmp_path, monkeypatch):
    (tmp_path / "checkout").touch()  # Nothing can be made below a file, even by root.
    monkeypatch.setattr("distgpt.runs.text.home", lambda: tmp_path / "checkout")
    assert api.train(run=tmp_path / "run", steps=1, **QUICK).step == 1
