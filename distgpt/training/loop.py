"""The training loop. Every rank of a cluster runs it, with the same numbers and the same clock."""

import math
from copy import replace
from typing import Any

from distgpt.errors import DistgptError
from distgpt.optim.schedule import Progress, context_divisor_at, cooldown_steps, is_last, learning_rate
from distgpt.runs.journal import Record
from distgpt.settings import Settings
from distgpt.training.listener import Recorder
from distgpt.training.saving import Saver
from distgpt.training.server import Outcome, ParameterServer
from distgpt.training.traffic import Traffic

MAX_SKIPPED = 20
ESTIMATE_AFTER = 0.1  # of --time. By then all workers have started, and the learning rate has yet to fall.
MAX_SET_ASIDE = 0.5  # of --time, for a validation whose length is only an estimate


class DivergedError(DistgptError):
    def __init__(self, settings: Settings, step: int) -> None:
        super().__init__(
            f"Training has diverged: at step {step} the loss, gradient or weights are still not finite. "
            f"Start a new run with a lower --lr than {settings.lr:g}, a longer --warmup, or --precision fp32."
        )


class Trainer:
    """`progress` always describes the server's committed state, so the two can be saved at any moment."""

    def __init__(self, server: ParameterServer, saver: Saver, progress: Progress, listener: Recorder) -> None:
        self.server, self.saver, self.progress, self.listener = server, saver, progress, listener
        self.settings, self.now = server.settings, saver.now

    def heartbeat_fields(self) -> dict[str, Any]:
        """For the heartbeat, which also keeps the clock going through a long save."""
        self.now()
        return {"step": self.progress.step, "seconds": self.progress.seconds}

    def train(self) -> None:
        settings, server = self.settings, self.server
        origin = self.now() - self.progress.seconds
        traffic = Traffic(server.ranks, self.progress, settings.batch, self.listener.note)
        step_seconds = validation_seconds = 0.0
        while not self.progress.finished:
            validation_seconds = validation_seconds or self._estimate_validation_seconds()
            before, began = self.progress, self.now()
            step = before.step + 1
            expected_end = began - origin + step_seconds + validation_seconds  # if this step were the last
            context_divisor = context_divisor_at(settings, before, step, expected_end)
            lr = learning_rate(settings, before, step, expected_end)
            last = is_last(settings, before, step, expected_end)

            outcome = server.propose(step, context_divisor, lr, before.updates)
            step_seconds = self.now() - began
            # A periodic validation is left out if the last one would then end after --time.
            has_time = expected_end + validation_seconds < (settings.time or math.inf)
            validates = last or (has_time and self._validates(step))
            val_loss = server.validate(outcome) if validates else None
            if validates:
                validation_seconds = self.now() - began - step_seconds

            after = self._advanced(outcome, val_loss, self.now() - origin, last)
            server.commit(outcome)
            self.progress = after

            if validates or step == 1 or step % settings.log_every == 0:
                self.listener.logged(record_of(after, outcome, lr, val_loss) | traffic.measure(after))
            self.listener.stepped(after, outcome.loss)
            if not last:
                next_seconds = step_seconds + validation_seconds * self._validates(step + 1)
                self.saver.save_if_due(after, server.state, next_seconds)

    def _estimate_validation_seconds(self) -> float:
        """The time to set aside for the last validation, until one has been timed. 0 early in the run."""
        time, progress = self.settings.time, self.progress
        if not time or progress.seconds < ESTIMATE_AFTER * time:
            return 0.0
        return min(self.server.estimate_validation_seconds(self.now), MAX_SET_ASIDE * time)

    def _validates(self, step: int) -> bool:
        return self.settings.eval_every > 0 and step % self.settings.eval_every == 0

    def _advanced(self, outcome: Outcome, val_loss: float | None, seconds: float, last: bool) -> Progress:
        before, settings = self.progress, self.settings
        step = before.step + 1
        changes: dict[str, Any] = {
            "step": step,
            "updates": before.updates + outcome.updated,
            "tokens": before.tokens + settings.step_tokens,
            "seconds": seconds,
            "skipped": 0 if outcome.updated else before.skipped + 1,
            "finished": last,
        }
        ends_badly = last and not (changes["updates"] and math.isfinite(val_loss or 0))
        if changes["skipped"] >= MAX_SKIPPED or ends_badly:
            raise DivergedError(settings, step)
        if changes["skipped"] == 1:
            self.listener.fault(f"Skipped step {step}: its loss, gradient or new weights were not finite.")
        if val_loss is None:
            return replace(before, **changes)
        if val_loss < (math.inf if before.best_loss is None else before.best_loss):
            return replace(before, **changes, best_loss=max(0.0, val_loss), best_step=step, stale=0)
        if 0 < settings.patience <= before.stale + 1 and before.fade_from is None and not last:
            self.listener.note(
                f"Validation has stopped improving. Finishing within {cooldown_steps(step)} steps."
            )
            changes["fade_from"] = step
        return replace(before, **changes, stale=before.stale + 1)


def record_of(progress: Progress, outcome: Outcome, lr: float, val_loss: float | None) -> Record:
    """A line of `metrics.jsonl`. JSON has no NaN, so what is not finite is null."""
    record = {
        "step": progress.step,
        "loss": outcome.loss,
        "lr": lr,
        "grad_norm": outcome.norm,
        "tokens": progress.tokens,
        "seconds": progress.seconds,
    } | ({} if val_loss is None else {"val_loss": val_loss})
    return {name: value if math.isfinite(value) else None for name, value in record.items()}
