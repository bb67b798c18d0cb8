"""Several runs on one page: gathers what `comparison.html` shows."""

import hashlib
from collections.abc import Sequence
from typing import Any

from distgpt.errors import InputError
from distgpt.inference.trained_model import TrainedModel
from distgpt.model.parameters import parameter_count
from distgpt.options import flag
from distgpt.report.curves import read_curves
from distgpt.report.page import LENGTH, last_recorded_step, template
from distgpt.report.plots import comparison_picture, run_color
from distgpt.runs.folder import RunFolder
from distgpt.runs.status import differing_settings, status_of
from distgpt.system.formatting import display_path, format_duration

NOT_COMPARABLE = "So their losses cannot be compared. `distgpt eval RUN --data FILE` scores each on one text."


def render_comparison(models: Sequence[TrainedModel], prompt: str | None) -> str:
    runs = [_facts(model, number, prompt or "") for number, model in enumerate(models, 1)]
    curves = [
        [
            read_curves(RunFolder(m.checkpoint.path.parent).metrics, last_recorded_step(m), axis)
            for m in models
        ]
        for axis in ("tokens", "seconds")
    ]
    settings = differing_settings([run["status"] for run in runs])
    return template("comparison.html").render(
        name=f"{len(runs)} runs",
        runs=runs,
        verdict=_held_out_warning(models) or _winner(runs),
        curves=comparison_picture(*curves),
        settings={flag(name): values for name, values in settings.items()},
    )


def _facts(model: TrainedModel, number: int, prompt: str) -> dict[str, Any]:
    status = status_of(model.run, model.log)
    try:
        sample = "".join(model.stream(prompt, length=LENGTH, seed=0))
    except InputError as error:  # Its vocabulary lacks a character of the prompt.
        prompt, sample = "", str(error)
    return {
        "number": number,
        "name": str(display_path(model.run)),
        "color": run_color(number),
        "status": status,
        "parameters": parameter_count(model.model.shape),
        "tokens": status["step"] * model.settings.step_tokens,
        "duration": format_duration(status["seconds"]),
        "prompt": prompt,
        "sample": sample,
    }


def _held_out_warning(models: Sequence[TrainedModel]) -> tuple[str, str] | None:
    descriptions = [model.checkpoint.description for model in models]
    if len({(d.fingerprint, d.parent.unscored if d.parent else ()) for d in descriptions}) > 1:
        try:  # The training texts or the vocabularies differ, and the held-out texts may still be one.
            digests = [_held_out_digest(model) for model in models]
        except InputError:
            return "The held-out texts may differ", f"One run's text has moved or changed. {NOT_COMPARABLE}"
        if len(set(digests)) > 1:
            groups = [
                [str(n) for n, other in enumerate(digests, 1) if other == d] for d in dict.fromkeys(digests)
            ]
            sides = "; ".join(", ".join(group) for group in groups)
            return (
                "The held-out texts differ",
                f"These groups of runs each have their own: {sides}. {NOT_COMPARABLE}",
            )
    subsets = {
        m.settings.val_tokens and (m.settings.val_tokens, m.settings.context, m.settings.tokens)
        for m in models
    }
    if len(subsets) > 1:
        return "The held-out texts differ", f"The runs validate on different subsets of one. {NOT_COMPARABLE}"
    return None


def _held_out_digest(model: TrainedModel) -> str:
    """Of its characters, because ids differ from one vocabulary to another."""
    digest, corpus = hashlib.sha256(), model.corpus.characters
    for chunk in corpus.validation.text(corpus.vocabulary):
        digest.update(chunk.encode())
    return digest.hexdigest()


def _winner(runs: list[dict[str, Any]]) -> tuple[str, str]:
    validated = sorted(
        (run["status"]["best_loss"], run["number"]) for run in runs if run["status"]["best_loss"] is not None
    )
    if len(validated) < 2:
        return "Too early to tell", "Fewer than two of the runs have been validated."
    (loss, number), (next_loss, next_number) = validated[:2]
    return (
        f"Run {number} has the lowest loss",
        f"It gets {loss:.4f}, and run {next_number} gets {next_loss:.4f}, on the same held-out text. "
        "Seeds alone move the loss of a short run by about 0.01.",
    )
