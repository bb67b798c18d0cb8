import os
import shlex
import shutil
import signal
import subprocess
import sys

import pytest
from support import ROOT, Notes, distgpt, metrics_of
from trained_runs import QUICK, SMALL

import distgpt as api
from distgpt.model.matrix import row
from distgpt.model.parameters import named_matrices
from distgpt.runs.journal import read_history
from distgpt.startup.session import run_training
from distgpt.training import recorders

pytest_plugins = ["trained_runs"]

WITH_OUR_CODE = {"PYTHONPATH": str(ROOT)}
SCRIPT = """
import distgpt
print("top")
stride = 7
sampler = lambda step, index, tokens: stride * step + index
run = distgpt.train({data!r}, run={run!r}, steps=5, sampler=sampler, **{options!r})
print(run.step, len(distgpt.load(run).sample("O", length=3)))
"""


def weights(run):
    return api.load(run, checkpoint="last", engine="python").checkpoint.weights_sha256


def script_for(sentences, folder):
    return SCRIPT.format(data=str(sentences), run=str(folder / "run"), options=QUICK | {"workers": 2})


def test_a_script_needs_no_main_guard(sentences, tmp_path):
    (script := tmp_path / "script.py").write_text(script_for(sentences, tmp_path), encoding="utf-8")
    done = subprocess.run(
        [sys.executable, script], env=os.environ | WITH_OUR_CODE, capture_output=True, text=True, timeout=120
    )
    assert (done.stdout, done.stderr) == ("top\n5 1\n", "")


def test_a_jupyter_kernel_trains_and_its_interrupt_saves(sentences, tmp_path):
    pytest.importorskip("ipykernel")
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel(env=os.environ | WITH_OUR_CODE, cwd=tmp_path)
    messages, interrupts = [], []

    def interrupt_once(message):
        if message["msg_type"] == "stream" and not interrupts:
            interrupts.append(manager.interrupt_kernel())

    try:
        reply = client.execute_interactive(
            script_for(sentences, tmp_path), timeout=120, allow_stdin=False, output_hook=messages.append
        )
        interrupted = client.execute_interactive(
            "distgpt.train(resume=run, steps=10**7, sampler=sampler, log_every=10, callback=print)",
            timeout=120,
            output_hook=interrupt_once,
        )
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok", reply["content"]
    assert "".join(message["content"].get("text", "") for message in messages) == "top\n5 1\n"
    assert interrupted["content"]["ename"] == "StoppedError"
    assert api.load(tmp_path / "run", checkpoint="last").checkpoint.description.progress.step >= 10


def test_importing_and_help_load_nothing_heavy():
    code = "import sys, distgpt.cli.main; print({'numpy', 'numba', 'distgpt.api'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "set()\n"


def test_the_callback_gets_each_logged_step_and_the_caller_keeps_its_state(sentences, tmp_path, capfd):
    def state():
        return [signal.getsignal(n) for n in signal.valid_signals()]

    records, handler = [], signal.signal(signal.SIGTERM, print)
    try:
        before, environment = state(), dict(os.environ)
        options = QUICK | {"steps": 6, "log_every": 2}
        run = api.train(str(sentences), run=str(tmp_path), callback=records.append, **options)
        model = api.load(str(tmp_path))
        model.evaluate(), model.sample(length=3, seed=1), model.attention("O")
        unfinished = model.stream(seed=1, temperature=0)
        next(unfinished)
        assert state() == before and dict(os.environ) == environment
    finally:
        signal.signal(signal.SIGTERM, handler)
    assert records == metrics_of(run) and [record["step"] for record in records] == [1, 2, 4, 6]
    assert run.best_loss == records[-1]["val_loss"] and capfd.readouterr() == ("", "")
    assert not api.train(resume=run).trained


def test_a_sampler_decides_the_windows_and_is_never_stored(sentences, tmp_path):
    def trained(name, place, **options):
        starts = {"a closure's secret": place}
        sampler = lambda step, index, tokens: starts["a closure's secret"] + step + index  # noqa: E731
        return api.train(sentences, run=tmp_path / name, sampler=sampler, **QUICK | {"steps": 3} | options)

    first = trained("first", 100)
    assert weights(first) == weights(trained("same", 100)) != weights(trained("other", 200))
    assert not any(b"secret" in path.read_bytes() for path in first.path.iterdir())
    with pytest.raises(api.InputError, match="sampler"):
        api.train(resume=first, steps=6)
    assert trained("first", 100, resume=True, steps=6).step == 6


def test_a_stream_is_the_first_sample_one_character_at_a_time(stream_run):
    model = api.load(stream_run)
    pieces = list(model.stream("O gato", seed=5, length=80))
    assert len(pieces) == 80 and ["O gato" + "".join(pieces)] == model.sample("O gato", seed=5, length=80)
    assert len(next(model.stream(length=10**8, seed=5))) == 1


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda run: api.train(stepz=1), "stepz"),
        (lambda run: api.train(run=3), "run must be a path"),
        (lambda run: api.train(callback=3), "callback"),
        (lambda run: api.load(run, checkpoint="newest"), "best, last"),
        (lambda run: api.load(run, engine="gpu"), "compiled, python"),
        (lambda run: api.load(run / "nothing"), "no run"),
        (lambda run: api.load(run).sample(topk=1), "topk"),
        (lambda run: api.load(run).stream("猫"), "猫"),
        (lambda run: api.load(run).export("onnx", run / "out"), "hf, gguf"),
    ],
)
def test_bad_arguments_raise(call, cause, lines_run):
    with pytest.raises(api.InputError, match=cause):
        call(lines_run)


