"""The model's mathematics, on both engines."""

import ast
import itertools
import math
import random
import sys

import pytest
from models import PYTHON, distance, first_weights, logits_of, sequences_of, shape_of, workspace_for
from support import ROOT

from distgpt.data.vocabulary import Vocabulary
from distgpt.engine.engines import allocate
from distgpt.engine.gradient_check import loss_and_gradient
from distgpt.engine.probe import random_batch, random_model
from distgpt.inference.attention_maps import attention_maps
from distgpt.inference.decoding import Decoder, Start
from distgpt.model import attention, gpt, multi_head
from distgpt.model.gpt import Model
from distgpt.model.layers import dropout
from distgpt.model.matrix import matrix, row
from distgpt.model.parameters import named_matrices, weights_in
from distgpt.model.sampling import SamplingRule

both_architectures = pytest.mark.parametrize("arch", ["classic", "rope"])


@pytest.fixture(params=["python", "compiled"])
def engine(request, compiled):
    return compiled if request.param == "compiled" else PYTHON


@both_architectures
@pytest.mark.parametrize("rate", [0.0, 0.3])
def test_every_gradient_matches_finite_differences(arch, rate):
    shape = shape_of(arch, layers=2, heads=2, width=4, context=4, vocabulary=5)
    model, batch = random_model(shape, item="d", dropout=rate), random_batch(shape, [4, 2, 1])
    _, gradient = loss_and_gradient(PYTHON, model, batch)
    work, nudge = workspace_for(PYTHON, model, batch), 1e-6
    for i, weight in enumerate(model.weights.flat):
        losses = []
        for change in (nudge, -nudge):
            model.weights.flat[i] = weight + change
            losses.append(gpt.loss(model, batch, work))
        model.weights.flat[i] = weight
        assert gradient[i] == pytest.approx((losses[0] - losses[1]) / (2 * nudge), rel=1e-5, abs=1e-7), i
    assert all(any(m.data[: m.rows * m.cols]) for m in named_matrices(gradient, shape).values())


@both_architectures
@pytest.mark.parametrize("keeps_probabilities", [True, False])
def test_loss_and_gradients_match_pytorch(engine, arch, keeps_probabilities):
    from oracle import Twin

    shape = shape_of(arch, layers=2, heads=3, width=12, context=70, vocabulary=11)
    exact = engine is PYTHON
    model, batch = random_model(shape, item="d" if exact else "f"), random_batch(shape, [70, 1, 33])
    loss, gradient = loss_and_gradient(engine, model, batch, keeps_probabilities=keeps_probabilities)
    twin = Twin(shape, model.weights.flat)
    expected = twin.loss(sequences_of(batch))
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-12 if exact else 1e-6)
    assert distance(gradient, twin.flat(gradients=True)) < (1e-12 if exact else 1e-5)


