"""Where the packed copies of a model's weights lie, and the table in which the product finds them."""

from collections.abc import Container

from distgpt.engine.engines import Engine
from distgpt.engine.prepacking import prepack
from distgpt.model.matrix import Floats, Matrix, transposed
from distgpt.model.parameters import Shape, each_matrix


class PackedWeights:
    """Each matrix has two copies: as it is for the forward pass, and transposed for the backward pass.

    The copies that do not fit in `memory` are left out, and products then pack those matrices themselves.
    """

    def __init__(
        self,
        engine: Engine,
        weights: Floats,
        shape: Shape,
        precision: str,
        memory: Floats,
        unused: Container[str] = (),
    ) -> None:
        self.engine, self.arithmetic = engine, engine.arithmetic(engine.bits(precision, shape)[0])
        self.copies: list[tuple[Floats, Matrix]] = []
        matrices = [
            m
            for name, parameter, m in each_matrix(weights, shape)
            if not parameter.is_embedding and name not in unused
        ]
        for factor in (factor for m in matrices if m.rows * m.cols for factor in (m, transposed(m))):
            if 0 < (size := engine[prepack](memory, 0, factor, self.arithmetic)) <= len(memory):
                self.copies.append((memory[:size], factor))
                memory = memory[size:]

    def pack(self, part: int, parts: int) -> None:
        """Bring one of so many equal parts of the copies up to date."""
        total, before = sum(len(copy) for copy, _ in self.copies), 0
        for copy, factor in self.copies:
            if (before + len(copy) // 2) * parts // total == part:
                self.engine[prepack](copy, len(copy), factor, self.arithmetic)
            before += len(copy)
