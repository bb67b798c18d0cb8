import math
import shutil

import pytest
from support import as_json, distgpt, metrics_of
from trained_runs import QUICK, documents_of, launch_without, twin_of

import distgpt as api
from distgpt.inference import ngram

pytest_plugins = ["trained_runs"]


def loss_by_pytorch(model, documents):
    """Each document from its own start, in consecutive windows. Also how many tokens that scores."""
    size = model.settings.context
    windows = [ids[i : i + size + 1] for ids in documents for i in range(0, len(ids) - 1, size)]
    count = sum(len(window) - 1 for window in windows)
    return twin_of(model).loss((window[:-1], window[1:]) for window in windows).item() / count, count


def witten_bell(training, scored, outcomes):
    """Straight from the definition."""
    followers = {}
    for ids in training:
        for i in range(1, len(ids)):
            for start in range(max(0, i - 4), i + 1):
                followers.setdefault(tuple(ids[start:i]), []).append(ids[i])

    def probability(history, token):
        lower = probability(history[1:], token) if history else 1 / outcomes
        seen = followers.get(history, [])
        return (seen.count(token) + len(set(seen)) * lower) / (len(seen) + len(set(seen))) if seen else lower

    logs = [
        math.log(probability(tuple(ids[max(0, i - 4) : i]), ids[i]))
        for ids in scored
        for i in range(1, len(ids))
    ]
    return -sum(logs) / len(logs)


@pytest.mark.parametrize("name", ["lines_run", "stream_run", "classic_run"])
def test_the_held_out_loss_is_pytorchs_and_the_trainers(name, request):
    run = request.getfixturevalue(name)
    model, result = api.load(run), as_json("eval", run)
    loss, count = loss_by_pytorch(model, documents_of(model.corpus.validation, model.vocabulary))
    assert (result["loss"], result["chars"]) == (pytest.approx(loss, abs=1e-5), count)
    assert result["loss"] == pytest.approx(min(r["val_loss"] for r in metrics_of(run) if "val_loss" in r))
    assert result["bits_per_char"] == pytest.approx(loss / math.log(2), rel=1e-5)
    assert result["perplexity"] == pytest.approx(math.exp(loss), rel=1e-5)


def test_other_files_are_scored_whole_without_their_unknown_characters(stream_run, tmp_path):
    texts = ["O gato 猫comeu o bolo. " * 5 + "\n", "A irmã leu.\n"]
    for number, text in enumerate(texts):
        (tmp_path / f"{number}.txt").write_text(text, encoding="utf-8")
    model = api.load(stream_run)
    words = model.vocabulary
    loss, count = loss_by_pytorch(
        model, [[words.bos, *words.encode(text.replace("猫", "")), words.eos] for text in texts]
    )
    result = model.evaluate(str(tmp_path))
    assert (result.loss, result.chars, result.unknown_chars) == (pytest.approx(loss, abs=1e-5), count, 5)
    done = distgpt("eval", stream_run, "--data", tmp_path)
    assert f"{result.loss:.4f}" in done.stdout and f"{result.ngram_loss:.4f}" in done.stdout
    assert "Left out 5 characters" in done.stderr


def test_the_best_checkpoint_is_the_default(overfit_run):
    losses = [record["val_loss"] for record in metrics_of(overfit_run) if "val_loss" in record]
    assert min(losses) < losses[-1] - 0.1
    assert as_json("eval", overfit_run)["loss"] == pytest.approx(min(losses))
    assert as_json("eval", overfit_run, "--checkpoint", "last")["loss"] == pytest.approx(losses[-1])


def test_the_bare_interpreter_scores_the_same(overfit_run):
    bare = launch_without("numpy", "scipy", "numba", "llvmlite")
    expected = vars(api.load(overfit_run).evaluate())
    assert as_json("eval", overfit_run, "--engine", "python", launch=bare) == pytest.approx(
        expected, rel=1e-5
    )


@pytest.mark.parametrize("name", ["lines_run", "stream_run"])
@pytest.mark.parametrize("block", [100, ngram.BLOCK])
def test_the_ngram_is_witten_bells(name, block, request, monkeypatch):
    monkeypatch.setattr(ngram, "BLOCK", block)
    model = api.load(request.getfixturevalue(name))
    sides = [documents_of(side, model.vocabulary) for side in (model.corpus.train, model.corpus.validation)]
    result = model.evaluate()
    assert result.ngram_loss == pytest.approx(witten_bell(*sides, len(model.vocabulary) - 1))
    assert result.ngram_share == 1


@pytest.mark.parametrize("limit", ["MAX_TOKENS", "MAX_GRAMS"])
def test_the_ngram_of_a_large_text_fits_a_part_and_stays_a_distribution(stream_run, limit, monkeypatch):
    monkeypatch.setattr(ngram, "BLOCK", 100)
    monkeypatch.setattr(ngram, limit, 1000)
    model = api.load(stream_run)
    result, words = model.evaluate(), model.vocabulary
    assert 0 < result.ngram_share < 0.15
    assert "% of the training text" in ngram.comparison(result.loss, result.ngram_loss, result.ngram_share)
    for text in ("que ", "aaaa"):
        history = "".join(map(chr, words.encode(text)))
        outcomes = (chr(token) for token in range(len(words)) if token != words.bos)
        assert sum(model.ngram.probability(history + token) for token in outcomes) == pytest.approx(1)


def test_a_model_whose_text_is_gone_still_scores_other_files(sentences, tmp_path):
    text = shutil.copy(sentences, tmp_path / "gone.txt")
    run = api.train(text, run=tmp_path / "run", steps=2, **QUICK).path
    text.unlink()
    assert "gone.txt" in distgpt("eval", run, status=2).stderr
    result = as_json("eval", run, "--data", sentences)
    assert result["loss"] > 1 and result["ngram_loss"] is None
