"""Small trained runs, shared by the tests of all that uses a model. Tests must not change them.

Test modules import this and also name it as a plugin, so: PYTEST_DONT_REWRITE
"""

import random
import sys

import pytest
from support import LAUNCH

import distgpt

SMALL = {"layers": 2, "heads": 2, "width": 32, "context": 48, "batch": 8, "workers": 1, "lr": 5e-3}
QUICK = {"layers": 1, "heads": 2, "width": 16, "context": 16, "batch": 4, "workers": 1}
MARKUP = "</pre><script>document.title=1</script><img src=x>{{7*7}}$x$&amp;"
CONTROLS = "\x1b[2J\x07\x9b\u202e"


def launch_without(*modules):
    """For `support.distgpt`: the command line, where these packages cannot be imported."""
    hide = f"import runpy, sys; sys.modules.update(dict.fromkeys({modules!r})); sys.argv.pop(0)"
    return [sys.executable, "-c", f"{hide}; runpy.run_path(sys.argv[0], run_name='__main__')", LAUNCH[1]]


def twin_of(model):
    from oracle import Twin, torch

    torch.set_num_threads(1)  # On a busy machine, its threads would spend seconds waiting for each other.
    return Twin(model.model.shape, model.model.weights.flat)


def documents_of(stream, vocabulary):
    """Each as its ids, with both markers."""
    documents = []
    for token in stream.open():
        if token == vocabulary.bos:
            documents.append([])
        documents[-1].append(token)
    return documents


def _trained(factory, data, **options):
    return distgpt.train(data, run=factory.mktemp("trained") / "run", **options).path


@pytest.fixture(scope="session")
def lines_run(tmp_path_factory, sentences):
    return _trained(tmp_path_factory, sentences, lines=True, steps=400, eval_every=100, **SMALL)


@pytest.fixture(scope="session")
def stream_run(tmp_path_factory, sentences):
    return _trained(tmp_path_factory, sentences, steps=400, eval_every=100, **SMALL)


@pytest.fixture(scope="session")
def classic_run(tmp_path_factory, sentences):
    return _trained(tmp_path_factory, sentences, lines=True, arch="classic", steps=100, **SMALL)


@pytest.fixture(scope="session")
def overfit_run(tmp_path_factory):
    """Of a few random words, which it can only learn by heart."""
    luck, path = random.Random(1), tmp_path_factory.mktemp("words") / "words.txt"
    path.write_text("".join("".join(luck.choices("abcdefgh", k=6)) + "\n" for _ in range(60)))
    return _trained(tmp_path_factory, path, lines=True, steps=300, eval_every=20, warmup=10, **SMALL)


@pytest.fixture(scope="session")
def markup_run(tmp_path_factory):
    """Of one line, full of what a browser or a terminal would obey, which it has learnt by heart."""
    path = tmp_path_factory.mktemp("markup") / "a &lt; 'b'.txt"
    path.write_text(f"{MARKUP}{CONTROLS}\u2581 <EOS>\n" * 60, encoding="utf-8")
    return _trained(tmp_path_factory, path, steps=250, **SMALL)


@pytest.fixture(scope="session")
def subword_run(tmp_path_factory, sentences):
    return _trained(tmp_path_factory, sentences, tokens=400, steps=300, **SMALL)


@pytest.fixture(scope="session")
def subword_lines_run(tmp_path_factory, sentences):
    return _trained(tmp_path_factory, sentences, tokens=400, lines=True, steps=300, **SMALL)
