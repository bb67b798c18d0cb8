"""`score` and `predict`."""

import json
import math
import random

import pytest
from support import as_json, distgpt
from test_eval import loss_by_pytorch
from trained_runs import CONTROLS, QUICK, launch_without, twin_of

import distgpt as api
from distgpt.inference import text_scores

pytest_plugins = ["trained_runs"]

TEXTS = ["O gato comeu o bolo.", "a", "A irmã não leu. " * 30, " o"]  # One is longer than a batch.


@pytest.fixture(scope="module")
def stories(tmp_path_factory, sentences):
    folder, lines = tmp_path_factory.mktemp("stories"), sentences.read_text(encoding="utf-8").splitlines()
    for number in range(200):
        (folder / f"{number:03}.txt").write_text(f"{lines[number]}\n{lines[-number]}\n", encoding="utf-8")
    return folder


@pytest.fixture(scope="module")
def stories_run(tmp_path_factory, stories):
    run = api.train(stories, run=tmp_path_factory.mktemp("trained") / "run", steps=100, **QUICK)
    assert run.description.short_documents
    return run.path


@pytest.mark.parametrize(("name", "closing"), [("lines_run", ""), ("classic_run", ""), ("stories_run", "\n")])
def test_a_document_is_scored_as_pytorch_scores_it(name, closing, request):
    model = api.load(request.getfixturevalue(name))
    words = model.vocabulary
    for text, score in zip(TEXTS, model.score(TEXTS), strict=True):
        loss, count = loss_by_pytorch(model, [[words.bos, *words.encode(text + closing), words.eos]])
        assert (score.text, score.chars, score.unknown_chars) == (text, count, 0)
        assert (score.loss, score.log_prob) == pytest.approx((loss, -loss * count), rel=1e-4)


def test_a_model_of_long_files_scores_no_eos(stream_run):
    model = api.load(stream_run)
    for text, score in zip(TEXTS, model.score(TEXTS), strict=True):
        ids = model.vocabulary.encode(text)
        first = twin_of(model).logits(model.vocabulary.encode("\n"))[0].log_softmax(0)[ids[0]].item()
        loss, count = loss_by_pytorch(model, [ids]) if len(ids) > 1 else (0, 0)
        assert (score.log_prob, score.chars) == (pytest.approx(first - loss * count, rel=1e-4), len(text))


def test_lines_agree_with_eval_and_keep_their_order(lines_run, sentences, monkeypatch):
    monkeypatch.setattr(text_scores, "TASK_CHARACTERS", 300)
    model = api.load(lines_run)
    scores, result = model.score(data=sentences), model.evaluate(sentences)
    assert [score.text for score in scores] == sentences.read_text(encoding="utf-8").splitlines()
    assert sum(score.chars for score in scores) == result.chars
    assert -sum(score.log_prob for score in scores) / result.chars == pytest.approx(result.loss, rel=1e-5)
    for score in random.Random(0).sample(scores, 5):
        assert model.score(score.text)[0].log_prob == pytest.approx(score.log_prob, rel=1e-5)


def test_a_short_document_agrees_with_eval(stories_run, stories):
    model, file = api.load(stories_run), stories / "007.txt"
    text = file.read_text(encoding="utf-8")
    for score in model.score([text, text.rstrip()]):
        assert score.loss == pytest.approx(model.evaluate(file).loss, rel=1e-5)
    scores, result = model.score(data=file, lines=True), model.evaluate(file, lines=True)
    assert -sum(score.log_prob for score in scores) == pytest.approx(result.loss * result.chars, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "closing"), [("lines_run", ["<EOS>"]), ("stories_run", ["\n", "<EOS>"]), ("stream_run", [])]
)
def test_predictions_multiply_to_the_score(name, closing, request):
    model, tokens, total = api.load(request.getfixturevalue(name)), [*"O gato leu.", *closing], 0.0
    for place, token in enumerate(tokens):
        probabilities = {one.token: one.probability for one in model.predict("".join(tokens[:place]), top=0)}
        assert sum(probabilities.values()) == pytest.approx(1) and "<EOS>" in probabilities
        total += math.log(probabilities[token])
    assert model.score("O gato leu.")[0].log_prob == pytest.approx(total, rel=1e-4)


@pytest.mark.parametrize("prompt", ["", "O gat", "Ontem a menina comeu o bolo. " * 4 + "O gat"])
def test_the_likeliest_token_is_the_greedy_samples(stream_run, prompt):
    found = as_json("predict", stream_run, "--prompt", prompt, "--top", 3)["next"]
    assert [prompt + found[0]["token"]] == api.load(stream_run).sample(prompt, temperature=0, length=1)
    assert len(found) == 3 and found[0]["probability"] >= found[1]["probability"] >= found[2]["probability"]