def test_samples_through_training_are_few_and_leave_the_weights_alone(sentences, stream_run, tmp_path):
    steps = [entry["step"] for entry in read_history(stream_run) if entry["kind"] == "sample"]
    assert 4 <= len(steps) <= 7 and steps[-1] == 400
    unheard = run_training(SMALL | {"data": sentences, "steps": 400}, tmp_path)
    assert weights(unheard.run) == weights(stream_run)


def test_failing_samples_do_not_cost_the_run(sentences, tmp_path, monkeypatch):
    monkeypatch.setattr(recorders, "SampleWriter", None)
    notes = Notes()
    assert api.train(sentences, run=tmp_path, steps=200, listener=notes, **QUICK).step == 200
    assert sum("without samples" in line for line in notes.lines) == 1


def test_tensorboard_reads_the_events_also_after_lost_steps(sentences, tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")

    def crash(record):
        if record["step"] == 4:
            raise RuntimeError("the callback's own fault")

    with pytest.raises(RuntimeError, match="own fault"):
        api.train(sentences, run=tmp_path, steps=6, log_every=1, tensorboard=True, callback=crash, **QUICK)
    distgpt("--resume", tmp_path)
    events = reader.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for name in ("loss", "val_loss", "lr", "grad_norm"):
        expected = [(r["step"], pytest.approx(r[name])) for r in metrics_of(tmp_path) if name in r]
        assert [(event.step, event.value) for event in events.Scalars(name)] == expected


def test_init_from_keeps_the_old_rows_and_grows_the_vocabulary(classic_run, sentences, tmp_path):
    text = sentences.read_text(encoding="utf-8")
    (tmp_path / "other.txt").write_text(text.replace("?", "#") + "猫\n", encoding="utf-8")
    still = {"steps": 1, "lr": 1e-30, "workers": 1}
    run = api.train(tmp_path / "other.txt", run=tmp_path / "run", init_from=str(classic_run), **still)
    parent, child = api.load(classic_run), api.load(run)
    assert child.vocabulary.tokens == (*parent.vocabulary.tokens, "#", "猫")
    assert child.model.shape == parent.model.shape._replace(vocabulary=len(child.vocabulary))
    assert child.settings.lines
    new = named_matrices(child.model.weights.flat, child.model.shape)
    for name, old in named_matrices(parent.model.weights.flat, parent.model.shape).items():
        assert all(row(new[name], i)[: old.cols] == row(old, i) for i in range(old.rows)), name
    assert any(row(new["tokens"], len(child.vocabulary) - 1))


@pytest.mark.parametrize("change", [{"width": 64}, {"context": 8}, {"arch": "rope"}, {"preset": "tiny"}])
def test_init_from_refuses_another_shape(classic_run, sentences, tmp_path, change):
    with pytest.raises(api.InputError, match=f"--{next(iter(change))}"):
        api.train(sentences, run=tmp_path / "run", init_from=classic_run, **change)
    assert not any(tmp_path.iterdir())


def test_init_from_first_tells_the_parents_loss_and_beats_a_fresh_start(stream_run, sentences, tmp_path):
    lines = sentences.read_text(encoding="utf-8").splitlines(keepends=True)
    (training := tmp_path / "training.txt").write_text("".join(lines[:300]), encoding="utf-8")
    (held_out := tmp_path / "held.txt").write_text("".join(lines[300:]), encoding="utf-8")
    options, notes = SMALL | {"val_data": held_out, "steps": 20}, Notes()
    tuned = api.train(training, run=tmp_path / "tuned", init_from=stream_run, listener=notes, **options)
    loss = api.load(stream_run).evaluate(held_out).loss
    assert f"The parent's loss on this held-out text is {loss:.4f}." in notes.lines
    assert tuned.best_loss < api.train(training, run=tmp_path / "fresh", **options).best_loss - 0.5


@pytest.mark.skipif(os.name == "nt", reason="splits the command as a POSIX shell does")
def test_resuming_on_more_books_prints_the_command_that_goes_on(sentences, tmp_path):
    (books := tmp_path / "my books").mkdir()
    shutil.copy(sentences, books)
    run = api.train(books, run=tmp_path / "run", steps=2, **QUICK).path
    (books / "new.txt").write_text("Ωμέγα.\n" * 50, encoding="utf-8")
    output = distgpt("--resume", run, "--steps", 4).stderr
    words = shlex.split(output[output.index("--init-from") :].splitlines()[0])
    distgpt(*words, "--run", tmp_path / "more", "--steps", 2, "--workers", 1)
    assert "Ω" in api.load(tmp_path / "more").vocabulary.ids
