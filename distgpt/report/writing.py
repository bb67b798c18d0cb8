"""Writing the page, about one run or several, without replacing anything but an earlier one."""

from collections.abc import Sequence
from pathlib import Path

from distgpt.errors import InputError, require_extra
from distgpt.inference.trained_model import TrainedModel
from distgpt.system.files import staged_output

MARK = b'<meta name="generator" content="distgpt">'


def write_report(models: Sequence[TrainedModel], out: Path | None, prompt: str | None) -> Path:
    require_extra("report", "The report", "matplotlib", "jinja2")
    from distgpt.report.comparison import render_comparison
    from distgpt.report.page import render

    is_one = len(models) == 1
    out = out or (models[0].checkpoint.path.parent if is_one else Path())
    out = out / ("report.html" if is_one else "comparison.html") if out.is_dir() else out
    if out.exists() and not _is_replaceable(out):
        raise InputError(f"{out} already exists, and is not a report. Use another --out.")
    page = render(models[0], prompt) if is_one else render_comparison(models, prompt)
    with staged_output(out) as written:
        written.write_text(page, encoding="utf-8")
    return out


def _is_replaceable(path: Path) -> bool:
    """An earlier report, or an empty file."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        opening = file.read(500)
    return not opening or MARK in opening
