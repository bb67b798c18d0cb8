"""The trainer as a whole: its arithmetic, its repeatability, and what it prints."""

import math
import os
import random
import re
import shlex

import pytest
from models import PYTHON, distance, first_weights, sequences_of
from portuguese_check import is_well_formed
from processes import workers_of
from support import LAUNCH, TINY, as_json, distgpt, metrics_of, weights_of

import distgpt as api
from distgpt.data.batches import Text, append_text, load_windows, random_starts
from distgpt.data.corpus import prepare
from distgpt.data.options import TextOptions
from distgpt.data.portuguese import write_corpus
from distgpt.engine.engines import allocate, empty_batch
from distgpt.inference.scoring import open_text, split_text
from distgpt.runs.folder import find_checkpoint
from distgpt.runs.text import corpus_of
from distgpt.startup.session import run_training


def windows_of(text, count, context, seed=1, step=1, prefix=False, engine=PYTHON):
    starts, batch = allocate(count, "q"), empty_batch(count * context)
    engine[random_starts](starts, count, text, seed, step, 0, prefix)
    return batch._replace(rows=engine[load_windows](batch, text, starts, count, context, seed, step, 0))


@pytest.mark.parametrize("arch", ["classic", "rope"])
@pytest.mark.parametrize(("engine", "width", "batch"), [("python", 4, 5), ("compiled", 96, 70)])
def test_ten_optimizer_steps_match_pytorch(sentences, tmp_path, arch, engine, width, batch):
    from oracle import Twin, torch

    (tmp_path / "held.txt").write_text("A menina comeu.")
    options = {
        "data": sentences,
        "val_data": tmp_path / "held.txt",
        "lines": True,
        "arch": arch,
        "engine": engine,
    }
    options |= {"layers": 1, "heads": 2, "width": width, "context": 24, "batch": batch, "precision": "fp32"}
    options |= {"steps": 10, "warmup": 3, "lr": 0.01, "weight_decay": 0.3, "workers": 2, "log_every": 1}
    options |= {"windows": "random", "embedding_rate": 10, "dropout": 0, "beta1": 0.7}
    free = run_training(options | {"clip": 0}, tmp_path / "free")
    clip = sorted(record["grad_norm"] for record in metrics_of(free.run))[5]
    description = run_training(options | {"clip": clip}, tmp_path / "run").description
    records, shape = metrics_of(tmp_path / "run"), description.shape
    assert 0 < sum(record["grad_norm"] > clip for record in records) < 10

    first = first_weights(PYTHON, shape, 42, 0)
    twin = Twin(shape, first)
    tables = [w for name, w in twin.weights.items() if name in ("tokens", "positions")]
    matrices = [w for name, w in twin.weights.items() if name not in ("tokens", "positions")]
    groups = [{"params": tables, "weight_decay": 0}, {"params": matrices, "weight_decay": 0.3}]
    optimizer = torch.optim.AdamW(groups, betas=(0.7, 0.99), eps=1e-8)
    text = open_text(corpus_of(vars(description.settings)).train, description.vocabulary)
    for record in records:
        windows = windows_of(text, batch, 24, 42, record["step"])
        optimizer.zero_grad()
        loss = twin.loss(sequences_of(windows)) / windows.rows
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(twin.weights.values(), clip)
        optimizer.param_groups[0]["lr"], optimizer.param_groups[1]["lr"] = 10 * record["lr"], record["lr"]
        optimizer.step()
        assert (record["loss"], record["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-3)
    trained = find_checkpoint(tmp_path / "run", "last", print, ("weights",)).state.weights
    assert math.dist(trained, twin.flat()) < 1e-3 * math.dist(trained, first)


@pytest.mark.parametrize("precision", ["fp32", "auto"])
def test_equal_shards_give_equal_weights_on_any_number_of_workers(sentences, tmp_path, precision):
    words = ["--data", sentences, "--layers", 2, "--heads", 2, "--width", 96, "--context", 48, "--batch", 50]
    words += ["--steps", 24, "--dropout", 0.1, "--clip", 1.5, "--precision", precision, "--log-every", 1]
    for workers, shards in ((1, 4), (2, 4), (8, 4), (2, 3)):
        distgpt(
            *words,
            "--samples",
            0,
            "--workers",
            workers,
            "--shards",
            shards,
            "--run",
            tmp_path / f"{workers}-{shards}",
        )
    assert weights_of(tmp_path / "1-4") == weights_of(tmp_path / "2-4") == weights_of(tmp_path / "8-4")
    records, others = metrics_of(tmp_path / "1-4"), metrics_of(tmp_path / "2-3")
    assert 0 < sum(record["grad_norm"] > 1.5 for record in records) < 24
    assert weights_of(tmp_path / "2-3") != weights_of(tmp_path / "2-4")
    rounding = 1e-3 if precision == "fp32" else 2e-2
    assert [r["loss"] for r in others] == pytest.approx([r["loss"] for r in records], rel=rounding)


def test_whether_the_server_updates_speculatively_changes_nothing(sentences, tmp_path, monkeypatch):
    from distgpt.training.server import ParameterServer

    options = {
        "data": sentences,
        "layers": 1,
        "width": 64,
        "steps": 20,
        "clip": 1.5,
        "workers": 2,
        "log_every": 1,
    }
    for name, clipped in (("never", True), ("always", False)):
        propose = ParameterServer.propose

        def with_fixed_guess(server, *arguments, clipped=clipped, propose=propose):
            server.clipped = clipped
            return propose(server, *arguments)

        with monkeypatch.context() as patch:
            patch.setattr(ParameterServer, "propose", with_fixed_guess)
            run_training(options, tmp_path / name)
    norms = [[record["grad_norm"] for record in metrics_of(tmp_path / name)] for name in ("never", "always")]
    assert norms[0] == norms[1]
    assert min(norms[0]) < 1.5 < max(norms[0])
    assert weights_of(tmp_path / "never") == weights_of(tmp_path / "always")


@pytest.mark.parametrize("options", [TextOptions(), TextOptions(holdout="tail"), TextOptions(lines=True)])
def test_no_training_window_holds_held_out_text(tmp_path, compiled, options):
    """Each character occurs once in this text, so it tells where it came from."""
    lines = ["".join(chr(0x4E00 + 20 * line + i) for i in range(20)) for line in range(300)]
    (tmp_path / "text.txt").write_text("\n".join(lines), encoding="utf-8")
    corpus = prepare([tmp_path / "text.txt"], options, tmp_path / "cache")
    batch = windows_of(open_text(corpus.train, corpus.vocabulary), 5000, 32, engine=compiled)
    seen = set(corpus.vocabulary.decode({*batch.tokens[: batch.rows], *batch.targets[: batch.rows]})) - {"\n"}
    held = set(corpus.vocabulary.decode(corpus.validation.open())) - {"\n"}
    assert len(held) > 300
    assert not seen & held
    assert seen | held == set("".join(lines))


def documents(rng, count):
    """A stream in which 0 is <BOS>, 1 is <EOS>, and every other token occurs once."""
    tokens = []
    for _ in range(count):
        tokens += [0, *range(len(tokens) + 2, len(tokens) + 2 + rng.choice([1, 2, 7, 8, 9, 40])), 1]
    stream = memoryview(bytearray(2 * len(tokens))).cast("H")
    for i, token in enumerate(tokens):
        stream[i] = token
    return Text(stream, len(tokens), bos=0, newline=-1)


def test_windows_restart_at_each_document_and_never_predict_bos():
    text = documents(random.Random(1), 30)
    sequences = list(sequences_of(windows_of(text, 200, 8)))
    assert len(sequences) > 200
    for tokens, targets in sequences:
        assert tokens[1:] == targets[:-1]
        assert 0 not in targets
        assert 1 not in tokens
    assert all(tokens[0] == 0 for tokens, _ in sequences_of(windows_of(text, 50, 8, prefix=True)))


def test_validation_scores_every_token_once_however_it_is_cut():
    rng = random.Random(2)
    for _ in range(30):
        text, context = documents(rng, rng.randint(1, 12)), rng.choice([1, 4, 8])
        found = []
        for length in (text.length + context, context + rng.randrange(20)):
            batch, rows = empty_batch(text.length), 0
            for start, stop in split_text(PYTHON, text, 0, text.length, length, context):
                assert stop - start <= length
                rows = append_text(batch, rows, text, start, stop - start, context, 0)
            assert list(batch.targets[:rows]) == [token for token in text.tokens if token != 0]
            found.append(list(batch.positions[:rows]))
        assert found[0] == found[1]
        assert max(found[0]) < context


def test_a_large_batch_costs_no_memory(sentences, tmp_path):
    def resident_bytes(batch):
        found = []

        def measure(record):
            found.append(sum(worker.memory_info().rss for worker in workers_of(os.getpid())))

        options = {"layers": 1, "width": 16, "context": 16, "steps": 1, "workers": 1, "batch": batch}
        api.train(sentences, run=tmp_path / str(batch), callback=measure, **options)
        return found[0]

    # Whole, the larger batch's activations would take over 400 MB.
    assert 0 < resident_bytes(20_480) < resident_bytes(64) + 20e6


def test_the_article_preset(tmp_path):
    write_corpus(tmp_path / "frases.txt", 5000)
    done = distgpt(
        "--preset", "article", "--data", tmp_path / "frases.txt", "--lines", "--run", tmp_path / "run"
    )
    assert re.search(r"^step 300/2000 \| loss \d\.\d{4} \| lr 0\.000973", done.stderr, re.MULTILINE)
    records, vocabulary = metrics_of(tmp_path / "run"), int(re.search(r"vocabulary (\d+)", done.stderr)[1])
    assert records[0]["loss"] == pytest.approx(math.log(vocabulary), abs=0.1)
    assert sum(record["loss"] for record in records[-5:]) / 5 < 2
    assert records[-1]["lr"] == pytest.approx(1e-5)
    samples = done.stdout.split("\n\n")[1].splitlines()
    assert [len(sample) for sample in samples] == [8] * 20


def test_a_short_run_writes_portuguese_and_says_how_to_get_more(tmp_path):
    write_corpus(tmp_path / "frases.txt", 20_000)
    words = ["--data", tmp_path / "frases.txt", "--lines", "--preset", "tiny", "--steps", 3000, "--batch", 8]
    done = distgpt(*words, "--run", tmp_path / "a run")
    for fact in (r"[\d,]+ parameters", r"[\d.]+ passes over the text", r"fp32|bf16|int8"):
        assert re.search(fact, done.stderr.partition("step 1/")[0])
    summary, samples, more = done.stdout.split("\n\n")
    assert f"{as_json('status', tmp_path / 'a run')['best_loss']:.4f}" in summary
    assert sum(map(is_well_formed, samples.splitlines())) >= 10
    if os.name == "posix":
        _, _, *command = shlex.split(more.removeprefix("To sample more: "))
        assert len(distgpt(*command, launch=LAUNCH).stdout.splitlines()) == 20


@pytest.mark.parametrize(
    "text",
    ["Só <EOS> e <BOS> 😀👩‍🔬\n" * 12, "".join(chr(0x4E00 + i * 7 % 5000) for i in range(20_000))],
    ids=["a few hundred characters", "thousands of distinct ones"],
)
def test_unusual_texts_train_with_more_workers_than_windows(tmp_path, text):
    (tmp_path / "text.txt").write_text(text, encoding="utf-8")
    words = ["--layers", 1, "--width", 12, "--context", 300, "--batch", 2, "--workers", 3, "--steps", 30]
    distgpt("--data", tmp_path / "text.txt", *words, "--run", tmp_path / "run")
    records = metrics_of(tmp_path / "run")
    assert records[-1]["loss"] < records[0]["loss"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--width", 30, "--heads", 4], "--width 30 must be a multiple of --heads 4"),
        (["--width", 12, "--heads", 4], "must be even"),
        (["--context", 0], "--context must be a whole number from 1"),
        (["--lr", "nan"], "--lr must be a number"),
        (["--time", "soon"], "--time must be a time such as"),
        (["--shards", 9], "--shards 9 must not be above --batch 4"),
        (["--dropout", 1], "--dropout must be"),
        (["--precision", "fp8"], "--precision must be one of"),
        (["--wrokers", 2], "--wrokers 2. Did you mean --workers?"),
        (["--arch", "rop"], "Did you mean rope?"),
    ],
)
def test_what_makes_no_sense_is_refused_by_name(sentences, tmp_path, words, cause):
    assert cause in distgpt("--data", sentences, *TINY, *words, "--run", tmp_path / "run", status=2).stderr
    assert not (tmp_path / "run").exists()


def test_the_engines_train_alike(sentences, tmp_path):
    (tmp_path / "held.txt").write_text("A menina comeu.")
    words = ["--data", sentences, "--val-data", tmp_path / "held.txt", *TINY, "--steps", 8, "--dropout", 0.2]
    for engine in ("python", "compiled"):
        distgpt(*words, "--engine", engine, "--run", tmp_path / engine)
    weights = [
        find_checkpoint(tmp_path / e, "last", print, ("weights",)).state.weights
        for e in ("python", "compiled")
    ]
    assert distance(*weights) < 1e-4