@both_architectures
@pytest.mark.parametrize(
    ("heads", "width", "context"), [(1, 2, 1), (5, 200, 100), (2, 36, 600), (1, 288, 40)]
)
def test_awkward_shapes_match_pytorch(compiled, arch, heads, width, context):
    from oracle import Twin

    shape = shape_of(arch, 1, heads, width, context, vocabulary=1100)
    model, batch = random_model(shape), random_batch(shape, [context, context // 3 + 1])
    twin = Twin(shape, model.weights.flat)
    twin.loss(sequences_of(batch)).backward()
    for precision, tolerance in (("fp32", 1e-4), ("bf16", 0.1), ("int8", 0.15)):
        if compiled.target.path(precision):
            _, gradient = loss_and_gradient(
                compiled, model, batch, precision, keeps_probabilities=context < 200
            )
            assert distance(gradient, twin.flat(gradients=True)) < tolerance


@both_architectures
def test_engines_agree_with_dropout(compiled, arch):
    shape = shape_of(arch, layers=2, heads=2, width=20, context=9, vocabulary=7)
    model, batch = random_model(shape, dropout=0.25), random_batch(shape, [9, 4, 9])
    (loss, gradient), (plain_loss, plain) = (loss_and_gradient(e, model, batch) for e in (compiled, PYTHON))
    assert loss == pytest.approx(plain_loss, rel=1e-6)
    assert distance(gradient, plain) < 1e-5


@both_architectures
@pytest.mark.parametrize("deviation", [0.0, 0.02])
def test_engines_draw_the_same_first_weights(compiled, arch, deviation):
    shape = shape_of(arch, layers=1, heads=2, width=32, context=8, vocabulary=40)
    fast, plain = (first_weights(engine, shape, 7, deviation) for engine in (compiled, PYTHON))
    assert distance(fast, plain) < 1e-7
    spread = {
        name: math.hypot(*m.data[: m.rows * m.cols]) / math.sqrt(m.rows * m.cols)
        for name, m in named_matrices(plain, shape).items()
    }
    assert spread["blocks.0.attention_out"] == spread["blocks.0.mlp_out"] == 0
    assert spread["tokens"] == pytest.approx(deviation or math.hypot(0.1, 0.1 * (arch == "rope")), rel=0.1)
    assert spread["blocks.0.qkv"] == pytest.approx(deviation or (3 * 32) ** -0.5, rel=0.1)


@both_architectures
def test_accumulating_adds_to_the_gradient(engine, arch):
    shape = shape_of(arch, layers=1, heads=2, width=8, context=5, vocabulary=6)
    model, first, second = random_model(shape), random_batch(shape, [5], 1), random_batch(shape, [3, 5], 2)
    total, alone = (loss_and_gradient(engine, model, batch)[1] for batch in (first, second))
    expected = [a + b for a, b in zip(total, alone, strict=True)]
    loss_and_gradient(engine, model, second, onto=total)
    assert distance(total, expected) < 1e-6


def test_attention_rows_sum_to_one_and_ignore_the_future(engine):
    shape = shape_of("rope", layers=2, heads=2, width=8, context=40, vocabulary=6)
    maps = attention_maps(engine, random_model(shape), list(random_batch(shape, [40]).tokens))
    for head in (head for layer in maps for head in layer):
        for query, weights in enumerate(head):
            assert sum(weights) == pytest.approx(1, abs=1e-6)
            assert min(weights[: query + 1]) > 0
            assert not any(weights[query + 1 :])


def logits_before_and_after_a_change(engine, arch):
    shape = shape_of(arch, layers=2, heads=2, width=8, context=40, vocabulary=6)
    model, batch = random_model(shape), random_batch(shape, [40, 5])
    before = logits_of(engine, model, batch)
    batch.tokens[35] = (batch.tokens[35] + 1) % shape.vocabulary
    return [a != b for a, b in zip(before, logits_of(engine, model, batch), strict=True)]


@both_architectures
def test_a_character_changes_only_later_logits_of_its_own_sequence(engine, arch):
    assert logits_before_and_after_a_change(engine, arch) == [False] * 35 + [True] * 5 + [False] * 5


@both_architectures
def test_without_the_mask_it_changes_earlier_logits_too(monkeypatch, arch):
    monkeypatch.setattr(attention, "causal_mask", lambda scores: scores)
    monkeypatch.setattr(multi_head, "query_block_size", lambda keys: keys)
    assert logits_before_and_after_a_change(PYTHON, arch) == [True] * 40 + [False] * 5


def test_dropout_zeroes_its_share_and_keeps_the_mean():
    ones, keys, masks = matrix(allocate(10_000), 100, 100), memoryview(allocate(100, "q")), []
    for i in range(10_000):
        ones.data[i], keys[i % 100] = 1, i % 100
    for place in (0, 1):
        out = matrix(allocate(10_000), 100, 100)
        dropout(out, ones, 0.2, keys, place, False)
        assert set(out.data) == {0, 1.25}
        assert sum(out.data) / 10_000 == pytest.approx(1, abs=0.02)
        masks.append(out.data)
    assert sum(a == b == 0 for a, b in zip(*masks, strict=True)) / 10_000 == pytest.approx(0.04, abs=0.01)


@both_architectures
@pytest.mark.parametrize(("context", "prompt"), [(8, 3), (8, 11), (1, 1), (3, 3)])
def test_cached_decoding_equals_the_full_forward_pass(engine, arch, context, prompt):
    vocabulary = Vocabulary.of("abcdefghijklmnopqrstuvwxyz")
    shape = shape_of(arch, layers=2, heads=2, width=8, context=context, vocabulary=len(vocabulary))
    model = random_model(shape)
    decoder = Decoder(engine, model, vocabulary, sequences=3)
    read, checked = decoder.read, []

    def read_and_compare(sequences):
        logits = read(sequences)
        for i, sequence in enumerate(sequences):
            window = decoder.windows[sequence]
            assert window == texts[sequence][-len(window) :]
            assert min(len(texts[sequence]), context * 3 / 4) <= len(window) <= context
            batch = random_batch(shape, [len(window)])
            for position, token in enumerate(window):
                batch.tokens[position] = token
            assert distance(row(logits, i), logits_of(engine, model, batch)[-1]) < 1e-5
            checked.append(sequence)
        return logits

    decoder.read = read_and_compare
    texts = [list(range(prompt)), list(range(prompt)), list(range(prompt + 1))]
    steps = decoder.draw([Start(list(text)) for text in texts], [1, 2, 3], SamplingRule(1.0, 0, 1.0), set())
    for step in itertools.islice(steps, 20):
        for sequence, token in step:
            texts[sequence].append(token)
    assert len(checked) == 60
    assert len(set(map(tuple, texts))) == 3


def test_the_model_imports_only_the_standard_library():
    for path in (ROOT / "distgpt" / "model").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for name in (
                    [node.module] if isinstance(node, ast.ImportFrom) else [a.name for a in node.names]
                ):
                    assert (
                        name.startswith("distgpt.model") or name.partition(".")[0] in sys.stdlib_module_names
                    ), (path, name)


@pytest.mark.parametrize(("width", "heads"), [(64, 4), (160, 5)])
def test_every_head_starts_out_looking_at_the_token_before(compiled, width, heads):
    shape = shape_of("rope", 2, heads, width, 64, 50)
    weights = weights_in(first_weights(compiled, shape, 3, 0), shape)
    maps = attention_maps(compiled, Model(shape, weights, 0.0), random.Random(1).choices(range(50), k=64))
    for head in (head for layer in maps for head in layer):
        by_distance = [sum(head[query][query - back] for query in range(20, 64)) / 44 for back in range(20)]
        assert by_distance[1] == max(by_distance) > 0.15
