"""What is chosen for the user. The rules get a made-up machine, so that no test depends on a timing."""

import math
import random
from dataclasses import dataclass, replace

import pytest

from distgpt.cluster.agreement import Hardware
from distgpt.cluster.ranks import Network, Place
from distgpt.data.corpus import Corpus
from distgpt.data.stream import Stream
from distgpt.data.vocabulary import Vocabulary
from distgpt.errors import NoRoomError
from distgpt.model.parameters import parameter_count
from distgpt.startup.choosing import choose
from distgpt.startup.sharding import largest_batch
from distgpt.startup.sizes import PRESETS
from distgpt.startup.tokens import subword_count
from distgpt.training.job import memory_needed, place_in, windows_in_turn

VOCABULARY = Vocabulary.of("".join(map(chr, range(32, 127))))
HOUR = 3600


@pytest.fixture
def corpus(tmp_path):
    """Texts of any length: the files are sparse."""

    def make(tokens, held_out=None):
        if not (path := tmp_path / str(tokens)).exists():  # Only once, since Windows writes every zero.
            with path.open("wb") as file:
                file.truncate(2 * tokens)
        validation = Stream(path, held_out or min(tokens // 9, 200_000))
        return Corpus(VOCABULARY, Stream(path, tokens), validation, "", (), ())

    return make


def parameters(settings):
    return parameter_count(settings.shape(len(VOCABULARY)))


@dataclass(frozen=True)
class Machine:
    cores: int = 1024
    ranks: int = 1
    memory: float = math.inf
    slowness: float | None = 1  # None: its speed must not matter
    workers: int = 2
    megabits: float = math.inf

    @property
    def hardware(self):
        return Hardware(self.ranks, self.workers, self.cores, Network(125_000 * self.megabits))

    def has_room(self, settings):
        place = place_in(Place(0, self.ranks), settings)
        return memory_needed(settings, settings.shape(len(VOCABULARY)), place) <= self.memory

    def step_seconds(self, settings):
        """About what Ice Lake cores do."""
        if not self.has_room(settings):
            raise NoRoomError("Too large.")
        ranks = place_in(Place(0, self.ranks), settings).ranks
        windows = windows_in_turn(settings, ranks * min(self.cores, settings.workers))
        gradient = 2.4e-11 * parameters(settings) * settings.context * windows
        wire = 2 * (ranks - 1) / ranks * parameters(settings) * settings.wire_bits / 1e6 / self.megabits
        return self.slowness * (2.5e-4 * settings.workers + gradient) + wire


FAST, UNTIMED = Machine(), Machine(slowness=None)
step_seconds = FAST.step_seconds


def choice_of(corpus, workers=2, machine=FAST, has_parent=False, **given):
    given = {"data": ("text",), "workers": workers} | given
    return choose(given, corpus, replace(machine, workers=workers), has_parent)


def chosen(*arguments, **given):
    return choice_of(*arguments, **given).settings


def recipe(settings):
    """Without what only shares out the work."""
    return replace(settings, workers=1, shards=1, ranks=0)


def passes(settings, corpus):
    return settings.steps * settings.step_tokens / corpus.train.length


def test_more_time_or_text_never_gives_a_smaller_model(corpus):
    times, texts = (1, 5, 60, 600, HOUR, 8 * HOUR), (10**3, 10**5, 10**6, 10**7, 10**8)
    table = [[parameters(chosen(corpus(text), time=time)) for time in times] for text in texts]
    for line in (*table, *map(list, zip(*table, strict=True))):
        assert line == sorted(line)
    assert table[-1][-1] > 100 * table[-1][0]


def test_more_time_or_text_gives_more_sub_words(corpus):
    def count(text, time):
        return subword_count({"data": ("text",), "workers": 2, "time": time}, corpus(text), FAST)

    for counts in (
        [count(10**9, time) for time in (5, 60, 600, 8 * HOUR)],
        [count(text, 10) for text in (500_000, 10**6, 10**8)],
    ):
        assert counts == sorted(counts) and counts[0] < counts[-1]
    assert count(350_000, 20) == "chars" != count(10**6, 60)  # Each has time for about ten passes.
    assert count(350_000, 8 * HOUR) == "chars" != count(10**6, 8 * HOUR)


@pytest.mark.parametrize(("text", "workers"), [(76 * 10**6, 2), (76 * 10**6, 16), (300 * 10**6, 64)])
def test_a_night_on_a_library_gets_sub_words(corpus, text, workers):
    given = {"data": ("text",), "workers": workers, "time": 8 * HOUR}
    assert subword_count(given, corpus(text), Machine(workers=workers)) >= 16_384


def test_a_large_text_gets_a_larger_batch_where_that_puts_idle_cores_to_good_use(corpus):
    text = corpus(8 * 10**7)
    settings = chosen(text, 64, time=8 * HOUR)
    assert settings.workers == settings.batch > largest_batch(math.inf, text.train.length, settings.context)


def test_a_night_on_a_megabyte_finishes_early_and_a_week_changes_nothing(corpus):
    text = corpus(10**6)
    choice = choice_of(text, time=8 * HOUR)
    night = choice.settings
    assert night.steps * step_seconds(night) < HOUR
    assert passes(night, text) == pytest.approx(25, rel=0.05)
    assert "finish early" in choice.explanation[1]
    assert replace(chosen(text, time=168 * HOUR), time=night.time) == night
    assert chosen(text, time=60).steps is None


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize(
    "given",
    [{}, {"time": 8 * HOUR}, {"steps": 2000}, {"preset": "tiny"}, {"preset": "medium", "time": 8 * HOUR}],
)
@pytest.mark.parametrize("tokens", [30_000, 10**6])
def test_more_workers_train_a_small_text_as_two_do(corpus, tokens, given, ranks):
    two = chosen(corpus(tokens), **given)
    for workers in (1, 3, 8, 16, 64):
        settings, lines = choice_of(corpus(tokens), workers, Machine(ranks=ranks), **given)
        for name in (*PRESETS["tiny"]._fields, "steps", "lr"):
            assert getattr(settings, name) == getattr(two, name)
        assert "preset" in given or recipe(settings) == recipe(two)
        offered = workers * (settings.ranks or ranks)
        assert min(offered, settings.batch) <= settings.shards <= 2 * offered
        assert settings.workers == min(workers, math.ceil(settings.shards / (settings.ranks or ranks)))
        told = f"Workers: only {settings.shards} of {offered} are used"
        assert lines[-1].startswith(told) == (settings.shards < offered)


def test_spare_shards_let_a_fast_worker_take_more_and_never_lengthen_a_step_on_equal_ones(corpus):
    rng, spare = random.Random(1), 0
    for _ in range(200):
        given = {"preset": rng.choice(["small", "medium"]), "batch": rng.randint(1, 200), "steps": 9}
        settings = chosen(corpus(10**6), workers := rng.randint(1, 64), **given)
        plain = replace(settings, shards=min(workers, settings.batch))
        assert windows_in_turn(settings, workers) <= windows_in_turn(plain, workers)
        spare += settings.shards > plain.shards
    assert spare > 50 and chosen(corpus(10**6), 2, preset="small").shards == 3


def test_a_slower_network_gets_a_larger_batch_and_at_last_no_second_machine(corpus):
    text, batches = corpus(10**8), []
    for megabits in (10**5, 1000, 300):
        settings, lines = choice_of(text, 2, Machine(2, ranks=2, megabits=megabits), time=600, preset="small")
        assert settings.ranks == 0 and f"Network: {megabits:,} Mb/s for each rank." in lines
        batches.append(settings.batch)
    assert batches == sorted(set(batches))

    settings, lines = choice_of(text, 2, Machine(2, ranks=2, megabits=1), time=600)
    assert settings == replace(chosen(text, 2, Machine(2), time=600), ranks=1)
    assert "only 1 of the 2 ranks, as more would not give a better model" in lines[-1]
    typed = chosen(text, 2, Machine(2, ranks=2, megabits=1), time=600, ranks=2, batch=8, wire="int16")
    assert (typed.ranks, typed.batch, typed.wire, typed.shards >= 4) == (2, 8, "int16", True)


@pytest.mark.parametrize(("tokens", "step"), [(4 * 10**6, 1024), (3 * 10**7, 4096), (3 * 10**8, 16_384)])
def test_without_time_the_batch_follows_the_text_alone(corpus, tokens, step):
    few, many = (chosen(corpus(tokens), workers, UNTIMED) for workers in (1, 64))
    assert recipe(few) == recipe(many)
    assert many.step_tokens == step and many.shards == many.batch


def test_a_short_timed_run_gets_no_larger_batch_and_no_more_workers_than_cores(corpus):
    text, two_cores = corpus(10**6), Machine(cores=2)
    for workers in (8, 16, 64):
        settings, lines = choice_of(text, workers, two_cores, time=60)
        assert settings == chosen(text, 2, two_cores, time=60)
        assert "one for each core" in lines[-1]
        assert chosen(text, workers, time=60).step_tokens <= 2048


@pytest.mark.parametrize("workers", [16, 64])
def test_a_night_on_a_library_keeps_many_workers_busy(corpus, workers):
    text = corpus(300 * 10**6)
    settings = chosen(text, workers=workers, time=8 * HOUR)
    steps = settings.time / step_seconds(settings)
    assert settings.shards >= settings.workers == workers and settings.batch % workers == 0
    assert settings.step_tokens / workers >= 512
    assert 10**7 < parameters(settings) < 10**8
    assert steps > 10_000 and 1 < steps * settings.step_tokens / text.train.length < 10
    assert (settings.steps, settings.dropout) == (None, 0)
    assert 3e-4 < settings.lr < 1.5e-3


@pytest.mark.parametrize("given", [{}, {"preset": "small"}, {"layers": 2, "width": 64}])
def test_without_a_limit_the_length_suits_the_text_and_not_the_machine(corpus, given):
    essay, library = corpus(20_000), corpus(300 * 10**6)
    short, long = (chosen(text, machine=UNTIMED, **given) for text in (essay, library))
    assert passes(short, essay) < 1.05 * 50 and short.dropout > 0
    assert passes(long, library) > 0.95 and long.dropout == 0


def test_steps_alone_keep_the_small_shape(corpus):
    for text in (corpus(10**4), corpus(10**8)):
        settings = chosen(text, machine=UNTIMED, steps=500)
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


@pytest.mark.parametrize("given", [{}, {"time": 8 * HOUR}])
def test_the_ladder_ends_where_memory_does(corpus, given):
    text, widths = corpus(3 * 10**8), []
    for megabytes in (150, 200, 300, 450):
        machine = Machine(memory=megabytes * 10**6)
        settings, lines = choice_of(text, 16, machine, **given)
        assert machine.has_room(settings) and "would not fit in the free memory" in lines[1]
        assert settings.width >= chosen(text, 1, machine, **given).width
        widths.append(settings.width)
    assert widths == [64, 128, 192, 256]
    with pytest.raises(NoRoomError):
        chosen(text, 1, Machine(memory=2e8), time=8 * HOUR, width=2048)


def test_little_memory_costs_workers_before_it_costs_the_usual_model(corpus):
    text, machine = corpus(3 * 10**8), Machine(memory=2e9)
    settings, lines = choice_of(text, 16, machine)
    assert recipe(settings) == recipe(chosen(text, 16))
    more = settings.workers + 1
    assert machine.has_room(settings) and not machine.has_room(replace(settings, shards=more, workers=more))
    assert "free memory" in lines[-1]


def test_a_timed_run_validates_on_a_subset_only_if_it_must(corpus):
    large = corpus(10**6, held_out=2 * 10**7)
    for given in ({}, {"preset": "medium"}):
        settings = chosen(large, time=60, **given)
        seconds = 0.6 * settings.val_tokens / settings.step_tokens * step_seconds(settings)
        assert 1.5 < seconds < 3
    assert chosen(large).val_tokens == chosen(large, time=60, val_tokens=0).val_tokens == 0
    assert chosen(large, time=8 * HOUR).val_tokens == chosen(corpus(10**6), time=5).val_tokens == 0
    assert chosen(corpus(10**6), time=3, preset="small").val_tokens > 0
    short = {"preset": "small", "time": 10}
    assert (
        chosen(corpus(10**6), **short, has_parent=True).val_tokens > chosen(corpus(10**6), **short).val_tokens
    )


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
        assert settings.shards >= settings.workers == min(workers, settings.batch)
