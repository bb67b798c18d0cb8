"""The report: one HTML file that needs no network, about a run that may still be training."""

from collections.abc import Sequence
from pathlib import Path

from distgpt.errors import InputError, require_extra
from distgpt.inference.trained_model import TrainedModel
from distgpt.system.files import staged_output

MARK = b'<meta name="generator" content="distgpt">'


def write_report(models: Sequence[TrainedModel], out: Path | None, prompt: str | None) -> Path:
    require_extra("report", "The report", "matplotlib", "jinja2")
    from distgpt.report.page import render

    model = models[0]
    out = out or model.checkpoint.path.parent
    out = out / "report.html" if out.is_dir() else out
    if out.exists() and not _is_replaceable(out):
        raise InputError(f"{out} already exists, and is not a report. Use another --out.")
    page = render(model, prompt)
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
