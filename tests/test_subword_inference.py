"""Asking a model of sub-words, in characters."""

import math
import random
import re
from collections import Counter, defaultdict
from itertools import accumulate

import pytest
from support import as_json, distgpt
from test_eval import loss_by_pytorch
from trained_runs import QUICK, documents_of, twin_of

import distgpt as api
from distgpt.data.bpe import FIRST_LEARNT
from distgpt.inference import parallel
from distgpt.inference.sample_text import SampleText
from distgpt.runs.journal import read_history

pytest_plugins = ["trained_runs"]


@pytest.fixture(scope="module")
def noise_run(tmp_path_factory, sentences):
    """It draws bytes at random."""
    return api.train(
        sentences, run=tmp_path_factory.mktemp("noise") / "run", tokens=300, steps=1, **QUICK
    ).path


def continuations_by_pytorch(model, prompt):
    """For each text that can follow in a line, its probability: every cut of the prompt, every token."""
    vocabulary, twin, found = model.vocabulary, twin_of(model), defaultdict(float)
    for cut in range(len(prompt) + 1):
        tokens, rest = [vocabulary.bos, *vocabulary.encode(prompt[:cut])], prompt[cut:]
        log_probs = twin.logits(tokens).log_softmax(-1).tolist()
        path = sum(log_probs[place][token] for place, token in enumerate(tokens[1:]))
        for token, name in enumerate(vocabulary.names):
            if not rest or (vocabulary.lengths[token] > len(rest) and name.startswith(rest)):
                found[name.removeprefix(rest)] += math.exp(path + log_probs[-1][token])
    total = sum(found.values())
    return {text: probability / total for text, probability in found.items()}


@pytest.mark.parametrize("prompt", ["", "O", "O gato ", "O gato co", "A irmã", "O gato 猫"])
def test_predictions_and_samples_follow_the_model_given_the_prompts_text(subword_lines_run, prompt):
    model, count = api.load(subword_lines_run), 2000
    expected = continuations_by_pytorch(model, prompt)
    assert {one.token: one.probability for one in model.predict(prompt, top=0)} == pytest.approx(
        expected, abs=1e-4
    )

    samples = model.sample(prompt, count=count, length=1, temperature=1, seed=1)
    drawn = Counter(sample.removeprefix(prompt) for sample in samples)
    for character in set(model.corpus.characters.vocabulary.tokens) - {"<BOS>", "<EOS>"}:
        share = sum(probability for text, probability in expected.items() if text[0] == character)
        assert drawn[character] / count == pytest.approx(share, abs=0.04)


def test_a_prompt_may_end_anywhere_in_a_word(subword_run, sentences):
    model, text = api.load(subword_run), sentences.read_text(encoding="utf-8")
    words, rng, real = set(re.findall(r"\w+", text)), random.Random(0), []
    whole = [word for word in words if f" {word}" in model.vocabulary.ids]
    for found in rng.sample(list(re.finditer(f" ({'|'.join(sorted(whole))}) ", text))[30:], 40):
        prompt = text[found.start() - 200 : rng.randrange(found.start(1), found.end(1))]
        (sample,) = model.sample(prompt, temperature=0, length=15)
        real.append(re.match(r"\w*", sample[201:])[0] in words)
    assert sum(real) >= 36


@pytest.mark.parametrize("name", ["subword_run", "subword_lines_run"])
def test_predictions_multiply_to_the_score_where_a_token_must_end(name, request):
    model, checked = api.load(request.getfixturevalue(name)), 0
    tokens = [
        model.vocabulary.names[token]
        for token in model.vocabulary.encode("Ontem a menina comeu o bolo.\nA irmã não leu a carta")
    ]
    prompts, learnt = list(accumulate(tokens)), model.vocabulary.tokens[FIRST_LEARNT:]
    beginnings = tuple(token[:size] for token in learnt for size in range(1, len(token)))
    for prompt, token in zip(prompts, tokens[1:], strict=False):
        predictions = model.predict(prompt, top=0)
        # One letter's entry also has the probability of its byte token.
        if len(token) > 1 and not prompt.endswith(beginnings):
            log_probs = [score.log_prob for score in model.score([prompt, prompt + token])]
            if model.settings.lines:  # Each score includes its <EOS>.
                for i, text in enumerate([prompt, prompt + token]):
                    tail = twin_of(model).logits(model.opening(text)[1])[-1].log_softmax(0)
                    log_probs[i] -= tail[model.vocabulary.eos].item()
            probability = next(one.probability for one in predictions if one.token == token)
            assert math.log(probability) == pytest.approx(log_probs[1] - log_probs[0], abs=1e-4)
            checked += 1
    assert checked >= 2


