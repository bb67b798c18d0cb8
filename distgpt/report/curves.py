"""A run's metrics as curves, and what they say."""

import math
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from distgpt.runs.journal import whole_records

Curve = list[tuple[float, float]]  # (step, value), unless another axis is asked for

NOISE = 0.005  # A smaller share of the loss is no change.
WIDE_GAP = 1.2  # validation loss over training loss
OF_PREFIXES = (
    "Trained on openings only",
    "Validation scores whole lines, so its loss says little. --windows even would train on all the text.",
)


@dataclass(frozen=True)
class Curves:
    loss: Curve
    val_loss: Curve
    lr: Curve
    grad_norm: Curve
    speed: Curve  # tokens a second, since the record before


def read_curves(metrics: Path, last_step: float = math.inf, axis: str = "step") -> Curves:
    """`axis` is the key that the curves go by: `step`, `tokens` or `seconds`."""
    curves: dict[str, Curve] = {name: [] for name in ("loss", "val_loss", "lr", "grad_norm", "speed")}
    tokens, seconds = 0, 0.0
    for record, _ in whole_records(metrics):
        if record["step"] > last_step:
            break
        if _is_number(record.get("tokens")) and _is_number(record.get("seconds")):
            if record["seconds"] > seconds:
                record["speed"] = (record["tokens"] - tokens) / (record["seconds"] - seconds)
            tokens, seconds = record["tokens"], record["seconds"]
        for name, curve in curves.items():
            if _is_number(record.get(name)) and _is_number(record.get(axis)):
                curve.append((record[axis], record[name]))
    return Curves(**curves)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def verdict(curves: Curves) -> tuple[str, str]:
    """A headline, and its reason with what to do."""
    validation = curves.val_loss
    if len(validation) < 2:
        return _early_verdict(curves)
    best_step, best = min(validation, key=lambda point: point[1])
    last_step, last = validation[-1]
    if last <= best * (1 + NOISE):
        # Against a quarter of the run earlier, as neighbouring validations may differ by noise alone.
        step, earlier = next((p for p in reversed(validation) if p[0] <= 0.75 * last_step), validation[0])
        if last < earlier * (1 - NOISE) or (best_step == last_step and last < earlier):
            return (
                "Still improving",
                f"Validation loss fell from {earlier:.4f} at step {step:,} to {last:.4f} at step "
                f"{last_step:,}. More training should help.",
            )
        return (
            f"Level since step {min(step, best_step):,}",
            f"Validation loss stays near {best:.4f}. More of the same training is unlikely to help.",
        )
    rise = f"Validation loss rose from {best:.4f} to {last:.4f} at step {last_step:,}"
    since = [loss for step, loss in curves.loss if step >= best_step]
    some = max(1, len(since) // 4)
    if since and fmean(since[-some:]) > fmean(since[:some]):
        return (
            f"Getting worse since step {best_step:,}",
            f"{rise}, and training loss rose too. If that lasts, try a lower --lr.",
        )
    if last <= best * (1 + 4 * NOISE) and validation[-2][0] == best_step:
        return f"Best at step {best_step:,}", f"{rise}. One small rise may be noise."
    return (
        f"Overfitting since step {best_step:,}",
        f"{rise}, while training loss fell. Try more text, --dropout or a smaller model.",
    )


def _early_verdict(curves: Curves) -> tuple[str, str]:
    """A short run may validate only at its end. Then the training loss has to show the trend."""
    more = "A lower --eval-every would show the trend of the validation loss."
    losses, quarter = [loss for _, loss in curves.loss], len(curves.loss) // 4
    if curves.val_loss and quarter >= 2:
        validation = curves.val_loss[0][1]
        earlier, latest = fmean(losses[-2 * quarter : -quarter]), fmean(losses[-quarter:])
        if validation > WIDE_GAP * latest:
            gap = f"The one validation, {validation:.4f}, is far above the training loss of {latest:.4f}."
            return "Probably overfitting", f"{gap} {more}"
        if latest < earlier * (1 - NOISE):
            fall = (
                f"Training loss fell from {earlier:.4f} to {latest:.4f}, and the one validation is near it."
            )
            return "Still improving", f"{fall} {more}"
    return "Too early to tell", more
