import json
import math
import random
import re
import secrets
from array import array
from collections import Counter
from itertools import accumulate

import pytest
from support import as_json, distgpt
from trained_runs import CONTROLS, documents_of, launch_without, twin_of

import distgpt as api
from distgpt.engine.engines import allocate, load_engine
from distgpt.engine.probe import random_model
from distgpt.inference import longest_copy, novelty
from distgpt.inference.decoding import Decoder, log_sum_exp
from distgpt.model.matrix import matrix, row
from distgpt.model.parameters import ARCHITECTURES, Shape
from distgpt.model.sampling import SamplingRule, sample_tokens

pytest_plugins = ["trained_runs"]


def next_probabilities(model, tokens, temperature=1.0):
    logits = twin_of(model).logits(tokens)[-1].detach()
    logits[model.vocabulary.bos] = -math.inf
    return (logits / temperature).softmax(0).tolist()


def greedy_by_pytorch(model, window, length):
    """With no cache. A window that outgrows the context loses its oldest quarter."""
    context, written = model.settings.context, []
    window = window[-context:]
    while len(written) < length:
        probabilities = next_probabilities(model, window)
        token = probabilities.index(max(probabilities))
        if token == model.vocabulary.eos:
            break
        written.append(token)
        window = [*(window if len(window) < context else window[context // 4 :]), token]
    return model.vocabulary.decode(written)


@pytest.mark.parametrize("name", ["lines_run", "classic_run"])
@pytest.mark.parametrize("prompt", ["", "A irmã"])
def test_a_greedy_line_is_pytorchs_from_bos_and_the_prompt(name, prompt, request):
    model = api.load(request.getfixturevalue(name))
    expected = greedy_by_pytorch(model, [model.vocabulary.bos, *model.vocabulary.encode(prompt)], 60)
    assert model.sample(prompt, temperature=0, length=60, count=3) == [prompt + expected] * 3


@pytest.mark.parametrize("prompt", ["", "O gato ", "Ontem a menina comeu o bolo. " * 4])
def test_a_greedy_passage_is_pytorchs_far_past_the_context(stream_run, prompt):
    model = api.load(stream_run)
    expected = greedy_by_pytorch(model, model.vocabulary.encode(prompt or "\n"), 130)
    assert len(expected) == 130 > 2 * model.settings.context
    assert model.sample(prompt, temperature=0, length=130) == [prompt + expected]


@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 0.5}, {"top_k": 3}, {"top_p": 0.6}, {"top_k": 5, "top_p": 0.7, "temperature": 2}],
)
def test_characters_are_drawn_with_the_models_probabilities(stream_run, options):
    model, options, count = api.load(stream_run), {"temperature": 1.0} | options, 4000
    probabilities = next_probabilities(model, model.vocabulary.encode("com a "), options["temperature"])
    ranked = sorted(zip(probabilities, model.vocabulary.tokens, strict=True), reverse=True)
    ranked, kept = ranked[: options.get("top_k")], {}
    for probability, token in ranked:
        if sum(kept.values()) < options.get("top_p", 1) * sum(p for p, _ in ranked):
            kept[token.replace("<EOS>", "")] = probability
    drawn = Counter(text[6:] for text in model.sample("com a ", count=count, length=1, seed=1, **options))
    assert len(drawn) > 1 and drawn.keys() <= kept.keys()
    for token, probability in kept.items():
        assert drawn[token] / count == pytest.approx(probability / sum(kept.values()), abs=0.03)


@pytest.mark.parametrize("option", [["--top-k", 1], ["--top-p", 1e-6]])
def test_the_narrowest_choice_is_greedy(stream_run, option):
    greedy = api.load(stream_run).sample("O ", temperature=0, length=40)
    words = ["--prompt", "O ", "--length", 40, "--temperature", 5, *option]
    assert as_json("sample", stream_run, *words) == {"samples": greedy}


def test_a_seed_repeats_the_samples_and_none_does_not(lines_run, monkeypatch):
    model = api.load(lines_run)
    samples = model.sample(seed=7, count=70)
    assert len(set(samples)) > 60
    assert distgpt("sample", lines_run, "--seed", 7).stdout.splitlines() == samples[:20]
    assert model.sample(seed=8) != samples[:20]
    fresh_seeds = iter([7, 8])
    monkeypatch.setattr(secrets, "randbits", lambda _: next(fresh_seeds))
    assert model.sample() == samples[:20] != model.sample()


def test_length_counts_from_the_prompts_end(stream_run):
    model = api.load(stream_run)
    assert [len(text) for text in model.sample("O gato", length=7, count=2, seed=1)] == [13, 13]
    assert model.sample("O gato", length=0) == ["O gato"]


def test_a_prompt_with_decomposed_accents_is_the_same_prompt(lines_run):
    model = api.load(lines_run)
    assert model.sample("A irma\u0303", seed=1) == model.sample("A irmã", seed=1)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--prompt", "O 猫\x1b"], "'猫' (U+732B), '\\x1b' (U+001B)"),
        (["--temperature", "nan"], "--temperature"),
        (["--top-p", 0], "--top-p"),
        (["--count", 0], "--count"),
        (["--new"], "--lines"),
    ],
)
def test_bad_input_is_named(stream_run, words, cause):
    done = distgpt("sample", stream_run, "--engine", "python", *words, status=2)
    assert cause in done.stderr and not done.stdout


def test_the_best_checkpoint_is_the_default(overfit_run):
    words = ["--seed", 1, "--count", 5]
    best, last = sorted(overfit_run.glob("*.safetensors"))
    of_best, of_last = (api.load(path).sample(seed=1, count=5) for path in (best, last))
    assert of_best != of_last
    assert as_json("sample", overfit_run, *words)["samples"] == of_best
    assert as_json("sample", overfit_run, *words, "--checkpoint", "last")["samples"] == of_last


