"""`distgpt check`: the backward pass against finite differences, and the compiled engine against Python.

The verdict comes from the weights' gradients. To name the layer at fault, the forward pass is run again
and again, each time with one argument of one call nudged in a random direction. That gives the loss's true
slope in that direction, which some matrix of the layer's `_backward` function must have as well. An error
spreads to all earlier layers, so the culprit is the last layer whose slope is missing.
"""

import contextlib
import math
import random
import sys
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NamedTuple

from distgpt.engine.engines import Engine, allocate
from distgpt.engine.kernels import dependencies
from distgpt.engine.negatives import allocate_negatives, sampled_loss_and_backward
from distgpt.engine.probe import random_batch, random_model
from distgpt.model import gpt, primitives
from distgpt.model.activations import Batch, Capacity
from distgpt.model.layers import Normed
from distgpt.model.matrix import Floats, Matrix
from distgpt.model.parameters import ARCHITECTURES, Shape, named_matrices, weights_in
from distgpt.model.sampled_softmax import Negatives

PYTHON = Engine()
NUDGE = 1e-6
ENGINE_TOLERANCE = 1e-4


class Case(NamedTuple):
    arch: str
    dropout: float
    lengths: list[int]
    keeps_probabilities: bool = True

    def build(self, item: str) -> tuple[gpt.Model, Batch]:
        shape = Shape(ARCHITECTURES[self.arch], 2, 2, 8, max(self.lengths), 5)
        return random_model(shape, 1, item, self.dropout), random_batch(shape, self.lengths)

    def __str__(self) -> str:
        return f"--arch {self.arch} --dropout {self.dropout:g}, on {max(self.lengths)} tokens"


# The first cases have one sequence: in a very short second one, a faulty layer may have no slope to miss.
# The last have two, and several blocks of queries.
CASES = [
    Case(arch, *rest) for rest in ((0.0, [5]), (0.25, [4]), (0.0, [34, 3], False)) for arch in ARCHITECTURES
]


class Finding(NamedTuple):
    is_right: bool
    text: str


def check_model(compiled: Callable[[], Engine] | None) -> Iterator[Finding]:
    """Ends with the first finding that is wrong."""
    checked: dict[str, None] = {}
    for number, case in enumerate(CASES):
        wrong = wrong_gradients(case)
        layers = check_layers(case) if wrong or number < 2 * len(ARCHITECTURES) else []
        if wrong:
            yield Finding(False, _blame(case, wrong, layers))
            return
        if late := late_gradients(case) if number < len(ARCHITECTURES) else []:
            yield Finding(
                False, f"The gradient of {late[0]} changes after the stage that `final_stage` names."
            )
            return
        checked |= {layer.code.co_name: None for layer in layers if not layer.wrong_argument}
    yield from (Finding(True, f"{name}_backward matches finite differences") for name in checked)
    yield Finding(True, "every weight's gradient matches finite differences, also when it accumulates")
    yield (sampled := compare_heads())
    if compiled and sampled.is_right:
        yield compare_engines(compiled())


def loss_and_gradient(
    engine: Engine, model: gpt.Model, batch: Batch, precision: str = "fp32", keeps_probabilities: bool = True,
    onto: Floats | None = None, negatives: Negatives | None = None,
) -> tuple[float, Floats]:  # fmt: skip
    """Adds the gradient `onto` a buffer, or else returns a new one. Nothing may count on finding zeros."""
    flat = model.weights.flat
    capacity = Capacity(batch.rows, True, keeps_probabilities)
    work = engine.workspaces(model.shape, capacity, precision, flat.format, poisoned=True)(batch.rows)
    gradient = allocate(len(flat), flat.format, poisoned=True) if onto is None else onto
    d_weights, add = weights_in(gradient, model.shape), onto is not None
    if negatives:
        return sampled_loss_and_backward(engine, d_weights, add, model, batch, work, negatives, 0), gradient
    loss = engine[gpt.loss](model, batch, work)
    engine[gpt.backward](d_weights, add, model, batch, work)
    return loss, gradient


def wrong_gradients(case: Case) -> list[str]:
    """The names of the weight matrices whose gradient is wrong."""
    (model, batch), rng = case.build("d"), random.Random(0)
    _, gradient = loss_and_gradient(PYTHON, model, batch, "fp32", case.keeps_probabilities)
    _, twice = loss_and_gradient(PYTHON, model, batch, "fp32", case.keeps_probabilities)
    loss_and_gradient(PYTHON, model, batch, "fp32", case.keeps_probabilities, onto=twice)
    weights, once, doubled = (
        named_matrices(flat, model.shape) for flat in (model.weights.flat, gradient, twice)
    )
    wrong = []
    for name, m in weights.items():
        direction = [rng.gauss() for _ in m.data]
        slope = _slope(model, batch, lambda step: _nudge(m, direction, step))  # noqa: B023
        if not (_has_slope(once[name], direction, slope) and _has_slope(doubled[name], direction, 2 * slope)):
            wrong.append(name)
    return wrong


