"""Around the training loop: the first save, the workers, and the last save however the loop ends."""

import math
from contextlib import closing, suppress
from copy import replace
from functools import partial
from pathlib import Path

from distgpt.cluster.ranks import Ranks
from distgpt.data.pipe import discard_saved_pipe
from distgpt.errors import DistgptError, RankLostError, StoppedError
from distgpt.model.initialization import initialize
from distgpt.model.parameters import parameter_count
from distgpt.optim.adam import State
from distgpt.optim.schedule import Progress
from distgpt.runs.checkpoint import Parent
from distgpt.runs.claim import resume_command, writing
from distgpt.runs.folder import RunFolder
from distgpt.runs.journal import Journal
from distgpt.runs.owner import Ownership, TakenOverError
from distgpt.startup.inherit import inherit_weights
from distgpt.startup.start import Start
from distgpt.system.formatting import display_path
from distgpt.system.signals import StopRequest
from distgpt.training.listener import Recorder, Running
from distgpt.training.loop import DivergedError, Trainer
from distgpt.training.pool import Pool
from distgpt.training.saving import Saver
from distgpt.training.server import ParameterServer
from distgpt.training.shared import Buffers, SharedBytes
from distgpt.training.tasks import TaskContext
from distgpt.training.watchdog import Clock


def supervise(
    start: Start, folder: RunFolder, owner: Ownership | None, stop: StopRequest, recorder: Recorder
) -> Progress:
    """Train until the run has finished and is saved, or raise. Only a cluster's leader is an `owner`."""
    folder = owner.folder if owner else folder  # The owner changes its path if another run takes that.
    job, description, ranks, clock = start.job, start.description, recorder.ranks, Clock()
    size = Buffers.size(parameter_count(job.shape), job.settings.shards, job.place)
    with (
        closing(SharedBytes(size)) as memory,
        closing(Pool(job, memory, clock, stop, partial(recorder.own, "fault"))) as pool,
    ):
        server = ParameterServer(TaskContext(job, memory), pool, ranks)
        is_resumed, progress = start.state is not None, description.progress
        if ranks.is_leader:
            _fill(server.state, start)
        for vector in server.state if progress.updates else server.state[:1]:  # The moments start at zero.
            ranks.broadcast(vector)

        stop.defer()
        with writing(folder):
            if start.piped:
                _keep_piped_text(start.piped, folder)
            journal = Journal(owner, progress.step) if owner else None
            saver = Saver(description, folder, journal, ranks, ranks.common_time(clock.now), recorder.fault)
            saver.save(progress, server.state)
        recorder.write_to(journal, progress.step)
        recorder.note(f"Run:     {display_path(folder.path)}")
        if is_resumed:
            recorder.event("resume", f"Resuming from step {progress.step}.")

        trainer = Trainer(server, saver, progress, recorder)
        if owner:
            owner.crashed, owner.heartbeat_fields = True, trainer.heartbeat_fields
        try:
            # The pool closes before the last save, which may need the workers' memory and CPUs.
            with ranks.together(), closing(pool):
                pool.start(job.settings.workers if server.context.shards else 0)
                if description.parent and progress.step == 0:
                    _score_parent(trainer, description.parent, recorder)
                recorder.began(
                    Running(
                        folder,
                        replace(description, settings=job.settings),
                        job.engine,
                        lambda: server.state.weights,
                    )
                )
                ranks.barrier()  # The run's time begins when all are ready.
                trainer.train()
        except Exception as error:
            _save_after_error(trainer, error, recorder, ranks)
            if owner:
                owner.crashed = not isinstance(error, StoppedError)
            raise
        saver.save_last(trainer.progress, server.state)
        if owner:
            owner.crashed = False
        return trainer.progress


def _keep_piped_text(piped: Path, folder: RunFolder) -> None:
    if piped.parent.resolve() != folder.path.resolve():
        folder.copy_in(piped)
    discard_saved_pipe()


def _score_parent(trainer: Trainer, parent: Parent, recorder: Recorder) -> None:
    loss = trainer.server.validate()
    recorder.note(f"The parent's loss on this held-out text is {loss:.4f}.")
    if parent.competes and math.isfinite(loss):
        recorder.note("It stays the best checkpoint, as step 0, until training beats it.")
        trainer.progress = replace(trainer.progress, best_loss=loss, best_step=0)
        trainer.saver.save_if_due(trainer.progress, trainer.server.state, 0)


def _fill(state: State, start: Start) -> None:
    """With the checkpoint's tensors, whose own memory is then let go, or with first weights."""
    job = start.job
    if start.state is None:
        initialize(state.weights, job.shape, job.settings.seed, job.settings.init_std, job.engine.__getitem__)
        if start.parent:
            inherit_weights(state.weights, job.shape, start.parent)
    else:
        for shared, stored in zip(state, start.state, strict=True):
            shared[:] = stored
        start.state = None


def _save_after_error(trainer: Trainer, error: Exception, recorder: Recorder, ranks: Ranks) -> None:
    """Save what `error` has cut short, and add to it how to go on."""
    cause = f"Stopped by {error.by.name}." if isinstance(error, StoppedError) else str(error)
    recorder.log_only(cause)
    resume = resume_command(trainer.saver.folder)
    if isinstance(error, RankLostError):  # The ranks can no longer agree on a step to save.
        error.args = (f"{cause} To resume from the last save: {resume}",)
        return
    must_not_save = isinstance(error, DivergedError | TakenOverError)  # Diverged, or the folder was taken.
    if set(ranks.all_gather((must_not_save, trainer.progress.step))) != {(False, trainer.progress.step)}:
        return
    saved = f"Step {trainer.progress.step} is saved.\nTo resume: {resume}"
    if isinstance(error, DistgptError):
        trainer.saver.save_last(trainer.progress, trainer.server.state, cause)
        error.args = (f"{cause} {saved}",)
    else:  # From a listener, or the system. The caller must get that error, whatever saving does.
        with suppress(DistgptError):
            trainer.saver.save_last(trainer.progress, trainer.server.state)
            error.add_note(saved)
