"""The report's pictures, as data URLs. No text of the user's is drawn in them."""

import base64
import io
from collections.abc import Mapping, Sequence

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.image import imsave
from matplotlib.ticker import EngFormatter, MaxNLocator

from distgpt.inference.attention_maps import Map
from distgpt.inference.ngram import ORDER
from distgpt.report.curves import Curve, Curves

MAX_POINTS = 600
MAX_DOTS = 60
BLUE, ORANGE, GREY = "#2563eb", "#ea580c", "#6b7280"
MARKS = {"resume": "#16a34a", "fault": "#dc2626"}
STYLE = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "grid.color": "#eceef1",
    "legend.frameon": False,
    "svg.hashsalt": "distgpt",
}


def curves_picture(curves: Curves, ngram_loss: float | None, marks: Mapping[str, Sequence[int]]) -> str:
    """`marks` has the steps of each kind of event."""
    with matplotlib.style.context(["default", STYLE]):  # Whatever a notebook has set, and leaving that alone.
        figure = Figure(figsize=(9.5, 5.4))
        grid = figure.add_gridspec(
            2,
            3,
            height_ratios=(2.6, 1),
            left=0.06,
            right=0.98,
            top=0.95,
            bottom=0.09,
            hspace=0.3,
            wspace=0.25,
        )
        main = figure.add_subplot(grid[0, :], title="Loss, in nats a character")
        draw_losses(main, curves, ngram_loss)
        small = {
            "Learning rate": curves.lr,
            "Gradient norm": curves.grad_norm,
            "Tokens a second": curves.speed,
        }
        for column, (title, curve) in enumerate(small.items()):
            axes = figure.add_subplot(grid[1, column], title=title, xlabel="step")
            draw(axes, curve, BLUE)
            axes.set_ylim(0, 1.08 * axes.get_ylim()[1])
        figure.axes[-1].yaxis.set_major_formatter(EngFormatter(sep=""))
        for axes in figure.axes:
            axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            draw_marks(axes, marks)
        if main.get_legend_handles_labels()[0]:
            main.legend(loc="lower right", bbox_to_anchor=(1, 0.99), ncols=5, borderaxespad=0)
        return svg_url(figure)


def run_color(number: int) -> str:
    return to_hex(matplotlib.colormaps["tab10"]((number - 1) % 10))


def comparison_picture(by_tokens: Sequence[Curves], by_seconds: Sequence[Curves]) -> str:
    with matplotlib.style.context(["default", STYLE]):
        figure = Figure(figsize=(9.5, 4), layout="constrained")
        left, right = figure.subplots(1, 2, sharey=True)
        settled = []  # The first steps' high losses would flatten all the rest.
        for axes, runs, unit in ((left, by_tokens, "tokens"), (right, by_seconds, "seconds")):
            for number, curves in enumerate(runs, 1):
                training = draw(axes, curves.loss, run_color(number) + "40", dots=False)
                validation = draw(axes, curves.val_loss, run_color(number), f"run {number}")
                settled += [loss for _, loss in training[len(training) // 10 :] + validation]
            axes.set_xlabel(unit)
            axes.xaxis.set_major_formatter(EngFormatter(sep="") if unit == "tokens" else "{x:,g}")
        if settled:
            fit_losses(left, settled)
        if left.get_legend_handles_labels()[0]:
            left.legend()
        return svg_url(figure)


def svg_url(figure: Figure) -> str:
    picture = io.BytesIO()
    figure.savefig(picture, format="svg", metadata={"Date": None})
    return data_url("image/svg+xml", picture)


def draw_losses(axes: Axes, curves: Curves, ngram_loss: float | None) -> None:
    drawn = draw(axes, curves.loss, BLUE, "training") + draw(axes, curves.val_loss, ORANGE, "validation")
    baseline = [] if ngram_loss is None else [ngram_loss]
    for loss in baseline:
        axes.axhline(loss, color=GREY, linestyle="--", linewidth=1, label=f"{ORDER}-gram")
    if len(curves.loss) > 10:  # The first steps' high losses would flatten all the rest.
        settled = 0.04 * max(step for step, _ in drawn)
        fit_losses(axes, [loss for step, loss in drawn if step >= settled] + baseline)


def fit_losses(axes: Axes, losses: Sequence[float]) -> None:
    margin = 0.15 * (max(losses) - min(losses)) + 1e-3
    axes.set_ylim(max(0.0, min(losses) - margin / 2), max(losses) + margin)


def draw(axes: Axes, curve: Curve, color: str, label: str | None = None, dots: bool = True) -> Curve:
    """A long curve becomes the means of its stretches, within a band that keeps every spike. Returns them."""
    if not curve:
        return []
    stretches = np.array_split(np.array(curve), min(len(curve), MAX_POINTS))
    steps, means = np.array([stretch.mean(axis=0) for stretch in stretches]).T
    marker = "o" if dots and len(curve) <= MAX_DOTS else ""
    axes.plot(steps, means, color=color, linewidth=1.3, marker=marker, markersize=2.5, label=label)
    if len(curve) > MAX_POINTS:
        lows, highs = np.array([(stretch[:, 1].min(), stretch[:, 1].max()) for stretch in stretches]).T
        axes.fill_between(steps, lows, highs, color=color, alpha=0.15, linewidth=0)
    return list(zip(steps, means, strict=True))


def draw_marks(axes: Axes, marks: Mapping[str, Sequence[int]]) -> None:
    for kind, color in MARKS.items():
        if steps := marks.get(kind):
            grain = max(steps) // MAX_POINTS + 1  # Closer lines could not be told apart.
            apart = list({step // grain: step for step in steps}.values())
            whole_height = axes.get_xaxis_transform()
            axes.vlines(apart, 0, 1, color, "dotted", label=kind, transform=whole_height, linewidth=1.2)


def map_picture(weights: Map) -> str:
    """A pixel for each query and key. The masked half is transparent."""
    values = np.sqrt(weights)  # Shows the faint weights too.
    picture = io.BytesIO()
    masked = np.where(np.tri(len(weights)), values, np.nan)
    imsave(picture, masked, vmin=0, vmax=1, cmap="Blues", origin="upper", format="png")
    return data_url("image/png", picture)


def data_url(kind: str, content: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(content.getvalue()).decode()}"
