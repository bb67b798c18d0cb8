"""The `attention` command: each head's map in shades, with a row for each query and a column for each key."""

import argparse
import bisect
import shutil

from rich.cells import cell_len, set_cell_size

from distgpt.cli.commands import model_of
from distgpt.cli.output import show, show_json
from distgpt.inference.attention_maps import Map

SHADES = "·░▒▓█"
LIMITS = (0.05, 0.15, 0.35, 0.65)  # the probabilities at which the next shade begins
GAP = "   "
LEGEND = (
    "Each row shows where that token looks: "
    + "  ".join(f"{shade} from {limit:.0%}" for shade, limit in zip(SHADES[1:], LIMITS, strict=True))
    + ".\nIn the labels, ^ is <BOS> and · a space."
)


def attention(arguments: argparse.Namespace) -> None:
    result = model_of(arguments).attention(arguments.prompt, arguments.layer, arguments.head)
    if arguments.json:
        show_json(vars(result))
        return
    columns = shutil.get_terminal_size().columns
    cell = (
        2 if margin_for(result.labels) + 2 * len(result.tokens) <= columns else 1
    )  # Two columns make a square.
    show(LEGEND)
    for layer, maps in zip(result.layers, result.attention, strict=True):
        drawn = [
            drawing(f"layer {layer}, head {head}", weights, result.labels, cell)
            for head, weights in zip(result.heads, maps, strict=True)
        ]
        across = max(1, (columns + len(GAP)) // (len(drawn[0][0]) + len(GAP)))
        for first in range(0, len(drawn), across):
            rows = zip(*drawn[first : first + across], strict=True)
            show("\n" + "\n".join(GAP.join(parts).rstrip() for parts in rows))


def margin_for(labels: list[str]) -> int:
    """The columns for the labels of the rows."""
    return max(2, *map(cell_len, labels)) + 1


def drawing(title: str, weights: Map, labels: list[str], cell: int) -> list[str]:
    """Lines of one width, so that several maps can stand side by side."""
    margin, height = margin_for(labels), max(map(len, labels))
    downwards = zip(*(label.rjust(height) for label in labels), strict=True)  # as the columns are narrow
    lines = [title, *(" " * margin + "".join(set_cell_size(c, cell) for c in line) for line in downwards)]
    for query, row in enumerate(weights):
        shades = "".join(SHADES[bisect.bisect(LIMITS, weight)] * cell for weight in row[: query + 1])
        lines.append(set_cell_size(labels[query], margin) + shades)
    width = max(len("layer 000, head 000"), margin + cell * len(labels))
    return [set_cell_size(line, width) for line in lines]
