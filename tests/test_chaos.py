from chaos import FAULTS, Chaos
from processes import posix, status

from distgpt.runs.folder import find_checkpoint


@posix
def test_every_kind_of_fault_leaves_the_same_weights(tmp_path):
    chaos = Chaos(tmp_path, faults=len(FAULTS), seed=1)
    assert chaos.play() == status(chaos.run.path)["weights_sha256"]
    log = chaos.run.log.read_text(encoding="utf-8")
    assert all(trace in log for trace in ("Stopped by", "Resuming", "is replaced"))
    assert len(find_checkpoint(chaos.run.path, "last", print, ("weights",)).state.weights) > 100_000
