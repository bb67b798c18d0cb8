"""What is chosen for the user. The rules get a made-up machine, so that no test depends on a timing."""

import random
from dataclasses import replace

import pytest

from distgpt.errors import NoRoomError
from distgpt.model.parameters import parameter_count
from distgpt.recipe.choice import choose
from distgpt.recipe.sizes import PRESETS
from distgpt.text.corpus import Corpus, Stream
from distgpt.text.vocabulary import Vocabulary

VOCABULARY = Vocabulary.of("".join(map(chr, range(32, 127))))
HOUR = 3600


@pytest.fixture
def corpus(tmp_path):
    """Texts of any length: the files are sparse."""

    def make(tokens):
        with (path := tmp_path / str(tokens)).open("wb") as file:
            file.truncate(2 * tokens)
        return Corpus(VOCABULARY, Stream(path, tokens), Stream(path, min(tokens // 9, 200_000)), "", (), ())

    return make


def parameters(settings):
    return parameter_count(settings.shape(len(VOCABULARY)))


def step_seconds(settings):
    """About what an Ice Lake core does."""
    return 5e-4 + 2.4e-11 * parameters(settings) * settings.step_tokens / settings.workers


def chosen(corpus, workers=2, seconds=step_seconds, **given):
    return choose({"data": ("text",), "workers": workers} | given, corpus, workers, seconds).settings


def passes(settings, corpus):
    return settings.steps * settings.step_tokens / corpus.train.length


def test_more_time_or_text_never_gives_a_smaller_model(corpus):
    times, texts = (1, 5, 60, 600, HOUR, 8 * HOUR), (10**3, 10**5, 10**6, 10**7, 10**8)
    table = [[parameters(chosen(corpus(text), time=time)) for time in times] for text in texts]
    for line in (*table, *map(list, zip(*table, strict=True))):
        assert line == sorted(line)
    assert table[-1][-1] > 100 * table[-1][0]


def test_a_night_on_a_megabyte_finishes_early_and_a_week_changes_nothing(corpus):
    text = corpus(10**6)
    choice = choose({"data": ("text",), "workers": 2, "time": 8 * HOUR}, text, 2, step_seconds)
    night = choice.settings
    assert night.steps * step_seconds(night) < HOUR
    assert passes(night, text) == pytest.approx(25, rel=0.05)
    assert "finish early" in choice.explanation[1]
    assert replace(chosen(text, time=168 * HOUR), time=night.time) == night
    assert chosen(text, time=60).steps is None


def test_a_night_on_a_library_keeps_sixteen_workers_busy(corpus):
    text = corpus(300 * 10**6)
    settings = chosen(text, workers=16, time=8 * HOUR)
    steps = settings.time / step_seconds(settings)
    assert settings.shards == 16 and settings.batch % 16 == 0
    assert settings.step_tokens / 16 >= 512
    assert 10**7 < parameters(settings) < 10**8
    assert steps > 10_000 and 1 < steps * settings.step_tokens / text.train.length < 10
    assert (settings.steps, settings.dropout) == (None, 0)
    assert 3e-4 < settings.lr < 1.5e-3


@pytest.mark.parametrize("given", [{}, {"preset": "small"}, {"layers": 2, "width": 64}])
def test_without_a_limit_the_length_suits_the_text_and_not_the_machine(corpus, given):
    essay, library = corpus(20_000), corpus(300 * 10**6)
    short, long = (chosen(text, seconds=None, **given) for text in (essay, library))
    assert passes(short, essay) < 1.05 * 50 and short.dropout > 0
    assert passes(long, library) > 0.95 and long.dropout == 0


def test_steps_alone_keep_the_small_shape(corpus):
    for text in (corpus(10**4), corpus(10**8)):
        settings = chosen(text, seconds=None, steps=500)
        assert tuple(getattr(settings, name) for name in PRESETS["small"]._fields) == PRESETS["small"]
        assert (settings.steps, settings.first_context) == (500, 0)


def test_a_given_shape_takes_all_of_its_time(corpus):
    for given in ({"preset": "tiny"}, {"layers": 1, "width": 16}):
        assert chosen(corpus(10**4), time=HOUR, **given).steps is None


def test_the_optimizer_follows_the_shape_the_batch_and_the_passes(corpus):
    text = corpus(10**6)
    small, large = (
        chosen(text, preset=name, batch=16, context=64, steps=2000) for name in ("small", "large")
    )
    assert large.lr < small.lr < chosen(text, preset="small", batch=256, steps=2000).lr
    often = chosen(corpus(50_000), preset="small", batch=16, steps=2000)
    assert often.dropout > small.dropout == 0 and often.weight_decay > small.weight_decay
    assert chosen(text, steps=200).warmup < small.warmup


def test_the_ladder_ends_where_memory_does(corpus):
    def cramped(settings):
        if settings.width > 128:
            raise NoRoomError("Too large.")
        return step_seconds(settings)

    assert chosen(corpus(10**8), seconds=cramped, time=8 * HOUR).width == 128
    with pytest.raises(NoRoomError):
        chosen(corpus(10**8), seconds=cramped, time=8 * HOUR, width=256)


def test_whatever_is_given_wins_and_the_rest_fits_it(corpus):
    offers = {
        "preset": list(PRESETS), "layers": [1, 7], "width": [24, 200], "context": [5, 48, 2000],
        "batch": [1, 5, 300], "steps": [1, 10**6], "time": [0.01, 90, 10**6], "dropout": [0, 0.4],
        "lr": [0.02], "lr_min": [0, 0.02], "warmup": [0, 5], "weight_decay": [0], "first_context": [0, 4],
        "arch": ["classic"], "windows": ["prefix"], "eval_every": [0], "lines": [True],
    }  # fmt: skip
    rng = random.Random(1)
    for _ in range(300):
        given = {name: rng.choice(values) for name, values in offers.items() if rng.random() < 0.3}
        if "width" not in given and rng.random() < 0.3:
            given["heads"] = rng.choice([1, 3, 7])
        if given.get("preset") == "article":
            given.pop("lr_min", None)  # Its own --lr is lower.
        workers = rng.choice([1, 3, 64])
        settings = chosen(corpus(rng.choice([100, 10**5, 10**9])), workers, **given)
        assert {name: getattr(settings, name) for name in given} == given
        if "batch" not in given and settings.preset != "article":
            assert settings.shards == workers and settings.batch % workers == 0