def test_losses_are_by_the_character_and_nothing_is_unknown(subword_lines_run, lines_run, tmp_path):
    model, lines = (
        api.load(subword_lines_run),
        ["O gato comeu o bolo.", "猫 <EOS>\t\u2581🙂", "A irmã leu. " * 30 + "!"],
    )
    (file := tmp_path / "lines.txt").write_text("\n".join(lines), encoding="utf-8")
    words, scores, result = model.vocabulary, model.score(lines), model.evaluate(file)
    for line, score in zip(lines, scores, strict=True):
        loss, count = loss_by_pytorch(model, [[words.bos, *words.encode(line), words.eos]])
        assert (score.chars, score.unknown_chars) == (len(line) + 1, 0)
        assert (score.log_prob, score.loss) == pytest.approx(
            (-loss * count, loss * count / score.chars), rel=1e-4
        )
    assert (result.chars, result.unknown_chars) == (sum(score.chars for score in scores), 0)
    assert result.loss == pytest.approx(-sum(score.log_prob for score in scores) / result.chars, rel=1e-5)
    assert result.ngram_loss > 1 and model.score("a\udcff")[0].unknown_chars == 1

    ours, of_characters = model.evaluate(), api.load(lines_run).evaluate()
    assert (ours.chars, ours.ngram_loss) == (of_characters.chars, pytest.approx(of_characters.ngram_loss))
    assert ours.loss == pytest.approx(model.checkpoint.description.progress.best_loss, rel=1e-5)


def test_length_stream_and_stop_count_characters_across_tokens(subword_run):
    model, rng, prompt = api.load(subword_run), random.Random(0), "O gato co"
    text = model.sample(prompt, seed=1, length=400)[0].removeprefix(prompt)
    assert list(model.stream(prompt, seed=1, length=400)) == list(text) and len(text) == 400
    for length in range(12):
        assert model.sample(prompt, seed=1, length=length) == [prompt + text[:length]]
    for start in rng.sample(range(100), 10):
        stop = text[start : start + rng.randint(1, 9)]
        assert model.sample(prompt, seed=1, length=400, stop=stop) == [prompt + text[: text.index(stop)]]
    recorded = [entry["text"] for entry in read_history(subword_run) if entry["kind"] == "sample"]
    assert len(recorded[-1]) == 100


def test_a_seed_gives_the_same_samples_on_any_number_of_threads(subword_run, monkeypatch):
    def samples(threads):
        monkeypatch.setattr(parallel, "usable_cores", lambda: threads)
        return api.load(subword_run).sample("O gato co", seed=1, count=200, length=200)

    assert samples(1) == samples(3)


def test_characters_in_bytes_arrive_whole_and_broken_ones_are_replaced(noise_run):
    model, rng = api.load(noise_run), random.Random(0)
    vocabulary = model.vocabulary
    for _ in range(200):
        tokens = [*vocabulary.encode("猫🙂"), *rng.choices(range(2, len(vocabulary)), k=8), vocabulary.eos]
        text = SampleText(vocabulary, "", 100, ())
        pieces = [text.feed(token) for token in tokens]
        assert pieces[:7] == ["", "", "猫", "", "", "", "🙂"] and "".join(pieces) == vocabulary.decode(tokens)
    samples = as_json("sample", noise_run, "--prompt", "猫", "--count", 20, "--length", 50, "--seed", 1)[
        "samples"
    ]
    assert "\ufffd".encode() in "".join(samples).encode() and max(map(len, samples)) == 51
    assert len(model.novelty(samples, "猫").longest_copy) < 10


def test_new_lines_are_judged_by_their_text(subword_lines_run):
    model = api.load(subword_lines_run)
    trained = [model.vocabulary.decode(ids) for ids in documents_of(model.corpus.train, model.vocabulary)]
    assert model.novelty([*trained[:3], "猫"]).new_share == 0.25
    assert len(set(model.sample(new=True, count=10, seed=1)).difference(trained)) == 10


def test_the_terminal_shows_each_tokens_text(subword_lines_run):
    model, prompt = api.load(subword_lines_run), "O gato\x1b[2J é 猫"
    assert model.attention(prompt).tokens[-3:] == ["<0xE7>", "<0x8C>", "<0xAB>"]
    drawn = distgpt("attention", subword_lines_run, "--prompt", prompt, "--layer", 0, "--head", 0).stdout
    rows = [line.split()[0] for line in drawn.splitlines()[-len(model.opening(prompt)[1]) :]]
    assert "".join(rows) == "^O·gato\ufffd[2J·é·<0xE7><0x8C><0xAB>"

    listed = distgpt("predict", subword_lines_run, "--prompt", "O gato co", "--top", 0).stdout
    first = model.predict("O gato co")[0]
    assert listed.startswith(f"{first.token!r} in {first.overlap + first.token!r}") and "\x1b" not in listed
