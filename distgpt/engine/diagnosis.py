"""Why the model does not compile, for someone who has just edited it."""

import ast
import contextlib
import inspect
import io
import linecache
import re
import textwrap
from pathlib import Path

from distgpt.engine.gradient_check import CASES, PYTHON, loss_and_gradient
from distgpt.engine.kernels import KERNELS, dependencies
from distgpt.errors import describe_model_fault

WAY_OUT = "--engine python runs it. docs/changing-the-model.md lists what compiles."

# In Numba's messages:
PLACE = re.compile(r'File "([^"]+)", line (\d+)|\b(?:at|from) ((?:/|\w:).+\.py) \((\d+)')
BOILERPLATE = re.compile(
    r"During:|.*Failed in nopython|raised from|There are \d+|- |With argument|Overload |Rejected as"
    r"|No match|None$"
)


class NeedsInterpreterError(Exception):
    """The machine code would call into CPython or Numba's runtime, which workers do not link."""


def require_no_interpreter(external_symbols: list[str]) -> None:
    if needed := [name for name in external_symbols if name.startswith(("Py", "_Py", "numba_", "NRT_"))]:
        raise NeedsInterpreterError(needed[0])


def diagnose(error: Exception) -> str:
    """A plain mistake is reported as Python sees it. Otherwise the code is valid, and beyond Numba."""
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            for case in CASES:
                loss_and_gradient(PYTHON, *case.build("f"), "fp32", case.keeps_probabilities)
    except Exception as fault:
        if message := describe_model_fault(fault):
            return message
    if place := _find_print():
        return f"{place}: compiled code cannot call print. Use --engine python."
    if isinstance(error, NeedsInterpreterError):
        return f"The model uses something that needs the interpreter ({error}). {WAY_OUT}"
    return _numba_reason(error)


def _find_print() -> str | None:
    for function in dependencies(KERNELS)[0]:
        code = function.__code__
        if "print" in code.co_names:
            nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function))))
            line = next(node.lineno for node in nodes if isinstance(node, ast.Name) and node.id == "print")
            return f"{code.co_filename}, line {code.co_firstlineno + line - 1}"
    return None


def _numba_reason(error: Exception) -> str:
    """Numba nests a message for each caller. The first place in it is the innermost, after its reason."""
    text = re.sub(r"\x1b\[[\d;]*m", "", str(error))
    ours = {Path(function.__code__.co_filename) for function in dependencies(KERNELS)[0]}
    for found in PLACE.finditer(text):
        name, line = filter(None, found.groups())
        if (file := Path(name).resolve()) in ours:
            source, reason = (
                linecache.getline(str(file), int(line)).strip(),
                _last_reason(text[: found.start()]),
            )
            return f"{file}, line {line}: Numba cannot compile this:\n    {source}\n{reason}\n{WAY_OUT}"
    return f"Numba cannot compile the model: {_last_reason(text)}\n{WAY_OUT}"


def _last_reason(text: str) -> str:
    if "NRT required" in text:
        return "It needs new memory, as a list, a dict, a string or an array does."
    reasons = [line for line in map(str.strip, text.splitlines()) if line and not BOILERPLATE.match(line)]
    last = reasons[-1] if reasons else "It gives no reason."
    return (f"It has no {last[4:]}." if last.startswith(">>> ") else last)[:300]
