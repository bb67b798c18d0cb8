import ctypes
import sys

import pytest

from distgpt.data.portuguese import write_corpus
from distgpt.engine.compiled import code_folder, code_name, machine_code
from distgpt.engine.engines import load_engine
from distgpt.engine.target import this_machine
from distgpt.startup.speed import Stopwatch
from distgpt.system.files import CACHE_VARIABLE

if sys.platform == "win32" and hasattr(ctypes.windll.ntdll, "wine_get_version"):
    import _winapi

    del _winapi.CopyFile2  # Wine 8 aborts on it. Without it, `shutil.copytree` copies by reading.

# Python 3.14, on which other systems are tested, ignores `__lazy_modules__`.
NEED_LAZY_IMPORTS = {
    "test_importing_and_help_load_nothing_heavy",
    "test_the_bare_interpreter_scores_the_same",
    "test_the_bare_interpreter_gives_the_same_scores",
    "test_the_bare_interpreter_writes_the_same",
    "test_the_python_engine_needs_no_numerical_library",
    "test_a_finished_run_without_loading_any_engine",
}


def pytest_sessionstart(session):
    """The tests set COLUMNS for the commands that they run. Keep pytest's own lines as wide as they were."""
    writer = session.config.get_terminal_writer()
    writer.fullwidth = writer.fullwidth


def pytest_runtest_setup(item):
    if item.originalname in NEED_LAZY_IMPORTS and not hasattr(sys, "get_lazy_imports"):
        pytest.skip("needs lazy imports")


@pytest.fixture(scope="session")
def own_cache(tmp_path_factory):
    """A cache of the tests' own. It borrows the compiled code from the user's, to compile only once."""
    machine_code(this_machine(), print)
    name, folder = f"{code_name(this_machine())}.o", tmp_path_factory.mktemp("cache")
    (folder / "compiled").mkdir()
    (folder / "compiled" / name).write_bytes((code_folder() / name).read_bytes())
    return folder


@pytest.fixture(scope="session", autouse=True)
def _use_own_cache(own_cache):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(CACHE_VARIABLE, str(own_cache))
        yield


@pytest.fixture(scope="session", autouse=True)
def _wide_output():
    """Where a message is wrapped depends on the temporary paths in it. `test_display.py` tests wrapping."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COLUMNS", "1000")
        yield


@pytest.fixture(scope="session")
def compiled():
    return load_engine("compiled")


@pytest.fixture(scope="session")
def sentences(tmp_path_factory):
    """A file of 400 Portuguese sentences. Tests must not change it."""
    path = tmp_path_factory.mktemp("text") / "sentences.txt"
    write_corpus(path, 400)
    return path


@pytest.fixture
def steady(monkeypatch):
    """A machine that trains on 100,000 tokens a second, whatever the model."""
    monkeypatch.setattr(Stopwatch, "step_seconds", lambda _, settings: settings.step_tokens / 100_000)
