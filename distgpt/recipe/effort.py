"""How much training a run amounts to. The optimizer's settings and the pace follow from that."""

from typing import NamedTuple


class Effort(NamedTuple):
    parameters: int
    step_tokens: int
    steps: float  # an estimate, if the clock ends the run
    text: int  # tokens to train on

    @property
    def tokens(self) -> float:
        return self.steps * self.step_tokens

    @property
    def passes(self) -> float:
        return self.tokens / self.text
