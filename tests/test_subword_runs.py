"""Training on sub-words, and when `--tokens auto` chooses them."""

import math
import random

import pytest
from processes import outcome as outcome_of
from processes import posix, stage  # noqa: F401
from support import ROOT, TINY, as_json, distgpt, metrics_of

import distgpt as api
from distgpt.data.portuguese import write_corpus
from distgpt.errors import InputError
from distgpt.runs import text as run_text
from distgpt.startup.hyperparameters import negatives_for

SMALL = {"layers": 1, "heads": 2, "width": 16, "context": 16, "batch": 4, "samples": 0, "workers": 1}


@pytest.fixture(scope="module")
def parent(sentences, tmp_path_factory):
    folder = tmp_path_factory.mktemp("subwords") / "run"
    return api.train(sentences, **SMALL, tokens=500, steps=60, run=folder)


@pytest.fixture(scope="module")
def book(tmp_path_factory):
    write_corpus(path := tmp_path_factory.mktemp("book") / "book.txt", 12_000)
    return path


def test_losses_are_in_nats_a_character(parent):
    description, records = parent.description, metrics_of(parent.path)
    assert len(description.vocabulary) == description.settings.tokens == 500
    assert records[0]["loss"] == pytest.approx(description.guessing_loss, rel=0.25)
    assert description.guessing_loss < math.log(500) / 2
    evaluation = as_json("eval", parent.path)
    assert evaluation["loss"] == pytest.approx(parent.best_loss)
    assert evaluation["chars"] == api.load(parent).corpus.characters.validation.length - 1
    assert "so the context is about" in (parent.path / "train.log").read_text(encoding="utf-8")


@posix
def test_a_killed_run_ends_as_a_calm_one_on_other_workers(stage, tmp_path, monkeypatch):  # noqa: F811
    distgpt(*stage.new, "--tokens", 500, "--workers", 1, "--run", tmp_path / "calm")
    stage.crash_at(25, "--tokens", 500)
    for learnt in run_text.token_cache().glob("*/*.json"):
        learnt.unlink()
    monkeypatch.delattr("distgpt.data.subword_pass.learn_subwords")
    api.train(resume=stage.run, tokens="auto", workers=1)
    assert outcome_of(stage.run) == outcome_of(tmp_path / "calm")


def test_a_resume_cannot_change_the_tokens(parent):
    assert api.dry_run(resume=parent.path, tokens="500", steps=70).settings.tokens == 500
    for tokens in ("chars", 600):
        with pytest.raises(InputError, match="started with --tokens 500, and cannot go on"):
            api.dry_run(resume=parent.path, tokens=tokens)


@pytest.mark.parametrize("number", [1, 2])
def test_an_old_run_has_characters(number):
    assert as_json("status", ROOT / "tests" / f"format-{number}" / "run")["settings"]["tokens"] == "chars"


def test_a_child_keeps_the_tokens_and_is_not_scored_on_the_parents_text(parent, sentences, tmp_path):
    write_corpus(tmp_path / "more.txt", 1000, seed=1)
    new = "猫 & 犬\n" + (tmp_path / "more.txt").read_text(encoding="utf-8")
    (tmp_path / "more.txt").write_text(new + sentences.read_text(encoding="utf-8"), encoding="utf-8")
    child = api.train(
        tmp_path / "more.txt",
        init_from=parent.path,
        tokens="auto",
        steps=5,
        workers=1,
        run=tmp_path / "child",
    )
    assert child.description.vocabulary == parent.description.vocabulary
    assert child.description.settings.tokens == 500 and child.description.parent.unscored

    model, trained = api.load(child), api.load(parent).corpus
    seen = set(trained.vocabulary.decode(trained.train.open()).splitlines())
    scored = model.vocabulary.decode(model.corpus.validation.open()).splitlines()
    assert sum(line in seen for line in scored) < 0.1 * len(scored)
    with pytest.raises(InputError, match="has --tokens 500, which cannot change"):
        api.dry_run(sentences, init_from=parent.path, tokens="chars")


