"""--negatives: the draws, the gradient, and runs that use them."""

import math
import random
from collections import Counter

import pytest
from support import TINY, distgpt, metrics_of, weights_of

from distgpt.cluster.tiles import tiles_of
from distgpt.data.batches import Text
from distgpt.engine.engines import Engine, allocate
from distgpt.engine.gradient_check import loss_and_gradient
from distgpt.engine.probe import random_batch, random_model
from distgpt.model.activations import Capacity
from distgpt.model.matrix import matrix
from distgpt.model.parameters import ARCHITECTURES, Shape, weights_in
from distgpt.model.rng import SPAN
from distgpt.model.sampled_softmax import Candidates, draw_candidates, negative_chances, sampled_cross_entropy
from distgpt.training.sampled_head import SampledHead

SHAPE = Shape(ARCHITECTURES["rope"], 1, 2, 8, 12, 70)
ZIPF = [token for token in range(SHAPE.vocabulary) for _ in range(200 // (token + 1))]


@pytest.fixture(params=["python", "compiled"])
def engine(request, compiled):
    return compiled if request.param == "compiled" else Engine()


def candidates_with(chances):
    candidates = Candidates(*(allocate(len(chances), item) for item in "fqqf"))
    for token, chance in enumerate(chances):
        candidates.chances[token] = chance
    return candidates


def sampled_gradients(engine, negatives, model, *batches):
    """The summed loss and gradient."""
    head = SampledHead(engine, SHAPE, Text(ZIPF, len(ZIPF), 0, -1), negatives, 12)
    gradient, loss = allocate(len(model.weights.flat), poisoned=True), 0
    for number, batch in enumerate(batches):
        work = engine.workspaces(SHAPE, Capacity(batch.rows, True, True), poisoned=True)(batch.rows)
        loss += head.loss_and_backward(weights_in(gradient, SHAPE), number > 0, model, batch, work)
    return loss, list(gradient)


def test_chances_follow_the_counts_and_add_up():
    rng = random.Random(0)
    for _ in range(200):
        counts = [rng.paretovariate(0.5) for _ in range(rng.randint(1, 40))]
        chances = negative_chances(counts, negatives := rng.randint(1, 45))
        assert sum(chances) == pytest.approx(min(negatives, len(counts))) and max(chances) <= 1
        ratios = [chance / count for chance, count in zip(chances, counts, strict=True) if chance < 1]
        assert ratios == pytest.approx(ratios[:1] * len(ratios))


def test_each_token_is_drawn_by_its_chance_and_each_target_has_a_column(engine):
    chances = negative_chances([1 / rank for rank in range(1, 71)], 10)
    candidates, targets, drawn = candidates_with(chances), random_batch(SHAPE, [12]).targets, Counter()
    for key in range(0, SPAN, SPAN // 2048):
        count = engine[draw_candidates](candidates, 70, targets, 12, key)
        drawn.update(candidates.tokens[j] for j in range(count) if candidates.corrections[j] >= 0)
        assert [candidates.tokens[candidates.columns[target]] for target in targets] == list(targets)
    assert [drawn[token] / 2048 for token in range(70)] == pytest.approx(chances, abs=0.03)


def test_the_true_probabilities_have_no_gradient_on_average():
    """So sampling does not move the optimum."""
    truth = [0.05, 0.3, 0.1, 0.4, 0.15]
    candidates, targets, mean = candidates_with([1, 0.5, 0.25, 0.125, 0.125]), allocate(5, "q"), [0.0] * 5
    for token in range(5):
        targets[token] = token
    for key in range(0, SPAN, SPAN // 8192):
        count = draw_candidates(candidates, 5, targets, 5, key)
        logits, columns = matrix(allocate(5 * count), 5, count), allocate(5, "q")
        for i in range(5 * count):
            logits.data[i] = math.log(truth[candidates.tokens[i % count]])
        sampled_cross_entropy(logits, columns, targets, candidates)
        for i in range(5 * count):
            target, j = divmod(i, count)
            mean[candidates.tokens[j]] += truth[target] * (logits.data[i] - (j == columns[target])) / 8192
    assert mean == pytest.approx([0] * 5, abs=0.004)


def test_with_all_tokens_drawn_it_is_the_softmax(engine):
    model, batch = random_model(SHAPE), random_batch(SHAPE, [9, 3])
    loss, gradient = loss_and_gradient(engine, model, batch)
    sampled_loss, sampled = sampled_gradients(engine, 70, model, batch)
    assert sampled_loss == pytest.approx(loss, rel=1e-5) and sampled == pytest.approx(
        list(gradient), abs=1e-4
    )


def test_gradients_accumulate_over_batches_with_other_candidates(engine):
    model, batches = random_model(SHAPE), [random_batch(SHAPE, [12], seed) for seed in range(3)]
    each = [sampled_gradients(engine, 26, model, batch)[1] for batch in batches]
    total = sampled_gradients(engine, 26, model, *batches)[1]
    assert total == pytest.approx(list(map(sum, zip(*each, strict=True))), abs=1e-4)


def test_a_cluster_sends_a_sampled_head_after_the_backward_pass():
    head = SHAPE.vocabulary * SHAPE.width
    (stage,) = (tile.stage for tile in tiles_of(SHAPE, True) if tile.start == head)
    assert stage == max(tile.stage for tile in tiles_of(SHAPE))


def test_a_run_learns_as_with_all_tokens_and_repeats_on_any_workers(sentences, tmp_path):
    words = ["--data", sentences, *TINY, "--tokens", 600, "--steps", 300, "--shards", 2]
    for name, negatives, workers in (("all", 0, 1), ("one", 128, 1), ("two", 128, 2)):
        distgpt(*words, "--negatives", negatives, "--workers", workers, "--run", tmp_path / name)
    assert weights_of(tmp_path / "one") == weights_of(tmp_path / "two") != weights_of(tmp_path / "all")
    full, sampled = (metrics_of(tmp_path / name)[-1] for name in ("all", "one"))
    for name in ("loss", "val_loss"):
        assert sampled[name] == pytest.approx(full[name], rel=0.06)
