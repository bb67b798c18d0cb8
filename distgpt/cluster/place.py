"""Which part of the work falls to a rank. It follows from the counts alone, because it orders sums."""

from typing import NamedTuple

from distgpt.model.adam import BLOCK


class Place(NamedTuple):
    rank: int
    ranks: int

    def everyone(self) -> list[Place]:
        return [Place(rank, self.ranks) for rank in range(self.ranks)]

    def part(self, count: int) -> range:
        """This rank's even share of so many things. If there are too few, the first ranks have one each."""
        each, rest = divmod(count, self.ranks)
        return range(*(each * rank + min(rank, rest) for rank in (self.rank, self.rank + 1)))

    def owned(self, parameters: int) -> slice:
        """The parameters that this rank updates: whole blocks."""
        blocks = self.part(-(-parameters // BLOCK))
        return slice(min(parameters, blocks.start * BLOCK), min(parameters, blocks.stop * BLOCK))


ALONE = Place(0, 1)