def late_gradients(case: Case) -> list[str]:
    """The names of the weight matrices whose gradient a cluster would send before it is complete."""
    model, batch = case.build("d")
    gradient, stages = allocate(len(model.weights.flat), "d"), list[dict[str, Matrix]]()

    def keep(*_: object) -> None:
        stages.append({name: _copy(m) for name, m in named_matrices(gradient, model.shape).items()})

    with _watching({primitives.announce.__code__: None}, sys.monitoring.events.PY_START, keep):
        loss_and_gradient(PYTHON, model, batch, onto=gradient)
    keep()
    sent = {
        name: stages[min(gpt.final_stage(name, model.shape), len(stages)) - 1][name] for name in stages[-1]
    }
    return [name for name in sent if sent[name] != stages[-1][name]]


class LayerCall(NamedTuple):
    code: CodeType
    wrong_argument: str | None  # one for which the backward pass has no right gradient


def check_layers(case: Case) -> list[LayerCall]:
    """Each call, in the forward pass's order, of a function that has a `_backward` beside it."""
    functions = {(f.__module__, f.__name__): f.__code__ for f in dependencies([gpt.loss, gpt.backward])[0]}
    twins = {
        code: getattr(sys.modules[module], f"{name}_backward").__code__
        for (module, name), code in functions.items()
        if hasattr(sys.modules[module], f"{name}_backward")
    }
    (model, batch), rng = case.build("d"), random.Random(0)
    calls: list[tuple[CodeType, dict[str, Matrix]]] = []
    results: dict[CodeType, list[Matrix]] = {code: [] for code in twins.values()}
    with (
        _watching(twins, sys.monitoring.events.PY_START, lambda *call: calls.append(call)),
        _watching(
            results, sys.monitoring.events.PY_RETURN, lambda c, ms: results[c].extend(map(_copy, ms.values()))
        ),
    ):
        _, _ = loss_and_gradient(PYTHON, model, batch, "fp32", True)

    found = []
    for number, (code, arguments) in enumerate(calls[: _forward_calls(model, batch, twins)]):
        wrong = None
        for name, m in arguments.items():
            direction = [rng.gauss() for _ in range(m.rows * m.cols)]
            slope = _slope_at_call(model, batch, twins, number, name, direction)
            if slope and not any(_has_slope(d, direction, slope) for d in results[twins[code]]):
                wrong = name
        found.append(LayerCall(code, wrong))
    return found


def _forward_calls(model: gpt.Model, batch: Batch, layers: dict[CodeType, Any]) -> int:
    """A backward function may call a forward one. Those calls do not count."""
    calls: list[CodeType] = []
    with _watching(layers, sys.monitoring.events.PY_START, lambda code, _: calls.append(code)):
        _loss(model, batch)
    return len(calls)


def _slope_at_call(
    model: gpt.Model,
    batch: Batch,
    layers: dict[CodeType, Any],
    number: int,
    name: str,
    direction: list[float],
) -> float:
    """Of the loss, when one argument is nudged as the forward pass's call `number` begins."""
    countdown, size = 0, 0.0

    def prepare(step: float) -> None:
        nonlocal countdown, size
        countdown, size = number, step

    def on_call(_: CodeType, arguments: dict[str, Matrix]) -> None:
        nonlocal countdown
        if countdown == 0:
            _nudge(arguments[name], direction, size)
        countdown -= 1

    with _watching(layers, sys.monitoring.events.PY_START, on_call):
        return _slope(model, batch, prepare)


def _slope(model: gpt.Model, batch: Batch, nudge: Callable[[float], None]) -> float:
    """The central difference."""
    weights, losses = model.weights.flat.cast("B"), []
    original = bytes(weights)
    for step in (NUDGE, -NUDGE):
        nudge(step)
        losses.append(_loss(model, batch))
        weights[:] = original
    return (losses[0] - losses[1]) / (2 * NUDGE)


def _loss(model: gpt.Model, batch: Batch) -> float:
    capacity = Capacity(batch.rows, True, True)
    return gpt.loss(model, batch, PYTHON.workspaces(model.shape, capacity, "fp32", "d")(batch.rows))


