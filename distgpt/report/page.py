"""Gathers what the report says, and fills in `page.html`."""

import math
from typing import Any

import jinja2

from distgpt.data.stream import BOS_SIGN, EOS_SIGN
from distgpt.errors import InputError, silent
from distgpt.inference.ngram import comparison
from distgpt.inference.trained_model import TrainedModel
from distgpt.model.parameters import parameter_count
from distgpt.report.curves import OF_PREFIXES, read_curves, verdict
from distgpt.report.plots import MARKS, curves_picture, map_picture
from distgpt.report.reproduce import reproduction
from distgpt.runs.folder import RunFolder, find_checkpoint
from distgpt.runs.journal import read_entries, read_history
from distgpt.runs.status import status_of
from distgpt.system.formatting import format_duration, printable

TEMPERATURES = (0, 0.5, 0.8, 1.2)
LENGTH = 200
MAP_TOKENS = 20
MAX_MAPS, MAX_SAMPLES, MAX_EVENTS = 64, 12, 40


def render(model: TrainedModel, prompt: str | None) -> str:
    description, folder = model.checkpoint.description, RunFolder(model.checkpoint.path.parent)
    status = status_of(model.run, model.log)
    last_step = last_recorded_step(model)
    curves = read_curves(folder.metrics, last_step)
    history = [entry for entry in read_history(folder.path) if entry["step"] <= last_step]
    events = [entry for entry in read_entries(folder.events) if entry["step"] <= last_step]

    losses = [(loss, step) for step, loss in curves.val_loss]
    if status["best_step"] == 0:  # The parent of --init-from, which has no line in the metrics.
        losses.append((status["best_loss"], 0))
    best_loss, best_step = min(losses, default=(status["best_loss"], status["best_step"]))
    try:
        ngram_loss = model.ngram.loss(model.corpus.characters.validation)
        baseline = comparison(best_loss, ngram_loss, model.ngram.share) if best_loss is not None else ""
    except InputError as error:
        ngram_loss, baseline = None, f"There is no n-gram to compare with. {error}"
        model.log(baseline)
    marks = {kind: [event["step"] for event in events if event["kind"] == kind] for kind in MARKS}
    launches = [entry for entry in history if entry["kind"] == "launch"]
    newest = find_checkpoint(model.run, "last", silent).description

    return template("page.html").render(
        name=model.run.resolve().name,
        status=status,
        settings=newest.settings,
        parameters=parameter_count(description.shape),
        duration=format_duration(status["seconds"]),
        verdict=OF_PREFIXES if newest.settings.windows == "prefix" else verdict(curves),
        best_loss=best_loss,
        best_step=best_step,
        ngram_loss=ngram_loss,
        baseline=baseline,
        curves=curves_picture(curves, ngram_loss, marks),
        events=events[-MAX_EVENTS:],
        earlier_events=max(0, len(events) - MAX_EVENTS),
        progress=_spread([entry for entry in history if entry["kind"] == "sample"], MAX_SAMPLES),
        step=description.progress.step,
        reproduction=reproduction(newest, launches, model.run),
        **_writing(model, _held_out_prompt(model) if prompt is None else prompt),
    )


def last_recorded_step(model: TrainedModel) -> float:
    """One checkpoint file gets the run's records up to its step, and none if it was copied out of its run."""
    path, step = model.checkpoint.path, model.checkpoint.description.progress.step
    return math.inf if model.run.is_dir() else step if path == RunFolder(path.parent).file_of(step) else -1


def _held_out_prompt(model: TrainedModel) -> str:
    """The first few characters of a held-out line, or nothing if the text is gone."""
    try:
        corpus = model.corpus.characters
    except InputError:
        return ""
    text = next(corpus.validation.text(corpus.vocabulary, 2000)).replace(BOS_SIGN, "").replace(EOS_SIGN, "\n")
    line = max(text.split("\n")[:5], key=len).strip()
    opening = line[: min(len(line) // 3, model.settings.context // 2, MAP_TOKENS)]
    return opening.rpartition(" ")[0] or opening


def _writing(model: TrainedModel, prompt: str) -> dict[str, Any]:
    """The prompt's continuations, and the attention maps for the start of the greedy one."""
    prompt, settings = model.opening(prompt)[0], model.settings
    texts = {
        temperature: "".join(model.stream(prompt, length=LENGTH, temperature=temperature, seed=settings.seed))
        for temperature in TEMPERATURES
    }
    read = (prompt + texts[0])[
        : min(MAP_TOKENS, settings.context) - model.checkpoint.description.starts_at_bos
    ]
    try:
        attention = model.attention(read)
    except InputError:  # The model has written a letter and an accent that join into an unknown character.
        attention = model.attention("")
    maps = [
        (layer, head, weights)
        for layer, heads in enumerate(attention.attention)
        for head, weights in enumerate(heads)
    ]
    return {
        "prompt": prompt,
        "texts": texts,
        "labels": attention.labels,
        "maps": [(layer, head, map_picture(weights)) for layer, head, weights in _spread(maps, MAX_MAPS)],
        "heads": len(maps),
    }


def _spread[Item](items: list[Item], most: int) -> list[Item]:
    """At most so many, evenly from the first to the last."""
    return items if len(items) <= most else [items[i * (len(items) - 1) // (most - 1)] for i in range(most)]


def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("distgpt.report", ""),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,  # Not a macro's markup
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["thousands"] = "{:,}".format
    return environment.get_template(name)
