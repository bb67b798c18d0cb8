"""--negatives: the draws, the gradient, and runs that use them."""

import math
import random
from collections import Counter

import pytest
from support import TINY, distgpt, metrics_of, weights_of

from distgpt.engine.engines import Engine, allocate
from distgpt.engine.gradient_check import loss_and_gradient
from distgpt.engine.negatives import allocate_negatives
from distgpt.engine.probe import random_batch, random_model
from distgpt.model.matrix import matrix
from distgpt.model.parameters import ARCHITECTURES, Shape
from distgpt.model.sampled_softmax import (
    ROWS_PER_DRAW,
    draw_candidates,
    negative_chances,
    sampled_cross_entropy,
)

SHAPE = Shape(ARCHITECTURES["rope"], 1, 2, 8, 12, 70)
ZIPF = negative_chances([1 / rank for rank in range(1, 71)], 10)


@pytest.fixture(params=["python", "compiled"])
def engine(request, compiled):
    return compiled if request.param == "compiled" else Engine()


def test_chances_follow_the_counts_and_add_up():
    rng = random.Random(0)
    for _ in range(200):
        counts = [rng.paretovariate(0.5) for _ in range(rng.randint(1, 40))]
        chances = negative_chances(counts, negatives := rng.randint(1, 45))
        assert sum(chances) == pytest.approx(min(negatives, len(counts))) and max(chances) <= 1
        ratios = [chance / count for chance, count in zip(chances, counts, strict=True) if chance < 1]
        assert ratios == pytest.approx(ratios[:1] * len(ratios))


def test_each_token_is_drawn_by_its_chance_to_within_one_draw_and_each_target_has_a_column():
    negatives, targets, drawn = allocate_negatives(ZIPF, 1, 0), random_batch(SHAPE, [12]).targets, Counter()
    for draw in range(10**9, 10**9 + 200):
        count = draw_candidates(negatives, 70, targets, 12, draw)
        drawn.update(negatives.tokens[j] for j in range(count) if negatives.corrections[j] >= 0)
        assert [negatives.tokens[negatives.columns[target]] for target in targets] == list(targets)
    assert [drawn[token] for token in range(70)] == pytest.approx([200 * chance for chance in ZIPF], abs=1)


def test_the_true_probabilities_have_no_gradient_on_average():
    """So sampling does not move the optimum."""
    truth, draws = [0.05, 0.3, 0.1, 0.4, 0.15], 4000
    negatives, targets = allocate_negatives([1, 0.4713, 0.2591, 0.1237, 0.1049], 1, 0), list(range(5))
    mean = [0.0] * 5
    for draw in range(draws):
        count = draw_candidates(negatives, 5, targets, 5, draw)
        logits = matrix(allocate(5 * count), 5, count)
        for i in range(5 * count):
            logits.data[i] = math.log(truth[negatives.tokens[i % count]])
        sampled_cross_entropy(logits, targets, negatives)
        for i in range(5 * count):
            target, j = divmod(i, count)
            d_logit = logits.data[i] - (j == negatives.target_columns[target])
            mean[negatives.tokens[j]] += truth[target] * d_logit / draws
    assert mean == pytest.approx([0] * 5, abs=0.002)


def test_with_all_tokens_drawn_it_is_the_softmax_and_accumulates(engine):
    model, batch = random_model(SHAPE), random_batch(SHAPE, [12] * (ROWS_PER_DRAW // 12 + 2))
    negatives = allocate_negatives([1] * 70, SHAPE.width, 0)
    loss, gradient = loss_and_gradient(engine, model, batch)
    sampled_loss, sampled = loss_and_gradient(engine, model, batch, negatives=negatives)
    assert sampled_loss == pytest.approx(loss, rel=1e-5)
    assert list(sampled) == pytest.approx(list(gradient), abs=1e-3)
    loss_and_gradient(engine, model, batch, onto=sampled, negatives=negatives)
    assert list(sampled) == pytest.approx([2 * value for value in gradient], abs=2e-3)


def test_the_engines_draw_alike(compiled):
    model, batch = random_model(SHAPE), random_batch(SHAPE, [9, 3])
    ours, plain = (
        list(loss_and_gradient(engine, model, batch, negatives=allocate_negatives(ZIPF, SHAPE.width, 0))[1])
        for engine in (compiled, Engine())
    )
    assert ours == pytest.approx(plain, abs=1e-4)


def test_the_draws_do_not_depend_on_how_a_step_is_divided(sentences, tmp_path):
    words = ["--data", sentences, *TINY, "--tokens", 600, "--negatives", 64, "--context", ROWS_PER_DRAW]
    words += ["--steps", 1, "--workers", 1]
    for name, shards, microbatch in (("whole", 1, 4), ("parts", 2, 1)):
        distgpt(*words, "--shards", shards, "--microbatch", microbatch, "--run", tmp_path / name)
    (whole,), (parts,) = (metrics_of(tmp_path / name) for name in ("whole", "parts"))
    assert whole["grad_norm"] == pytest.approx(parts["grad_norm"], rel=2e-3)


def test_a_run_learns_as_with_all_tokens_and_repeats_on_any_workers(sentences, tmp_path):
    words = ["--data", sentences, *TINY, "--tokens", 600, "--steps", 300, "--shards", 2]
    for name, negatives, workers in (("all", 0, 1), ("one", 128, 1), ("two", 128, 2)):
        distgpt(*words, "--negatives", negatives, "--workers", workers, "--run", tmp_path / name)
    assert weights_of(tmp_path / "one") == weights_of(tmp_path / "two") != weights_of(tmp_path / "all")
    full, sampled = (metrics_of(tmp_path / name)[-1] for name in ("all", "one"))
    for name in ("loss", "val_loss"):
        assert sampled[name] == pytest.approx(full[name], rel=0.06)