def test_predictions_are_drawn_as_bars(lines_run):
    lines = distgpt("predict", lines_run, "--prompt", "O gato comeu o bolo.").stdout.splitlines()
    assert len(lines) == 10 and lines[0].startswith("<EOS>") and lines[0].count("█") > lines[-1].count("█")


def test_every_line_keeps_its_row_and_unknown_characters_get_no_score(lines_run, tmp_path):
    lines = ["O gato", "", "O 猫猫 gato", "O gato", '"}, {"text": ', ""]
    (file := tmp_path / "lines.txt").write_bytes("\r\n".join([*lines, ""]).encode())
    scores = as_json("score", lines_run, "--data", file)["scores"]
    assert [score["text"] for score in scores] == lines
    assert [score["log_prob"] is None for score in scores] == [False, True, True, False, True, True]
    assert (scores[2]["loss"], scores[2]["unknown_chars"], scores[1]["unknown_chars"]) == (None, 2, 0)
    assert scores == [vars(score) for score in api.load(lines_run).score(data=file)]
    done = distgpt("score", lines_run, "a\nb", "--data", file)
    rows = done.stdout.splitlines()[1:]
    assert len(rows) == 7 and rows[0].endswith("a\\nb") and rows[3].split()[:3] == ["-", "-", "2"]
    assert "No score for 3 of 7" in done.stderr


def test_json_is_whole_for_many_rows_and_texts_may_follow_a_flag(lines_run, sentences):
    assert len(as_json("score", lines_run, "--data", sentences)["scores"]) == 400
    scores = json.loads(distgpt("score", lines_run, "--json", "irma\u0303", "irmã").stdout)["scores"]
    assert scores[0] == pytest.approx(scores[1])


def test_the_bare_interpreter_gives_the_same_scores(stream_run):
    bare, model = launch_without("numpy", "scipy", "numba", "llvmlite"), api.load(stream_run)
    found = as_json("score", stream_run, "O gato", "--engine", "python", launch=bare)["scores"]
    assert found == [pytest.approx(vars(model.score("O gato")[0]), abs=1e-4)]
    found = as_json("predict", stream_run, "--top", 1, "--engine", "python", launch=bare)["next"]
    assert found == [pytest.approx(vars(model.predict()[0]), abs=1e-4)]


def test_control_characters_are_spelled_out(markup_run):
    for words in (["score", markup_run, CONTROLS], ["predict", markup_run, "--top", 0]):
        assert not set("\x1b\x07\x9b\u202e") & set(distgpt(*words).stdout + distgpt(*words, "--json").stdout)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["score"], "Nothing to score"),
        (["score", "--json", "--data", "nowhere.txt"], "nowhere.txt"),
        (["score", "a", "--encoding", "klingon"], "--encoding"),
        (["predict", "--prompt", "猫"], "U+732B"),
        (["predict", "--top", -1], "--top"),
        (["eval", "--field", "title"], "--field needs --data"),
    ],
)
def test_bad_input_is_named(lines_run, words, cause):
    done = distgpt(words[0], lines_run, *words[1:], status=2)
    assert cause in done.stderr and not done.stdout


def test_python_callers_mistakes_are_named(lines_run, sentences):
    model = api.load(lines_run)
    for wrong in (sentences, [sentences], b"ab", None):
        with pytest.raises(api.InputError, match="score needs"):
            model.score(wrong)
    with pytest.raises(api.InputError, match="Did you mean field"):
        model.score(data=sentences, feild="a")
    assert model.score([]) == []


def test_records_and_pipes_are_scored_as_their_texts(lines_run, tmp_path):
    texts, model = ["O gato leu.", "", "A irmã comeu."], api.load(lines_run)
    expected = [pytest.approx(vars(score), abs=1e-4) for score in model.score(texts)]
    (table := tmp_path / "a.csv").write_text(
        "id,body\n1,O gato leu.\n2,\n3,A irmã comeu.\n", encoding="cp1252"
    )
    for words, piped in (
        ([table, "--field", "body", "--encoding", "cp1252"], ""),
        ([table, "--template", "{body}", "--encoding", "cp1252"], ""),
        (["-"], "\n".join(texts)),
    ):
        scores = as_json("score", lines_run, "--data", *words, input=piped)["scores"]
        result = as_json("eval", lines_run, "--data", *words, input=piped)
        assert scores == expected
        assert result["loss"] * result["chars"] == pytest.approx(-sum(s["log_prob"] or 0 for s in scores))