@contextlib.contextmanager
def _watching(
    functions: dict[CodeType, Any], event: int, handle: Callable[[CodeType, dict[str, Matrix]], None]
) -> Iterator[None]:
    """Call `handle` with a function's matrix arguments, each time that one starts or returns."""

    def callback(code: CodeType, *_: Any) -> None:
        values = sys._getframe(1).f_locals
        arguments = {name: values[name] for name in code.co_varnames[: code.co_argcount]}
        handle(code, dict(_matrices(arguments)))

    tool = next(tool for tool in range(5, -1, -1) if sys.monitoring.get_tool(tool) is None)
    sys.monitoring.use_tool_id(tool, "distgpt check")
    try:
        sys.monitoring.register_callback(tool, event, callback)
        for code in functions:
            sys.monitoring.set_local_events(tool, code, event)
        yield
    finally:
        sys.monitoring.free_tool_id(tool)


def _matrices(arguments: dict[str, Any]) -> Iterator[tuple[str, Matrix]]:
    """Also those in a small named tuple, such as a `Head`. The RoPE table is a constant."""
    for name, value in arguments.items():
        if isinstance(value, Matrix):
            yield from [(name, value)] * (name != "cos_sin_table")
        elif isinstance(value, Normed) or (
            hasattr(value, "_fields") and all(isinstance(m, Matrix) for m in value)
        ):
            yield from _matrices({f"{name}.{field}": m for field, m in value._asdict().items()})


def _indices(m: Matrix) -> list[int]:
    return [i * m.row_stride + j * m.col_stride for i in range(m.rows) for j in range(m.cols)]


def _copy(m: Matrix) -> Matrix:
    values: Any = [m.data[index] for index in _indices(m)]
    return Matrix(values, m.rows, m.cols, m.cols, 1)


def _nudge(m: Matrix, direction: list[float], step: float) -> None:
    for index, change in zip(_indices(m), direction, strict=True):
        m.data[index] += step * change


def _has_slope(gradient: Matrix, direction: list[float], slope: float) -> bool:
    if gradient.rows * gradient.cols != len(direction):
        return False
    return math.isclose(math.sumprod(_copy(gradient).data, direction), slope, rel_tol=1e-5, abs_tol=1e-6)


def _blame(case: Case, weights: list[str], layers: list[LayerCall]) -> str:
    effect = f"With {case}, that makes these gradients wrong: {', '.join(weights)}."
    code, argument = next((call for call in reversed(layers) if call.wrong_argument), (None, None))
    if code is None:
        return (
            "Each layer's backward is right by itself. One that writes a weight's gradient must add to it "
            f"if `add` is true, and otherwise overwrite it.\n{effect}"
        )
    return (
        f"{code.co_name}_backward does not match {code.co_name} "
        f"({code.co_filename}, line {code.co_firstlineno}): it gives no right gradient for `{argument}`. "
        f"Either it is wrong, or the way that it is called.\n{effect}"
    )


def compare_heads() -> Finding:
    """If every token is drawn, sampled softmax must give the same gradient as the whole head."""
    for case in CASES[: len(ARCHITECTURES)]:
        model, batch = case.build("d")
        all_tokens = allocate_negatives([1] * model.shape.vocabulary, model.shape.width, 0, "d")
        sampled, whole = (loss_and_gradient(PYTHON, model, batch, negatives=n)[1] for n in (all_tokens, None))
        if not _is_near(sampled, whole):
            return Finding(False, "The head or the loss in sampled_softmax.py differs from that in gpt.py.")
    return Finding(True, "sampled softmax with all tokens gives the same gradient")


def compare_engines(compiled: Engine) -> Finding:
    for case in CASES:
        model, batch = case.build("f")
        (loss, gradient), (expected_loss, expected) = (
            loss_and_gradient(engine, model, batch, "fp32", case.keeps_probabilities)
            for engine in (compiled, PYTHON)
        )
        ours, theirs = (named_matrices(flat, model.shape) for flat in (gradient, expected))
        differing = [
            f"the gradient of {name}" for name in ours if not _is_near(ours[name].data, theirs[name].data)
        ]
        if differing := differing if _is_near([loss], [expected_loss]) else ["the loss"]:
            return Finding(False, f"With {case}, the compiled engine and Python differ in {differing[-1]}.")
    return Finding(True, "the compiled engine computes what Python does")


def _is_near(values: Any, expected: Any) -> bool:
    return math.dist(values, expected) <= ENGINE_TOLERANCE * math.hypot(*expected)