def test_the_report_compares_both_kinds_and_repeats_the_tokens(parent, sentences, tmp_path):
    other = api.train(sentences, **SMALL, steps=5, run=tmp_path / "chars")
    distgpt("report", parent.path, other.path, "--out", tmp_path / "both.html")
    assert "on the same held-out text" in (tmp_path / "both.html").read_text(encoding="utf-8")
    api.report(parent.path, out=tmp_path / "one.html")
    assert "--tokens 500" in (tmp_path / "one.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("tokens", ["words", 0, 299, 65_536, 512.5, True, [512]])
def test_a_bad_count_is_refused(sentences, tokens):
    with pytest.raises(InputError, match="--tokens must be auto, chars or a whole number from 300 to 65,535"):
        api.dry_run(sentences, tokens=tokens)


def test_a_file_of_options_asks_for_more_tokens_than_the_text_has(sentences, tmp_path):
    (tmp_path / "run.toml").write_text("tokens = 60000")
    done = distgpt("--data", sentences, *TINY, "--steps", 1, "--config", tmp_path / "run.toml", "--dry-run")
    assert "of the 60,000 tokens" in done.stderr and "Tokens:" in done.stdout


@pytest.mark.usefixtures("steady")
def test_auto_chooses_sub_words_for_a_book_and_says_so(book):
    timed = api.dry_run(book, time=30)
    assert f"Chosen:  --tokens {timed.settings.tokens} --layers" in str(timed) and "Tokens:" in str(timed)
    assert api.dry_run(book).settings.tokens == timed.settings.tokens >= 1024


@pytest.mark.usefixtures("steady")
def test_the_tables_forget_faster_over_many_passes_but_never_a_parents(book, parent):
    few, many = (api.dry_run(book, time=time).settings for time in (1.5, 40))
    assert few.fast_head and many.fast_head and not few.dropout
    assert many.tokens != "chars" and many.dropout and many.embedding_decay > few.embedding_decay
    assert api.dry_run(book, init_from=parent.path, time=40).settings.embedding_decay == 0


def test_only_a_large_vocabulary_is_sampled_and_more_so_beside_larger_blocks():
    assert negatives_for(2, 96, 1024) == 0 < negatives_for(2, 96, 16_384) < negatives_for(8, 448, 16_384)


def test_the_embedding_decay_shrinks_the_embeddings_and_a_fast_head_alone(sentences, tmp_path):
    options = SMALL | {"lr": 0.01, "lr_min": 0.01, "warmup": 0, "steps": 1, "fast_head": True}
    plain, decayed = (
        api.load(
            api.train(sentences, **options, embedding_decay=decay, run=tmp_path / str(decay))
        ).model.weights
        for decay in (0, 10)
    )
    for name in ("tokens", "head"):  # Each weight is halved, and then moves by up to 0.05.
        before, after = (list(getattr(weights, name).data) for weights in (plain, decayed))
        assert after == pytest.approx([weight / 2 for weight in before], abs=0.0251)
    assert plain.blocks[0].qkv.data == decayed.blocks[0].qkv.data


def test_a_fast_head_moves_at_the_embeddings_rate(sentences, tmp_path):
    """Adam's first step moves each weight by its learning rate."""
    heads = []
    for options in ({"lr": 1e-30}, {"lr": 0.01}, {"lr": 0.01, "fast_head": True}):
        options |= {"lr_min": options["lr"], "warmup": 0, "weight_decay": 0, "embedding_rate": 3}
        run = api.train(sentences, **SMALL, **options, steps=1, run=tmp_path / str(len(heads)))
        heads.append(api.load(run).model.weights.head.data)
    first, *moved = heads
    steps = [max(abs(a - b) for a, b in zip(head, first, strict=True)) for head in moved]
    assert steps == pytest.approx([0.01, 0.03], rel=0.01)


@pytest.mark.usefixtures("steady")
@pytest.mark.parametrize(
    "given",
    [
        {"preset": "tiny"}, {"layers": 2}, {"heads": 2}, {"width": 32}, {"context": 64}, {"arch": "classic"},
        {"time": None, "steps": 100}, {"sampler": lambda *_: 0}, {"engine": "python"}, {"windows": "prefix"},
        {"tokens": "chars"}, {"data": None}, {"time": 0.05},
    ],
)  # fmt: skip
def test_auto_keeps_characters_for(book, given):
    forecast = api.dry_run(**{"data": book, "time": 30} | given)
    assert forecast.settings.tokens == "chars" and "--tokens" not in str(forecast)


@pytest.mark.usefixtures("steady")
@pytest.mark.parametrize(("kind", "lines"), [("names", True), ("names", False), ("genes", False)])
def test_auto_keeps_characters_for_a_text_without_sentences(book, tmp_path, kind, lines):
    rng = random.Random(0)
    texts = {
        "names": book.read_text(encoding="utf-8").split(),
        "genes": ["".join(rng.choices("ACGT", k=60)) for _ in range(3000)],
    }
    (tmp_path / "text.txt").write_text("\n".join(texts[kind]), encoding="utf-8")
    assert api.dry_run(tmp_path / "text.txt", time=10, lines=lines).settings.tokens == "chars"