def test_the_bare_interpreter_writes_the_same(stream_run):
    bare = launch_without("numpy", "scipy", "numba", "llvmlite")
    words = ["--prompt", "O gato", "--seed", 3, "--length", 50, "--top-k", 10, "--engine", "python"]
    expected = api.load(stream_run).sample("O gato", seed=3, length=50, top_k=10)
    assert as_json("sample", stream_run, *words, launch=bare)["samples"] == expected


def test_control_characters_never_reach_the_terminal(markup_run):
    words = ["sample", markup_run, "--temperature", 0, "--length", 150, "--novelty"]
    plain, in_json = distgpt(*words), distgpt(*words, "--json")
    maps = distgpt("attention", markup_run, "--prompt", CONTROLS)
    assert "\\x1b[2J\\x07\\x9b\\u202e" in plain.stdout
    assert CONTROLS in json.loads(in_json.stdout)["samples"][0]
    for done in (plain, in_json, maps):
        assert not re.search("[\x1b\x07\x9b\u202e]", done.stdout + done.stderr)


def lines_of(stream, vocabulary):
    return {vocabulary.decode(document) for document in documents_of(stream, vocabulary)}


def test_the_share_of_new_lines(overfit_run, monkeypatch):
    model = api.load(overfit_run, checkpoint="last")
    trained, held_out = (lines_of(s, model.vocabulary) for s in (model.corpus.train, model.corpus.validation))
    result = as_json("sample", overfit_run, "--checkpoint", "last", "--novelty", "--count", 200, "--seed", 1)
    assert 0 < result["new_share"] == sum(line not in trained for line in result["samples"]) / 200 < 1

    monkeypatch.setattr("distgpt.data.stream.CHUNK_TOKENS", 5)  # Every line straddles two blocks.
    lines = [*trained, min(held_out), min(trained)[1:], min(trained)[:-1]]
    assert model.novelty(lines) == novelty.NewLines(3 / len(lines), 1 / len(lines))


def test_new_prints_only_unseen_lines_and_each_once(overfit_run):
    known = set((api.load(overfit_run).corpus.read[0]).read_text().split())
    words = ["sample", overfit_run, "--checkpoint", "last", "--count", 30, "--seed", 1]
    assert known & set(distgpt(*words).stdout.split())
    new = distgpt(*words, "--new").stdout.split()
    assert len(set(new)) == len(new) == 30 and not known & set(new)


def test_new_gives_up_on_a_model_that_only_copies(overfit_run):
    told = []
    model = api.load(overfit_run, checkpoint="last", tell=told.append)
    assert len(model.sample(new=True, count=5, temperature=0)) <= 1
    assert "--temperature" in told[0]


@pytest.mark.parametrize("block", [7, 1 << 16])
def test_the_longest_copied_passage(stream_run, block, monkeypatch):
    monkeypatch.setattr(longest_copy, "BLOCK", block)
    model = api.load(stream_run)
    text = model.vocabulary.decode(model.corpus.train.open())
    samples = model.sample(seed=2, count=3, length=120)
    pieces = (s[i:j] for s in samples for j in range(len(s) + 1) for i in range(max(0, j - 60), j))
    found = model.novelty(samples).longest_copy
    assert len(found) == max(len(piece) for piece in pieces if piece in text) > 5
    assert found in text and any(found in sample for sample in samples)
    assert model.novelty([text[-200:-100], text[-100:-1]]).longest_copy == text[-200:-100]
    assert model.novelty([text[:90]], prompt=text[:40]).longest_copy == text[40:90]
    assert model.novelty([""]).longest_copy == ""


@pytest.mark.parametrize("engine", ["python", "compiled"])
def test_top_k_and_top_p_keep_what_sorting_would_also_among_ties(engine):
    rng, kernel, count = random.Random(0), load_engine(engine)[sample_tokens], 200
    out, keys, logits = allocate(count, "q"), allocate(count, "q"), matrix(allocate(count * 40), count, 40)
    keys[:] = memoryview(array("q", range(count)))
    for _ in range(15):
        values = [-math.inf, *(rng.choice([0.0, 0.5, rng.random(), -200.0]) for _ in range(39))]
        rule = SamplingRule(1.0, rng.randint(1, 8), rng.choice([1.0, rng.random()]))
        ranked = sorted(range(40), key=lambda token: -values[token])[: rule.top_k]
        masses = list(accumulate(math.exp(values[token]) for token in ranked))
        kept = ranked[: 1 + sum(mass < rule.top_p * masses[-1] for mass in masses)]
        logits.data[:] = memoryview(array("f", values * count))
        kernel(out, logits, 0, rule, keys, 0)
        assert set(out) == set(kept)


def test_threads_that_share_one_sequence_change_no_bit(compiled):
    model = random_model(
        Shape(ARCHITECTURES["rope"], layers=2, heads=4, width=328, context=16, vocabulary=999)
    )

    def read(threads):
        decoder = Decoder(compiled, model, None, 1, threads)
        return [decoder.log_probs_after(range(length)) for length in range(1, 17)], decoder.assistants

    (alone, none), (shared, some) = read(1), read(4)
    assert shared == alone and (none.count, some.count) == (0, 3)
    in_one_go = Decoder(compiled, model, None, 2)
    in_one_go.windows = [list(range(16)), [0]]
    logits = list(row(in_one_go.read([0, 1]), 0))
    assert alone[-1] == pytest.approx([logit - log_sum_exp(logits) for logit in logits], abs=1e-4)
